"""The state filter's observations: continuous columns as normal scores, and discrete columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import chdtrc, ndtr

from fraud_core.features.encoders.ordinal import MAX_CARDINALITY
from fraud_core.features.entity_index import EntityIndex
from fraud_core.models.neural.gru.kernels import compute_value_frequencies
from fraud_core.models.neural.gru.sequences import Sequences

_NORMAL_SCORES = np.linspace(-3.5, 3.5, 29)
_MIN_CONTINUOUS_VALUES = 12  # A numeric column with fewer distinct values is discrete.
_MAX_MODE_FRACTION = 0.2  # So is one with a larger fraction of its rows at one value.
_MAX_CORRELATION = 0.7  # With another column, or with the column's centered previous row.
_CUTS = (-1, -0.3, 0.3, 1)
_SIGNIFICANCE = 1e-3


@dataclass(frozen=True)
class Observations:
    sequences: Sequences
    numbers: np.ndarray  # (row_count, continuous_count) standard normal; NaN if missing.
    categories: np.ndarray  # (row_count, discrete_count) codes below MAX_CARDINALITY.
    # These two are the results of `compute_value_frequencies`.
    value_frequencies: np.ndarray
    frequency_snapshots: np.ndarray
    value_probabilities: np.ndarray  # These two are the encoder's.
    repeat_probabilities: np.ndarray


@dataclass(frozen=True)
class ObservationEncoder:
    quantiles: np.ndarray  # (number_count, len(_NORMAL_SCORES))
    continuous_columns: np.ndarray  # Indices of numbers.
    discrete_columns: np.ndarray  # Indices of the categories followed by the numbers.
    value_probabilities: np.ndarray  # (discrete_count, MAX_CARDINALITY) over all accounts.
    repeat_probabilities: np.ndarray  # (discrete_count,) of an account's preferred value.

    @classmethod
    def fit(
        cls,
        numbers: np.ndarray,
        categories: np.ndarray,
        entity_index: EntityIndex,
        phases: np.ndarray,
    ) -> Self:
        """Select among columns that follow `entity_index`. `phases` is `initialize_states`.

        The filter's few states fit whatever explains the columns best. So this omits a column that
        is independent of the phase; a counter or a clock, with which states would mean early and
        late; and a near copy of another column, whose evidence would count twice.
        """
        later_indices = np.flatnonzero(entity_index.earlier_counts > 0)
        quantiles = np.zeros((numbers.shape[1], len(_NORMAL_SCORES)))
        continuous: dict[int, np.ndarray] = {}
        candidates = dict(enumerate(categories.T))
        for column, values in enumerate(numbers.T):
            known = values[~np.isnan(values)]
            if not len(known):
                continue
            quantiles[column] = np.quantile(known, ndtr(_NORMAL_SCORES))
            scores = np.nan_to_num(
                np.interp(values, *_compute_normal_score_knots(quantiles[column]))
            )
            centered = _center_by_account(scores, entity_index)
            if (
                _compute_cosine(centered[later_indices], centered[later_indices - 1])
                > _MAX_CORRELATION
            ):
                continue
            counts = np.unique(known, return_counts=True)[1]
            if len(counts) < _MIN_CONTINUOUS_VALUES or counts.max() > _MAX_MODE_FRACTION * len(
                known
            ):
                candidates[categories.shape[1] + column] = _assign_bins(
                    values, _compute_bin_edges(quantiles[column])
                )
            elif any(
                _is_dependent(np.digitize(part, _CUTS), phases) for part in (scores, centered)
            ) and all(
                abs(_compute_cosine(centered, other)) < _MAX_CORRELATION
                for other in continuous.values()
            ):
                continuous[column] = centered

        discrete: dict[int, np.ndarray] = {}
        value_probabilities, repeat_probabilities = [], []
        for column, values in candidates.items():
            repeats = values[later_indices] == values[later_indices - 1]
            if (
                _is_dependent(values, phases) or _is_dependent(repeats, phases[later_indices])
            ) and all(
                _compute_cramers_v(values, other) < _MAX_CORRELATION for other in discrete.values()
            ):
                discrete[column] = values
                value_counts = np.bincount(values, minlength=MAX_CARDINALITY) + 1 / MAX_CARDINALITY
                value_probabilities.append(value_counts / value_counts.sum())
                # Two rows of an account agree if both have its preferred value, or at random.
                random_agreement = value_probabilities[-1] @ value_probabilities[-1]
                excess = (repeats.sum() / max(len(later_indices), 1) - random_agreement) / (
                    1 - random_agreement
                )
                repeat_probabilities.append(np.sqrt(np.clip(excess, 0, 0.98)))
        return cls(
            quantiles,
            np.array(list(continuous), int),
            np.array(list(discrete), int),
            np.reshape(value_probabilities, (-1, MAX_CARDINALITY)),
            np.array(repeat_probabilities),
        )

    def transform(self, sequences: Sequences, category_sizes: Sequence[int]) -> Observations:
        """`category_sizes` has the number of codes of each of `sequences.categories`."""
        numbers, categories = sequences.numbers, sequences.categories
        scores = np.empty((len(numbers), len(self.continuous_columns)))
        for index, column in enumerate(self.continuous_columns):
            scores[:, index] = np.interp(numbers[:, column], *self._normal_score_knots[column])
        codes = np.empty((len(numbers), len(self.discrete_columns)), np.int32)
        for index, column in enumerate(self.discrete_columns):
            if (number := column - categories.shape[1]) >= 0:
                codes[:, index] = _assign_bins(numbers[:, number], self._bin_edges[number])
            else:
                codes[:, index] = categories[:, column]
        summaries = sequences.summaries
        frequencies, snapshots = compute_value_frequencies(
            codes,
            sequences.layout,
            summaries["frequencies"] if summaries else self.create_prior(category_sizes),
            np.cumsum([0, *self._count_codes(category_sizes)]),
            self.value_probabilities,
            self.repeat_probabilities,
        )
        if sequences.is_occluded is not None:
            frequencies[sequences.is_occluded[:, self.discrete_columns]] = np.nan
        return Observations(
            sequences,
            scores,
            codes,
            frequencies,
            snapshots,
            self.value_probabilities,
            self.repeat_probabilities,
        )

    def create_prior(self, category_sizes: Sequence[int]) -> np.ndarray:
        """Return the `initial_states` of `compute_value_frequencies` for a new account."""
        sizes = self._count_codes(category_sizes)
        priors = [row[:size] for row, size in zip(self.value_probabilities, sizes, strict=True)]
        return np.tile(np.concatenate([*priors, *priors, [0.0]]), (1, 2, 1))

    def _count_codes(self, category_sizes: Sequence[int]) -> list[int]:
        sizes = [*category_sizes, *(len(edges) + 2 for edges in self._bin_edges)]
        return [sizes[column] for column in self.discrete_columns]

    @cached_property
    def _normal_score_knots(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(map(_compute_normal_score_knots, self.quantiles))

    @cached_property
    def _bin_edges(self) -> list[np.ndarray]:
        return list(map(_compute_bin_edges, self.quantiles))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by their keys in a saved model."""
        return {
            "quantiles": self.quantiles,
            "smooth": self.continuous_columns,
            "chosen": self.discrete_columns,
            "shares": self.value_probabilities,
            "loyalties": self.repeat_probabilities,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "ObservationEncoder":
        return ObservationEncoder(
            quantiles=arrays["quantiles"],
            continuous_columns=arrays["smooth"],
            discrete_columns=arrays["chosen"],
            value_probabilities=arrays["shares"],
            repeat_probabilities=arrays["loyalties"],
        )


def _compute_normal_score_knots(quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, inverse = np.unique(quantiles, return_inverse=True)
    # A value that spans several quantiles gets the mean score of its rows.
    density = np.exp(-(_NORMAL_SCORES**2) / 2)
    return distinct, np.bincount(inverse, density * _NORMAL_SCORES) / np.bincount(inverse, density)


def _compute_bin_edges(quantiles: np.ndarray) -> np.ndarray:
    return np.unique(quantiles[::2])


def _assign_bins(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), 0, 1 + edges.searchsorted(values))


def _center_by_account(scores: np.ndarray, entity_index: EntityIndex) -> np.ndarray:
    sizes = np.diff(entity_index.offsets)
    return scores - np.repeat(np.add.reduceat(scores, entity_index.offsets[:-1]) / sizes, sizes)


def _compute_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return first @ second / (np.sqrt((first @ first) * (second @ second)) + 1e-9)


def _is_dependent(values: np.ndarray, phases: np.ndarray) -> bool:
    statistic, (value_count, phase_count) = _compute_chi_squared(values, phases)
    degrees_of_freedom = (value_count - 1) * (phase_count - 1)
    return (
        min(value_count, phase_count) > 1 and chdtrc(degrees_of_freedom, statistic) < _SIGNIFICANCE
    )


def _compute_cramers_v(first: np.ndarray, second: np.ndarray) -> float:
    """Return 0 for independent columns, and 1 if one determines the other."""
    statistic, shape = _compute_chi_squared(first, second)
    return np.sqrt(statistic / len(first) / (min(shape) - 1))


def _compute_chi_squared(first: np.ndarray, second: np.ndarray) -> tuple[float, tuple[int, ...]]:
    """Return Pearson's statistic, and how many values each of the two columns has."""
    table = np.bincount(first * MAX_CARDINALITY + second, minlength=MAX_CARDINALITY**2).reshape(
        -1, MAX_CARDINALITY
    )
    table = table[np.ix_(table.any(axis=1), table.any(axis=0))]
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(first)
    return ((table - expected) ** 2 / expected).sum(), table.shape
