import subprocess
import sys

import polars as pl
import pytest

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.section import is_table_valued
from tests.support.stack import Terminal

pytestmark = pytest.mark.integration


@pytest.fixture
def terminal(tmp_path):
    return Terminal(tmp_path)


def test_help_imports_nothing_slow():
    code = "import sys, deployments.cli; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in imported
    assert not {"numpy", "polars", "pandas", "prefect", "mlflow", "fsspec"} & set(imported)


def test_every_plain_dataset_key_is_an_option(terminal):
    words = terminal.run_fraudflow("benchmark", "--help").stdout.split()
    fields = DatasetConfig.model_fields
    keys = [key for key, field in fields.items() if not is_table_valued(field.annotation)]
    assert {f"--{key.replace('_', '-')}" for key in keys} <= set(words)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ato", "--models", "xgboost,forest"], "no model 'forest'"),
        (["ato", "--label-delay", "soon"], "label_delay"),
        (["ato", "--out", "table.csv"], "is a file"),
        (["ato", "ato"], "named ato"),
        (["nothing"], "built-in dataset"),
        (["absent.csv", "--label", "fraud"], "absent.csv"),
        (["empty.csv", "--label", "fraud"], "empty"),
        (["table.csv", "--label", "is_fraud"], "is_fraud"),
        (["table.csv", "--label", "never"], "never"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_record(terminal, arguments, cause):
    (terminal.directory / "empty.csv").touch()
    table = pl.DataFrame({"x": range(100), "fraud": [0, 1] * 50, "never": 0})
    table.write_csv(terminal.directory / "table.csv")

    result = terminal.run_fraudflow("benchmark", *arguments)

    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert not (terminal.home / "mlflow").exists()


def test_a_store_url_with_a_password_is_refused_without_repeating_it(tmp_path):
    terminal = Terminal(tmp_path, {"FRAUDFLOW_STORE": "memory://me:hunter2@bucket"})
    result = terminal.run_fraudflow("benchmark", "ato-small")
    assert result.returncode == 1
    assert "FRAUDFLOW_STORE" in result.stderr
    assert "hunter2" not in result.stderr


def test_a_worker_with_no_stack_says_what_it_needs(terminal):
    result = terminal.run_fraudflow("worker")
    assert result.returncode == 1
    assert "copy the .env" in result.stderr
