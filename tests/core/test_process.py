"""What a training process exposes: its command line, its errors and the key of its result."""

import os
import traceback

import psutil
import pytest

from fraud_core.errors import TrainingError
from fraud_core.models.catalog import ModelSpec
from fraud_core.process import train_in_process
from fraud_core.store import Store
from fraud_core.train import Job, train
from tests.support.payments import generate_payments, prepare_frame

pytestmark = pytest.mark.integration

CARD_NUMBER = "4111111111111111"
# Python imports this at start-up, so the child fails inside its real training code.
FAULT_INJECTION = """
import os, sys
from fraud_core.prepare import Prepared

def fail(ref):
    row = os.environ["ROW"]
    print(row, file=sys.stderr, flush=True)
    {statement}

Prepared.open = fail
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return prepare_frame(generate_payments(), tmp_path_factory.mktemp("payments"))


@pytest.fixture
def job(prepared, tmp_path):
    store = str(tmp_path / "private-store")
    return Job(model=ModelSpec.parse("logistic"), prepared=prepared.ref, store=store)


def test_the_store_url_is_not_on_the_command_line(job):
    command_lines = set()

    def record_command_lines(fraction_done, message):
        command_lines.update(" ".join(child.cmdline()) for child in psutil.Process().children())

    train_in_process(job, record_command_lines)
    assert any("fraud_core.process" in line for line in command_lines)
    assert not any("private-store" in line for line in command_lines)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [("float(row + 'x')", "ValueError"), ("os._exit(3)", "exit code 3")],
)
def test_a_failure_quotes_no_row(job, tmp_path, monkeypatch, statement, expected):
    (tmp_path / "sitecustomize.py").write_text(FAULT_INJECTION.format(statement=statement))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("ROW", CARD_NUMBER)

    with pytest.raises(TrainingError, match=expected) as failure:
        train_in_process(job)

    assert CARD_NUMBER not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("run", [train, train_in_process])
def test_a_gpu_job_that_runs_on_the_cpu_is_stored_under_the_cpu_key(job, run):
    gpu_job = job.model_copy(update={"device": "gpu"})

    ref = run(gpu_job)

    assert Store(job.store).find(gpu_job.key) is None
    assert Store(job.store).find(job.key) == ref
