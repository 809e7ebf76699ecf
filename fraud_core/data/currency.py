"""Finds the column that gives the currency of `amount`, and compares the currencies' sizes."""

import re
import unicodedata

import polars as pl

from fraud_core.config.dataset import COLUMN_OPTIONS, DatasetConfig
from fraud_core.data.column_names import format_list, quote_text
from fraud_core.data.column_types import ColumnType
from fraud_core.data.schema import Schema
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import InputError

MAX_CURRENCIES = 500
MIN_ROWS_PER_CURRENCY = 20  # With fewer amounts, the median is too noisy to serve as a scale.
_MIN_DISTINCT_SCALE_RATIO = 3  # Medians within this factor can be amounts of one unit.
_MIN_MAIN_CURRENCY_FRACTION = 0.6
_PLAUSIBLE_COST_RANGE = (0.01, 10)  # In multiples of the median amount.
_SAMPLE_ROWS = 1_000

# Frequent ISO 4217 codes that are not also words or country codes.
_COMMON_CODES = frozenset(
    re.findall(
        r"\w+",
        "AED ARS AUD BDT BGN BRL CAD CHF CLP CNY CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR ISK "
        "JPY KES KRW KWD KZT LKR MXN MYR NGN NOK NZD PHP PKR PLN QAR RON RUB SAR SEK SGD THB TWD "
        "TZS UAH UGX USD VND XAF XOF ZAR",
    )
)
_CURRENCY_NAME = re.compile(
    r"((?<!\bcon)currency|\bccy|\bcurr|\bcur|\bcrncy|\bwaers|währung|waehrung|\bdevise|\bmoneda|\bmoeda"
    r"|\bvaluta|\bdivisa|\bwaluta) ?(code|cd|id|iso|name|symbol|alpha|num|number|numeric)?$"
)
_AMOUNT_WORDS = frozenset({"amount", "amt", "value", "total", "price"})
_GENERIC_WORDS = _AMOUNT_WORDS | {"transaction", "trans", "txn", "tx", "payment", "order", "iso"}
_CONVERSION_WORDS = frozenset({"converted", "normalized", "normalised", "reporting", "home"})


def resolve_currency(
    frame: pl.DataFrame, schema: Schema, dataset: DatasetConfig
) -> tuple[DatasetConfig, list[Diagnostic]]:
    """Return `dataset` with `currency` set if a column evidently gives the unit of `amount`.

    `frame` is typed, and no label is read. `currency = ""` states that `amount` has one unit.
    Raises InputError if the currency of `amount` or of the stated costs is ambiguous.
    """
    if not (amount := dataset.amount):
        return dataset, []
    diagnostics = []
    if dataset.currency is None and (column := _detect_column(frame, schema, dataset)):
        dataset = dataset.model_copy(update={"currency": column})
        diagnostics.append(
            Diagnostic(
                f"Column {quote_text(column)} is read as the `currency` of {quote_text(amount)}. "
                'If the amounts are already converted to one currency, set `currency = ""`.'
            )
        )
    if dataset.currency:
        estimate_currency_scales(frame, dataset)  # Refuse now, not after a model is fitted.
    return dataset, diagnostics


def find_stated_currency(frame: pl.DataFrame, schema: Schema, amount: str) -> str | None:
    """Return the ISO code of a single-currency `amount`, for display. None if nothing states it.

    It comes from the column's name, its values' symbol, or a currency column with one value.
    """
    codes = _COMMON_CODES & {word.upper() for word in _split_words(amount)}
    codes = codes or frozenset(schema.get_format(amount).currencies)
    if not codes and not _has_currency_unit(amount, set()):
        names = [name for name in schema.column_types if name in frame and _has_currency_name(name)]
        codes = frozenset(
            code for name in names for code in normalize_currencies(frame[name].unique())
        )
    return next(iter(codes)) if len(codes) == 1 else None


def normalize_currencies(values: pl.Series) -> pl.Series:
    """Return currency codes as upper-case text, null where blank. 036, 36 and 36.0 are equal."""
    distinct = values.unique().drop_nulls()
    text = distinct.cast(pl.String).str.strip_chars().str.to_uppercase()
    codes = text.str.replace(r"^0*([0-9]+)(\.0+)?$", "$1").replace("", None)
    return values.replace_strict(distinct, codes, default=None, return_dtype=pl.String)


def estimate_currency_scales(frame: pl.DataFrame, dataset: DatasetConfig) -> dict[str, float]:
    """Return each currency's median amount over that of the main (most frequent) currency.

    The main currency is first, with scale 1. Others with fewer than MIN_ROWS_PER_CURRENCY amounts
    are omitted. Raises InputError if the stated costs may be in a currency of another size.
    """
    if not (dataset.amount and dataset.currency):
        return {}
    if frame[dataset.currency].n_unique() > MAX_CURRENCIES:
        raise InputError(
            f"{quote_text(dataset.currency)}, which `currency` names, has more than "
            f"{MAX_CURRENCIES} distinct values: name the column that holds currency codes"
        )
    statistics = _summarize_amounts(frame[dataset.amount], frame[dataset.currency])
    if statistics.is_empty() or statistics["code"][0] is None:
        raise InputError(
            "The most frequent `currency` of the nonzero amounts is blank: fill in "
            f'{quote_text(dataset.currency)}, or set `currency = ""` if all amounts are in one '
            "currency"
        )
    statistics = statistics.drop_nulls()
    _validate_cost_currency(statistics, dataset)
    main_median = statistics["median"][0]
    return {code: float(f"{median / main_median:.3g}") for code, _, median in statistics.rows()}


def _summarize_amounts(amounts: pl.Series, currencies: pl.Series) -> pl.DataFrame:
    """Return `code` (null if blank), `row_count` and `median` magnitude, most frequent first."""
    return (
        pl.DataFrame({"code": normalize_currencies(currencies), "amount": amounts.abs()})
        .filter(pl.col("amount") > 0)
        .group_by("code")
        .agg(row_count=pl.len(), median=pl.median("amount"))
        .sort("row_count", "code", descending=[True, False], nulls_last=True)
        .filter((pl.col("row_count") >= MIN_ROWS_PER_CURRENCY) | (pl.int_range(pl.len()) == 0))
    )


def _validate_cost_currency(statistics: pl.DataFrame, dataset: DatasetConfig) -> None:
    """Stated costs are in the main currency. Refuse where the user may well mean another."""
    key = "review_cost" if dataset.review_cost else "decline_cost"
    # Without `review_cost`, nothing is declined, so `decline_cost` is unused.
    if dataset.review_cost is None or not (cost := getattr(dataset, key)):
        return
    medians, row_counts = statistics["median"], statistics["row_count"]
    is_similar = (medians / medians[0]).is_between(
        1 / _MIN_DISTINCT_SCALE_RATIO, _MIN_DISTINCT_SCALE_RATIO
    )
    is_plausible = (cost / medians).is_between(*_PLAUSIBLE_COST_RANGE)
    main_fraction = int(row_counts.filter(is_similar).sum()) / int(row_counts.sum())
    suits_only_another = not is_plausible[0] and (is_plausible & ~is_similar).any()
    if main_fraction < _MIN_MAIN_CURRENCY_FRACTION or suits_only_another:
        raise InputError(
            f"The currency of `{key}` = {cost:g} is ambiguous, since `currency` gives units of "
            f"very different sizes ({format_list(statistics['code'].to_list())}): name as `amount` "
            "a column converted to the currency of the costs, or remove `review_cost` and "
            "`decline_cost`, and a review cost is assumed for each currency"
        )


def _detect_column(frame: pl.DataFrame, schema: Schema, dataset: DatasetConfig) -> str | None:
    """Return the column with the several currencies of `amount`, or None if it has one unit."""
    assert dataset.amount
    amount = dataset.amount
    with_role = {*(getattr(dataset, key) for key in COLUMN_OPTIONS), *dataset.entities}
    # Columns in `ignore` count too: that key says nothing about the unit of the amount.
    columns = [name for name in schema.column_types if name not in with_role]
    candidates = [name for name in columns if _is_currency_column(frame[name], schema)]
    codes = {name: normalize_currencies(frame[name].unique()).drop_nulls() for name in candidates}

    def has_distinct_scales(amount_column: str, currency_column: str) -> bool:
        medians = _summarize_amounts(frame[amount_column], frame[currency_column])["median"]
        return len(medians) > 1 and max(medians) >= _MIN_DISTINCT_SCALE_RATIO * min(medians)

    # Some exports name only the foreign currency, and leave the domestic one blank.
    mixed = [
        name
        for name in candidates
        if codes[name].n_unique() > 1
        or (frame[name].has_nulls() and has_distinct_scales(amount, name))
    ]
    if not mixed or _has_currency_unit(amount, {code for name in mixed for code in codes[name]}):
        return None

    # `billing_amount` pairs with `billing_currency`, and `txn_amount` with `currency`.
    paired = [name for name in candidates if _get_qualifiers(name) == _get_qualifiers(amount)]
    if paired and not set(paired) & set(mixed):
        return None
    scaled = [name for name in mixed if has_distinct_scales(amount, name)]
    if evident := [name for name in scaled if name in paired] or (len(scaled) == 1 and scaled):
        return evident[0]

    other_amounts = [
        name
        for name in columns
        if schema.column_types[name] == ColumnType.NUMBER
        and _AMOUNT_WORDS & set(_split_words(name))
    ]
    # Another column has the currencies' sizes and `amount` does not, so `amount` is converted.
    if not scaled and any(has_distinct_scales(a, name) for a in other_amounts for name in mixed):
        return None
    if paired:
        return next(name for name in paired if name in mixed)
    is_qualified = _has_currency_name(mixed[0]) and _get_qualifiers(mixed[0])
    if len(candidates) == 1 and not (other_amounts or is_qualified):
        return mixed[0]
    raise InputError(
        f"The table has several currencies in {format_list(mixed)}, and the unit of "
        f"{quote_text(amount)} is ambiguous: set `currency` to the column that gives it, or "
        '`currency = ""` if the '
        "amounts are already converted to one currency"
    )


def _is_currency_column(values: pl.Series, schema: Schema) -> bool:
    """Return whether a column is named like a currency, or is mostly common ISO 4217 codes."""
    if _has_currency_name(values.name):
        is_fractional = values.dtype.is_float() and (values != values.round()).any()
        is_code = not (
            is_fractional or values.dtype.is_temporal() or values.name in schema.boolean_columns
        )
        return is_code and 0 < values.drop_nulls().n_unique() <= MAX_CURRENCIES
    if values.dtype != pl.String:
        return False
    sample = values.gather_every(len(values) // _SAMPLE_ROWS + 1).drop_nulls()
    sample = sample.str.strip_chars().str.to_uppercase()
    is_known = sample.is_in(_COMMON_CODES) | sample.str.contains(r"^[A-Z]{0,2}\p{Sc}$")
    if 2 * is_known.sum() > len(sample):
        return True
    # The main currency may be an uncommon one.
    has_code_shape = is_known.any() and (sample.str.len_chars() <= 3).all()
    return has_code_shape and 2 * sample.filter(is_known).n_unique() >= sample.n_unique()


def _has_currency_name(name: str) -> bool:
    return bool(_CURRENCY_NAME.search(" ".join(_split_words(name))))


def _has_currency_unit(amount_name: str, codes: set[str]) -> bool:
    """Return whether a name gives the unit, as `amount_usd` and `Amount (€)` do."""
    words = _split_words(amount_name)
    units = {code.lower() for code in _COMMON_CODES | codes if code.isalpha()} | _CONVERSION_WORDS
    joined = {name for u in units for word in _AMOUNT_WORDS for name in (word + u, u + word)}
    has_symbol = any(unicodedata.category(character) == "Sc" for character in amount_name)
    return has_symbol or any(word in units or word in joined for word in words)


def _get_qualifiers(name: str) -> set[str]:
    """Return the words that tell one amount or currency column from another, such as billing."""
    return set(_CURRENCY_NAME.sub("", " ".join(_split_words(name))).split()) - _GENERIC_WORDS


def _split_words(name: str) -> list[str]:
    """Return the lower-case words of a name in snake case, camel case or plain text."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower())
