"""Candidates that compare a quantity with its usual level in a category. No label is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fraud_core.features.batch import compute_features, group_features
from fraud_core.features.catalog.baselines import build_running_statistics
from fraud_core.features.catalog.entity import Entity
from fraud_core.features.catalog.stateless import Quantity, build_peer_specs, build_ratio_spec
from fraud_core.features.engine.events import FrameEncoder
from fraud_core.features.expression import Expression, GroupValue, Key
from fraud_core.features.hashing import MISSING, KeyPart, combine_hashes
from fraud_core.features.plan import FeaturePlan
from fraud_core.features.spec import FeatureSpec

MAX_GROUP_COLUMNS = 16
MAX_COMPARISONS, MAX_RESIDUAL_COMPARISONS = 8, 2
MAX_GROUPS = 20_000  # The largest are stored.
MIN_GROUP_ROWS, MIN_TIMED_GROUP_ROWS = 4, 50
_MIN_COVERAGE = 0.95  # Of the rows, by the groups with a fitted median.
_MIN_EXPLAINED_VARIANCE = 0.02
_MIN_LOG_DEVIATION = 0.01
_PRIOR_ROWS = 10  # The weight of the pooled deviation in that of a group.
_MAD_TO_DEVIATION = 1.4826
_PREFIXES: dict[int, KeyPart] = {4: "prefix_4", 2: "prefix_2"}


@dataclass(frozen=True)
class _Statistics:
    """Of the logarithm of a quantity, in each row's group."""

    level: Expression
    deviation: Expression


def compute_logs(rows: pl.DataFrame, quantities: Sequence[Quantity]) -> np.ndarray:
    """Return (len(rows), len(quantities)) logarithms, NaN where a quantity is not positive."""
    groups = group_features([build_ratio_spec(quantity) for quantity in quantities])
    values = compute_features(rows, groups, "UTC", len(quantities)).astype(np.float64)
    return np.log(np.where(values > 0, values, np.nan))


class PeerGroupProposer:
    """Ranks comparisons on `sample`, and fits their statistics on `reference`."""

    def __init__(
        self,
        reference: pl.DataFrame,
        sample: pl.DataFrame,
        columns: Sequence[str],
        currency: str | None,
        plan: FeaturePlan,
    ) -> None:
        self._reference, self._sample, self._plan = reference, sample, plan
        self._encoder, sample_encoder = FrameEncoder(reference, "UTC"), FrameEncoder(sample, "UTC")
        groups = (group.split_by_currency(currency) for group in _list_groups(sample, columns))
        self._group_ids = {
            group: np.unique(_hash_group(sample_encoder, group), return_inverse=True)[1]
            for group in groups
        }

    def generate_specs(self, quantities: Sequence[Quantity]) -> Iterator[FeatureSpec]:
        """Yield the best comparisons, then those of what the very best leave unexplained."""
        residuals = []
        for quantity, group in self._rank_comparisons(quantities)[:MAX_COMPARISONS]:
            if fitted := self._build_statistics(quantity, group):
                yield from build_peer_specs(quantity, group.name, fitted.level, fitted.deviation)
                if isinstance(fitted.level, GroupValue):
                    name = f"{quantity.name} relative to its {group.name}"
                    ratio = quantity.expression / fitted.level.apply("exp")
                    residuals.append(Quantity(name, ratio, quantity.subject))
        comparisons = self._rank_comparisons(residuals[:MAX_RESIDUAL_COMPARISONS])
        for quantity, group in comparisons[:MAX_RESIDUAL_COMPARISONS]:
            if fitted := self._build_statistics(quantity, group):
                yield from build_peer_specs(quantity, group.name, fitted.level, fitted.deviation)

    def _rank_comparisons(self, quantities: Sequence[Quantity]) -> list[tuple[Quantity, Entity]]:
        """Rank by explained variance, halved for each better group of the same quantity."""
        priorities = {}
        for quantity, logs in zip(
            quantities, compute_logs(self._sample, quantities).T, strict=True
        ):
            explained = {
                group: _compute_explained_variance(logs, ids)
                for group, ids in self._group_ids.items()
            }
            for rank, group in enumerate(sorted(explained, key=lambda group: -explained[group])):
                if explained[group] >= _MIN_EXPLAINED_VARIANCE:
                    priorities[quantity, group] = explained[group] / 2**rank
        return sorted(priorities, key=lambda comparison: -priorities[comparison])

    def _build_statistics(self, quantity: Quantity, group: Entity) -> _Statistics | None:
        """Return None if the groups are too small.

        A fitted median of a few timed rows would show each of them its group's future. So small
        groups get running statistics, or none if the plan reads no history.
        """
        logs = compute_logs(self._reference, [quantity])[:, 0]
        value, count = pl.col("value"), pl.col("count")
        rows = pl.DataFrame({"hash": _hash_group(self._encoder, group), "value": logs})
        rows = rows.filter(value.is_not_nan(), pl.col("hash") != MISSING)
        groups = (
            rows.group_by("hash")
            .agg(count=pl.len(), median=value.median(), mad=(value - value.median()).abs().median())
            .filter(count >= MIN_GROUP_ROWS)
            .sort("count", "hash", descending=True)
        )
        if len(groups) < 2:
            return None
        pooled = max(float(np.average(groups["mad"], weights=groups["count"])), _MIN_LOG_DEVIATION)
        groups = groups.filter(count >= MIN_TIMED_GROUP_ROWS * self._plan.has_time).head(MAX_GROUPS)
        if self._plan.entities and groups["count"].sum() < _MIN_COVERAGE * len(rows):
            logarithm = quantity.expression.keep_where(quantity.expression).apply("log")
            deviation = _MAD_TO_DEVIATION * pooled
            return _Statistics(*build_running_statistics(group, logarithm, deviation))
        if len(groups) < 2:
            return None
        hashes, counts, medians, mads = (column.to_numpy() for column in groups)
        mads = (counts * mads + _PRIOR_ROWS * pooled) / (counts + _PRIOR_ROWS)
        return _Statistics(
            GroupValue.from_values(group.by, hashes, medians),
            GroupValue.from_values(group.by, hashes, _MAD_TO_DEVIATION * mads),
        )


def _list_groups(sample: pl.DataFrame, columns: Sequence[str]) -> Iterator[Entity]:
    """Yield each column, and the prefixes of codes that have a hierarchy of them."""
    for column in columns[:MAX_GROUP_COLUMNS]:
        yield Entity(column, (Key(column, part="whole"),))
        distinct = sample[column].drop_nulls().unique()
        for length, part in _PREFIXES.items():
            if 10 <= distinct.str.slice(0, length).n_unique() <= len(distinct) / 2:
                yield Entity(f"{column} prefix {length}", (Key(column, part=part),))


def _hash_group(encoder: FrameEncoder, group: Entity) -> np.ndarray:
    parts = [encoder.get_hashes(key) for key in group.by]
    return np.where(parts[0] == MISSING, np.uint64(MISSING), combine_hashes(parts))


def _compute_explained_variance(values: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the R² of predicting each value by the shrunk mean of the rest of its group."""
    is_present = ~np.isnan(values)
    values, group_ids = values[is_present], group_ids[is_present]
    if len(values) < MIN_GROUP_ROWS or values.var() < 1e-10:
        return 0.0
    values = np.clip(values, *np.quantile(values, [0.01, 0.99]))  # Outliers are what is sought.
    values = values - values.mean()
    predictions = (np.bincount(group_ids, values)[group_ids] - values) / np.bincount(group_ids)[
        group_ids
    ]
    return float(1 - np.mean((values - predictions) ** 2) / max(values.var(), 1e-10))
