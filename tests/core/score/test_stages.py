"""A saved blend, from raw rows: each stage alone, and the evidence."""

import numpy as np
import polars as pl
import pytest

from fraud_core.benchmark import train_models
from fraud_core.errors import InputError
from fraud_core.models.catalog import choose_models
from fraud_core.score import PROBABILITY, Scorer
from fraud_core.score.stages import score_stages
from fraud_core.settings import SYSTEM_ONE_BASE_VARIABLE
from fraud_core.store import Store
from fraud_core.train import train
from tests.support.payments import generate_payments, prepare_frame, train_models_locally
from tests.support.tiny_laya import write_tiny_checkpoint

ROWS = generate_payments(1200).select("amount", "channel", "distance", "fraud")


def train_and_keep_any_epoch(job):
    settings = {"keep_only_gains": False, "sample_rows": 200, "gate_doubt": 0.8}
    return train(
        job.model_copy(update={"settings": settings}) if job.model.name == "system_one" else job
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stages")
    prepared = prepare_frame(ROWS, directory, label="fraud")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SYSTEM_ONE_BASE_VARIABLE, str(write_tiny_checkpoint(directory / "base")))
        specs = choose_models(["system_one_blend"])
        models, skipped = train_models(
            prepared.ref, specs, Store(directory), threads=1, trainer=train_and_keep_any_epoch
        )
    assert not skipped
    return {model.name: model for model in models}


def test_a_blend_gives_what_each_of_its_stages_gives_alone(trained):
    raw = ROWS.drop("fraud").head(60)
    scorers = {name: Scorer.load(model.bundle_folder) for name, model in trained.items()}
    stages = score_stages(scorers["system_one_blend"], raw)

    for column, name in zip(("tree", "system_one", "blend"), scorers, strict=True):
        alone = scorers[name].score(raw)[PROBABILITY]
        np.testing.assert_allclose(stages[column], alone, atol=1e-9)
    assert 0 < stages["encoded"].sum() < len(raw)
    for evidence, channel in zip(stages["evidence"], raw["channel"], strict=True):
        assert evidence.startswith("tree 0.") and f" channel: {channel}" in evidence
    without_blend = score_stages(scorers["system_one"], raw)
    assert without_blend.select(pl.col("encoded", "evidence")).equals(stages["encoded", "evidence"])


def test_with_no_correction_it_gives_the_trees_probabilities_and_one_note(tmp_path, monkeypatch):
    monkeypatch.setenv(SYSTEM_ONE_BASE_VARIABLE, str(write_tiny_checkpoint(tmp_path / "base")))
    prepared = prepare_frame(generate_payments(), tmp_path)
    settings = {"system_one": {"gate_tokens": 1}, "xgboost": {"n_seeds": 1}}
    tree, *stacked = train_models_locally(
        prepared, tmp_path, ["system_one_blend"], **settings
    ).values()
    for model in stacked:
        np.testing.assert_allclose(model.probabilities, tree.probabilities, rtol=0.01)
    (note,) = (note for model in stacked for note in model.diagnostics)
    assert "did not help" in note.text


def test_the_blend_names_the_base(trained):
    assert trained["system_one_blend"].facts["base"] == trained["system_one"].facts["base"]
    assert trained["system_one"].settings["base"] == trained["system_one"].facts["base"]


def test_a_model_without_stages_is_refused(trained):
    with pytest.raises(InputError, match="xgboost has no stages"):
        score_stages(Scorer.load(trained["xgboost"].bundle_folder), ROWS.head(1))
