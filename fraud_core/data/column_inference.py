"""Inferring one column's type and format, independently of labels and row order."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_format import DEFAULT_FORMAT, ColumnFormat, compute_word_digest
from fraud_core.data.column_names import normalize_name, quote_text
from fraud_core.data.column_types import ColumnType
from fraud_core.data.enrichment.computed import is_referenced
from fraud_core.data.labels import infer_label_format
from fraud_core.data.parsing import numbers, text_times, times
from fraud_core.data.parsing.affixes import get_currency_codes
from fraud_core.data.parsing.numeric_times import is_numeric_time_column
from fraud_core.data.parsing.values import (
    BOOLEAN_TOKENS,
    cast_to_text,
    get_exact_limit,
    has_match,
    normalize_missing_values,
    normalize_text,
)
from fraud_core.diagnostics import Diagnostic

MAX_CATEGORIES = 64
_SAMPLE_SIZE = 1_000
_MAX_PLACEHOLDERS = 10
_MIN_IDENTIFIER = 10**11  # Whole numbers of 12 digits and more are cards and accounts, not amounts.
_MAX_IDENTIFIER = 1e40
_UNIT_SUFFIX = r"^\S*[0-9] (\p{L}[\p{L}/]*?)s?$"  # As in 12.5 km.
_AMOUNT_UNIT = r"^[-+(]?(\p{L}+\.?) ?[-+(]?[0-9]|[0-9] (\p{L}+\.?)$"  # As in Bs. 12.
_TYPE_PATTERNS = {
    ColumnType.EMAIL: r"^[^@\s]+@[^@\s]+\.[^@\s]+$",
    ColumnType.IP: (
        r"^(?:[0-9]{1,3}(?:\.[0-9]{1,3}){3}|(?:[0-9a-fA-F]{0,4}:){3,7}[0-9a-fA-F.]*|.*::\w*)$"
    ),
    ColumnType.URL: r"(?i)^(?:[a-z]+://|www\.|[\w.-]+\.[a-z]{2,}(?::[0-9]+)?/"
    r"|[\w.-]+\.(?:com|net|org|info|biz|edu|gov|xyz|top|[a-z]{2})$)",
}
_IDENTIFIER_NAME = re.compile(
    r"(?:(?<!pa)(?<!val)(?<!vo)(?<!\bb)(?<!andro)(?<!liqu)(?<!hybr)id"
    r"|code|zip|mcc|\bbin|cardbin|phone|(?:card|account|acct|cc)(?:no|num|number))$"
)
_TIME_NAME = re.compile(r"time|date|epoch|created|updated|signup|birth|born|dob|(?:ts|dt|edat)$")

_DATE_NAME = re.compile(r"^date|(?<!up)(?<!to)date$|birth|born|^dob$")
_FLAG_FORMAT = ColumnFormat(is_flag=True)


@dataclass(frozen=True)
class ColumnInference:
    """A column's inferred type and format, with the evidence for them."""

    column_type: ColumnType
    column_format: ColumnFormat = DEFAULT_FORMAT
    evidence: dict[str, set[str]] = field(
        default_factory=dict
    )  # By aspect, as in `FormatEvidence`.
    diagnostic: Diagnostic | None = None
    distinct: pl.Series | None = None  # With null, if the inference has computed them.
    parsed: pl.Series | None = None  # Of a text column that is all plain numbers or ISO times.


def has_time_name(name: str) -> bool:
    """Return whether a column's name suggests a time."""
    return bool(
        _TIME_NAME.search(normalize_name(name)) or re.search(r"[_ ][aA][tT]$|[a-z]At$", name)
    )


def is_unused(name: str, dataset: DatasetConfig) -> bool:
    """Return whether a column with no role is no feature, no input of one, and not audited."""
    is_feature = name not in dataset.ignore and (
        dataset.features is None or name in dataset.features
    )
    is_audited = name in dataset.segments or name in dataset.protected
    return not (is_feature or is_audited or is_referenced(name, dataset))


def infer_text_type(text: pl.Series) -> ColumnType:
    """Return the type of a column that is text even if it looks like numbers or dates."""
    distinct = text.unique().drop_nulls()
    if distinct.is_empty():
        return ColumnType.EMPTY
    sample = _sample_distinct(distinct)
    is_patterned = len(distinct) > MAX_CATEGORIES and _match_type_pattern(sample)
    return is_patterned or _infer_free_text(text, sample, len(distinct)).column_type


def infer_column(values: pl.Series, dataset: DatasetConfig) -> ColumnInference:
    name = values.name
    if name == dataset.label:
        label_format, diagnostic = infer_label_format(values, dataset)
        return ColumnInference(ColumnType.NUMBER, label_format, diagnostic=diagnostic)
    if name in (dataset.declined, dataset.train_column):
        return ColumnInference(ColumnType.NUMBER, _FLAG_FORMAT)
    if name == dataset.time:
        return _infer_event_time(values, dataset)
    if name == dataset.amount:
        return _infer_amount(values, dataset)
    if name in (dataset.weight, dataset.baseline_score):
        separators = numbers.find_decimal_separators(values) if values.dtype == pl.String else set()
        column_format = ColumnFormat(is_flag=name == dataset.baseline_score)
        return ColumnInference(ColumnType.NUMBER, column_format, {"decimal": separators})
    if name == dataset.id:
        return ColumnInference(ColumnType.HIGH_CARDINALITY)
    if name in dataset.entities:
        distinct = values.unique()
        matched_type = (
            None
            if values.dtype.is_numeric()
            else _match_type_pattern(normalize_text(_sample_distinct(distinct)))
        )
        return ColumnInference(matched_type or ColumnType.HIGH_CARDINALITY, distinct=distinct)
    if values.null_count() == len(values):
        return ColumnInference(ColumnType.EMPTY)
    if values.dtype == pl.String and is_unused(name, dataset):
        return ColumnInference(ColumnType.TEXT)  # Text cannot raise a parse error.
    if values.dtype in (pl.Date, pl.Datetime):
        is_time_of_day = _is_time_of_day_column(values.head(16)) and _is_time_of_day_column(
            values.unique()
        )
        return (
            ColumnInference(ColumnType.NUMBER, ColumnFormat(is_time_of_day=True))
            if is_time_of_day
            else ColumnInference(ColumnType.DATE)
        )
    if values.dtype == pl.Duration:
        return ColumnInference(ColumnType.NUMBER, ColumnFormat(is_duration=True))
    if values.dtype.is_numeric() or values.dtype == pl.Boolean:
        return _infer_numbers(numbers.to_numbers(values)[0], values, dataset)
    return _infer_text(values if values.dtype == pl.String else normalize_text(values), dataset)


def _infer_event_time(values: pl.Series, dataset: DatasetConfig) -> ColumnInference:
    if values.dtype == pl.String and not dataset.time_format:
        parsed = text_times.parse_uniform_times(values, dataset.time_zone)
        if parsed.null_count() == values.null_count():
            return ColumnInference(ColumnType.DATE, parsed=parsed)
    times.validate_time_layout(values, dataset)
    evidence = {"date_order": times.find_time_orders(values, dataset.time_format)}
    if dataset.time_unit and values.dtype == pl.String:
        evidence["decimal"] = numbers.find_decimal_separators(values)
    is_serial_date = dataset.time_unit == "d" and times.has_serial_dates(values)
    return ColumnInference(ColumnType.DATE, ColumnFormat(is_serial_date=is_serial_date), evidence)


def _infer_amount(values: pl.Series, dataset: DatasetConfig) -> ColumnInference:
    column_format, evidence, parsed = DEFAULT_FORMAT, {}, None
    is_text = values.dtype == pl.String
    if is_text and (cast := values.cast(pl.Float64, strict=False)).count() == values.count():
        evidence, parsed = _find_plain_evidence(values, cast), cast
        values = parsed
    elif is_text:
        symbols = set() if dataset.currency else numbers.find_affixes(values, "currency")
        codes = [set(get_currency_codes(symbol)) for symbol in symbols]
        column_format = ColumnFormat(
            unit=None if symbols else _find_amount_unit(values),
            currencies=tuple(sorted(set.intersection(*codes))) if codes else (),
            negative_marker=_find_negative_marker(values),
        )
        separators = numbers.find_decimal_separators(values, column_format.unit)
        evidence = {"decimal": separators, "currency": symbols}
    if column_format.negative_marker is None:
        # In a later file, DR is a payment, and so has the sign that most payments have here.
        text = None if values.dtype.is_numeric() else cast_to_text(values)
        is_negative = values < 0 if text is None else text.str.contains(r"^\W?[-(]|-$")
        is_mostly_negative = 2 * is_negative.sum() > values.count()
        column_format = column_format.replace(negative_marker="DR" if is_mostly_negative else "CR")
    return ColumnInference(ColumnType.NUMBER, column_format, evidence, parsed=parsed)


def _find_amount_unit(text: pl.Series) -> str | None:
    """Return a word that is no known currency, and precedes or follows every amount."""
    if not has_match(text, r"[^\x00-@]"):
        return None
    shapes = normalize_missing_values(text.str.replace_all("[0-9]+", "0").unique()).drop_nulls()
    units = shapes.str.extract(_AMOUNT_UNIT, 1).fill_null(shapes.str.extract(_AMOUNT_UNIT, 2))
    is_unit = units.n_unique() == 1 and not units.has_nulls()
    return units[0] if is_unit and not numbers.is_numeric_text(shapes).any() else None


def _find_negative_marker(text: pl.Series) -> Literal["DR", "CR"] | None:
    """Return the marker that means minus: CR, unless only debits are marked."""
    if not (markers := numbers.find_affixes(text, "marker")):
        return None
    is_unmarked = text.str.contains("[1-9]") & ~text.str.contains("(?i)D[RB]")
    return "DR" if markers == {"DR"} and is_unmarked.any() else "CR"


def _infer_text(text: pl.Series, dataset: DatasetConfig) -> ColumnInference:
    # Most columns of a CSV file are plain numbers, and need no search for distinct values.
    as_floats = text.cast(pl.Float64, strict=False)
    if as_floats.null_count() == text.null_count():
        inference = _infer_numbers(numbers.to_numbers(as_floats)[0], text, dataset)
        if inference.column_type != ColumnType.NUMBER:
            return inference
        return replace(inference, evidence=_find_plain_evidence(text, as_floats), parsed=as_floats)
    distinct = text.unique()
    stripped = distinct.drop_nulls().str.strip_chars().unique()
    inference = _infer_distinct_text(text, stripped, dataset)
    return replace(inference, distinct=distinct)


def _find_plain_evidence(text: pl.Series, parsed: pl.Series) -> dict[str, set[str]]:
    is_proven = (parsed != parsed.round()).any() and numbers.has_decimal_point(text)
    return {"decimal": {"."}} if is_proven else {}


def _infer_distinct_text(
    text: pl.Series, distinct: pl.Series, dataset: DatasetConfig
) -> ColumnInference:
    sample_with_nulls = _sample_distinct(distinct)
    sample = sample_with_nulls.filter(normalize_missing_values(sample_with_nulls).is_not_null())
    if sample.is_empty():
        return ColumnInference(
            ColumnType.CATEGORY if normalize_text(sample_with_nulls).count() else ColumnType.EMPTY
        )
    if normalize_text(sample).str.to_lowercase().is_in(list(BOOLEAN_TOKENS)).all():
        return ColumnInference(ColumnType.NUMBER, _FLAG_FORMAT)
    if (matched_type := _match_type_pattern(sample)) and (
        matched_type != ColumnType.URL or len(distinct) > MAX_CATEGORIES
    ):
        return ColumnInference(matched_type)
    if _is_time_of_day_column(sample) and _is_time_of_day_column(distinct):
        return ColumnInference(ColumnType.NUMBER, ColumnFormat(is_time_of_day=True))
    if has_match(sample, " days?,? .*:") and (
        normalize_missing_values(distinct).str.contains(numbers.DURATION_PATTERN).all()
    ):
        return ColumnInference(ColumnType.NUMBER, ColumnFormat(is_duration=True))

    free_text = _infer_free_text(text, sample, len(distinct))
    if 2 * numbers.is_numeric_text(sample).sum() > len(sample):
        if inference := _infer_formatted_numbers(text, distinct, dataset):
            return inference
        if 2 * sample.str.contains(r"[0-9][.,][0-9]{1,2}\b").sum() > len(sample) > MAX_CATEGORIES:
            cause = "too many of its values are text: correct those to use it as a number"
            diagnostic = Diagnostic(
                f"Column {quote_text(text.name)} is read as categorical, since {cause}."
            )
            return replace(free_text, diagnostic=diagnostic)
        return free_text
    if 2 * _is_date_text(sample, dataset).sum() > len(sample):
        return _infer_dates(text, distinct, dataset) or free_text
    return _infer_quantities(sample, distinct) or free_text


def _infer_numbers(parsed: pl.Series, values: pl.Series, dataset: DatasetConfig) -> ColumnInference:
    """Distinguish quantities from identifiers and times that are written with digits."""
    array = parsed.drop_nulls().to_numpy()
    if not len(array):
        return ColumnInference(
            ColumnType.NUMBER if normalize_text(values).count() else ColumnType.EMPTY
        )
    low, high = array.min(), array.max()
    is_named_date = bool(_DATE_NAME.search(normalize_name(values.name)))
    if has_time_name(values.name) and is_numeric_time_column(parsed, dataset, is_named_date):
        return ColumnInference(ColumnType.DATE)
    # A float that has lost digits cannot be a code.
    if (array != array.round()).any() or (
        values.dtype.is_float() and high >= get_exact_limit(values)
    ):
        return ColumnInference(ColumnType.NUMBER)
    if low >= 0 and high <= 1:
        return ColumnInference(ColumnType.NUMBER, _FLAG_FORMAT)
    is_long = low >= 0 and high < _MAX_IDENTIFIER and (array >= _MIN_IDENTIFIER).mean() > 0.5
    is_padded = values.dtype == pl.String and high > 99 and has_match(values, r"^\s*0[0-9]+$")
    if is_long or is_padded or _IDENTIFIER_NAME.search(normalize_name(values.name)):
        distinct = values.unique()
        column_type = (
            ColumnType.CATEGORY if len(distinct) <= MAX_CATEGORIES else ColumnType.HIGH_CARDINALITY
        )
        return ColumnInference(column_type, distinct=distinct)
    return ColumnInference(ColumnType.NUMBER)


def _infer_formatted_numbers(
    text: pl.Series, distinct: pl.Series, dataset: DatasetConfig
) -> ColumnInference | None:
    distinct = distinct.filter(normalize_missing_values(distinct).is_not_null())
    is_number = numbers.is_numeric_text(distinct)
    words, formatted = distinct.filter(~is_number), distinct.filter(is_number)
    if not _is_placeholder_set(words, len(distinct)):
        return None
    separators = numbers.find_decimal_separators(formatted)
    column_format = ColumnFormat(negative_marker=_find_negative_marker(formatted))
    trial_format = column_format.replace(decimal=dataset.decimal or min(separators, default="."))
    trial = _infer_numbers(numbers.to_numbers(formatted, trial_format)[0], formatted, dataset)
    if trial.column_type not in (ColumnType.NUMBER, ColumnType.DATE):
        return None
    digests, diagnostic = _describe_placeholders(text, words, "a number")
    column_format = column_format.replace(is_flag=trial.column_format.is_flag, placeholders=digests)
    return ColumnInference(trial.column_type, column_format, {"decimal": separators}, diagnostic)


def _infer_quantities(sample: pl.Series, distinct: pl.Series) -> ColumnInference | None:
    """Find many numbers that all have the same unit beside them."""
    units = sample.str.extract(_UNIT_SUFFIX).unique()
    if len(sample) <= 2 * _MAX_PLACEHOLDERS or len(units) > 1 or units.has_nulls():
        return None
    quantities = distinct.filter(normalize_missing_values(distinct).is_not_null())
    if not numbers.is_numeric_text(quantities, units[0]).all():
        return None
    separators = numbers.find_decimal_separators(quantities, units[0])
    return ColumnInference(ColumnType.NUMBER, ColumnFormat(unit=units[0]), {"decimal": separators})


def _infer_dates(
    text: pl.Series, distinct: pl.Series, dataset: DatasetConfig
) -> ColumnInference | None:
    if not text_times.parse_uniform_times(distinct, "UTC").has_nulls():
        return ColumnInference(ColumnType.DATE)
    dates = distinct.filter(
        normalize_missing_values(distinct).is_not_null() & ~times.is_placeholder_text(distinct)
    )
    words = dates.filter(~_is_date_text(dates, dataset))
    is_version = dates.str.contains(r"^[0-9]+\.[0-9]+\.[0-9]{1,2}$") & (dates.str.len_bytes() < 8)
    if is_version.any() or not _is_placeholder_set(words, len(dates)):
        return None
    digests, diagnostic = _describe_placeholders(text, words, "a date")
    evidence = {"date_order": text_times.find_date_orders(dates)}
    return ColumnInference(
        ColumnType.DATE, ColumnFormat(placeholders=digests), evidence, diagnostic
    )


def _is_date_text(text: pl.Series, dataset: DatasetConfig) -> pl.Series:
    is_date = text_times.is_time_text(text)
    if dataset.time_format:
        is_date |= times.parse_with_format(text, dataset.time_format, "UTC").is_not_null()
    return is_date


def _is_time_of_day_column(values: pl.Series) -> bool:
    return text_times.parse_hours_of_day(values).count() == normalize_missing_values(values).count()


def _is_placeholder_set(words: pl.Series, value_count: int) -> bool:
    """A few words among many numbers or dates mean "missing"; "5+" beside 1 to 4 does not."""
    return words.is_empty() or (len(words) <= _MAX_PLACEHOLDERS and value_count > 20 * len(words))


def _describe_placeholders(
    text: pl.Series, words: pl.Series, expected: str
) -> tuple[tuple[str, ...], Diagnostic | None]:
    """Return the digests of `words`, and a note that locates them."""
    if words.is_empty():
        return (), None
    indices = text.str.strip_chars().is_in(words.implode()).arg_true()
    diagnostic = Diagnostic(
        f"Column {quote_text(text.name)} has text where {expected} belongs in {len(indices):,} of "
        f"its rows, first in row {indices[0] + 1:,}: those values are read as missing."
    )
    return tuple(sorted(set(map(compute_word_digest, words)))), diagnostic


def _infer_free_text(values: pl.Series, sample: pl.Series, distinct_count: int) -> ColumnInference:
    word_count = sample.str.count_matches(r"\S*\p{L}\S*").to_numpy().mean()
    # Chinese, Japanese and Thai have no spaces between words.
    character_counts = sample.str.count_matches(
        r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
    ).to_numpy()
    word_count += character_counts.mean() / 2
    if distinct_count <= MAX_CATEGORIES and (
        word_count < 4 or 2 * distinct_count <= values.count()
    ):
        return ColumnInference(ColumnType.CATEGORY)
    # Short phrases are text when they seldom repeat (job titles), and codes when they do (shops).
    is_text = word_count >= 4 or (word_count >= 2.5 and 5 * distinct_count > values.count())
    return ColumnInference(ColumnType.TEXT if is_text else ColumnType.HIGH_CARDINALITY)


def _match_type_pattern(sample: pl.Series) -> ColumnType | None:
    for column_type, pattern in _TYPE_PATTERNS.items():
        if sample.str.contains(pattern).sum() > 0.7 * sample.count():
            return column_type
    return None


def _sample_distinct(distinct: pl.Series) -> pl.Series:
    """Return a sample picked by hash, so that the order of rows does not matter."""
    distinct = cast_to_text(distinct.drop_nulls())
    picked = pl.first().bottom_k_by(pl.first().hash(), _SAMPLE_SIZE).str.strip_chars()
    return distinct.to_frame().select(picked).to_series()
