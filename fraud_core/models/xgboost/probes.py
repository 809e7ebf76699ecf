"""Probes: single boosters that compare candidate `TreeParameters` at a fraction of a bag's cost."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xgboost as xgb

from fraud_core.data.folds import Fold
from fraud_core.models.xgboost.member import BagMember, Sample
from fraud_core.models.xgboost.settings import TreeParameters
from fraud_core.models.xgboost.training_set import TrainingSet

MAX_PROBE_ROWS = 16_000
MAX_PROBE_TREES, TREES_PER_CHECK, MIN_STALE_TREES = 400, 4, 8
ENOUGH_VALIDATION_FRAUDS = 1_000  # Further windows are left out.
MIN_Z_SCORE = 2.0  # Of a candidate's paired gain in log loss.


@dataclass(frozen=True)
class Candidate:
    parameters: TreeParameters  # Only the first of `depths` is used.
    column_mask: np.ndarray | None = None


@dataclass(frozen=True)
class ProbeResult:
    row_losses: np.ndarray  # The weighted log loss of each validation row, window by window.
    boosters: list[xgb.Booster]  # One per window, truncated to its best tree count.

    @property
    def loss(self) -> float:
        return float(self.row_losses.sum())

    @property
    def tree_count(self) -> float:
        return float(np.mean([booster.num_boosted_rounds() for booster in self.boosters]))


class Prober:
    """Evaluates every candidate on the same samples, so that their losses are paired."""

    def __init__(self, training_set: TrainingSet, windows: Sequence[Fold], seed: int) -> None:
        self._training_set, self._windows, self._seed = training_set, windows, seed
        self.validation_samples: list[Sample] = []
        for window in windows:
            sample = training_set.draw_sample(window.validation_mask, [seed, 3], MAX_PROBE_ROWS)
            self.validation_samples.append(sample)
            labels = np.concatenate([sample.labels for sample in self.validation_samples])
            if labels.sum() >= ENOUGH_VALIDATION_FRAUDS:
                break
        split = training_set.split
        indices = np.concatenate([sample.indices for sample in self.validation_samples])
        self._clusters = np.unique(split.groups[split.train[indices]], return_inverse=True)[1]

    def evaluate_candidates(self, candidates: Sequence[Candidate]) -> list[ProbeResult]:
        probes = (
            (self._create_probe(candidate, index), sample.labels, sample.weights)
            for candidate in candidates
            for index, sample in enumerate(self.validation_samples)
        )
        results = iter(self._training_set.context.map_in_parallel(_run_probe, probes))
        by_candidate = ([next(results) for _ in self.validation_samples] for _ in candidates)
        return [
            ProbeResult(np.concatenate([losses for losses, _ in each]), [b for _, b in each])
            for each in by_candidate
        ]

    def compute_z_score(self, row_gains: np.ndarray) -> float:
        """Return the sum of `row_gains` over its standard error, clustered by account."""
        cluster_gains = np.bincount(self._clusters, row_gains)
        return float(cluster_gains.sum() / max(np.linalg.norm(cluster_gains), 1e-12))

    def is_better(self, result: ProbeResult, baseline: ProbeResult) -> bool:
        return self.compute_z_score(baseline.row_losses - result.row_losses) > MIN_Z_SCORE

    def _create_probe(self, candidate: Candidate, window_index: int) -> BagMember:
        max_rows = min(candidate.parameters.max_sample_rows or MAX_PROBE_ROWS, MAX_PROBE_ROWS)
        return self._training_set.create_member(
            self._training_set.draw_sample(
                self._windows[window_index].train_mask, [self._seed, 5, window_index], max_rows
            ),
            self.validation_samples[window_index].matrix,
            candidate.parameters,
            self._seed + window_index,
            candidate.column_mask,
        )


def _run_probe(probe: tuple[BagMember, np.ndarray, np.ndarray]) -> tuple[np.ndarray, xgb.Booster]:
    """Boost with early stopping, and return the validation rows' losses and the best booster."""
    member, labels, weights = probe
    best_count, best_losses = 0, np.full(len(labels), np.inf)
    for count in range(TREES_PER_CHECK, MAX_PROBE_TREES + 1, TREES_PER_CHECK):
        _, (margins,) = member.boost([count])
        losses = weights * (np.logaddexp(0, margins) - labels * margins)
        if losses.sum() < best_losses.sum() * (1 - 1e-3):
            best_count, best_losses = count, losses
        elif count - best_count >= max(MIN_STALE_TREES, best_count / 4):
            break
    assert member.booster is not None
    return best_losses, member.booster[:best_count]
