"""Every name that the manual of release 0.1.0 shows to users. Programs depend on each of them."""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import polars as pl
import pytest
import typer

from deployments.cli import app
from fraud_core.benchmark import benchmark
from fraud_core.compare import compare
from fraud_core.data.ato import Constants, generate
from fraud_core.data.describe import load_dataset
from fraud_core.data.files import read_raw
from fraud_core.errors import InputError
from fraud_core.evaluation.intervals import measure
from fraud_core.evaluation.resamples import Resamples
from fraud_core.models.catalog import FAMILIES, ModelSpec
from fraud_core.nightly.night import run_night
from fraud_core.nightly.registry import FolderRegistry
from fraud_core.nightly.steward import steward_of
from fraud_core.prepare import Prepared, prepare
from fraud_core.report.files import write_results
from fraud_core.score import PROBABILITY, Scorer
from fraud_core.settings import get_settings
from fraud_core.store import Store
from fraud_core.train import Job, Trained, train
from tests.support import streams

ROOT = Path(__file__).parents[1]
IMPORTS = {
    "benchmark": "benchmark",
    "compare": "compare",
    "data.ato": "Constants generate",
    "data.describe": "load_dataset",
    "data.files": "read_raw",
    "errors": "InputError DoesNotApply",
    "evaluation.intervals": "measure",
    "evaluation.resamples": "Resamples",
    "models.catalog": "ModelSpec",
    "models.xgboost.settings": "XGBoostSettings",
    "nightly.night": "run_night",
    "nightly.registry": "FolderRegistry",
    "nightly.steward": "steward_of",
    "prepare": "Prepared prepare",
    "process": "train_in_process",
    "report.files": "write_results",
    "score": "Scorer",
    "score.stages": "score_stages",
    "store": "Store",
    "train": "Job Trained train",
}
DATASET_KEYS = (
    "name source label positive id time entities amount declined weight baseline_score ignore "
    "keep features time_unit time_zone date_order decimal encoding sheet label_delay reports "
    "report_time as_of split test_fraction train_column train_from test_from test_until "
    "blocked_from segments protected review_cost decline_cost reviews_per_day schedule "
    "promotion gate_window max_champion_age licence hindsight"
)
DATASET_OPTIONS = " ".join(DATASET_KEYS.replace("_", "-").split())
COMMAND_OPTIONS = {
    "inspect": f"out {DATASET_OPTIONS}",
    "benchmark": f"models out seed threads {DATASET_OPTIONS}",
    "retrain": f"models out {DATASET_OPTIONS}",
    "score": "out history no-history allow-stale no-reasons date-order decimal encoding sheet",
    "promote": "version",
    "up": "prefect-port mlflow-port nightly demo no-workers",
    "worker": "pool",
    **dict.fromkeys(("status", "rollback", "accept"), ""),
}
FLOW_PARAMETERS = {
    "benchmark": "datasets models out seed threads",
    "retrain": "data as_of models out",
    "score": "model file out",
}
MODEL_SETTINGS = {
    "logistic": "calibration fraud_weight inverse_penalties n_folds",
    "xgboost": (
        "calibration column_share depths fraud_weight frauds_per_unit held_is_a_fold l2 "
        "learning_rate legitimate_per_fraud max_leaf_step max_trees min_leaf_weight min_trees "
        "n_bins n_folds n_seeds patience row_share"
    ),
    "gru": (
        "batch_size calibration d_hidden d_state damping dropout epochs filter_rounds "
        "learning_rate legitimate_per_fraud max_steps min_steps n_bins n_checks patience "
        "weight_decay window"
    ),
    "tab_transformer": (
        "batch_size calibration d_feedforward d_hidden d_token damping dropout epochs "
        "hidden_dropout learning_rate legitimate_per_fraud max_steps max_tokens min_steps "
        "n_bins n_checks n_heads n_layers patience weight_decay"
    ),
    "ft_transformer": (
        "batch_size calibration d_feedforward d_token damping dropout epochs learning_rate "
        "legitimate_per_fraud max_steps max_tokens min_steps n_bins n_checks n_heads n_layers "
        "patience weight_decay"
    ),
    "system_one": (
        "base batch_size calibration checkpoint_seconds context_fields dropout evidence "
        "gate_doubt gate_tokens hard_sampling head_layers head_learning_rate keep_only_gains "
        "learning_rate lora_alpha lora_dropout lora_layers lora_rank max_tokens prefer_gpu "
        "question readout_learning_rate rlcd_epochs sample_rows sample_tokens start_at_tree "
        "supervised_epochs validation_folds warmup weight_decay"
    ),
    "ensemble": "calibration n_folds prior_spread",
}
PRESETS = {
    **dict.fromkeys(("logistic", "gru", "tab_transformer", "ft_transformer"), "article"),
    **{"xgboost": "card article", "system_one": "card cpu gpu", "system_one_blend": "default"},
}
GENERATOR_SETTINGS = (
    "rows_per_account mean_gap_days fraud_rate leave_chance amount_factor amount_floor "
    "amount_spread amount_noise hour_shift hour_spread usual_merchant_share home_country_share "
    "channel_shares fraud_channel_shares"
)
METRICS = (
    "average_precision auroc recall_at_1pct_fpr recall_at_01pct_fpr fpr_at_95pct_recall "
    "fpr_at_99pct_recall recall_at_same_alerts brier brier_skill log_loss ece mean_ratio "
    "accuracy"
)
LEADERBOARD_COLUMNS = "model recommended held_average_precision fit_seconds score_seconds hindsight"
RESULT_FILES = (
    "report.html leaderboard.csv leaderboard.md differences.csv predictions.parquet "
    "cards/logistic.md calibration/logistic.png"
)
DECISION_KEYS = (
    "promoted reason outcome gate faults performance score_drift column_drift feature_drift "
    "data_digest code_version format"
)
VARIABLES = (
    "HOME DATA STORE ARTIFACTS DASK MLFLOW_DATABASE PREFECT_DATABASE SYSTEM_ONE_BASE "
    "TORCH_HELPER HISTORY NO_HISTORY ALLOW_STALE"
)
BENCHMARKS = (
    "article cluster generator interfaces intervals neural overhead peers replay report "
    "reproduce_article scale scoring system_one_cascade system_one_gpu system_one_text trees"
)


def assert_contains(actual, expected_names):
    assert set(expected_names.split()) - set(actual) == set()


@pytest.mark.parametrize("module_name", IMPORTS)
def test_an_imported_name_is_defined_where_the_manual_says(module_name):
    module = importlib.import_module(f"fraud_core.{module_name}")
    for name in IMPORTS[module_name].split():
        definition = getattr(module, name)
        assert definition.__name__ == name
        assert definition.__module__.startswith(module.__name__)


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_a_command_has_its_options(command):
    parameters = typer.main.get_command(app).commands[command].params
    options = [name[2:] for each in parameters for name in each.opts + each.secondary_opts]
    assert_contains(options, COMMAND_OPTIONS[command])


@pytest.mark.parametrize("name", FLOW_PARAMETERS)
def test_a_flow_has_its_entry_point_and_parameters(name):
    flow = getattr(importlib.import_module(f"flows.{name}"), name)
    assert flow.name == name
    assert_contains(inspect.signature(flow.fn).parameters, FLOW_PARAMETERS[name])


@pytest.mark.parametrize("family", MODEL_SETTINGS)
def test_a_model_has_its_settings(family):
    settings = FAMILIES[family].import_class().presets["default"]
    assert_contains(settings.model_dump(), MODEL_SETTINGS[family])


def test_presets_datasets_and_their_keys_exist():
    for family, presets in PRESETS.items():
        for preset in presets.split():
            assert ModelSpec.parse(f"{family}:{preset}").preset == preset
    fdb_sets = "ccfraud fakejob fraudecom ieeecis ipblock malurl sparknov twitterbot vehicleloan"
    built_in = ["ato", "ato-small", "ato-article", "ato-stream"]
    for name in built_in + [f"fdb:{name}" for name in fdb_sets.split()]:
        assert_contains(load_dataset(name).model_dump(), DATASET_KEYS)
    assert_contains([field.name for field in dataclasses.fields(Constants)], GENERATOR_SETTINGS)
    assert len(generate(2000, seed=7, constants=Constants(amount_factor=(1, 0.7, 3, 0.3)))) == 2000
    with pytest.raises(InputError):
        load_dataset("ato", no_such_key=1)


@pytest.mark.parametrize("variable", VARIABLES.split())
def test_an_environment_variable_is_read(variable, monkeypatch):
    monkeypatch.setenv(f"FRAUDFLOW_{variable}", "0")
    before = get_settings()
    monkeypatch.setenv(f"FRAUDFLOW_{variable}", "1")
    assert get_settings() != before


def test_named_source_files_exist():
    paths = ["fraud_core/data/fdb.toml", "examples/handbook.toml", "constraints.txt"]
    paths += [f"benchmarks/{name}.py" for name in BENCHMARKS.split()]
    assert [path for path in paths if not (ROOT / path).is_file()] == []


@pytest.fixture
def dataset(tmp_path):
    rows = streams.generate_payments(24, 200)
    return load_dataset(streams.write_dataset(tmp_path, rows), as_of="2025-03-27")


def test_a_benchmark_has_its_attributes_columns_and_files(dataset, tmp_path):
    comparison = benchmark(dataset, ["logistic"])
    assert (comparison.recommended, comparison.skipped) == ("logistic", [])
    gain = comparison.difference("logistic", "logistic", "average_precision")
    assert (gain.value, gain.low, gain.high) == (0, 0, 0)
    metric_columns = re.sub(r"(\w+)", r"\1 \1_low \1_high", METRICS)
    assert_contains(comparison.leaderboard.columns, f"{LEADERBOARD_COLUMNS} {metric_columns}")

    output = tmp_path / "results"
    write_results(comparison, output)
    assert_contains(
        (path.relative_to(output).as_posix() for path in output.rglob("*")), RESULT_FILES
    )
    assert_contains(pl.read_csv(output / "differences.csv").columns, "model minus metric")
    predictions = pl.read_parquet(output / "predictions.parquet")
    assert predictions.columns == ["row", "label", "logistic"]
    resamples = Resamples.draw(predictions["row"].to_numpy())
    metrics = measure(predictions["label"], predictions["logistic"], None, resamples)
    assert metrics["auroc"].value == pytest.approx(comparison.figures("logistic")["auroc"])

    directory = comparison.models["logistic"].bundle_folder
    assert_contains((path.name for path in directory.iterdir()), "bundle.json model manifest.json")
    rows = read_raw(dataset.source, dataset)
    scores = Scorer.load(directory, history=rows).score(rows.tail(5))
    assert_contains(scores.columns, "fraud_probability decision reason_1 reason_2 reason_3")
    # The calls of the file that every MLflow model of release 0.1.0 holds a copy of.
    scorer = Scorer.load(directory, history=None, no_history=False, allow_stale=False)
    assert scorer.score(rows.tail(5).to_pandas(), reasons=False)[PROBABILITY].equals(
        scores["fraud_probability"]
    )


def test_a_job_has_its_parameters_and_attributes(dataset):
    store = Store()
    prepared = Prepared.open(prepare(dataset, store))
    settings = {"n_seeds": 1, "depths": [2], "max_trees": 20}
    job = Job(
        model=ModelSpec.parse("xgboost"), prepared=prepared.ref, settings=settings, store=store.url
    )
    trained = Trained.open(train(job))

    assert trained.facts["members"] == 5
    assert compare(prepared, [trained]).figures("xgboost")["auroc"] > 0.5
    assert prepared.rows.features.shape[1] == len(prepared.plan.features) > 0
    split = prepared.split
    assert min(len(split.fit), len(split.held), len(split.test)) > 0


def test_a_retraining_run_has_its_keys_and_files(dataset, home, tmp_path):
    with steward_of(FolderRegistry(dataset.name, tmp_path / "registry")) as steward:
        assert "first model" in run_night(dataset, steward, ["logistic"]).reason
    lines = (home / "nightly" / dataset.name / "decisions.jsonl").read_text().splitlines()
    assert_contains(json.loads(lines[0]), DECISION_KEYS)
