"""Looks inside a saved System One or its blend: each stage's answer, and the evidence."""

from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

from fraud_core.errors import InputError
from fraud_core.models.system_one.model import SystemOne, get_tree_name
from fraud_core.score.scorer import Scorer


def score_stages(scorer: Scorer, raw: Any) -> pl.DataFrame:
    """Return what each stage of System One makes of raw rows.

    Args:
        scorer: A `system_one` or `system_one_blend` model.
        raw: Rows, as for `Scorer.score`.

    Returns:
        The calibrated probabilities `tree`, `system_one` and, of a blend, `blend`. `evidence` is
        the exact text that the encoder reads, or would read: `encoded` says whether it did.

    Raises:
        InputError: The model is of another family, or a row is invalid.

    Example:
        >>> from fraud_core import load_dataset, read_raw
        >>> from fraud_core.benchmark import benchmark
        >>> source = "generated:ato?rows=3000"
        >>> model = benchmark(load_dataset(source), ["system_one"]).models["system_one"]
        >>> score_stages(Scorer.load(model.bundle_folder), read_raw(source).tail(3)).columns
        ['tree', 'system_one', 'encoded', 'evidence']
    """
    bundle = scorer.bundle
    stages = {stage.spec.family: stage for stage in (*bundle.parents.values(), bundle)}
    if not bundle.spec.family.startswith("system_one"):
        raise InputError(f"{bundle.spec.name} has no stages: load system_one or system_one_blend")
    model = stages["system_one"].model
    assert isinstance(model, SystemOne)

    rows, indices = scorer.prepare_model_input(raw)
    rows = bundle.add_parent_scores(rows, np.unique(indices))
    columns = {"tree": expit(rows.parent_scores[get_tree_name(rows)][indices])}
    if "system_one_blend" in stages:
        columns["system_one"] = expit(rows.parent_scores[stages["system_one"].spec.name][indices])
        columns["blend"] = bundle.predict_probabilities(rows, indices)
    else:
        columns["system_one"] = bundle.predict_probabilities(rows, indices)
    evidence = {
        "encoded": model.is_encoded(rows, indices),
        "evidence": model.build_prompts(rows, indices),
    }
    return pl.DataFrame(columns | evidence)
