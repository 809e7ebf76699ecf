"""Leakage screening: excludes identifiers, proxies of time and columns that leak the target."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_inference import MAX_CATEGORIES
from fraud_core.data.column_names import format_list, quote_text
from fraud_core.data.column_types import ROW, TIME, ColumnType
from fraud_core.data.split import Split
from fraud_core.data.table import TypedTable
from fraud_core.diagnostics import Diagnostic
from fraud_core.features.encoders.derived_columns import MAX_DATES_TO_PAIR, TEXT_LIKE_TYPES
from fraud_core.features.leakage.account_attributes import TrainingAccounts
from fraud_core.features.leakage.association import has_association
from fraud_core.features.leakage.post_outcome import PostOutcomeDetector
from fraud_core.features.leakage.target_leakage import TargetLeakageDetector, get_target_class
from fraud_core.features.masks import ColumnMask

_EMPTY = "empty or constant in the training rows"
_UNIQUE_ID = "a unique id"
_KEEP_HINT = "If it is known at payment time, add it to `keep`."
_PREFIX_LENGTH = 6  # The issuer of a card number, and the longest prefix that the encoder reads.
_MIN_LENGTH_FOR_PREFIX = 10
_MAX_PREFIX_AUTOCORRELATION = 0.25
_MIN_ROWS = 30  # Fewer values may be distinct or monotonic by chance.
_SAMPLE_ROWS = 5000
_MIN_UNIQUE_FRACTION = 0.98  # Below 1, so that a few repeated rows do not hide an id.
_TIME_PROXY_CORRELATION = 0.995
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|no|nr|num|number|ref|index))$|[a-z](Id|ID|No|Number)$")
_SPAN_NAME = re.compile(r"(?i:(^|[\W_])(age|tenure|since)($|[\W_]))|(Age|Tenure|Since)(?![a-z])")


@dataclass
class ScreeningResult:
    """The candidate columns that models may read, and diagnostics on the excluded ones."""

    inputs: dict[str, ColumnType] = field(default_factory=dict)
    masks: dict[str, ColumnMask] = field(default_factory=dict)  # For inputs usable only in part.
    diagnostics: list[Diagnostic] = field(default_factory=list)
    leaking: list[str] = field(default_factory=list)  # Excluded or masked as target leakage.


def screen_inputs(
    frame: pl.DataFrame, column_types: dict[str, ColumnType], dataset: DatasetConfig, split: Split
) -> ScreeningResult:
    """Screen the candidate columns `column_types` for leakage. Only training rows are read.

    The amount and the columns in `keep` are never masked, or excluded unless they are constant.
    """
    screener = _ColumnScreener(frame, column_types, dataset, split)
    for name, column_type in column_types.items():
        screener.add_column(frame[name].gather(split.train), column_type)
    for cause, names in screener.excluded.items():
        hint = "" if cause == _EMPTY else " The key `keep` brings a column back."
        screener.result.diagnostics.append(
            Diagnostic(f"Left out as {cause}: {format_list(names)}.{hint}")
        )
    return screener.result


class _ColumnScreener:
    """Applies each test to columns that hold the training rows, and collects the result."""

    def __init__(
        self,
        frame: pl.DataFrame,
        column_types: dict[str, ColumnType],
        dataset: DatasetConfig,
        split: Split,
    ) -> None:
        self.result = ScreeningResult()
        self.excluded: dict[str, list[str]] = defaultdict(list)  # Column names by cause.
        self._dataset, self._split = dataset, split
        roles = [name for name in (ROW, TIME, dataset.account) if name and name in frame]
        self._role_columns = frame[roles][split.train]
        date_columns = [
            name for name, column_type in column_types.items() if column_type == ColumnType.DATE
        ][:MAX_DATES_TO_PAIR]
        self._dates = [frame[name].gather(split.train).dt.epoch("us") for name in date_columns]
        self._target_leakage = TargetLeakageDetector(split)
        self._amounts = frame[dataset.amount].gather(split.train) if dataset.amount else None
        is_target, class_name = get_target_class(split)
        self._row_detector = PostOutcomeDetector(
            np.arange(len(is_target)),
            is_target,
            split.groups[split.train],
            class_name,
            TIME in frame,
        )
        self._accounts = TrainingAccounts(split) if dataset.account else None
        if self._accounts:
            rows, has_fraud = self._accounts.first_rows, self._accounts.has_fraud
            self._account_detector = PostOutcomeDetector(
                rows, has_fraud, rows, "fraud accounts", False
            )

    def add_column(self, column: pl.Series, column_type: ColumnType) -> None:
        """Add the column to `result.inputs`, or record why it is excluded."""
        name = column.name
        if column_type == ColumnType.EMPTY or _is_constant(column):
            self.excluded[_EMPTY].append(name)
            return
        if name in self._dataset.keep or name == self._dataset.amount:
            self.result.inputs[name] = column_type
            return

        mask, diagnostics = ColumnMask(), []
        cause = _detect_identifier_or_time_proxy(
            column, column_type, self._role_columns, self._dataset, self._split
        )
        if (
            cause == _UNIQUE_ID
            and column_type == ColumnType.HIGH_CARDINALITY
            and self._has_predictive_prefix(column)
        ):
            mask = ColumnMask(prefix_length=_PREFIX_LENGTH)
            text = (
                f"{quote_text(name)} rarely repeats, so only its first {_PREFIX_LENGTH} characters "
                "are used. The key `keep` brings back the whole value."
            )
            diagnostics.append(Diagnostic(text))
        elif cause:
            self.excluded[cause].append(name)
            return

        reference_times = _get_reference_times(column, self._role_columns, self._dates)
        leak, usable_part = self._find_partial_leak(
            self._row_detector, column, column_type, reference_times, mask
        )
        if not leak and self._accounts:
            # An outcome such as "closed" may be written onto every row of the account.
            result = self._find_partial_leak(self._account_detector, column, column_type, [], mask)
            if result[0] and self._accounts.is_attribute(column):
                leak, usable_part = result
        if leak and usable_part:
            mask = usable_part
            text = (
                f"Part of {quote_text(name)} is hidden because it may give the label away: {leak}."
            )
            diagnostics.append(
                Diagnostic(f"{text} Its other values are used. {_KEEP_HINT}", is_warning=True)
            )
            self.result.leaking.append(name)
            leak = None
        column = mask.apply(column)
        if leak := leak or self._target_leakage.detect_leakage(
            column, column_type, reference_times
        ):
            self.result.leaking.append(name)
            text = f"{quote_text(name)} is left out because it gives the label away: {leak}."
            self.result.diagnostics.append(Diagnostic(f"{text} {_KEEP_HINT}", is_warning=True))
        elif self._accounts and self._accounts.is_memorizable(column, column_type):
            count = self._accounts.fraud_account_count
            cause = f"constant within an account, and only identifying the {count:,} fraud accounts"
            self.excluded[cause].append(name)
        else:
            self.result.inputs[name] = column_type
            self.result.diagnostics += diagnostics
            if mask != ColumnMask():
                self.result.masks[name] = mask

    def _find_partial_leak(
        self,
        detector: PostOutcomeDetector,
        column: pl.Series,
        column_type: ColumnType,
        reference_times: list[pl.Series],
        mask: ColumnMask,
    ) -> tuple[str | None, ColumnMask | None]:
        """Return a description of the leak, and `mask` extended to hide it.

        The mask is None if there is no leak, or if the rest of the column predicts nothing.
        """
        indices, is_fraud = detector.indices, detector.is_fraud
        values = mask.apply(column.gather(indices))
        if mask.prefix_length:
            column_type = (
                ColumnType.CATEGORY if values.n_unique() <= MAX_CATEGORIES else ColumnType.TEXT
            )
        reference_times = [times.gather(indices) for times in reference_times]
        amounts = None if self._amounts is None else self._amounts.gather(indices)
        if not (finding := detector.detect_leakage(values, column_type, reference_times, amounts)):
            return None, None
        if finding.is_suspect is None:
            return finding.description, None
        is_other = ~finding.is_suspect
        is_usable = is_other & values.is_not_null().to_numpy()
        if not (is_usable & is_fraud).any() or not (is_usable & ~is_fraud).any():
            return finding.description, None
        # `has_association` does not read words, so free text is assumed to be predictive.
        is_free_text = (
            column_type in TEXT_LIKE_TYPES and values.filter(is_usable).n_unique() > MAX_CATEGORIES
        )
        if not (
            is_free_text
            or has_association(values.filter(is_other), column_type, is_fraud[is_other])
        ):
            return finding.description, None
        fitted = ColumnMask.fit(values, column_type, is_fraud, finding.is_suspect)
        fitted = fitted.model_copy(update={"prefix_length": mask.prefix_length})
        return finding.description, None if _is_constant(fitted.apply(values)) else fitted

    def _has_predictive_prefix(self, codes: pl.Series) -> bool:
        """Return whether unique codes begin with something like an issuer, not a serial number."""
        sample = codes.gather(self._row_detector.indices)
        if np.median(sample.str.len_chars().drop_nulls().to_numpy()) < _MIN_LENGTH_FOR_PREFIX:
            return False
        prefixes = codes.str.slice(0, _PREFIX_LENGTH)
        if TIME not in self._role_columns:
            prefixes = prefixes.gather(self._role_columns[ROW].arg_sort())
        # Neighboring rows share the prefix of a serial number or a timestamp.
        change_count = prefixes.ne_missing(prefixes.shift()).sum()
        shuffled_change_count = int(prefixes.ne_missing(prefixes.shuffle(seed=0)).sum())
        if change_count <= (1 - _MAX_PREFIX_AUTOCORRELATION) * shuffled_change_count:
            return False
        is_filled = sample.is_not_null().to_numpy()
        sample = sample.filter(is_filled).str.slice(0, _PREFIX_LENGTH)
        return has_association(
            sample, ColumnType.HIGH_CARDINALITY, self._row_detector.is_fraud[is_filled]
        )


def get_content_columns(table: TypedTable) -> list[str]:
    """Return the columns in which rows must be equal to be repeats. A copy may have a new id."""
    if table.dataset.account:
        return []  # Accounts group the rows instead.
    return [
        name
        for name, column_type in table.candidate_columns.items()
        if not _is_unique_id(table.frame[name], column_type)
    ]


def _is_unique_id(column: pl.Series, column_type: ColumnType) -> bool:
    """Return whether `column` is a row identifier. No label is read."""
    if column.count() < _MIN_ROWS:
        return False
    if column_type == ColumnType.NUMBER:
        return _is_integer_valued(column) and _is_serial(column)
    return column_type == ColumnType.HIGH_CARDINALITY and _is_unique(column)


def _get_reference_times(
    column: pl.Series, role_columns: pl.DataFrame, dates: list[pl.Series]
) -> list[pl.Series]:
    """Return TIME, or else the `dates` that precede `column`: the later date is the outcome."""
    if column.dtype != pl.Datetime:
        return []
    if TIME in role_columns.columns:
        return [role_columns[TIME]]
    epochs = column.dt.epoch("us")
    return [other for other in dates if (epochs > other).sum() > (epochs < other).sum()]


def _is_constant(column: pl.Series) -> bool:
    if nulls := column.null_count():
        return nulls == len(column)
    return column.min() == column.max()


def _detect_identifier_or_time_proxy(
    column: pl.Series,
    column_type: ColumnType,
    role_columns: pl.DataFrame,
    dataset: DatasetConfig,
    split: Split,
) -> str | None:
    """Return the cause for excluding `column` as a row number, an id or a proxy of TIME."""
    if column.count() < _MIN_ROWS:
        return None
    if (
        column_type == ColumnType.NUMBER
        and _is_integer_valued(column)
        and _is_row_number(column, role_columns, dataset.account)
    ):
        return "a row number"
    if _is_unique_id(column, column_type):
        return _UNIQUE_ID
    if TIME in role_columns.columns and _is_time_proxy(
        column, column_type, role_columns[TIME], split
    ):
        return "a proxy for the time"
    return None


def _sample_values(column: pl.Series) -> pl.Series:
    return column.gather_every(max(1, len(column) // _SAMPLE_ROWS))


def _is_unique(column: pl.Series) -> bool:
    return all(
        values.drop_nulls().n_unique() >= _MIN_UNIQUE_FRACTION * values.count()
        for values in (_sample_values(column), column)
    )


def _is_integer_valued(column: pl.Series) -> bool:
    """Return whether `column` holds only integers, at least `_MIN_ROWS` of them distinct."""
    sample = _sample_values(column).drop_nulls()
    return sample.n_unique() >= _MIN_ROWS and bool((sample == sample.floor()).all())


def _is_row_number(column: pl.Series, role_columns: pl.DataFrame, account: str | None) -> bool:
    """Return whether `column` increments with each source row. It may restart in each file."""
    offsets = _sample_values(column) - _sample_values(role_columns[ROW])
    if offsets.n_unique() > len(offsets) / 2 or column.has_nulls():
        return False
    in_source_order = role_columns.with_columns(offset=column - role_columns[ROW]).sort(ROW)
    restarts = (in_source_order["offset"].diff() != 0).fill_null(False)
    if account and restarts.any():
        new_account = in_source_order[account].ne_missing(in_source_order[account].shift())
        if new_account.filter(restarts).all() and restarts.sum() >= new_account.sum() / 2:
            return False  # It counts each account's payments, in a file sorted by account.
    return restarts.sum() <= 0.05 * len(column)


def _is_serial(column: pl.Series) -> bool:
    """Return whether the integers are unique by construction, not by having a wide range."""
    if not _is_unique(column):
        return False
    values = np.unique(column.drop_nulls().to_numpy())
    # Measurements that lie this densely would repeat: about once for each gap of 1, and half again.
    expected_repeats = np.count_nonzero(np.diff(values) == 1) / 2
    repeats = column.count() - len(values)
    return bool(expected_repeats >= 10 + 4 * repeats or _ID_NAME.search(column.name))


def _is_time_proxy(
    column: pl.Series, column_type: ColumnType, time: pl.Series, split: Split
) -> bool:
    if column_type == ColumnType.DATE:
        # Any other gap to the row's time, such as that since signing up, is worth keeping.
        dates = column.dt.epoch("us")
        gaps = (time - dates).drop_nulls()
        is_day = (dates % MICROSECONDS["d"] == 0).all() and gaps.is_between(
            0, MICROSECONDS["d"]
        ).all()
        return not column.has_nulls() and (gaps.n_unique() == 1 or is_day)
    if column_type in (ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY):
        return _is_period_label(_sample_values(column), _sample_values(time)) and _is_period_label(
            column, time
        )
    # If TIME is relative to each account's opening, the account's age equals it and is valid.
    if column_type != ColumnType.NUMBER or (
        split.strategy != "time" and _SPAN_NAME.search(column.name)
    ):
        return False
    pairs = pl.DataFrame(
        {"value": _sample_values(column), "time": _sample_values(time)}
    ).drop_nulls()
    if pairs["value"].n_unique() < 3 or pairs["time"].n_unique() < 3:
        return False
    values, times = pairs["value"].rank(), pairs["time"].rank()
    # A count of days or months has too many ties to correlate, but it is monotonic.
    is_monotonic = pairs.sort("time", "value", descending=[False, True])["value"].is_sorted()
    return is_monotonic or abs(np.corrcoef(values, times)[0, 1]) >= _TIME_PROXY_CORRELATION


def _is_period_label(column: pl.Series, time: pl.Series) -> bool:
    """Return whether each value covers one exclusive time interval, as "2026-01" does."""
    changes = column.ne_missing(column.shift()).slice(1)
    if column.has_nulls() or not 2 <= changes.sum() < column.n_unique():
        return False
    return bool((time.diff().slice(1).filter(changes) > 0).all())
