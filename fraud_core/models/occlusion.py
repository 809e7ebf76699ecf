"""Occlusion attributions: the decrease of the log-odds when one input of a row is set to null."""

from collections.abc import Callable, Iterator

import numpy as np

from fraud_core.features.model_input import ModelInput

_COPIES_PER_BATCH = 16_384


def list_input_names(rows: ModelInput) -> list[str]:
    """Return the input columns, then the features: the row order of an attribution matrix."""
    return [*rows.plan.inputs, *rows.plan.features]


def compute_occlusion_attributions(
    rows: ModelInput,
    row_indices: np.ndarray,
    score_copies: Callable[[ModelInput, slice], np.ndarray],
) -> dict[str, np.ndarray]:
    """Return the (len(row_indices),) attribution of each input column and feature.

    `score_copies(copies, batch)` returns the log-odds of `copies`, which repeat the rows
    `row_indices[batch]`: once for each of `list_input_names` with that input null, then unchanged.
    Scoring all copies in one call keeps the latency of a single row low.
    """
    names = list_input_names(rows)
    attributions = np.empty((len(names), len(row_indices)))
    for batch in _iter_batches(len(row_indices), max(1, _COPIES_PER_BATCH // (len(names) + 1))):
        copies = _build_occluded_copies(rows, row_indices[batch])
        scores = score_copies(copies, batch).reshape(len(names) + 1, -1)
        attributions[:, batch] = scores[-1] - scores[:-1]
    return dict(zip(names, attributions, strict=True))


def _iter_batches(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def _build_occluded_copies(rows: ModelInput, row_indices: np.ndarray) -> ModelInput:
    inputs, feature_count = rows.plan.inputs, len(rows.plan.features)
    copy_count = len(inputs) + feature_count + 1
    copies = rows.select_rows(np.tile(row_indices, copy_count))
    blocks = np.arange(len(copies)).reshape(copy_count, -1)
    for name, block in zip(inputs, blocks, strict=False):
        column = copies.frame[name].scatter(block, None)
        copies.frame.replace_column(copies.frame.get_column_index(name), column)
    copies.features[blocks[len(inputs) : -1], np.arange(feature_count)[:, None]] = np.nan
    return copies
