"""The framework-independent training loop: sampling, learning-rate schedule and early stopping."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from fraud_core.data.split import Split
from fraud_core.models.bagging import compute_logistic_loss
from fraud_core.models.base import FitContext, ModelSettings

# A smaller sample misses the rare legitimate rows that resemble fraud.
MIN_LEGITIMATE_ROWS = 15_000
MAX_VALIDATION_ROWS = 12_000  # Per class, in each validation.
MIN_STEPS_BETWEEN_VALIDATIONS = 25


class TrainingSettings(ModelSettings, frozen=True):
    epochs: int = Field(default=10, ge=1)  # Clamped to [min_steps, max_steps] steps.
    min_steps: int = Field(default=300, ge=1)
    max_steps: int = Field(default=2_500, ge=1)
    batch_size: int = Field(default=256, ge=1)  # Reduced for a small table.
    legitimate_per_fraud: float = Field(default=8, gt=0)  # Resampled each epoch.
    learning_rate: float = Field(default=3e-3, gt=0)
    weight_decay: float = Field(default=0.05, ge=0)
    n_bins: int = Field(default=8, ge=0)  # Bins per numeric feature: see `NetworkEncoder`.
    damping: float = Field(default=300, ge=0)  # Shrinkage of weak numeric features.
    n_checks: int = Field(default=12, ge=1)  # Number of validations.
    patience: int = Field(default=4, ge=1)  # Validations without improvement before stopping.


@dataclass(frozen=True)
class Batch:
    row_indices: np.ndarray  # Into the `ModelInput`.
    labels: np.ndarray
    weights: np.ndarray
    learning_rate: float
    averaging_rate: float  # The current weights' coefficient in the moving average.


class TrainingLoop:
    """Each epoch has every fraud and a new sample of legitimate rows. The learning rate decays.

    The network learns the sample's log-odds; adding `prior_shift` gives the true log-odds.
    `sampled_indices` (step_count, batch) holds the rows of each step, and `validation_indices` the
    rows of each validation.
    """

    def __init__(self, split: Split, settings: TrainingSettings, seed: int) -> None:
        self.split, self.settings = split, settings
        rng = np.random.default_rng(seed)
        legitimate, frauds = _split_by_class(split, split.fit)
        requested_count = max(
            round(settings.legitimate_per_fraud * len(frauds)), MIN_LEGITIMATE_ROWS
        )
        legitimate_count = min(requested_count, len(legitimate))
        row_count = legitimate_count + len(frauds)
        batch_size = min(settings.batch_size, max(row_count // 16, 32))
        requested_steps = max(settings.epochs * row_count // batch_size, settings.min_steps)
        self.step_count = min(requested_steps, settings.max_steps)
        sample_count = self.step_count * batch_size
        epochs = [
            rng.permutation(np.append(frauds, rng.choice(legitimate, legitimate_count, False)))
            for _ in range(math.ceil(sample_count / row_count))
        ]
        self.sampled_indices = np.concatenate(epochs)[:sample_count].reshape(
            self.step_count, batch_size
        )

        # Row weights are normalised to mean 1 per class, and `prior_shift` compensates.
        totals = np.array([split.weights[indices].sum() for indices in (legitimate, frauds)])
        self._mean_weights = totals / [len(legitimate), len(frauds)]
        self.sample_log_odds = math.log(len(frauds) / legitimate_count)
        self.prior_shift = math.log(totals[1] / totals[0]) - self.sample_log_odds

        validation_samples, weights = [], []
        sampled_fractions = (legitimate_count / len(legitimate), 1.0)
        for class_indices, fraction in zip(
            _split_by_class(split, split.held), sampled_fractions, strict=True
        ):
            validation_samples.append(rng.permutation(class_indices)[:MAX_VALIDATION_ROWS])
            weights.append(
                self._normalize_weights(validation_samples[-1])
                * fraction
                * len(class_indices)
                / len(validation_samples[-1])
            )
        self.validation_indices = np.concatenate(validation_samples)
        self._validation_weights = np.concatenate(weights)

    def run(
        self, step: Callable[[Batch], float], validate: Callable[[], bool], context: FitContext
    ) -> int:
        """Train until `step_count` or early stopping, and return the number of steps taken.

        `step` trains on a batch and returns its loss. `validate` returns whether the validation
        loss improved.
        """
        interval = max(self.step_count // self.settings.n_checks, MIN_STEPS_BETWEEN_VALIDATIONS)
        losses, stale_count = [], 0
        for step_number, batch in enumerate(self._iter_batches(), 1):
            losses.append(step(batch))
            if (self.step_count - step_number) % interval or step_number < min(
                interval, self.step_count
            ):
                continue
            context.curves.setdefault("training_loss", []).append(float(np.mean(losses)))
            losses.clear()
            stale_count = 0 if validate() else stale_count + 1
            context.progress(
                step_number / self.step_count, f"step {step_number} of {self.step_count}"
            )
            if stale_count == self.settings.patience:
                break
        return step_number

    def record_validation_loss(self, log_odds: np.ndarray, context: FitContext) -> float:
        """Return and record the log loss of `validation_indices`, at the sample's fraud rate."""
        loss = compute_logistic_loss(
            log_odds, self.split.labels[self.validation_indices], self._validation_weights
        )
        context.curves.setdefault("held_loss", []).append(loss)
        return loss

    def _iter_batches(self) -> Iterator[Batch]:
        for step_number, indices in enumerate(self.sampled_indices, 1):
            fraction = step_number / self.step_count
            yield Batch(
                row_indices=indices,
                labels=self.split.labels[indices],
                weights=self._normalize_weights(indices),
                learning_rate=self.settings.learning_rate * min(20 * fraction, 1.05 - fraction),
                averaging_rate=min(8 / step_number, 1.0),  # Averages about the last 1/8 of steps.
            )

    def _normalize_weights(self, row_indices: np.ndarray) -> np.ndarray:
        class_means = self._mean_weights[self.split.labels[row_indices].astype(int)]
        return (self.split.weights[row_indices] / class_means).astype(np.float32)


def _split_by_class(split: Split, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return row_indices[split.labels[row_indices] == 0], row_indices[split.labels[row_indices] == 1]
