"""The `system_one` family: fitting, saving, the pretrained base and the backend process."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest

from fraud_core.errors import DoesNotApply, InputError
from fraud_core.evaluation.metrics import compute_average_precision
from fraud_core.models.base import FitContext
from fraud_core.models.system_one.backend_process import create_backend
from fraud_core.models.system_one.model import SystemOne
from fraud_core.models.system_one.pretrained import PretrainedBase
from fraud_core.models.system_one.settings import CARD, CPU
from fraud_core.settings import SYSTEM_ONE_BASE_VARIABLE, TORCH_HELPER_VARIABLE
from fraud_core.utils.parallel import get_core_count
from tests.support.messages import generate_messages
from tests.support.tiny_laya import write_tiny_checkpoint

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("laya"))


def fit(base, rows, split, preset=CPU, **overrides):
    overrides = {"base": str(base), "head_learning_rate": 1e-2, "gate_doubt": 0.9, **overrides}
    model, context = SystemOne(preset.model_copy(update=overrides)), FitContext()
    out_of_fold_logits = model.fit(rows, split, context)
    return (
        model,
        out_of_fold_logits,
        " ".join(diagnostic.text for diagnostic in context.diagnostics),
    )


@pytest.fixture(scope="module")
def informative_data():
    return generate_messages(is_text_informative=True)


@pytest.fixture(scope="module")
def fitted(base, informative_data):
    return fit(base, *informative_data[:2])


@pytest.fixture(scope="module")
def saved(fitted, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    fitted[0].save(directory)
    return directory


def test_only_rows_within_the_cascade_threshold_are_corrected(fitted, informative_data, base):
    (model, out_of_fold_logits, diagnostics), (rows, split, labels) = fitted, informative_data
    test, tree = split.test, rows.parent_scores["xgboost"][split.test]
    scores, encoded = model.score(rows, test), model.is_encoded(rows, test)
    assert (
        compute_average_precision(labels[test], scores)
        > compute_average_precision(labels[test], tree) + 0.15
    )
    assert 0.3 < encoded.mean() < 0.8
    np.testing.assert_array_equal(scores != tree, encoded)
    np.testing.assert_array_equal(np.flatnonzero(~np.isnan(out_of_fold_logits)), split.held)
    assert model.get_fitted_params()["base"] == str(base)
    assert f"base {base} on " in diagnostics and "kept epoch" in diagnostics


def test_corrections_are_attributed_to_the_text_column(fitted, informative_data):
    model, (rows, split, labels) = fitted[0], informative_data
    indices = split.test[model.is_encoded(rows, split.test)][:40]
    contributions = model.compute_contributions(rows, indices)
    assert list(contributions) == ["message"]
    assert (
        contributions["message"][labels[indices] == 1].min()
        > contributions["message"][labels[indices] == 0].max()
    )


def test_a_loaded_model_gives_a_row_the_same_score_alone(fitted, saved, informative_data):
    rows, indices = informative_data[0], informative_data[1].test[:30]
    loaded = SystemOne.load(saved, fitted[0].settings)
    alone = [loaded.score(rows, indices[index : index + 1])[0] for index in range(len(indices))]
    # A GPU scores in batches.
    tolerance = 0 if loaded.get_fitted_params()["device"] == "cpu" else 1e-4
    np.testing.assert_allclose(alone, fitted[0].score(rows, indices), rtol=0, atol=tolerance)
    assert loaded.build_prompts(rows, indices) == fitted[0].build_prompts(rows, indices)
    assert sorted(path.name for path in saved.iterdir()) == [
        "adapter.safetensors",
        "head.safetensors",
        "system_one.json",
    ]
    assert "prize" not in (saved / "system_one.json").read_text()


def test_a_loaded_model_uses_no_more_threads_than_the_cpu_quota(fitted, saved):
    import torch

    torch.set_num_threads(get_core_count() + 1)
    SystemOne.load(saved, fitted[0].settings)
    assert torch.get_num_threads() == get_core_count()


def test_uninformative_text_stops_early_and_returns_tree_scores(base, tmp_path):
    rows, split, _ = generate_messages(is_text_informative=False)
    model, _, diagnostics = fit(base, rows, split, supervised_epochs=5)
    assert len(model.state.fine_tuning.validation_losses) == 2
    assert "did not help" in diagnostics
    model.save(tmp_path)
    scores = SystemOne.load(tmp_path, model.settings).score(rows, split.test)
    np.testing.assert_array_equal(scores, rows.parent_scores["xgboost"][split.test])
    assert [path.name for path in tmp_path.iterdir()] == ["system_one.json"]


def test_an_empty_cascade_gives_a_diagnostic(base, informative_data):
    model, _, diagnostics = fit(base, *informative_data[:2], gate_tokens=1)
    assert "too few frauds" in diagnostics and model.get_fitted_params()["training_steps"] == 0


def test_a_tree_without_out_of_fold_scores_raises_does_not_apply(base, informative_data):
    rows, split, _ = informative_data
    tree = rows.parent_scores["xgboost"].copy()
    tree[split.fit] = np.nan
    with pytest.raises(DoesNotApply, match="xgboost-article has no folds"):
        fit(base, replace(rows, parent_scores={"xgboost-article": tree}), split)


def test_the_card_preset_encodes_every_row_and_reports_truncation(base, informative_data):
    rows, split, _ = informative_data
    model, _, diagnostics = fit(
        base, rows, split, CARD, gate_doubt=1, sample_rows=96, max_tokens=140
    )
    assert model.is_encoded(rows, split.test).all() and model.get_fitted_params()["kept_epoch"] == 2
    assert model.get_fitted_params()["fields_cut"] > 0 and "message on " in diagnostics
    assert "message" not in model.build_prompts(rows, split.test[:1])[0]


def test_a_base_with_no_weights_is_refused(informative_data, tmp_path, monkeypatch, base):
    monkeypatch.setenv(SYSTEM_ONE_BASE_VARIABLE, str(tmp_path / "nothing"))
    with pytest.raises(InputError, match=r"nothing has no model\.safetensors"):
        fit(base, *informative_data[:2])


def test_a_download_includes_legacy_tokenizer_files(base, monkeypatch):
    download_options = {}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, **options: download_options.update(options) or base,
    )
    PretrainedBase.resolve("makers/encoder")
    for name in ("vocab.txt", "vocab.json", "merges.txt"):
        assert any(fnmatch(name, pattern) for pattern in download_options["allow_patterns"])


def test_a_modified_base_is_rejected_and_an_identical_copy_is_accepted(
    base, fitted, saved, tmp_path, monkeypatch
):
    moved, model = (shutil.copytree(source, tmp_path / source.name) for source in (base, saved))
    state = model / "system_one.json"
    state.write_text(state.read_text().replace(str(base), str(moved)))
    with (moved / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    with pytest.raises(InputError, match="not the base that System One was trained on"):
        SystemOne.load(model, fitted[0].settings)
    monkeypatch.setenv(SYSTEM_ONE_BASE_VARIABLE, str(base))
    assert SystemOne.load(model, fitted[0].settings).get_fitted_params()["kept_epoch"] > 0


def test_a_plain_encoder_can_be_the_base(base, informative_data, tmp_path):
    from transformers import AutoTokenizer, BertConfig, BertModel, set_seed

    tokenizer = AutoTokenizer.from_pretrained(base / "tokenizer")
    tokenizer.save_pretrained(tmp_path)
    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)).save_pretrained(
        tmp_path
    )
    model, _, _ = fit(tmp_path, *informative_data[:2], lora_layers=1)
    losses = model.state.fine_tuning.validation_losses
    assert losses[-1] < losses[0] / 2

    (directory := tmp_path / "saved").mkdir()
    model.save(directory)
    loaded, rows, indices = (
        SystemOne.load(directory, model.settings),
        informative_data[0],
        informative_data[1].test[:10],
    )
    np.testing.assert_array_equal(
        loaded.compute_corrections(rows, indices), model.compute_corrections(rows, indices)
    )


def test_the_backend_process_gives_the_same_scores_without_torch_in_the_caller(
    base, fitted, informative_data
):
    script = f"""
import sys, xgboost
from tests.core.models.system_one.test_system_one import fit, generate_messages
rows, split, _ = generate_messages(is_text_informative=True)
model = fit({str(base)!r}, rows, split)[0]
print(model.score(rows, split.test).tolist())
assert "torch" not in sys.modules
"""
    wait_variables = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
    environment = {name: value for name, value in os.environ.items() if name not in wait_variables}
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=environment | {TORCH_HELPER_VARIABLE: "1", "OMP_DISPLAY_ENV": "verbose"},
        cwd=Path(__file__).parents[4],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    expected = fitted[0].score(informative_data[0], informative_data[1].test)
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=1e-3)
    if sys.platform == "linux":  # libgomp prints its settings as it loads.
        assert "GOMP_SPINCOUNT = '1000'" in result.stderr


def test_a_killed_backend_process_raises_instead_of_blocking(monkeypatch):
    monkeypatch.setenv(TORCH_HELPER_VARIABLE, "1")
    backend = create_backend()
    backend._process.kill()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="helper process ended"):
            backend.get_device()


def test_the_gpu_benchmark_requires_only_torch_transformers_and_peft():
    absent = ["polars", "pydantic", "scipy", "sklearn", "numba", "xgboost", "pandas", "pyarrow"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
from benchmarks.system_one_gpu import main
sys.argv[1:] = ["--small", "--rows", "33"]
main()
"""
    root = Path(__file__).parents[4]
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True
    )
    assert "| System One |" in result.stdout and "| float32 |" in result.stdout, result.stderr
