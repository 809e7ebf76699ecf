"""Tests that attribute an anomalous day to an attack rather than to a broken feed.

An attack adds rows, and the ordinary traffic is still there beside them. A broken feed corrupts
the ordinary traffic. The daily checks compare rates and means, which both can move, so they call
these tests before they report an issue.
"""

import math
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from statistics import median

import numpy as np
import polars as pl
from scipy import special

from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_types import LABEL, TIME
from fraud_core.data.currency import normalize_currencies
from fraud_core.nightly.daily_statistics import DAY, DailyStatistics
from fraud_core.nightly.drift import Histogram

MIN_ORDINARY_FRACTION = 0.5  # Of the expected rows; with fewer, ordinary traffic is missing.
MIN_NON_FRAUD_FRACTION = 0.2  # The same, where labels confirm that the other rows are an attack.
MIN_NON_FRAUD_ROWS = 20
MIN_DISTANCE = 0.2  # Total variation distance at which frauds differ from the day's other rows.
SIGNIFICANCE = 1e-3
SAMPLE_ROWS_PER_DAY = 500
WAVE_FACTOR = 3
MIN_WAVE_FRAUDS = 20
WAVE_REFERENCE_DAYS = 56
MAX_WAVE_RATIO = 0.25  # Of the waves' training frauds to all other training frauds.
MIN_FRAUDS_PER_WAVE = 300  # A wave day keeps this many regardless, so its pattern is learned.


class TrafficAnalyzer:
    """Compares the rows of one day with the traffic of the reference days.

    `frame` has DAY, LABEL and `columns`; `currency` names its currency column, if it has one.
    """

    def __init__(
        self,
        frame: pl.DataFrame,
        reference_days: Sequence[DailyStatistics],
        columns: Sequence[str],
        currency: str | None = None,
    ) -> None:
        self._frame, self._reference_days = frame, reference_days
        self._columns, self._currency = columns, currency
        self._selected: tuple[date, pl.DataFrame] | None = None

    def has_ordinary_count(
        self, day: DailyStatistics, baseline: DailyStatistics, count: int, fraction: float
    ) -> bool:
        """Return whether `day` has extra rows, and `count` is what its ordinary rows would give.

        `count` is the number of rows with some property, which `fraction` of ordinary rows have.
        """
        expected_rows = self._estimate_row_count(day, baseline)
        return _is_additive(count, fraction, day.row_count, expected_rows)

    def has_ordinary_magnitudes(
        self,
        day: DailyStatistics,
        baseline: DailyStatistics,
        column: str,
        currency: str | None = None,
    ) -> bool:
        """Return whether only extra rows, or only frauds, shifted the magnitude of `column`."""
        expected = baseline.columns[column] if currency is None else baseline.amounts[currency]
        rows = self._get_rows(day.day)
        if self._currency and currency is not None:
            rows = rows.filter(normalize_currencies(rows[self._currency]).fill_null("") == currency)
        rows = rows.filter(rows[column] != 0)
        offsets = np.log(rows[column].abs().to_numpy()) - (expected.log_mean or 0)
        # Half of the ordinary values lie on the side of the baseline that the day moved away from.
        is_unshifted = offsets * offsets.mean() <= 0
        expected_count = (
            self._estimate_row_count(day, baseline) * expected.non_null_count / baseline.row_count
        )
        expected_count *= self._get_nonzero_fraction(column)
        if _is_additive(int(is_unshifted.sum()), 0.5, len(offsets), expected_count):
            return True
        not_fraud = offsets[rows[LABEL].fill_null(0).to_numpy() == 0]
        return bool(
            len(not_fraud) >= max(MIN_NON_FRAUD_ROWS, MIN_NON_FRAUD_FRACTION * expected_count)
            and abs(not_fraud.mean()) < min(math.log(2), abs(offsets.mean()) / 3)
        )

    def has_distinct_frauds(self, day: DailyStatistics) -> bool:
        """Return whether the frauds of `day` are unusual rows, and its other rows ordinary.

        Wrong labels only partition ordinary traffic, so the day as a whole matches the reference.
        In a wave it is the rows that are not fraud that match it.
        """
        rows = self._get_rows(day.day)
        is_fraud = rows[LABEL].fill_null(0) == 1
        if self._sample.is_empty() or is_fraud.all() or not is_fraud.any():
            return False
        frauds, others = rows.filter(is_fraud), rows.filter(~is_fraud)
        projection = squared_norm = 0.0
        for name, histogram in self._histograms.items():
            counts = np.array(
                [histogram.count_values(frauds[name]), histogram.count_values(others[name])]
            )
            fraud_fractions, other_fractions = counts / counts.sum(axis=1, keepdims=True)
            difference = fraud_fractions - other_fractions
            if np.abs(difference).sum() / 2 < MIN_DISTANCE:
                continue
            if _compute_homogeneity_p_value(counts) < SIGNIFICANCE / len(self._histograms):
                projection += (histogram.fractions - other_fractions) @ difference
                squared_norm += difference @ difference
        # On the line from the other rows (0) to the frauds (1), the whole day is at its fraud rate.
        return bool(squared_norm and projection / squared_norm < len(frauds) / len(rows) / 2)

    def count_repeated_rows(self, day: DailyStatistics, id_column: str | None) -> int:
        """Return the repeats of `day`, with all copies of one row under new ids counted once.

        A double load repeats every row; a script that retries repeats a few rows many times.
        """
        rows = self._get_rows(day.day)
        contents = rows[list(self._columns)].hash_rows()
        is_copy = ~contents.is_first_distinct()
        if id_column:
            is_copy &= rows[id_column].is_first_distinct() | rows[id_column].is_null()
        copies = contents.filter(is_copy)
        return day.duplicate_count - len(copies) + copies.n_unique()

    def _get_rows(self, day: date) -> pl.DataFrame:
        if self._selected is None or self._selected[0] != day:
            self._selected = day, self._frame.filter(pl.col(DAY) == day)
        return self._selected[1]

    def _estimate_row_count(self, day: DailyStatistics, baseline: DailyStatistics) -> float:
        """Return the number of ordinary rows to expect in the hours for which `day` has rows."""
        weekday = day.day.weekday()
        latest = [
            other.row_count for other in self._reference_days if other.day.weekday() == weekday
        ]
        row_count = min(baseline.row_count, median(latest[-3:] or [baseline.row_count]))
        if TIME not in self._frame or self._sample.is_empty():
            return row_count
        times = self._get_rows(day.day)[TIME].to_numpy()
        offsets = (self._sample[TIME].to_numpy() - times.min()) % MICROSECONDS["d"]
        return row_count * float(np.mean(offsets <= np.ptp(times)))

    def _get_nonzero_fraction(self, column: str) -> float:
        values = self._sample[column].drop_nulls()
        return int((values != 0).sum()) / len(values) if len(values) else 1.0

    @cached_property
    def _sample(self) -> pl.DataFrame:
        """Rows of the reference days, capped per day so that an earlier attack cannot dominate."""
        is_reference = pl.col(DAY).is_in([day.day for day in self._reference_days])
        rank = pl.int_range(pl.len()).shuffle(seed=0).over(DAY)
        return self._frame.filter(is_reference & (rank < SAMPLE_ROWS_PER_DAY))

    @cached_property
    def _histograms(self) -> dict[str, Histogram]:
        columns = (self._sample[name] for name in self._columns)
        return {c.name: Histogram.from_values(c) for c in columns if not c.dtype.is_temporal()}


def find_fraud_waves(days: Sequence[DailyStatistics]) -> list[date]:
    """Return the days with several times as many frauds as the eight weeks before them."""
    counts = np.array([day.mature_fraud_count for day in days])
    waves = []
    for index in (np.flatnonzero(counts[1:] >= MIN_WAVE_FRAUDS) + 1).tolist():
        upper_quartile = np.quantile(counts[max(index - WAVE_REFERENCE_DAYS, 0) : index], 0.75)
        if counts[index] >= MIN_WAVE_FRAUDS + WAVE_FACTOR * upper_quartile:
            waves.append(days[index].day)
    return waves


def sample_fraud_waves(days: pl.Series, labels: np.ndarray, waves: Sequence[date]) -> np.ndarray:
    """Return a mask of the training rows to keep, which downsamples the frauds of the days `waves`.

    One attack can hold most of a table's frauds. Without downsampling, the challenger is so much
    worse on ordinary fraud that the gate rejects it, and the attack is never learned.
    """
    is_fraud, is_selected = labels == 1, np.ones(len(labels), bool)
    by_wave = [np.flatnonzero(is_fraud & (days == day).to_numpy()) for day in waves]
    by_wave = [indices for indices in by_wave if len(indices)]
    other_count = int(is_fraud.sum()) - sum(map(len, by_wave))
    for indices in by_wave:
        limit = max(MIN_FRAUDS_PER_WAVE, int(MAX_WAVE_RATIO * other_count / len(by_wave)))
        is_selected[np.random.default_rng(0).permutation(indices)[limit:]] = False
    return is_selected


def _compute_homogeneity_p_value(counts: np.ndarray) -> float:
    """Return the p-value of Pearson's test on (2, n_bins) counts. scipy.stats is slow to import."""
    counts = counts[:, counts.any(axis=0)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    return special.chdtrc(counts.shape[1] - 1, np.sum((counts - expected) ** 2 / expected))


def _is_additive(count: int, fraction: float, row_count: int, expected_rows: float) -> bool:
    """Return whether `row_count` rows are `expected_rows` ordinary rows plus others.

    `count / fraction` estimates the ordinary rows. On a log scale it must be nearer to
    `expected_rows` than `row_count` is, or else corrupting some ordinary rows explains more.
    """
    if row_count <= expected_rows + 3 * math.sqrt(expected_rows):
        return False
    minimum = fraction * expected_rows * max(MIN_ORDINARY_FRACTION, expected_rows / row_count)
    return count >= minimum - 2 * math.sqrt(minimum)
