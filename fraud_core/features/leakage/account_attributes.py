"""Detects columns with which a model would memorise accounts instead of learning fraud.

A name, an address or a date of birth is constant within an account. If accounts have several frauds
each, the sample size for such a column is the number of fraud accounts, not of frauds.
"""

from functools import cached_property

import numpy as np
import polars as pl

from fraud_core.data.column_types import ColumnType
from fraud_core.data.split import Split
from fraud_core.features.leakage.association import has_association

_MIN_FRAUD_ACCOUNTS = 100
_MIN_FRAUDS_PER_ACCOUNT = 2
_MIN_RECURRENCE_RATIO = 5
_MAX_WITHIN_VARIATION = 0.2  # Of the variation between accounts.
_MAX_ROWS = 100_000


class TrainingAccounts:
    """The accounts of the training rows. Indices and columns are in the order of `split.train`."""

    def __init__(self, split: Split) -> None:
        """`split.groups` must be accounts."""
        self._split = split
        self._accounts, self._is_fraud = split.groups[split.train], split.labels[split.train] == 1
        row_count = len(self._accounts)
        self._first_row_by_account = np.full(len(split.groups), row_count)
        np.minimum.at(self._first_row_by_account, self._accounts, np.arange(row_count))
        self.first_rows = np.sort(
            self._first_row_by_account[self._first_row_by_account < row_count]
        )
        fraud_counts = np.bincount(self._accounts, self._is_fraud)
        self.has_fraud = fraud_counts[self._accounts[self.first_rows]] > 0  # Along `first_rows`.
        self.fraud_account_count = int(self.has_fraud.sum())

    def is_memorizable(self, values: pl.Series, column_type: ColumnType) -> bool:
        """Return whether `values` identify the fraud accounts without predicting new ones."""
        return (
            self._can_be_memorized
            and self.is_attribute(values)
            and not has_association(values.gather(self.first_rows), column_type, self.has_fraud)
        )

    def is_attribute(self, values: pl.Series) -> bool:
        """Return whether `values` are nearly constant within each account.

        Frauds are measured separately, since a value that changes at a takeover is a signal.
        """
        rows = self._row_pairs[0][0]
        between = _measure_distance(values, rows, np.random.default_rng(0).permutation(rows))
        within, on_frauds = (_measure_distance(values, *pair) for pair in self._row_pairs)
        limit = _MAX_WITHIN_VARIATION * between
        return within < limit and on_frauds < min(limit, 2 * within + limit / 4)

    @cached_property
    def _can_be_memorized(self) -> bool:
        """Whether fraud is concentrated in a minority of accounts that are few, or that recur."""
        count = self.fraud_account_count
        return (
            self._is_fraud.sum() >= _MIN_FRAUDS_PER_ACCOUNT * count
            and count <= len(self.first_rows) / 2
            and (count < _MIN_FRAUD_ACCOUNTS or _has_account_level_labels(self._split))
        )

    @cached_property
    def _row_pairs(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """A sample of rows with their accounts' first rows: of all rows, then of frauds."""
        first_rows = self._first_row_by_account[self._accounts]
        is_later = first_rows != np.arange(len(first_rows))
        subsets = (np.flatnonzero(is_later), np.flatnonzero(is_later & self._is_fraud))
        samples = (rows[:: len(rows) // _MAX_ROWS + 1] for rows in subsets)
        return [(rows, first_rows[rows]) for rows in samples]


def _has_account_level_labels(split: Split) -> bool:
    """Return whether validation frauds, unlike other rows, are mostly on `fit` fraud accounts."""
    fraud_accounts = split.groups[split.fit[split.labels[split.fit] == 1]]
    is_recurring = np.isin(split.groups[split.held], fraud_accounts)
    is_fraud = split.labels[split.held] == 1
    limit = max(0.5, _MIN_RECURRENCE_RATIO * is_recurring[~is_fraud].mean())
    return bool(is_recurring[is_fraud].mean() >= limit)


def _measure_distance(values: pl.Series, rows: np.ndarray, other_rows: np.ndarray) -> float:
    """Return the mean distance in [0, 1] of paired values: by rank, or else by inequality."""
    if not len(rows):
        return 0.0
    first, second = values.gather(rows), values.gather(other_rows)
    if values.dtype == pl.String:
        return float(first.ne_missing(second).to_numpy().mean())
    sample = np.sort(values.gather_every(len(values) // _MAX_ROWS + 1).to_physical().to_numpy())
    first_ranks, second_ranks = (
        np.searchsorted(sample, part.to_physical().to_numpy()) for part in (first, second)
    )
    return float(np.abs(first_ranks - second_ranks).mean() / len(sample))
