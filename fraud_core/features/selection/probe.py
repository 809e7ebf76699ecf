"""Small boosted models that measure each feature's gain on rows that they were not fitted on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fraud_core.data.folds import Fold, iter_stratified_folds
from fraud_core.data.split import Split
from fraud_core.features.encoders.encoder import EncodedFeatures
from fraud_core.utils.parallel import map_in_parallel

FOLD_COUNT = 3
PERIOD_COUNT = 5  # The last FOLD_COUNT periods are each validated on the ones before them.
TREE_COUNT = 60
PARAMETERS = {
    "objective": "binary:logistic",
    "eta": 0.15,
    "max_depth": 5,
    "colsample_bytree": 0.3,  # Gives each of several correlated features some of the gain.
    "min_child_weight": 1,
    "lambda": 5,
    "max_bin": 64,
    "nthread": 1,
}


@dataclass(frozen=True)
class Gain:
    """The decrease of the out-of-sample log loss that some features bring."""

    fraction: float  # Of the total loss.
    z_score: float  # 0 if no tree uses them.


@dataclass(frozen=True)
class ProbeResult:
    """Out-of-sample predictions, each split into the contributions of the features."""

    labels: np.ndarray  # (row_count,)
    clusters: np.ndarray  # (row_count,) Rows of one account are not independent evidence.
    margins: np.ndarray  # (row_count,) log-odds.
    contributions: np.ndarray  # (feature_count, row_count)

    def measure_gain(self, indices: Sequence[int]) -> Gain:
        """Compare the loss with that of the predictions less the features `indices`."""
        reduced = self.margins - self.contributions[list(indices)].sum(axis=0)
        losses = self._compute_losses(self.margins)
        gains = np.bincount(self.clusters, self._compute_losses(reduced) - losses)
        error = max(float(np.linalg.norm(gains - gains.mean())), 1e-12)
        return Gain(float(gains.sum() / losses.sum()), float(gains.sum() / error))

    def _compute_losses(self, margins: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, np.where(self.labels == 1, -margins, margins))


def run_probe(inputs: EncodedFeatures, features: np.ndarray, split: Split) -> ProbeResult:
    """Fit on the encoded raw `inputs` and on `features`, which have the rows of `split`."""
    matrix = np.hstack([features, inputs.numbers, inputs.categories], dtype=np.float32)
    types = ["q"] * matrix.shape[1]
    types[len(types) - inputs.categories.shape[1] :] = "c" * inputs.categories.shape[1]
    folds = list(_iter_folds(split))
    fit_fold = partial(_fit_fold, matrix, types, split.labels)
    contributions = np.vstack(list(map_in_parallel(fit_fold, enumerate(folds))))
    rows = np.concatenate([np.flatnonzero(fold.validation_mask) for fold in folds])
    return ProbeResult(
        labels=split.labels[rows],
        clusters=np.unique(split.groups[rows], return_inverse=True)[1],
        margins=contributions.sum(axis=1, dtype=np.float64),
        contributions=contributions[:, : features.shape[1]].T.copy(),
    )


def _iter_folds(split: Split) -> Iterator[Fold]:
    """Yield forward folds with equal fraud counts for a time split, and else group folds."""
    if split.strategy != "time":
        yield from iter_stratified_folds(split, FOLD_COUNT, seed=0)
        return
    is_minority = split.labels == (split.labels.mean() <= 0.5)
    periods = (np.cumsum(is_minority) - 1).clip(0) * PERIOD_COUNT // is_minority.sum()
    for period in range(PERIOD_COUNT - FOLD_COUNT, PERIOD_COUNT):
        yield Fold(train_mask=periods < period, validation_mask=periods == period)


def _fit_fold(
    matrix: np.ndarray, types: list[str], labels: np.ndarray, job: tuple[int, Fold]
) -> np.ndarray:
    """Return (validation rows, columns + 1) contributions. The last is the intercept."""
    import xgboost as xgb  # Slow to import, and not every table has candidates.

    seed, fold = job
    rows = fold.train_mask
    data = xgb.QuantileDMatrix(
        matrix[rows], labels[rows], feature_types=types, max_bin=PARAMETERS["max_bin"], nthread=1
    )
    parameters = PARAMETERS | {
        "base_score": labels.mean(),
        "seed": seed,
        "seed_per_iteration": True,
    }
    booster = xgb.train(parameters, data, TREE_COUNT)
    validation = xgb.DMatrix(matrix[fold.validation_mask], feature_types=types, nthread=1)
    contributions = booster.predict(validation, pred_contribs=True, approx_contribs=True)
    # A shift in the fraud rate or in a feature's level is for calibration to correct.
    margins, shift = contributions.sum(axis=1), 0.0
    for _ in range(10):
        probabilities = 1 / (1 + np.exp(-margins - shift))
        step = (labels[fold.validation_mask] - probabilities).sum()
        shift += np.clip(step / ((probabilities * (1 - probabilities)).sum() + 1), -1, 1)
    contributions[:, -1] += shift
    return contributions
