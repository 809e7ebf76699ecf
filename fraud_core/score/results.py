"""The step from a `ModelInput` to the result columns, shared by batch and online scoring."""

from typing import Any

import numpy as np
import polars as pl

from fraud_core.features.model_input import FrameOrRecord, ModelInput
from fraud_core.models.bundle import ModelBundle
from fraud_core.models.policy import APPROVE, DECISIONS
from fraud_core.score.explanations import REASON_COLUMNS, compute_reasons

PROBABILITY = "fraud_probability"
DECISION = "decision"


def get_result_schema(reasons: bool = True) -> pl.Schema:
    """Return the names and types of the result columns, in order."""
    text_columns = [DECISION, *(REASON_COLUMNS if reasons else ())]
    return pl.Schema({PROBABILITY: pl.Float64(), **dict.fromkeys(text_columns, pl.String())})


def compute_results(
    bundle: ModelBundle,
    rows: ModelInput,
    row_indices: np.ndarray,
    typed: pl.DataFrame,
    *,
    reasons: bool = True,
) -> pl.DataFrame:
    """Return the result columns for `typed`, whose rows are at `row_indices` in `rows`."""
    probabilities, actions, texts = _score_rows(bundle, rows, row_indices, typed, reasons)
    results = pl.DataFrame(
        {PROBABILITY: probabilities, DECISION: pl.Series(DECISIONS).gather(actions)}
    )
    if texts is None:
        return results
    is_flagged = actions != APPROVE
    # Approved rows take a null, which follows the reasons of the flagged rows.
    indices = pl.Series(np.where(is_flagged, np.cumsum(is_flagged) - 1, texts.shape[1]))
    columns = zip(REASON_COLUMNS, texts.tolist(), strict=True)
    return results.hstack(
        [pl.Series(name, [*values, None], pl.String).gather(indices) for name, values in columns]
    )


def compute_event_result(
    bundle: ModelBundle, rows: ModelInput, row_index: int, typed: FrameOrRecord, *, reasons: bool
) -> dict[str, Any]:
    """Return the only row of `compute_results`, without the fixed cost of building a frame."""
    probabilities, actions, texts = _score_rows(bundle, rows, np.array([row_index]), typed, reasons)
    result = {PROBABILITY: probabilities.item(), DECISION: DECISIONS[actions.item()]}
    if texts is None:
        return result
    if not texts.size:
        return result | dict.fromkeys(REASON_COLUMNS)
    return result | dict(zip(REASON_COLUMNS, texts[:, 0].tolist(), strict=True))


def _score_rows(
    bundle: ModelBundle,
    rows: ModelInput,
    row_indices: np.ndarray,
    typed: FrameOrRecord,
    reasons: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the probabilities, the actions, and `compute_reasons` of the rows not approved."""
    distinct: np.ndarray = row_indices
    inverse: np.ndarray | slice = slice(None)
    if len(row_indices) > 1 and (np.diff(row_indices) <= 0).any():
        distinct, inverse = np.unique(row_indices, return_inverse=True)
    rows = bundle.add_parent_scores(rows, distinct)
    probabilities = bundle.predict_probabilities(rows, distinct)[inverse]
    actions = bundle.policy.choose_actions(probabilities, typed)
    texts = compute_reasons(bundle, rows, row_indices[actions != APPROVE]) if reasons else None
    return probabilities, actions, texts
