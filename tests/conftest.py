import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.stack", "tests.support.serving"]

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# Test files run side by side, and threads that share cores slow one another several times over.
os.environ.update(OMP_NUM_THREADS="1", POLARS_MAX_THREADS="1")

# Nothing that points at the user's own servers or state may reach a test.
for name in list(os.environ):
    if name.startswith(("FRAUDFLOW_", "PREFECT_", "MLFLOW_")):
        del os.environ[name]


@pytest.fixture(scope="session", autouse=True)
def _set_session_home(tmp_path_factory):
    """Fixtures that outlive a test need a temporary home too."""
    os.environ["FRAUDFLOW_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FRAUDFLOW_HOME", str(directory))
    # `mlflow.set_tracking_uri` sets it, and would redirect every later test.
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    # A command that ran in this process sets it, and a child then could not import `tests`.
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    return directory


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets are not beside the checkout, in ../shared/data")
    return SHARED_DATA
