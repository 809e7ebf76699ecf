"""Attribution of a model's log-odds to its inputs, directly and through its parent models."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fraud_core.features.model_input import ModelInput
from fraud_core.models.base import Model
from fraud_core.models.bundle import ModelBundle
from fraud_core.models.occlusion import compute_occlusion_attributions, list_input_names

ArraysByName = dict[str, np.ndarray]  # Each is (len(row_indices),).
_PARENT_SCORE_STEP = 0.25  # In log-odds: the finite difference that gives a parent's weight.


def compute_feature_importances(
    model: Model,
    rows: ModelInput,
    row_indices: np.ndarray,
    parent_importances: Mapping[str, Mapping[str, float]],
) -> dict[str, float]:
    """Return the mean absolute contribution of each input to the log-odds of `row_indices`.

    `parent_importances` holds the same for each parent model, so that none has to be loaded.
    """
    contributions, weights = _explain_model(model, rows, row_indices)
    importances = {name: float(np.abs(values).mean()) for name, values in contributions.items()}
    for parent, weight in weights.items():
        for name, importance in parent_importances[parent].items():
            importances[name] = importances.get(name, 0) + float(np.abs(weight).mean()) * importance
    return importances


def compute_contributions(
    bundle: ModelBundle, rows: ModelInput, row_indices: np.ndarray
) -> np.ndarray:
    """Return the (input_count, len(row_indices)) contributions to the calibrated log-odds.

    The inputs are `list_input_names(rows)`. `rows` must hold the parent scores of `row_indices`.
    """
    input_indices = {name: index for index, name in enumerate(list_input_names(rows))}
    matrices: dict[str, np.ndarray] = {}  # By digest, since parents share parents.

    def compute_matrix(current: ModelBundle) -> np.ndarray:
        if current.sha256 not in matrices:
            parent_scores = {name: rows.parent_scores[name] for name in current.parents}
            inputs = replace(rows, parent_scores=parent_scores) if rows.parent_scores else rows
            direct, weights = _explain_model(current.model, inputs, row_indices)
            matrix = np.zeros((len(input_indices), len(row_indices)))
            if direct:
                matrix[[input_indices[name] for name in direct]] = list(direct.values())
            for parent, weight in weights.items():
                matrix += weight * compute_matrix(current.parents[parent])
            matrix *= current.calibration.slope
            matrices[current.sha256] = matrix
        return matrices[current.sha256]

    return compute_matrix(bundle)


def _explain_model(
    model: Model, rows: ModelInput, row_indices: np.ndarray
) -> tuple[ArraysByName, ArraysByName]:
    """Return the contributions of the inputs that `model` reads, and its parents' weights."""
    if (contributions := model.compute_contributions(rows, row_indices)) is not None:
        # Such a model's log-odds are additive in its parents' scores.
        return contributions, dict.fromkeys(rows.parent_scores, np.ones(len(row_indices)))
    rows, row_indices = rows.select_rows(row_indices), np.arange(len(row_indices))
    scores, weights = model.score(rows, row_indices), {}
    for parent, parent_scores in rows.parent_scores.items():
        shifted = {**rows.parent_scores, parent: parent_scores + _PARENT_SCORE_STEP}
        differences = model.score(replace(rows, parent_scores=shifted), row_indices) - scores
        if differences.any():
            weights[parent] = differences / _PARENT_SCORE_STEP
    if weights and np.array_equal(model.score(_mask_inputs(rows), row_indices), scores):
        return {}, weights  # A blend reads its parents alone.
    return compute_occlusion_attributions(
        rows, row_indices, lambda copies, _: model.score(copies, np.arange(len(copies)))
    ), weights


def _mask_inputs(rows: ModelInput) -> ModelInput:
    features = np.full_like(rows.features, np.nan)
    return replace(rows, frame=rows.frame.clear(len(rows)), features=features)
