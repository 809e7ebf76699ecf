"""Settings that name databases, stores and the GPU."""

import os
import subprocess
import traceback

import pytest
import sqlalchemy

from fraud_core.errors import InputError
from tasks.gpu import has_gpu
from tasks.tracking.locations import get_artifacts_url, get_database_url, require_public_url
from tasks.tracking.runs import get_page_url


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/x",
        "s3://key:a/hunter2@bucket/x",
        "https://hunter2@host.test/x",
        "sftp://me:hunter2@host.test/x",
        "abfs://box/x?sig=hunter2",
        "simplecache::ftp://me:hunter2@host.test/x",
    ],
)
def test_a_location_with_credentials_is_refused(monkeypatch, url):
    monkeypatch.setenv("FRAUDFLOW_ARTIFACTS", url)
    with pytest.raises(InputError, match="FRAUDFLOW_ARTIFACTS") as error:
        get_artifacts_url()
    assert "hunter2" not in str(error.value)


def test_a_login_name_is_not_a_credential():
    require_public_url("sftp://me@host.test:2222/store", "FRAUDFLOW_STORE")
    with pytest.raises(InputError):
        require_public_url("https://me@host.test:2222/store", "FRAUDFLOW_STORE")


@pytest.mark.parametrize("password", ["a/hunter2", "a?hunter2", "a#[hunter2"])
def test_a_database_password_is_percent_encoded(monkeypatch, password):
    monkeypatch.setenv("FRAUDFLOW_MLFLOW_DATABASE", f"postgresql://me:{password}@db/mlflow")
    assert password not in get_database_url()
    url = sqlalchemy.make_url(get_database_url())
    assert (url.drivername, url.password, url.host) == ("postgresql+psycopg2", password, "db")


@pytest.mark.parametrize(
    "url", ["postgresql://me:a@hunter2@db/x", "postgresql://me:hunter2/x", "me:hunter2@db"]
)
def test_a_malformed_database_url_is_refused_without_its_password(monkeypatch, url):
    monkeypatch.setenv("FRAUDFLOW_MLFLOW_DATABASE", url)
    with pytest.raises(InputError, match="FRAUDFLOW_MLFLOW_DATABASE") as error:
        get_database_url()
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


def test_a_link_to_mlflow_has_no_credentials(monkeypatch):
    monkeypatch.setenv("FRAUDFLOW_MLFLOW_URL", "https://me:hunter2@mlflow.test")
    assert get_page_url("models") == "https://mlflow.test/#/models?workflowType=machine_learning"


def test_a_gpu_that_only_nvidia_smi_lists_does_not_count(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: Tesla V100'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")  # torch finds no device, on any machine.
    assert b"GPU" in subprocess.check_output(["nvidia-smi", "-L"])
    assert not has_gpu.__wrapped__()
