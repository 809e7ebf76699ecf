"""Tables with edge-case column types and widths. The contract suite covers an ordinary table."""

import numpy as np
import polars as pl
import pytest
import torch
from pydantic import ValidationError

from fraud_core.evaluation.metrics import compute_auroc
from fraud_core.models.base import FitContext
from fraud_core.models.catalog import FAMILIES
from fraud_core.models.neural.transformer import TransformerSettings
from tests.support.gpu import requires_gpu
from tests.support.payments import prepare_frame

pytestmark = pytest.mark.integration

ROW_COUNT = 1500


def generate_numeric_columns(rng, fraud):
    return {"size": rng.normal(2 * fraud)}


def generate_categorical_columns(rng, fraud):
    return {name: rng.choice(list("abc"), ROW_COUNT) for name in "pq"} | {
        "way": np.where(rng.random(ROW_COUNT) < 0.1 + 0.75 * fraud, "web", "till")
    }


def generate_informative_nulls(rng, fraud):
    is_missing = rng.random(ROW_COUNT) < 0.1 + 0.75 * fraud
    return {
        "size": np.where(is_missing, np.nan, rng.normal(size=ROW_COUNT)),
        "age": rng.random(ROW_COUNT),
    }


def generate_wide_table(rng, fraud):
    numbers = {f"n{i}": rng.normal(fraud * (i % 30 == 0)) for i in range(300)}
    return numbers | {f"c{i}": rng.choice(list("abc"), ROW_COUNT) for i in range(100)}


@pytest.fixture(
    scope="module",
    params=[
        generate_numeric_columns,
        generate_categorical_columns,
        generate_informative_nulls,
        generate_wide_table,
    ],
)
def prepared(request, tmp_path_factory):
    rng = np.random.default_rng(0)
    fraud = (rng.random(ROW_COUNT) < 0.15).astype(int)
    frame = pl.DataFrame(request.param(rng, fraud) | {"fraud": fraud}, nan_to_null=True)
    return prepare_frame(frame, tmp_path_factory.mktemp("shape"), label="fraud")


@pytest.mark.parametrize("family", ["tab_transformer", "ft_transformer"])
def test_fit_save_and_load(family, prepared, tmp_path):
    model_type, context = FAMILIES[family].import_class(), FitContext()
    settings = model_type.presets["default"].model_copy(update={"min_steps": 100})
    model = model_type(settings)
    model.fit(prepared.rows, prepared.split, context)
    model.save(tmp_path)
    scores = model_type.load(tmp_path, settings).score(prepared.rows, prepared.split.test)
    assert compute_auroc(prepared.test_labels, scores) > 0.78
    assert len(context.curves["training_loss"]) == len(context.curves["held_loss"]) > 1


@requires_gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("family", ["tab_transformer", "ft_transformer"])
def test_a_gpu_fit_is_repeatable_and_scores_the_same_on_a_cpu(
    family, cuda_graphs, prepared, tmp_path, monkeypatch
):
    model_type, rows, test = FAMILIES[family].import_class(), prepared.rows, prepared.split.test
    settings = model_type.presets["article"].model_copy(
        update={"min_steps": 30, "epochs": 1, "cuda_graphs": cuda_graphs}
    )
    first, second = model_type(settings), model_type(settings)
    for model in (first, second):
        model.fit(rows, prepared.split, FitContext())
    expected = first.score(rows, test)
    assert first.get_fitted_params()["device"] == "cuda"
    np.testing.assert_array_equal(second.score(rows, test), expected)

    first.save(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaded = model_type.load(tmp_path, settings)
    assert loaded.network.output.bias.is_cpu
    np.testing.assert_allclose(loaded.score(rows, test), expected, atol=1e-9, rtol=0)


def test_n_heads_must_divide_d_token():
    with pytest.raises(ValidationError, match="must divide"):
        TransformerSettings(d_token=32, n_heads=5)
