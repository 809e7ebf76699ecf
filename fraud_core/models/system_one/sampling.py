"""The cascade threshold, and the sampling of fine-tuning rows."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from fraud_core.models.system_one.messages import Examples


def fit_cascade_threshold(
    tree_logits: np.ndarray, uncertainty_coverage: float, max_rows: int
) -> float | None:
    """Return the largest |log-odds| of the tree that is encoded, or None to encode every row.

    A row's uncertainty is p (1 - p): the tree's expected squared error, which bounds the expected
    gain of any correction.
    """
    if uncertainty_coverage == 1 and max_rows >= len(tree_logits):
        return None
    magnitudes, counts = np.unique(np.abs(tree_logits), return_counts=True)
    cumulative_uncertainty = np.cumsum(counts * expit(magnitudes) * expit(-magnitudes))
    coverage_limit = (
        np.searchsorted(cumulative_uncertainty, uncertainty_coverage * cumulative_uncertainty[-1])
        + 1
    )
    # Tied rows are all included or all excluded, so that ties cannot exceed `max_rows`.
    budget_limit = np.searchsorted(np.cumsum(counts), max_rows, side="right")
    level_count = int(min(coverage_limit, budget_limit))
    if level_count == 0:
        return -1.0
    # Use the midpoint to the next score, so that rounding cannot move a row across the threshold.
    return float(magnitudes[level_count - 1 : level_count + 1].mean())


def draw_sample(
    tree_logits: np.ndarray,
    labels: np.ndarray,
    size: int,
    hardness: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return about `size` sampled indices, and the prior shift of each.

    Every fraud is sampled unless frauds would exceed half of `size`. Sampling probability is
    proportional to the tree's error to the power `hardness`. A row's shift is its log-odds at the
    natural fraud rate minus its log-odds in the sample; at `hardness` 0 that is logit(natural rate)
    - logit(sample rate).
    """
    is_fraud = labels == 1
    legitimate_count = min(int((~is_fraud).sum()), size - min(int(is_fraud.sum()), size // 2))
    tree_logits = np.clip(tree_logits, -30, 30)
    fraud_probabilities = _compute_inclusion_probabilities(
        expit(-tree_logits) ** hardness, is_fraud, size - legitimate_count
    )
    legitimate_probabilities = _compute_inclusion_probabilities(
        expit(tree_logits) ** hardness, ~is_fraud, legitimate_count
    )
    indices = np.flatnonzero(
        rng.random(len(tree_logits))
        < np.where(is_fraud, fraud_probabilities, legitimate_probabilities)
    )
    return indices, np.log(legitimate_probabilities[indices] / fraud_probabilities[indices])


def deduplicate_examples(
    prompts: list[str], labels: np.ndarray, offsets: np.ndarray, weights: np.ndarray
) -> Examples:
    """Merge duplicate (prompt, label) pairs, summing their weights to preserve the fraud rate."""
    first_indices: dict[tuple[str, float], int] = {}
    keys = enumerate(zip(prompts, labels.tolist(), strict=True))
    unique_indices, inverse = np.unique(
        [first_indices.setdefault(key, index) for index, key in keys], return_inverse=True
    )
    totals = np.bincount(inverse, weights)
    return Examples(
        [prompts[index] for index in unique_indices],
        labels[unique_indices],
        offsets[unique_indices],
        totals / totals.mean(),
    )


def _compute_inclusion_probabilities(
    priorities: np.ndarray, in_class: np.ndarray, sample_size: int
) -> np.ndarray:
    """Return the sampling probability that each row would have as a member of `in_class`."""
    if sample_size >= in_class.sum():
        return np.ones(len(priorities))
    class_priorities = priorities[in_class]
    log_scale = brentq(
        lambda log: np.minimum(1, class_priorities * np.exp(log)).sum() - sample_size, -60, 60
    )
    return np.minimum(1, priorities * np.exp(log_scale))
