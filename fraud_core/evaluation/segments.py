"""Error rates and calibration by group, for the columns that the user names."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.resamples import MIN_GROUPS

MAX_GROUPS = 12
BIN_COUNT = 5
MAX_BINNED_CURRENCIES = 4
MIN_ROWS_TO_NAME = 10  # A rarer value might identify a person.
MIN_RELIABLE_FRAUDS = 20
MIN_RELIABLE_ROWS = 200
MAX_FPR_RATIO = 1.25  # The reciprocal of the four-fifths rule.
OTHER, MISSING = "(other values)", "(missing)"


@dataclass(frozen=True)
class SegmentMetrics:
    name: str
    row_count: int
    fraud_count: int
    cluster_count: int  # Bootstrap clusters: accounts, if the table has them.
    fpr: Estimate
    recall: Estimate
    mean_ratio: Estimate
    fpr_ratio: Estimate  # Against all other rows.

    @property
    def is_small(self) -> bool:
        return self.fraud_count < MIN_RELIABLE_FRAUDS or not self._has_reliable_fpr

    @property
    def _has_reliable_fpr(self) -> bool:
        return self.row_count >= MIN_RELIABLE_ROWS and self.cluster_count >= MIN_GROUPS

    @property
    def has_fpr_disparity(self) -> bool:
        """Whether the whole interval of `fpr_ratio` is above MAX_FPR_RATIO."""
        return self._has_reliable_fpr and self.fpr_ratio.low > MAX_FPR_RATIO


@dataclass(frozen=True)
class FraudGroup:
    name: str
    fraud_count: int
    recall: Estimate

    @property
    def is_small(self) -> bool:
        return self.fraud_count < MIN_RELIABLE_FRAUDS


def compute_segment_metrics(
    evaluation_set: EvaluationSet,
    column: str,
    probabilities: np.ndarray,
    flagged: np.ndarray,
    anonymize: bool,
    currencies: pl.Series | None = None,
) -> list[SegmentMetrics]:
    """Return the metrics of each group of `column`. `anonymize` replaces values by numbers.

    `currencies` gives the unit of each value of an amount column, so that no group mixes units.
    """
    if currencies is None:
        names, group_indices = _assign_groups(evaluation_set.frame[column], anonymize)
    else:
        names, group_indices = _group_amounts(evaluation_set.frame[column], currencies)

    def sum_by_group(values: np.ndarray) -> list[Estimate]:
        return evaluation_set.resamples.estimate_bin_totals(
            evaluation_set.weights * values, group_indices, len(names)
        )

    frauds, legitimate = sum_by_group(evaluation_set.labels), sum_by_group(~evaluation_set.labels)
    caught, false_positives = (
        sum_by_group(flagged & evaluation_set.labels),
        sum_by_group(flagged & ~evaluation_set.labels),
    )
    expected = sum_by_group(probabilities)
    all_legitimate, all_false_positives = (
        evaluation_set.estimate_total(~evaluation_set.labels),
        evaluation_set.estimate_total(flagged & ~evaluation_set.labels),
    )
    groups = []
    for group in np.unique(group_indices):
        is_member = group_indices == group
        fpr = false_positives[group] / legitimate[group]
        others_fpr = (all_false_positives - false_positives[group]) / (
            all_legitimate - legitimate[group]
        )
        groups.append(
            SegmentMetrics(
                name=names[group],
                row_count=int(is_member.sum()),
                fraud_count=int(evaluation_set.labels[is_member].sum()),
                cluster_count=int(
                    np.count_nonzero(np.bincount(evaluation_set.resamples.clusters[is_member]))
                ),
                fpr=fpr,
                recall=caught[group] / frauds[group],
                mean_ratio=expected[group] / frauds[group],
                fpr_ratio=fpr / others_fpr,
            )
        )
    return groups


def compute_recall_by_group(
    evaluation_set: EvaluationSet, column: str, flagged: np.ndarray
) -> list[FraudGroup]:
    """Return the recall in each group of a column that only frauds have, such as a reason code."""
    indices = np.flatnonzero(evaluation_set.labels)
    names, group_indices = _assign_groups(evaluation_set.frame[column].gather(indices), False)
    resamples, weights = (
        evaluation_set.resamples.select_rows(indices),
        evaluation_set.weights[indices],
    )
    frauds, caught = (
        resamples.estimate_bin_totals(values, group_indices, len(names))
        for values in (weights, weights * flagged[indices])
    )
    return [
        FraudGroup(names[group], int(count), caught[group] / frauds[group])
        for group, count in zip(*np.unique(group_indices, return_counts=True), strict=True)
    ]


def _assign_groups(values: pl.Series, anonymize: bool) -> tuple[list[str], np.ndarray]:
    """Return the groups' names and each row's group: bins of a number, else frequent values."""
    if values.dtype.is_temporal():
        values = values.dt.year()
    if values.dtype.is_numeric() and values.n_unique() > MAX_GROUPS and not anonymize:
        names, group_indices = _assign_quantile_bins(values.cast(pl.Float64).to_numpy())
    else:
        counts = values.drop_nulls().rename("value").value_counts(name="n")
        frequent = counts.filter(pl.col("n") >= MIN_ROWS_TO_NAME)
        named = frequent.sort(["n", "value"], descending=[True, False])["value"][:MAX_GROUPS]
        names = [
            f"Value {number}" if anonymize else f"{value:g}" if isinstance(value, float) else value
            for number, value in enumerate(named, 1)
        ]
        numbers = range(len(named))
        group_indices = values.replace_strict(
            named, list(numbers), default=len(named), return_dtype=pl.Int64
        ).to_numpy()
        names = [*map(str, names), OTHER]
    return [*names, MISSING], np.where(values.is_null().to_numpy(), len(names), group_indices)


def _group_amounts(amounts: pl.Series, currencies: pl.Series) -> tuple[list[str], np.ndarray]:
    """Return the names of the bins within each frequent currency, and each row's bin."""
    counts = currencies.filter(amounts.is_not_null()).drop_nulls().alias("code").value_counts()
    frequent = counts.filter(pl.col("count") >= BIN_COUNT * MIN_ROWS_TO_NAME)
    codes = frequent.sort("count", "code", descending=[True, False])["code"]
    names: list[str] = []
    group_indices = np.full(len(amounts), -1)
    for code in codes[:MAX_BINNED_CURRENCIES]:
        indices = (currencies == code).arg_true().to_numpy()
        bin_names, bin_indices = _assign_quantile_bins(amounts.gather(indices).to_numpy())
        group_indices[indices] = len(names) + bin_indices
        names += [f"{code} {name}" for name in bin_names]
    group_indices[group_indices < 0] = len(names)
    group_indices[amounts.is_null().to_numpy()] = len(names) + 1
    return [*names, OTHER, MISSING], group_indices


def _assign_quantile_bins(numbers: np.ndarray) -> tuple[list[str], np.ndarray]:
    quantiles = np.nanquantile(numbers, np.arange(1, BIN_COUNT) / BIN_COUNT)
    edges = np.unique([float(f"{edge:.4g}") for edge in quantiles])
    names = [
        f"up to {edges[0]:,g}",
        *(f"over {low:,g}, up to {high:,g}" for low, high in pairwise(edges)),
        f"over {edges[-1]:,g}",
    ]
    return names, np.searchsorted(edges, numbers)
