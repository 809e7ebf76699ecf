"""The default search for `TreeParameters` and columns: one probe per change and window.

Under a time split each probe is validated on rows that follow its training rows, so a change is
selected for the next period.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost as xgb

from fraud_core.data.folds import Fold
from fraud_core.models.xgboost.probes import (
    MAX_PROBE_ROWS,
    MIN_Z_SCORE,
    Candidate,
    Prober,
    ProbeResult,
)
from fraud_core.models.xgboost.settings import TreeParameters
from fraud_core.models.xgboost.training_set import TrainingSet

PROBE_LEARNING_RATE = 0.3
# A bag reduces variance, so its trees can be deeper than the best single probe's.
SHALLOW_DEPTHS, DEEP_DEPTHS = (4, 3, 2), (8, 6, 4)
MAX_SUBSAMPLING_LOSS = 0.015  # The fraction by which halving a probe's rows may raise its loss.
MIN_CORE_COLUMNS, CORE_GAIN_FRACTION = 20, 0.9
TARGET_TREE_COUNT, MIN_LEARNING_RATE, MAX_LEARNING_RATE = 90, 0.1, 0.3


@dataclass(frozen=True)
class SearchResult:
    parameters: TreeParameters
    # Of each column being available to a member: 1 for a core column, and 0 for an unstable one.
    column_probabilities: np.ndarray

    def to_probe(self, learning_rate: float) -> Candidate:
        """Return a probe with the median of the depths, and the core columns."""
        depths = sorted(self.parameters.depths)
        parameters = replace(
            self.parameters, depths=(depths[len(depths) // 2],), learning_rate=learning_rate
        )
        return Candidate(parameters, self.column_probabilities == 1)


def search_parameters(
    training_set: TrainingSet, windows: Sequence[Fold], start: SearchResult
) -> SearchResult:
    """Vary one parameter of `start` at a time, and adopt each change that gains beyond noise."""
    prober = Prober(training_set, windows, training_set.context.seed)
    (baseline,) = prober.evaluate_candidates([start.to_probe(PROBE_LEARNING_RATE)])
    column_probabilities = _compute_column_probabilities(baseline.boosters)
    probe = SearchResult(start.parameters, column_probabilities).to_probe(PROBE_LEARNING_RATE)
    is_core = column_probabilities == 1
    if not is_core.all():
        (baseline,) = prober.evaluate_candidates([probe])

    changes = _list_changes(training_set, windows[0])
    candidates = {
        name: Candidate(replace(probe.parameters, **{name: value}), is_core)
        for name, value in changes.items()
    }
    if training_set.split.strategy == "time":
        is_unstable = is_core & _find_unstable_columns(prober, baseline)
        if 0 < is_unstable.sum() < is_core.sum():
            candidates["columns"] = Candidate(probe.parameters, is_core & ~is_unstable)
    results = dict(zip(candidates, prober.evaluate_candidates([*candidates.values()]), strict=True))

    adopted: dict[str, Any] = {}
    tree_count = baseline.tree_count
    for name, result in results.items():
        is_better = prober.is_better(result, baseline)
        if name == "max_sample_rows":
            if result.loss < baseline.loss * (1 + MAX_SUBSAMPLING_LOSS):
                adopted[name] = MAX_PROBE_ROWS
        elif name == "depths":
            if is_better:
                adopted[name], tree_count = SHALLOW_DEPTHS, (tree_count + result.tree_count) / 2
            elif prober.is_better(baseline, result):
                adopted[name] = DEEP_DEPTHS
        elif name == "columns":
            if is_better:
                column_probabilities[is_unstable] = 0
        elif is_better:
            adopted[name] = changes[name]
    if training_set.settings.learning_rate is None:
        # The product of rate and tree count is roughly constant.
        rate = round(PROBE_LEARNING_RATE * tree_count / TARGET_TREE_COUNT, 2)
        adopted["learning_rate"] = min(max(rate, MIN_LEARNING_RATE), MAX_LEARNING_RATE)
    return SearchResult(replace(start.parameters, **adopted), column_probabilities)


def _list_changes(training_set: TrainingSet, first_window: Fold) -> dict[str, Any]:
    """Return the value to probe for each parameter that the settings do not fix."""
    changes: dict[str, Any] = {"depths": (2,), "n_bins": 256, "column_share": 0.9}
    if training_set.split.strategy == "time":
        changes["recency_half_life"] = 0.2
    is_sampled = training_set.settings.legitimate_per_fraud is not None
    if is_sampled and training_set.count_sampled_rows(first_window.train_mask) > MAX_PROBE_ROWS:
        changes["max_sample_rows"] = MAX_PROBE_ROWS // 2
    fixed = training_set.settings.get_fixed_parameters()
    return {name: value for name, value in changes.items() if name not in fixed}


def _compute_column_probabilities(boosters: Sequence[xgb.Booster]) -> np.ndarray:
    """Return 1 for the columns with most of the split gain, and less for the others.

    A member's time is proportional to its column count, and the bag still samples every column.
    """
    gains = np.zeros(boosters[0].num_features())
    for booster in boosters:
        for name, gain in booster.get_score(importance_type="total_gain").items():
            gains[int(name.removeprefix("f"))] += gain
    order = np.argsort(-gains, kind="stable")
    core_count = np.searchsorted(np.cumsum(gains[order]), CORE_GAIN_FRACTION * gains.sum()) + 1
    core_count = max(core_count, MIN_CORE_COLUMNS)
    probabilities = np.ones(len(gains))
    if gains.any() and len(gains) > 1.5 * core_count:
        # Each member adds half as many other columns as there are core columns.
        probabilities[order[core_count:]] = core_count / 2 / (len(gains) - core_count)
    return probabilities


def _find_unstable_columns(prober: Prober, result: ProbeResult) -> np.ndarray:
    """Mark the columns whose contributions raise the log loss of the following period."""
    gains = []
    for booster, sample in zip(result.boosters, prober.validation_samples, strict=True):
        matrix = xgb.DMatrix(sample.matrix, feature_types=booster.feature_types, nthread=1)
        contributions = booster.predict(matrix, pred_contribs=True, approx_contribs=True)
        margins = contributions.sum(axis=1, keepdims=True)
        # The last column subtracts nothing, and so gives the full model's loss.
        contributions[:, -1] = 0
        ablated = margins - contributions
        losses = np.logaddexp(0, ablated) - sample.labels[:, None] * ablated
        gains.append(sample.weights[:, None] * (losses[:, -1:] - losses[:, :-1]))
    return np.array([prober.compute_z_score(each) > MIN_Z_SCORE for each in np.vstack(gains).T])
