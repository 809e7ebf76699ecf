import json
import re

import pytest

from tests.support.existing_servers import run_existing_servers
from tests.support.plain_table import write_plain_dataset
from tests.support.tiny_laya import write_tiny_checkpoint


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("cpu-base"))


@pytest.fixture(scope="session")
def existing_servers(tmp_path_factory):
    with run_existing_servers(tmp_path_factory.mktemp("existing")) as servers:
        yield servers


@pytest.fixture(scope="session")
def watched_run(stack):
    """The id of a finished run of two models, started by the real `prefect` command."""
    datasets = json.dumps([write_plain_dataset(stack.directory, "watched")])
    parameters = ("-p", f"datasets={datasets}", "-p", 'models=["logistic", "xgboost"]')
    result = stack.run_prefect("deployment", "run", "benchmark/quick", *parameters, "--watch")
    assert result.returncode == 0, result.stdout + result.stderr + stack.up.output
    return re.search(r"UUID: (\S+)", result.stdout)[1]
