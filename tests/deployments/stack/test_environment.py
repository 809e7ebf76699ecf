import os
import stat

import pytest
from dotenv import dotenv_values

from deployments.stack.environment import (
    configure_environment,
    get_external_prefect_url,
    lock_stack,
    publish_connection,
    read_stack_connection,
)
from fraud_core.errors import TransientError
from tasks.tracking.locations import get_external_tracking_uri, get_tracking_uri

CONNECTION = {
    "PREFECT_API_URL": "http://127.0.0.1:1/api",
    "PREFECT_API_AUTH_STRING": "me:secret",
    "FRAUDFLOW_MLFLOW_URL": "http://127.0.0.1:2",
    "FRAUDFLOW_STORE": "/my store/it's #1",
}


def test_the_users_own_lines_outlive_the_stack(tmp_path):
    file, user_text = tmp_path / ".env", "# mine\nPREFECT_API_URL=theirs\nTOKEN=1\n"
    file.write_text(user_text)

    with publish_connection(CONNECTION, file):
        assert dotenv_values(file) == {**CONNECTION, "TOKEN": "1"}
        assert stat.S_IMODE(file.stat().st_mode) == 0o600

    assert file.read_text() == user_text


def test_lines_left_by_a_killed_stack_are_replaced(tmp_path):
    file = tmp_path / ".env"
    with publish_connection({"PREFECT_API_URL": "old"}, file):
        stale_text = file.read_text()
    file.write_text(stale_text)

    with publish_connection(CONNECTION, file):
        assert "old" not in file.read_text()

    assert not file.exists()


def test_a_stack_counts_as_up_only_while_it_holds_the_home(home):
    with lock_stack(), publish_connection(CONNECTION, home / "stack.env"):
        assert read_stack_connection() == CONNECTION
        stale_text = (home / "stack.env").read_text()
        with pytest.raises(TransientError, match="already up"), lock_stack():
            pass
    (home / "stack.env").write_text(stale_text)

    assert read_stack_connection() == {}


@pytest.fixture
def configure(monkeypatch, home):
    """Run `configure_environment` with these variables, while the home's stack is up."""

    def configure_with(**variables):
        environment = {"FRAUDFLOW_HOME": str(home), **variables}
        monkeypatch.setattr(os, "environ", environment)
        configure_environment()
        return environment

    with lock_stack(), publish_connection(CONNECTION, home / "stack.env"):
        yield configure_with


def test_relative_paths_become_absolute(configure, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    environment = configure(FRAUDFLOW_DATA="data", MLFLOW_TRACKING_URI="sqlite:///runs.db")
    assert environment["FRAUDFLOW_DATA"] == str(tmp_path / "data")
    assert get_tracking_uri() == f"sqlite:///{tmp_path}/runs.db"


def test_only_prefect_is_replaced_by_its_variable(configure):
    environment = configure(PREFECT_API_URL="https://prefect.test/api/", PREFECT_API_KEY="key")
    assert get_external_prefect_url() == "https://prefect.test/api"
    assert environment["PREFECT_API_KEY"] == "key"
    assert "PREFECT_API_AUTH_STRING" not in environment  # The stack's secret.
    assert get_tracking_uri() == CONNECTION["FRAUDFLOW_MLFLOW_URL"]


def test_only_mlflow_is_replaced_by_its_variable(configure):
    environment = configure(MLFLOW_TRACKING_URI="https://mlflow.test", PREFECT_API_KEY="key")
    assert get_tracking_uri() == "https://mlflow.test"
    assert get_external_prefect_url() is None
    assert environment["PREFECT_API_URL"] == CONNECTION["PREFECT_API_URL"]
    assert "PREFECT_API_KEY" not in environment


def test_variables_that_name_the_stack_keep_its_secret(configure):
    environment = configure(
        PREFECT_API_URL=CONNECTION["PREFECT_API_URL"],
        MLFLOW_TRACKING_URI=CONNECTION["FRAUDFLOW_MLFLOW_URL"],
    )
    assert environment["PREFECT_API_AUTH_STRING"] == CONNECTION["PREFECT_API_AUTH_STRING"]
    assert get_external_tracking_uri() is None


def test_credentials_move_from_the_urls_to_their_variables(configure):
    environment = configure(
        PREFECT_API_URL="https://me:a%40b@prefect.test/api",
        MLFLOW_TRACKING_URI="https://you:c/d@mlflow.test/",
    )
    assert environment["PREFECT_API_URL"] == "https://prefect.test/api"
    assert environment["PREFECT_API_AUTH_STRING"] == "me:a@b"
    assert get_tracking_uri() == "https://mlflow.test"
    assert [environment[f"MLFLOW_TRACKING_{n}"] for n in ("USERNAME", "PASSWORD")] == ["you", "c/d"]
