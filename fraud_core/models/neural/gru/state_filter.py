"""A hidden Markov model with a baseline for each account, and states that all accounts share.

There are too few labels for a network to learn the rows that precede a fraud. This model has so
few parameters that they suffice, and it also learns from the columns of every row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fraud_core.features.encoders.ordinal import MAX_CARDINALITY
from fraud_core.models.bagging import compute_logistic_loss
from fraud_core.models.neural.gru import kernels
from fraud_core.models.neural.gru.observations import Observations

# The meaning of the states at initialization. Training may change it.
STATE_COUNT = 4
_NORMAL, _BEFORE_FRAUD, _FRAUD, _AFTER_FRAUD = range(STATE_COUNT)
_NEIGHBOR_ROWS = 6  # Rows on each side of a fraud that start in the states before and after it.
_ROUNDS_PER_EVALUATION = 5
_PRIOR_ROWS = 5.0  # The strength with which each state is shrunk towards all rows.
_MIN_VARIANCE = 0.01


@dataclass(frozen=True)
class StateFilter:
    """A continuous value is the account's level, plus its state's shift, plus noise. A discrete
    value is the account's preferred one, a repeat of an earlier one, or a draw from its state.
    """

    initial_probabilities: np.ndarray  # (state_count,) at an account's first row.
    transition_matrix: (
        np.ndarray
    )  # (state_count, state_count) from one row's state to the next one's.
    fraud_rates: np.ndarray  # (state_count,)
    shifts: np.ndarray  # (state_count, continuous_count)
    variances: np.ndarray  # (state_count, continuous_count)
    level_variances: np.ndarray  # (continuous_count,) between accounts.
    # (discrete_count, MAX_CARDINALITY, state_count) sums to 1 together with `repeat_emissions`.
    value_emissions: np.ndarray
    repeat_emissions: np.ndarray  # (discrete_count, 2, state_count)

    def run_filter(self, observations: Observations) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the results of `kernels.run_forward_filter`. It reads no label."""
        summaries = observations.sequences.summaries
        return kernels.run_forward_filter(
            observations.numbers,
            self.compute_emission_likelihoods(observations),
            observations.sequences.layout,
            summaries["beliefs"] if summaries else self.create_prior(),
            self.transition_matrix,
            self.shifts,
            self.variances,
            self.level_variances,
        )

    def create_prior(self) -> np.ndarray:
        """Return the `initial_beliefs` of `kernels.run_forward_filter` for a new account."""
        variances = np.broadcast_to(self.level_variances, self.shifts.shape)
        belief = np.column_stack([self.initial_probabilities, np.zeros_like(variances), variances])
        return np.ascontiguousarray(np.tile(belief, (1, 2, 1, 1)))

    def to_log_odds(self, states: np.ndarray) -> np.ndarray:
        probabilities = (states * self.fraud_rates).sum(axis=1)
        return np.log(probabilities) - np.log1p(-probabilities)

    def compute_emission_likelihoods(self, observations: Observations) -> np.ndarray:
        return kernels.compute_emission_likelihoods(
            observations.categories,
            observations.value_frequencies,
            self.value_emissions,
            self.repeat_emissions,
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by their keys in a saved model."""
        return {
            "first": self.initial_probabilities,
            "moves": self.transition_matrix,
            "fraud_rates": self.fraud_rates,
            "shifts": self.shifts,
            "variances": self.variances,
            "level_variances": self.level_variances,
            "by_value": self.value_emissions,
            "by_habit": self.repeat_emissions,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "StateFilter":
        return StateFilter(
            initial_probabilities=arrays["first"],
            transition_matrix=arrays["moves"],
            fraud_rates=arrays["fraud_rates"],
            shifts=arrays["shifts"],
            variances=arrays["variances"],
            level_variances=arrays["level_variances"],
            value_emissions=arrays["by_value"],
            repeat_emissions=arrays["by_habit"],
        )


def fit_state_filter(
    observations: Observations, labels: np.ndarray, max_rounds: int
) -> tuple[StateFilter, list[float]]:
    """Fit by expectation-maximisation. Return the filter, and its log loss at each evaluation.

    The states may converge to patterns that are unrelated to fraud. So this returns the filter with
    the lowest log loss on `labels`, and stops early when that loss stops decreasing.
    """
    trainer = _Trainer(observations, labels)
    best, losses = trainer.model, []
    for round_count in range(0, max_rounds + 1, _ROUNDS_PER_EVALUATION):
        for _ in range(min(round_count, _ROUNDS_PER_EVALUATION)):
            trainer.update_states()
            trainer.update_model()
        log_odds = trainer.model.to_log_odds(trainer.model.run_filter(observations)[0])
        losses.append(compute_logistic_loss(log_odds, labels, np.ones(len(labels))))
        if losses[-1] == min(losses):
            best = trainer.model
        if len(losses) > 2 and min(losses[-2:]) > min(losses[:-2]) * (1 - 1e-4):
            break
    return best, losses


class _Trainer:
    """Alternately updates the model, the accounts' levels and the rows' state probabilities."""

    def __init__(self, observations: Observations, labels: np.ndarray) -> None:
        self.observations, self.labels = observations, labels.astype(np.intp)
        self.offsets = observations.sequences.layout.offsets
        self.sizes = np.diff(self.offsets)
        self.known = (~np.isnan(observations.numbers)).astype(np.float64)
        self.numbers = np.nan_to_num(observations.numbers)

        initial_states = np.eye(STATE_COUNT)[initialize_states(labels, self.offsets)]
        self.states = 0.999 * initial_states + 0.001 * initial_states.mean(axis=0)
        later_indices = np.setdiff1d(np.arange(len(labels)), self.offsets, assume_unique=True)
        self.transition_counts = self.states[later_indices - 1].T @ self.states[later_indices]
        continuous_count, discrete_count = (
            observations.numbers.shape[1],
            observations.categories.shape[1],
        )
        # The three components overlap, so EM converges slowly without a good initialization.
        repeats = (
            np.column_stack([observations.repeat_probabilities, np.zeros(discrete_count)]) + 0.004
        )
        values = observations.value_probabilities * (1 - repeats.sum(axis=1))[:, None]
        self.model = StateFilter(
            initial_probabilities=np.full(STATE_COUNT, 1 / STATE_COUNT),
            transition_matrix=np.full((STATE_COUNT, STATE_COUNT), 1 / STATE_COUNT),
            fraud_rates=np.full(STATE_COUNT, labels.mean()),
            shifts=np.zeros((STATE_COUNT, continuous_count)),
            variances=np.full((STATE_COUNT, continuous_count), 0.5),
            level_variances=np.full(continuous_count, 0.5),
            value_emissions=np.repeat(values[:, :, None], STATE_COUNT, axis=2),
            repeat_emissions=np.repeat(repeats[:, :, None], STATE_COUNT, axis=2),
        )
        for _ in range(_ROUNDS_PER_EVALUATION):
            self.update_model()

    def update_model(self) -> None:
        self._update_numbers()
        observations, model, states = self.observations, self.model, self.states
        value_counts, repeat_counts = kernels.compute_emission_counts(
            observations.categories,
            observations.value_frequencies,
            model.value_emissions,
            model.repeat_emissions,
            states,
        )
        counts = np.concatenate([_shrink_counts(value_counts), repeat_counts], axis=1)
        counts += _PRIOR_ROWS * _normalize_counts(counts.sum(axis=2, keepdims=True) + 0.1, axis=1)
        emissions = _normalize_counts(counts, axis=1)
        fraud_counts = self.labels @ states + self.labels.mean()
        self.model = replace(
            model,
            initial_probabilities=_normalize_counts(states[self.offsets[:-1]].sum(axis=0) + 0.1),
            transition_matrix=_normalize_counts(self.transition_counts + 0.1),
            fraud_rates=fraud_counts / (states.sum(axis=0) + 1),
            value_emissions=emissions[:, :MAX_CARDINALITY].copy(),
            repeat_emissions=emissions[:, MAX_CARDINALITY:].copy(),
        )

    def update_states(self) -> None:
        model = self.model
        precisions = 1 / model.variances
        constants = model.shifts**2 * precisions + np.log(model.variances)
        weights = np.hstack([-constants / 2, model.shifts * precisions, -precisions / 2])
        # Bounded scores and _MIN_VARIANCE keep this far from overflow.
        likelihoods = np.exp(self.moments @ weights.T)
        likelihoods *= model.compute_emission_likelihoods(self.observations)
        likelihoods *= np.array([1 - model.fraud_rates, model.fraud_rates]).take(self.labels, 0)
        self.states, self.transition_counts = kernels.run_forward_backward(
            likelihoods, self.offsets, model.initial_probabilities, model.transition_matrix
        )

    def _update_numbers(self) -> None:
        model = self.model
        precisions = self.known * (self.states @ (1 / model.variances))
        shifts = self.known * (self.states @ (model.shifts / model.variances))
        level_uncertainties = 1 / (
            1 / model.level_variances + np.add.reduceat(precisions, self.offsets[:-1])
        )
        levels = level_uncertainties * np.add.reduceat(
            precisions * self.numbers - shifts, self.offsets[:-1]
        )
        levels -= levels.mean(axis=0)  # The shifts absorb the common mean.

        residuals = self.known * (self.numbers - np.repeat(levels, self.sizes, axis=0))
        squares = residuals**2 + self.known * np.repeat(level_uncertainties, self.sizes, axis=0)
        self.moments = np.hstack(
            [self.known, residuals, squares]
        )  # (row_count, 3 * continuous_count)
        totals = self.states.T @ self.moments
        totals += _PRIOR_ROWS * totals.sum(axis=0) / len(self.labels)
        counts, sums, sums_of_squares = np.split(totals, 3, axis=1)
        means = sums / counts
        self.model = replace(
            model,
            shifts=means,
            variances=np.maximum(sums_of_squares / counts - means**2, _MIN_VARIANCE),
            level_variances=np.mean(levels**2 + level_uncertainties, axis=0),
        )


def initialize_states(labels: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return each row's initial state, from its distance to a fraud of its account."""
    accounts = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    frauds = np.flatnonzero(labels)
    states = np.full(len(labels), _NORMAL)
    for state, direction in ((_AFTER_FRAUD, 1), (_BEFORE_FRAUD, -1)):
        neighbors = np.clip(
            frauds[:, None] + direction * np.arange(1, _NEIGHBOR_ROWS + 1), 0, len(labels) - 1
        )
        states[neighbors[accounts[neighbors] == accounts[frauds, None]]] = state
    states[frauds] = _FRAUD
    return states


def _shrink_counts(counts: np.ndarray) -> np.ndarray:
    """Shrink each state's counts towards the pooled distribution of all states.

    This is the James-Stein estimator, on (discrete_count, value_count, state_count) counts.
    """
    pooled = counts.sum(axis=2, keepdims=True)
    expected = _normalize_counts(pooled + 1e-9, axis=1) * counts.sum(axis=1, keepdims=True)
    chi_squared = ((counts - expected) ** 2 / (expected + 1e-9)).sum(axis=1, keepdims=True)
    degrees_of_freedom = (pooled > 0).sum(axis=1, keepdims=True) - 1
    signal_fraction = np.maximum(1 - degrees_of_freedom / (chi_squared + 1e-9), 0)
    return expected + signal_fraction * (counts - expected)


def _normalize_counts(counts: np.ndarray, axis: int = -1) -> np.ndarray:
    return counts / counts.sum(axis=axis, keepdims=True)
