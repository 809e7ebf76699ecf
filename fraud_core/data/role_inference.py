"""Guessing the roles of columns that the user did not name. Guesses are only suggested."""

import re

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import join_time_columns
from fraud_core.data.column_format import DEFAULT_FORMAT
from fraud_core.data.column_names import normalize_name, quote_text
from fraud_core.data.column_types import ColumnType
from fraud_core.data.labels import is_fraud_word
from fraud_core.data.parsing.identifiers import to_text
from fraud_core.data.parsing.values import (
    BOOLEAN_TOKENS,
    map_tokens,
    normalize_missing_values,
    normalize_text,
)
from fraud_core.data.schema import Schema
from fraud_core.diagnostics import Diagnostic

_LABEL_NAMES = (
    r"^(is)?(fraud|chargeback)(ulent)?$",
    r"^(?!.*flagged).*(fraud|chargeback)",
    r"^(label|class|target|y)$",
    r"label|spam|scam|abuse|default|cbk",
)
_NOT_THE_EVENT = (
    r"birth|born|dob|expir|signup|regist|open|since|join|report|chargeback|last|first|prev"
)
_EVENT_TIME = r"trans|txn|^tx|purchase|order|event|payment|claim|^(date|time|datetime|timestamp)$"
_COUNTER_TIME = r"^(time|timestamp|ts|step|transactiondt|(tx|txn|trans\w*|event)time\w*)$"
_KEY_SUFFIX = r"(id|no|num|number|key|hash|token|ref|name|uuid|code)?$"
_ACCOUNT_NAMES = (
    rf"(account|acct|customer|cust|user|client|member|card|^cc|^pan|payer|sender|buyer){_KEY_SUFFIX}",
    r"^nameorig$|email(address)?$",
    rf"device{_KEY_SUFFIX}",
)
_COUNTERPARTY_NAMES = (
    rf"(terminal|merchant|payee|receiver|recipient|seller){_KEY_SUFFIX}|^namedest$"
)
_AMOUNT_NAMES = (
    r"^(amount|amt)$",
    r"(amount|amt)$|(purchase|order)(value|total)$",
    r"^amount",
    r"^gross$",
)
_CONVERTED_AMOUNT_NAME = (
    r"^((amount|amt)(in)?(usd|eur|gbp|base|converted)|(usd|eur|gbp|base|converted)(amount|amt))$"
)
_INCUMBENT_SCORE_NAME = (
    r"^((incumbent|baseline|legacy|existing|current|old|production|champion|vendor)\w*"
    r"|fraud|risk|model|rules?)score$"
)
_NOT_THE_LABEL = r"^(is)?train|^(is)?test|declin|approv|status"
_MAX_FRAUD_RATE = 0.25
_MIN_ENTITY_COUNT = 20


def guess_label(raw: pl.DataFrame) -> str | None:
    """Return a column of two values whose name, rarer value or index marks it as the label."""
    pairs = [values.name for values in raw if _has_two_values(values)]
    candidates = [name for pattern in _LABEL_NAMES for name in _match_names(pattern, pairs)]
    candidates += [n for n in pairs if is_fraud_word((guess_positive(raw[n]) or "").casefold())]
    if pairs == raw.columns[-1:] and not _match_names(_NOT_THE_LABEL, pairs):
        # The only flag of a table, in its last column and seldom true.
        booleans = map_tokens(
            normalize_missing_values(raw[pairs[0]]).str.to_lowercase(), BOOLEAN_TOKENS
        )
        candidates += pairs * (0 < booleans.sum() <= _MAX_FRAUD_RATE * booleans.count())
    return next(iter(candidates), None)


def guess_positive(labels: pl.Series) -> str | None:
    """Return a label's one fraud term, or else its rarer value, unless it needs no `positive`."""
    text = to_text(labels, DEFAULT_FORMAT, is_entity=True).drop_nulls()
    values = text.alias("value").value_counts().sort("count", "value")["value"].to_list()
    if len(values) > 2 or {value.casefold() for value in values} <= set(BOOLEAN_TOKENS):
        return None
    frauds = [value for value in values if is_fraud_word(value.casefold())]
    return frauds[0] if len(frauds) == 1 else values[0] if len(values) == 2 else None


def guess_time(frame: pl.DataFrame, schema: Schema) -> str | None:
    """Return the column that looks most like the time of the event, as dates or as a counter."""
    dates = [
        name for name, column_type in schema.column_types.items() if column_type == ColumnType.DATE
    ]
    dates = [name for name in dates if not re.search(_NOT_THE_EVENT, normalize_name(name))]
    numbers = [
        name
        for name, column_type in schema.column_types.items()
        if column_type == ColumnType.NUMBER
    ]
    for name in (*_match_names(_EVENT_TIME, dates), *dates, *_match_names(_COUNTER_TIME, numbers)):
        is_hour_of_day = name in numbers and not (frame[name] > 24).any()
        if not frame[name].has_nulls() and frame[name].n_unique() > 2 and not is_hour_of_day:
            return name
    return None


def guess_time_columns(frame: pl.DataFrame, schema: Schema, date: str) -> list[str]:
    """Return `date`, followed by its time of day and time zone if they have their own columns."""
    times_of_day = [
        name
        for name, column_type in schema.column_types.items()
        if not frame[name].has_nulls()
        and (
            schema.get_format(name).is_time_of_day
            or (column_type != ColumnType.DATE and _is_hhmmss(frame[name]))
        )
    ]
    # Midnight in the dataset's zone is one or two times of day in UTC.
    if not times_of_day or frame[date].dt.time().n_unique() > 2:
        return [date]
    stem = re.sub("date|dt$|day|datum", "", normalize_name(date))
    matching = [
        name
        for name in times_of_day
        if re.sub("time|tm$|uhrzeit|zeit", "", normalize_name(name)) == stem
    ]
    others = [name for name in times_of_day if not re.search(_NOT_THE_EVENT, normalize_name(name))]
    if not matching and len(others) != 1:
        return [date]
    zones = _match_names(
        r"timezone$|^tz$|utcoffset$",
        schema.get_columns(ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY),
    )
    zones = [
        name
        for name in zones
        if re.sub("timezone|tz|utcoffset", "", normalize_name(name)) in ("", stem)
    ]
    return [date, (matching or others)[0], *zones[:1]]


def guess_entities(frame: pl.DataFrame, schema: Schema) -> list[str]:
    """Return repeating columns that look like accounts, IP addresses and merchants, in order."""
    accounts = _find_repeating_columns(frame, schema, _ACCOUNT_NAMES)
    addresses = _find_repeating_columns(
        frame, schema.select(schema.get_columns(ColumnType.IP)), ("",)
    )
    counterparties = _find_repeating_columns(frame, schema, (_COUNTERPARTY_NAMES,))
    return list(dict.fromkeys([*accounts, *addresses, *counterparties]))


def _find_repeating_columns(
    frame: pl.DataFrame, schema: Schema, patterns: tuple[str, ...]
) -> list[str]:
    found = []
    for name in (
        name for pattern in patterns for name in _match_names(pattern, list(schema.column_types))
    ):
        values = frame[name].drop_nulls()
        if schema.column_types[name] == ColumnType.NUMBER:
            # A bare "customers" may be a count; only a key's ending makes numbers an account.
            is_key = re.search(
                r"(id|no|num|number|key|account|customer|user|card)$", normalize_name(name)
            )
            if not is_key or (values != values.round()).any():
                continue
        if name not in found and _MIN_ENTITY_COUNT <= values.n_unique() <= 0.98 * len(values):
            found.append(name)
    return found


def guess_id(frame: pl.DataFrame, schema: Schema) -> str | None:
    """Return a column that is named like an id and never repeats."""
    candidates = _match_names(r"(id|no|num|number|key|ref|reference)$", list(schema.column_types))
    return next((name for name in candidates if frame[name].n_unique() == len(frame)), None)


def guess_amount(schema: Schema) -> str | None:
    """Return a numeric column that is named like an amount, preferring a converted one."""
    numbers = schema.get_columns(ColumnType.NUMBER)
    patterns = (_CONVERTED_AMOUNT_NAME, *_AMOUNT_NAMES)
    return next((name for pattern in patterns for name in _match_names(pattern, numbers)), None)


def guess_declined(frame: pl.DataFrame, schema: Schema) -> str | None:
    """Return a column of `approved` and `declined`, or a flag that is named declined."""
    for name in schema.get_columns(ColumnType.CATEGORY):
        if set(frame[name].unique().drop_nulls().str.to_lowercase()) == {"approved", "declined"}:
            return name
    return next(iter(_match_names(r"^(is|was)?declined$", schema.boolean_columns)), None)


def guess_baseline_score(schema: Schema) -> str | None:
    """Return a numeric column that is named like the score of the incumbent system."""
    return next(
        iter(_match_names(_INCUMBENT_SCORE_NAME, schema.get_columns(ColumnType.NUMBER))), None
    )


def detect_unnamed_roles(
    frame: pl.DataFrame, schema: Schema, dataset: DatasetConfig
) -> Diagnostic | None:
    """Warn of an obvious time or account column that the dataset does not name."""
    if dataset.train_column:
        return None
    unnamed = schema.select(set(schema.column_types) - {dataset.id, dataset.label, *dataset.ignore})
    found, options = [], []
    if not dataset.time and (time := guess_time(frame, unnamed)):
        found.append(f"{quote_text(time)} looks like the time")
        is_date = schema.column_types[time] == ColumnType.DATE
        columns = guess_time_columns(frame, unnamed, time) if is_date else [time]
        options.append(f"--time {quote_text(join_time_columns(columns))}")
        if not is_date:
            options.append("--time-unit")
    if not dataset.entities and (
        entities := _find_repeating_columns(frame, unnamed, _ACCOUNT_NAMES)
    ):
        found.append(f"{quote_text(entities[0])} looks like an account")
        options.append(f"--entities {quote_text(entities[0])}")
    if not found:
        return None
    return Diagnostic(
        f"This result is likely optimistic: {' and '.join(found)}, so training rows leak "
        f"information about test rows. Add {' and '.join(options)}.",
        is_warning=True,
    )


def detect_unnamed_time_of_day(
    frame: pl.DataFrame, schema: Schema, dataset: DatasetConfig
) -> Diagnostic | None:
    """Warn if `time` names a date alone, while another column holds its time of day."""
    if not dataset.time or schema.time_columns:
        return None
    columns = guess_time_columns(frame, schema, dataset.time)
    if len(columns) == 1:
        return None
    return Diagnostic(
        f"{quote_text(dataset.time)} is a date with no time of day, so history cannot see earlier "
        f"rows of the same day. Use --time {quote_text(join_time_columns(columns))}.",
        is_warning=True,
    )


def _is_hhmmss(values: pl.Series) -> bool:
    if not re.search("(time|tm|zeit|zet)$", normalize_name(values.name)):
        return False
    text = normalize_text(values.unique())
    is_time_of_day = text.str.zfill(6).str.contains("^([01][0-9]|2[0-3])([0-5][0-9]){2}$")
    return is_time_of_day.all() and (text.str.len_bytes() == 6).any()


def _has_two_values(values: pl.Series) -> bool:
    if values.dtype.is_nested() or values.head(1000).n_unique() > 10:
        return False
    return normalize_missing_values(values.unique()).drop_nulls().str.to_lowercase().n_unique() == 2


def _match_names(pattern: str, columns: list[str]) -> list[str]:
    return [name for name in columns if re.search(pattern, normalize_name(name))]
