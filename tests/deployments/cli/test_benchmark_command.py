"""`fraudflow benchmark` with no stack running."""

import mlflow
import numpy as np
import polars as pl
import pytest

from tasks.tracking.locations import to_sqlite_url
from tests.support.plain_table import write_plain_table
from tests.support.stack import Terminal

pytestmark = pytest.mark.integration

CARD = "4012888888881881"
MODELS = ["logistic", "xgboost"]
METRICS = ["auroc", "average_precision", "recall_at_1pct_fpr", "brier_skill", "ece", "mean_ratio"]


def run_benchmark(terminal, *options):
    return terminal.run_fraudflow("benchmark", "payments.csv", "--label", "fraud", *options)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    terminal = Terminal(tmp_path_factory.mktemp("user") / "my 100% work")
    (terminal.directory / "tasks.py").write_text("raise SystemExit('the user has this module')")
    file = write_plain_table(terminal.directory / "payments.csv")
    # A card that is often defrauded is the value that a model is most likely to memorize.
    card = pl.when(pl.col("distance") > 1).then(pl.lit(CARD)).otherwise(pl.lit("5555555555554444"))
    pl.read_csv(file).with_columns(card=card, memo="paid with " + card).write_csv(file)
    result = run_benchmark(terminal, "--models", "logistic,xgboost,gru", "--out", "out")
    assert result.returncode == 0, result.stderr
    return terminal, result


@pytest.fixture
def tracking(finished_run):
    url = to_sqlite_url(finished_run[0].home / "mlflow" / "mlflow.db")
    return mlflow.MlflowClient(url, url)


def test_the_terminal_shows_the_leaderboard_and_what_does_not_apply(finished_run):
    _, result = finished_run
    assert "Recommended" in result.stdout
    assert any("Note" in line and "gru" in line.lower() for line in result.stdout.splitlines())
    assert result.stderr == ""


def test_out_holds_the_results_and_models_that_score_raw_rows(finished_run):
    output_directory = finished_run[0].directory / "out"
    leaderboard = pl.read_csv(output_directory / "leaderboard.csv")
    predictions = pl.read_parquet(output_directory / "predictions.parquet")
    raw = pl.read_csv(finished_run[0].directory / "payments.csv")[predictions["row"]].drop("fraud")

    assert leaderboard["model"].to_list() == MODELS
    assert leaderboard["recommended"].sum() == 1
    assert (output_directory / "report.html").read_text().count("XGBoost")
    for name in MODELS:
        scored = mlflow.pyfunc.load_model(str(output_directory / "models" / name)).predict(
            raw.to_pandas()
        )
        np.testing.assert_allclose(scored["fraud_probability"], predictions[name], atol=1e-6)


def test_mlflow_has_a_run_for_each_model_under_one_parent(finished_run, tracking):
    leaderboard = pl.read_csv(finished_run[0].directory / "out" / "leaderboard.csv")
    experiment = tracking.get_experiment_by_name("payments").experiment_id
    parent, *children = tracking.search_runs([experiment], order_by=["start_time"])[:3]

    assert [run.info.run_name for run in children] == ["Logistic regression", "XGBoost"]
    assert "report.html" in [file.path for file in tracking.list_artifacts(parent.info.run_id)]
    for run, row in zip(children, leaderboard.iter_rows(named=True), strict=True):
        assert run.info.status == "FINISHED"
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert run.data.params["model"] == row["model"]
        assert run.data.params["data_digest"].startswith(
            run.inputs.dataset_inputs[0].dataset.digest
        )
        assert [run.data.metrics[key] for key in METRICS] == pytest.approx(
            [row[k] for k in METRICS]
        )
        assert "calibration.png" in [file.path for file in tracking.list_artifacts(run.info.run_id)]
        (output,) = run.outputs.model_outputs
        assert tracking.get_logged_model(output.model_id).status == "READY"


def test_a_card_number_stays_in_the_table_and_its_cache(finished_run):
    terminal, result = finished_run
    files = {path for path in terminal.directory.rglob("*") if path.is_file()}
    files -= set((terminal.home / "cache" / "store" / "prepared").rglob("*"))

    assert terminal.home / "mlflow" / "mlflow.db" in files
    assert [path.name for path in files if CARD.encode() in path.read_bytes()] == ["payments.csv"]
    assert CARD not in result.stdout


def test_finished_work_is_reused_and_a_failed_model_stops_no_other(finished_run, tmp_path):
    terminal = Terminal(finished_run[0].directory, {"FRAUDFLOW_SYSTEM_ONE_BASE": str(tmp_path)})

    result = run_benchmark(terminal, "--models", "logistic,system_one", "--out", tmp_path / "out")

    assert "logistic: reused" in result.stdout
    assert "xgboost: reused" in result.stdout
    assert pl.read_csv(tmp_path / "out" / "leaderboard.csv")["model"].to_list() == MODELS
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "system_one failed on payments" in line
