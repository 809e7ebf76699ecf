"""Selection of the recommended model, on training rows only."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fraud_core.data.split import Split
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.intervals import compute_ranking_metrics
from fraud_core.evaluation.resamples import Resamples

MAX_LEGITIMATE_ROWS = 1_000_000  # In the out-of-fold comparison; more are sampled.


@dataclass(frozen=True)
class ModelSelection:
    model: str
    best: str  # The highest validation average precision, except among `unstable`.
    rejected_ties: list[str]  # Simpler models that tie there, but lose on all the training rows.
    average_precision: dict[str, Estimate]  # On the validation rows.
    row_count: int
    fraud_count: int
    # Models that lead `best` on the validation rows, but clearly lose on all the training rows.
    unstable: list[str] = field(default_factory=list)


def select_model(scores: Mapping[str, np.ndarray], split: Split) -> ModelSelection:
    """Select the simplest model within one paired standard error of the best validation result.

    One validation window is noisy, so the models that score every training row are also compared
    on all of those. A simpler model must tie there too, with and without recency weights. The
    validation leader is rejected only if it is behind by the 95% interval with recency weights.

    `scores` are (n_rows,) out-of-fold scores, simplest model first; NaN where there is none.
    """
    indices = split.held
    precision = _compute_average_precisions(scores, split, indices, split.weights[indices])
    ranking = sorted(precision, key=lambda name: -precision[name].value)
    deficits = _compute_out_of_fold_deficits(scores, split, has_recency_weights=True)
    best = next(name for name in ranking if not any(gap.low > 0 for gap in deficits[name]))
    unstable = [name for name in ranking if precision[name].value > precision[best].value]
    tied = [
        name
        for name in list(scores)[: list(scores).index(best)]
        if name not in unstable and not _exceeds_noise(precision[best] - precision[name])
    ]
    candidates = [name for name in tied if not any(map(_exceeds_noise, deficits[name]))]
    if candidates and split.strategy == "time":
        # Equal weights have more power where frauds are few and the pattern is stable.
        deficits = _compute_out_of_fold_deficits(scores, split, has_recency_weights=False)
        candidates = [name for name in candidates if not any(map(_exceeds_noise, deficits[name]))]
    return ModelSelection(
        model=candidates[0] if candidates else best,
        best=best,
        rejected_ties=tied[: tied.index(candidates[0])] if candidates else tied,
        average_precision=precision,
        row_count=len(indices),
        fraud_count=int(split.labels[indices].sum()),
        unstable=unstable,
    )


def _exceeds_noise(gap: Estimate) -> bool:
    return gap.value > gap.standard_error  # False for NaN, so an unmeasurable gap is a tie.


def _compute_out_of_fold_deficits(
    scores: Mapping[str, np.ndarray], split: Split, *, has_recency_weights: bool
) -> dict[str, list[Estimate]]:
    """Return for each model the leads of those ahead of it, among those that score every row."""
    train = split.train
    complete = {name: each for name, each in scores.items() if not np.isnan(each[train]).any()}
    deficits: dict[str, list[Estimate]] = {name: [] for name in scores}
    if len(complete) < 2:
        return deficits
    is_fraud = split.labels[train] == 1
    fraction = min(1.0, MAX_LEGITIMATE_ROWS / np.count_nonzero(~is_fraud))
    sampled = np.flatnonzero(is_fraud | (np.random.default_rng(0).random(len(train)) < fraction))
    weights = split.weights[train[sampled]] / np.where(is_fraud[sampled], 1, fraction)
    if has_recency_weights:
        weights *= split.compute_recency_weights(sampled)
    precision = _compute_average_precisions(complete, split, train[sampled], weights)
    return deficits | {
        name: [other - estimate for other in precision.values() if other.value > estimate.value]
        for name, estimate in precision.items()
    }


def _compute_average_precisions(
    scores: Mapping[str, np.ndarray], split: Split, row_indices: np.ndarray, weights: np.ndarray
) -> dict[str, Estimate]:
    labels, resamples = split.labels[row_indices], Resamples.draw(split.groups[row_indices])
    return {
        name: compute_ranking_metrics(labels, values[row_indices], weights, resamples)[
            "average_precision"
        ]
        for name, values in scores.items()
    }
