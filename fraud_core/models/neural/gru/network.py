"""The GRU and its head, written once for two array libraries.

Training uses TensorFlow and scoring uses NumPy, so a saved model loads without TensorFlow.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fraud_core.models.neural.inputs import BatchLoader

D_CATEGORY = 4
ROWS_PER_BATCH = 256  # Small enough for the states to stay in cache.

Weights = dict[str, np.ndarray]
Array = Any  # NumPy's or TensorFlow's.


def initialize_weights(
    example: tuple[np.ndarray, ...],
    *,
    n_values: int,
    n_step_values: int,
    d_state: int,
    d_hidden: int,
    seed: int,
) -> Weights:
    """Return weights for inputs shaped like `example`. They give the state filter's log-odds."""
    numbers, categories, step_numbers, step_categories, _, _ = example
    random = np.random.default_rng(seed)
    d_step = step_numbers.shape[2] + D_CATEGORY * step_categories.shape[2]
    d_row = math.prod(numbers.shape[1:]) + D_CATEGORY * categories.shape[1]

    def draw_matrix(fan_in: int, *shape: int) -> np.ndarray:
        return random.normal(0, 1 / math.sqrt(max(3 * fan_in, 1)), shape)

    weights = {
        "step_embedding": draw_matrix(D_CATEGORY, n_step_values + 1, D_CATEGORY),
        "embedding": draw_matrix(D_CATEGORY, n_values + 1, D_CATEGORY),
        "row_to_hidden": draw_matrix(d_row, d_row, d_hidden),
        "state_to_hidden": np.zeros((d_state, d_hidden)),
        "hidden_bias": np.zeros(d_hidden),
        "output": np.zeros((d_hidden, 1)),
        "output_bias": np.zeros(1),
        "filter_weight": np.ones(1),
    }
    for gate in ("reset", "update", "candidate"):
        weights[f"step_to_{gate}"] = draw_matrix(d_step, d_step, d_state)
        weights[f"state_to_{gate}"] = draw_matrix(d_state, d_state, d_state)
        weights[f"{gate}_bias"] = np.zeros(d_state)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def forward(
    library: Any,
    weights: Mapping[str, Array],
    inputs: tuple[Array, ...],
    dropout: Callable[[Array], Array] = lambda values: values,
) -> Array:
    """Return (batch,) log-odds. `library` is `numpy` or `tf.experimental.numpy`.

    The inputs are those of `NetworkEncoder.create_loader`, then those of `Steps.get_windows`.
    """
    state = run_recurrence(library, weights, *inputs[2:5])
    return run_head(library, weights, (*inputs[:2], state, inputs[5]), dropout)


def run_recurrence(
    library: Any, weights: Mapping[str, Array], numbers: Array, categories: Array, present: Array
) -> Array:
    """Return the (batch, d_state) state after windows of (length, batch, ...) steps."""
    length, batch = present.shape

    def compute_gate(name: str, step: Array, state: Array) -> Array:
        from_step = step @ weights[f"step_to_{name}"] + weights[f"{name}_bias"]
        return library.tanh(from_step + state @ weights[f"state_to_{name}"])

    state = library.zeros((batch, weights["state_to_hidden"].shape[0]), numbers.dtype)
    for index in range(length):
        step = _embed_inputs(library, numbers[index], categories[index], weights["step_embedding"])
        # A sigmoid is a shifted tanh, which NumPy computes several times faster.
        reset = (compute_gate("reset", step, state) + 1) * 0.5
        update = (compute_gate("update", step, state) + 1) * (0.5 * present[index][:, None])
        state = state + update * (compute_gate("candidate", step, reset * state) - state)
    return state


def run_head(
    library: Any,
    weights: Mapping[str, Array],
    inputs: tuple[Array, ...],
    dropout: Callable[[Array], Array] = lambda values: values,
) -> Array:
    """Return (batch,) log-odds from the scored row, the recurrent state and the filter's output."""
    numbers, categories, state, filter_log_odds = inputs
    row = _embed_inputs(library, numbers, categories, weights["embedding"])
    hidden = dropout(state) @ weights["state_to_hidden"] + weights["hidden_bias"]
    hidden = hidden + row @ weights["row_to_hidden"]
    correction = dropout(library.maximum(hidden, 0.0)) @ weights["output"]
    return correction[:, 0] + weights["output_bias"] + weights["filter_weight"] * filter_log_odds


def _embed_inputs(library: Any, numbers: Array, categories: Array, embedding: Array) -> Array:
    parts = (numbers, library.take(embedding, categories, axis=0))
    flat = [library.reshape(part, (part.shape[0], math.prod(part.shape[1:]))) for part in parts]
    return library.concatenate(flat, axis=1)


def predict(weights: Weights, inputs: BatchLoader, row_indices: np.ndarray) -> np.ndarray:
    """Return (len(row_indices),) log-odds, at the precision of the weights."""
    precision = weights["output"].dtype
    log_odds = np.empty(len(row_indices))
    for start in range(0, len(row_indices), ROWS_PER_BATCH):
        part = slice(start, start + ROWS_PER_BATCH)
        log_odds[part] = forward(np, weights, cast_arrays(inputs(row_indices[part]), precision))
    return log_odds


def cast_arrays(arrays: tuple[np.ndarray, ...], precision: Any) -> tuple[np.ndarray, ...]:
    return tuple(a.astype(precision, copy=False) if a.dtype.kind == "f" else a for a in arrays)
