import re
from pathlib import Path

import httpx
import mlflow.pyfunc
import numpy as np
import polars as pl
import pytest

from benchmarks.common import serve_model
from fraud_core.errors import InputError
from fraud_core.score import PROBABILITY, Scorer
from tasks.scoring import score_file_with_model
from tasks.tracking.model_format import save_mlflow_model
from tasks.tracking.runs import get_mlflow_client
from tests.support.payments import generate_payments, prepare_frame, train_models_locally
from tests.support.stack import Terminal

pytestmark = pytest.mark.integration

# pandas, which reads a CSV body, drops the zeros and turns NA into NaN.
TABLE = generate_payments().with_columns(
    pl.col("shop").str.slice(len("shop-")).str.zfill(4), pl.col("channel").replace("web", "NA")
)
LATEST = TABLE.tail(100).drop("fraud")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    trained = train_models_locally(
        prepare_frame(TABLE, directory), directory / "store", ["logistic"]
    )["logistic"]
    save_mlflow_model(trained.bundle_folder, directory / "model")
    LATEST.write_csv(directory / "latest.csv")
    return directory / "model"


@pytest.fixture(scope="module")
def expected(model):
    return Scorer.load(model).score(LATEST)


def test_the_mlflow_model_takes_rows_as_pandas_holds_them(model, expected):
    loaded = mlflow.pyfunc.load_model(str(model))
    rows = LATEST.to_pandas().set_axis(range(100, 0, -1))
    other_types = rows.astype({"card": "Int64", "shop": "category", "paid_at": str})
    for frame in (rows, other_types, rows.convert_dtypes()):
        scores = loaded.predict(frame)
        assert scores.columns.tolist() == [PROBABILITY]
        assert scores.index.equals(rows.index)
        np.testing.assert_allclose(scores[PROBABILITY], expected[PROBABILITY])
    one = loaded.predict(LATEST.row(0, named=True), params={"explain": True})
    assert one.columns.tolist() == expected.columns
    assert one["decision"].item() == expected["decision"][0]
    assert loaded.metadata.metadata["inputs"]["amount"] == "number"
    assert not [*model.rglob("*.pkl"), *model.rglob("*example*")]


def test_the_mlflow_model_takes_its_history_from_its_configuration(model, tmp_path):
    TABLE.head(1000).write_parquet(tmp_path / "old.parquet")
    config = {"history": str(tmp_path / "old.parquet")}
    with pytest.raises(InputError, match="stale"):
        mlflow.pyfunc.load_model(str(model), model_config=config).predict(LATEST.to_pandas())
    allowed = mlflow.pyfunc.load_model(str(model), model_config=config | {"allow_stale": True})
    assert len(allowed.predict(LATEST.to_pandas())) == len(LATEST)


def test_the_mlflow_model_remembers_rows_unless_told_not_to(model, expected, tmp_path):
    TABLE.head(-len(LATEST)).write_parquet(tmp_path / "past.parquet")
    config = {"history": str(tmp_path / "past.parquet"), "allow_stale": True}
    loaded = mlflow.pyfunc.load_model(str(model), model_config=config)
    earlier, later = TABLE[-100:-50].to_pandas(), TABLE[-50:].to_pandas()
    loaded.predict(earlier, params={"remember": False})
    forgetful = loaded.predict(later, params={"remember": False})[PROBABILITY]
    assert not np.allclose(forgetful, expected[PROBABILITY][50:])
    loaded.predict(earlier)
    np.testing.assert_allclose(loaded.predict(later)[PROBABILITY], expected[PROBABILITY][50:])


def test_mlflow_serves_it_over_http(model, expected):
    records = LATEST.with_columns(pl.col("paid_at").cast(pl.String)).to_dicts()
    with serve_model(model) as url:
        answers = [
            httpx.post(url, json={"dataframe_records": records}),
            httpx.post(url, json={"inputs": records}),
            httpx.post(url, json={"instances": records}),
            httpx.post(url, json={"inputs": {k: [r[k] for r in records] for k in records[0]}}),
            httpx.post(url, content=LATEST.write_csv(), headers={"Content-Type": "text/csv"}),
        ]
        one = httpx.post(url, json={"inputs": records[0] | {"items": ["a", "b", "c"]}})
        bad = httpx.post(url, json={"dataframe_records": [records[0] | {"amount": "a lot"}]})
    for answer in answers:
        assert answer.status_code == 200, answer.text
        scores = [row[PROBABILITY] for row in answer.json()["predictions"]]
        np.testing.assert_allclose(scores, expected[PROBABILITY], rtol=1e-6)
    assert one.json()["predictions"] == [{PROBABILITY: pytest.approx(expected[PROBABILITY][0])}]
    assert bad.status_code == 400
    assert "'amount', row 1" in bad.text
    assert str(records[0]["card"]) not in bad.text


def test_a_registered_alias_scores_and_the_output_names_its_version(model, expected, tmp_path):
    registry = get_mlflow_client()
    registry.create_registered_model("cards")
    version = registry.create_model_version("cards", model.as_uri()).version
    registry.set_registered_model_alias("cards", "champion", version)
    rows, out = str(model.parent / "latest.csv"), str(tmp_path / "out.parquet")
    score_file_with_model("models:/cards@champion", rows, out)
    written = pl.read_parquet(out)
    np.testing.assert_allclose(written[PROBABILITY], expected[PROBABILITY])
    assert written["model_version"][0].startswith("models:/cards/1 (payments/logistic@")
    with pytest.raises(InputError, match="models:/cards@nobody cannot be fetched"):
        score_file_with_model("models:/cards@nobody", rows, out)


def test_the_command_scores_a_file_and_reports_a_mistake_in_one_line(model, expected, tmp_path):
    terminal, rows = Terminal(tmp_path), model.parent / "latest.csv"
    done = terminal.run_fraudflow("score", model, rows, "--out", "scores/today.csv")
    assert "Scored 100 rows" in done.stdout, done.stderr
    assert pl.read_csv(tmp_path / "scores" / "today.csv")["reason_1"].equals(expected["reason_1"])
    failed = terminal.run_fraudflow("score", "nowhere", rows, "--out", "x.csv")
    assert failed.returncode == 1
    assert failed.stderr.startswith("Error: nowhere holds no saved model")
    assert len(failed.stderr.splitlines()) == 1


def test_score_batch_runs_on_the_stack_and_refuses_a_relative_path(
    model, expected, stack, tmp_path
):
    given = {"model": str(model), "file": str(model.parent / "latest.csv")}
    good = stack.start_run("score/batch", **given, out=str(tmp_path / "out.parquet"))
    bad = stack.start_run("score/batch", **given, out="out.parquet")
    stack.wait_for_state(good, "COMPLETED")
    written = pl.read_parquet(tmp_path / "out.parquet")
    np.testing.assert_allclose(written[PROBABILITY], expected[PROBABILITY])
    assert "give a full path" in stack.wait_for_state(bad, "FAILED")["state"]["message"]


def test_the_documented_example_loads_a_registered_model(model, expected, stack, tmp_path):
    registry = stack.mlflow
    registry.create_registered_model("documented")
    run_id = registry.create_run("0").info.run_id
    registry.log_artifacts(run_id, model, "model")
    source = f"{registry.get_run(run_id).info.artifact_uri}/model"
    version = registry.create_model_version("documented", source, run_id).version
    registry.set_registered_model_alias("documented", "champion", version)
    TABLE.write_parquet(tmp_path / "past.parquet")
    LATEST.write_parquet(tmp_path / "rows.parquet")

    page = (Path(__file__).parents[2] / "docs" / "scoring.md").read_text()
    (example,) = re.findall(r"```python\n(import mlflow.*?)```", page, re.S)
    example = example.replace("http://127.0.0.1:5050", stack.mlflow_url)
    script = "import pandas; rows = pandas.read_parquet('rows.parquet')\n"
    script += example.replace("cards@", "documented@") + "print(model.predict(rows).iloc[0, 0])"
    done = Terminal(tmp_path).run("python", "-c", script)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) == pytest.approx(expected[PROBABILITY][0])
    assert not (tmp_path / "mlflow.db").exists()
