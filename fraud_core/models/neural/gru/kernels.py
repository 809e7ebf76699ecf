"""The compiled loops of the state filter. Rows are grouped by account, as in `Sequences`.

A filter state is a pair: after all rows so far, and before the rows of the latest instant. Tied
rows read the second, so that they do not see one another.
"""

import numpy as np

from fraud_core.models.neural.gru.sequences import SequenceLayout
from fraud_core.utils.jit import jit

BASELINE_DRIFT = 1e-5  # The process noise of an account's baseline, per row.
_MIN_LIKELIHOOD = 1e-100  # Keeps the probability of every state positive.


@jit(inline="always")
def _copy_values(source: np.ndarray, destination: np.ndarray) -> None:
    for index in range(source.size):
        destination.flat[index] = source.flat[index]


@jit()
def compute_value_frequencies(
    values: np.ndarray,
    layout: SequenceLayout,
    initial_states: np.ndarray,
    value_offsets: np.ndarray,
    priors: np.ndarray,
    repeat_probabilities: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return (row_count, column_count, 2) statistics of each value, and the snapshots.

    The first is the posterior probability that the value is the account's preferred one, which it
    picks with `repeat_probabilities`; otherwise it draws from `priors`. The second is its smoothed
    frequency. Both read earlier rows only. A state holds the two for each value, then the row
    count. `value_offsets` has where each column's values begin.
    """
    frequencies = np.empty((*values.shape, 2))
    state = np.empty(initial_states.shape[1:])
    snapshots = np.empty((layout.snapshot_indices.max() + 1, *state.shape))
    counts_offset = value_offsets[-1]
    for account in range(len(layout.offsets) - 1):
        _copy_values(initial_states[layout.initial_indices[account]], state)
        end = layout.offsets[account + 1]
        for row in range(layout.offsets[account], end):
            if layout.snapshot_indices[row] >= 0:
                _copy_values(state, snapshots[layout.snapshot_indices[row]])
            source = int(layout.is_tied[row])
            if not source and row + 1 < end and layout.is_tied[row + 1]:
                _copy_values(state[0], state[1])
            for column in range(values.shape[1]):
                start, value, repeat = (
                    value_offsets[column],
                    values[row, column],
                    repeat_probabilities[column],
                )
                index = start + value
                frequencies[row, column, 0] = state[source, index]
                frequencies[row, column, 1] = state[source, counts_offset + index] / (
                    state[source, -1] + 1
                )
                state[0, counts_offset + index] += 1
                gain = state[0, index] * repeat / ((1 - repeat) * priors[column, value])
                state[0, index] += gain
                scale = (1 - BASELINE_DRIFT) / (1 + gain)
                for other in range(value_offsets[column + 1] - start):
                    state[0, start + other] = (
                        scale * state[0, start + other] + BASELINE_DRIFT * priors[column, other]
                    )
            state[0, -1] += 1
    return frequencies, snapshots


@jit()
def compute_emission_likelihoods(
    values: np.ndarray,
    frequencies: np.ndarray,
    value_emissions: np.ndarray,
    repeat_emissions: np.ndarray,
) -> np.ndarray:
    """Return the (row_count, state_count) likelihoods of each row's discrete columns.

    A column whose `frequencies` are NaN is occluded, and is skipped.
    """
    likelihoods = np.ones((len(values), value_emissions.shape[2]))
    for row in range(len(values)):
        for column in range(values.shape[1]):
            if np.isnan(frequencies[row, column, 0]):
                continue
            for state in range(value_emissions.shape[2]):
                likelihoods[row, state] *= (
                    value_emissions[column, values[row, column], state]
                    + repeat_emissions[column, 0, state] * frequencies[row, column, 0]
                    + repeat_emissions[column, 1, state] * frequencies[row, column, 1]
                )
    return likelihoods


@jit()
def compute_emission_counts(
    values: np.ndarray,
    frequencies: np.ndarray,
    value_emissions: np.ndarray,
    repeat_emissions: np.ndarray,
    states: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected counts of each entry of the two emission tables."""
    value_counts, repeat_counts = np.zeros_like(value_emissions), np.zeros_like(repeat_emissions)
    for row in range(len(values)):
        for column in range(values.shape[1]):
            value = values[row, column]
            for state in range(value_emissions.shape[2]):
                common = value_emissions[column, value, state]
                preferred = repeat_emissions[column, 0, state] * frequencies[row, column, 0]
                repeat = repeat_emissions[column, 1, state] * frequencies[row, column, 1]
                scale = states[row, state] / (common + preferred + repeat)
                value_counts[column, value, state] += scale * common
                repeat_counts[column, 0, state] += scale * preferred
                repeat_counts[column, 1, state] += scale * repeat
    return value_counts, repeat_counts


@jit()
def run_forward_backward(
    likelihoods: np.ndarray,
    offsets: np.ndarray,
    initial_probabilities: np.ndarray,
    transitions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the smoothed state probabilities of each row, and the expected transition counts.

    It reads later rows, so only training may use it.
    """
    state_count = len(initial_probabilities)
    states, predicted = np.empty_like(likelihoods), np.empty_like(likelihoods)
    transition_counts = np.zeros_like(transitions)
    for account in range(len(offsets) - 1):
        start, end = offsets[account], offsets[account + 1]
        for row in range(start, end):
            total = 0.0
            for new in range(state_count):
                probability = initial_probabilities[new] if row == start else 0.0
                for old in range(state_count if row > start else 0):
                    probability += states[row - 1, old] * transitions[old, new]
                predicted[row, new] = probability
                states[row, new] = probability * (likelihoods[row, new] + _MIN_LIKELIHOOD)
                total += states[row, new]
            for new in range(state_count):
                states[row, new] /= total
        for row in range(end - 2, start - 1, -1):
            for new in range(state_count):
                predicted[row + 1, new] = states[row + 1, new] / predicted[row + 1, new]
            for old in range(state_count):
                total = 0.0
                for new in range(state_count):
                    joint = states[row, old] * transitions[old, new] * predicted[row + 1, new]
                    transition_counts[old, new] += joint
                    total += joint
                states[row, old] = total
    return states, transition_counts


@jit()
def run_forward_filter(
    numbers: np.ndarray,
    likelihoods: np.ndarray,
    layout: SequenceLayout,
    initial_beliefs: np.ndarray,
    transitions: np.ndarray,
    shifts: np.ndarray,
    variances: np.ndarray,
    level_variances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's state probabilities and its residuals from the account's levels, and the
    snapshots. No row reads a later one.

    A belief holds each state's probability, then the means and the variances of the account's
    levels given that state (Blom and Bar-Shalom's interacting multiple model filter). So a run of
    small amounts can be attributed to a state without moving the account's level.
    """
    state_count, number_count = shifts.shape
    states, residuals = np.empty((len(numbers), state_count)), numbers.copy()
    pair = np.empty(initial_beliefs.shape[1:])
    belief, instant_belief, updated = pair[0], pair[1], np.empty_like(pair[0])
    snapshots = np.empty((layout.snapshot_indices.max() + 1, *pair.shape))
    for account in range(len(layout.offsets) - 1):
        _copy_values(initial_beliefs[layout.initial_indices[account]], pair)
        for row in range(layout.offsets[account], layout.offsets[account + 1]):
            if layout.snapshot_indices[row] >= 0:
                _copy_values(pair, snapshots[layout.snapshot_indices[row]])
            if not layout.is_tied[row]:
                _copy_values(belief, instant_belief)
            _update_belief(
                instant_belief, numbers[row], likelihoods[row], shifts, variances, updated
            )
            for state in range(state_count):
                states[row, state] = updated[state, 0]
                for number in range(number_count):
                    residuals[row, number] -= (
                        instant_belief[state, 0] * instant_belief[state, 1 + number]
                    )
            if layout.is_tied[row]:  # Later rows see all the rows of this instant.
                _update_belief(belief, numbers[row], likelihoods[row], shifts, variances, updated)
            _predict_belief(updated, transitions, level_variances, belief)
    return states, residuals, snapshots


@jit(inline="always")
def _update_belief(
    belief: np.ndarray,
    numbers: np.ndarray,
    likelihoods: np.ndarray,
    shifts: np.ndarray,
    variances: np.ndarray,
    updated: np.ndarray,
) -> None:
    state_count, number_count = shifts.shape
    total = 0.0
    for state in range(state_count):
        distance, determinant = 0.0, 1.0
        for number in range(number_count):
            level, level_variance = (
                belief[state, 1 + number],
                belief[state, 1 + number_count + number],
            )
            if not np.isnan(numbers[number]):
                innovation = numbers[number] - shifts[state, number] - level
                variance = variances[state, number] + level_variance
                distance += innovation**2 / variance
                determinant *= variance
                level += innovation * level_variance / variance
                level_variance *= 1 - level_variance / variance
            updated[state, 1 + number], updated[state, 1 + number_count + number] = (
                level,
                level_variance,
            )
        likelihood = likelihoods[state] * np.exp(-distance / 2) / np.sqrt(determinant)
        updated[state, 0] = belief[state, 0] * (likelihood + _MIN_LIKELIHOOD)
        total += updated[state, 0]
    for state in range(state_count):
        updated[state, 0] /= total


@jit(inline="always")
def _predict_belief(
    belief: np.ndarray, transitions: np.ndarray, level_variances: np.ndarray, predicted: np.ndarray
) -> None:
    state_count, number_count = len(transitions), len(level_variances)
    for new in range(state_count):
        probability = 0.0
        for old in range(state_count):
            probability += belief[old, 0] * transitions[old, new]
        predicted[new, 0] = probability
        for number in range(number_count):
            mean, square = 0.0, 0.0
            for old in range(state_count):
                weight, level = belief[old, 0] * transitions[old, new], belief[old, 1 + number]
                mean += weight * level
                square += weight * (level**2 + belief[old, 1 + number_count + number])
            mean /= probability
            drift = BASELINE_DRIFT * level_variances[number]
            predicted[new, 1 + number] = mean
            predicted[new, 1 + number_count + number] = square / probability - mean**2 + drift
