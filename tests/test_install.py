"""Installs from a wheel, a git URL, a logged model's requirements and the Dockerfile's steps."""

import contextlib
import json
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from deployments.stack.servers import is_healthy
from tasks.tracking.model_format import save_mlflow_model
from tasks.tracking.model_requirements import list_requirements
from tests.support.serving import EVENTS, TABLE, assert_probabilities
from tests.support.stack import find_free_ports, wait_until

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[1]
MAX_MODEL_ENVIRONMENT_BYTES = 1_000_000_000


def run_command(*arguments, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    arguments, environment = list(map(str, arguments)), environment | variables
    done = subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_build_context(directory):
    """Copy what .dockerignore admits, which is all that an install needs."""
    directory.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, directory / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, directory)
    return directory


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    packages = ("fraud_core", "tasks", "flows", "deployments")
    return {path for path in paths if path.parts[0] in packages and path.suffix != ".txt"}


def test_a_wheel_and_a_git_url_install_every_file_and_a_working_command(tmp_path):
    source, pip = copy_build_context(tmp_path / "source"), (sys.executable, "-m", "pip")
    expected = list_files(source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the package"]):
        run_command("git", *arguments, cwd=source)
    run_command(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    for name, package in (("git", f"git+{source.as_uri()}"), ("wheel", *tmp_path.glob("*.whl"))):
        run_command(
            *pip, "install", "--no-deps", "--no-compile", "--target", tmp_path / name, package
        )
        assert list_files(tmp_path / name) == expected

    TABLE.with_columns(fraud=TABLE["payment"] % 9 == 0).write_csv(tmp_path / "rows.csv")
    installed = tmp_path / "wheel"
    command = (installed / "bin" / "fraudflow", "inspect", "rows.csv", "--label", "fraud")
    run_command(*command, cwd=tmp_path, PYTHONPATH=str(installed), PYTHONDONTWRITEBYTECODE="")
    assert (tmp_path / "rows.toml").is_file()
    assert (installed / "fraud_core" / "__pycache__").is_dir()  # That copy ran, not the checkout.


def test_a_model_lists_only_its_own_familys_libraries(served_run):
    requirements = "\n".join(list_requirements(served_run.models["logistic"]))
    assert not re.search("tensorflow|torch|prefect|xgboost|scikit", requirements)


@pytest.fixture(scope="module")
def directory():
    """Unlike pytest's own directories, this one can be read by another user."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def environment(served_run, directory):
    """A new environment with the requirements of `directory`/model, and nothing else."""
    save_mlflow_model(served_run.models["xgboost"], directory / "model")
    shutil.copy(served_run.history, directory / "history.parquet")
    run_command(sys.executable, "-m", "venv", directory / "venv")
    options = ("--no-compile", "--constraint", ROOT / "constraints.txt")
    requirements = ("--requirement", directory / "model" / "requirements.txt")
    run_command(directory / "venv" / "bin" / "pip", "install", *options, *requirements)
    return directory / "venv"


def test_a_logged_model_scores_with_its_requirements_alone(served_run, directory, environment):
    size = sum(path.stat().st_size for path in environment.rglob("*") if path.is_file())
    assert size < MAX_MODEL_ENVIRONMENT_BYTES
    script = f"""
import importlib.util, mlflow.pyfunc
assert not importlib.util.find_spec("fraud_core")
model = mlflow.pyfunc.load_model("model", model_config={{"history": "history.parquet"}})
print(model.predict({EVENTS[:5]!r}, params={{"explain": True}}).to_json(orient="records"))
"""
    output = run_command(environment / "bin" / "python", "-c", script, cwd=directory)
    assert_probabilities(json.loads(output), served_run.expected["xgboost"][:5])


def test_the_dockerfiles_steps_give_a_service(served_run, directory, environment):
    """Runs its pip steps and its entry point, on loopback. No container engine is involved."""
    dockerfile, source = (ROOT / "Dockerfile").read_text(), copy_build_context(directory / "src")
    assert re.findall(r"^USER (.+)", dockerfile, re.M)[-1] not in ("root", "0")
    shutil.copy(source / "deployments" / "serve-requirements.txt", source)
    path = f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    for step in re.findall(r"^RUN (pip .+)", dockerfile, re.M):
        run_command("sh", "-c", step, cwd=source, PATH=path, PIP_NO_COMPILE="0")
    shutil.rmtree(source)

    (home := directory / "data").mkdir(0o700)
    user = None
    if os.geteuid() == 0 and all(p.stat().st_mode & 1 for p in Path(sys.base_prefix).parents):
        user = pwd.getpwnam("nobody").pw_uid
        shutil.chown(home, user)
    port, model = find_free_ports(1)[0], directory / "model"
    entry_point = json.loads(re.findall(r"^ENTRYPOINT (.+)", dockerfile, re.M)[0])
    command = [*entry_point, model, "--host", "127.0.0.1", "--port", port]
    command += ["--history", directory / "history.parquet"]
    variables = {"PATH": path, "FRAUDFLOW_HOME": str(home), "FRAUDFLOW_API_TOKEN": "token"}
    variables["NUMBA_CACHE_DIR"] = str(home / "numba")
    with contextlib.ExitStack() as stack:
        process = subprocess.Popen(list(map(str, command)), cwd=home, env=variables, user=user)
        stack.enter_context(process)
        stack.callback(process.terminate)
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: process.poll() is not None or is_healthy(f"{url}/health/ready"), 600)
        headers = {"Authorization": "Bearer token"}
        results = httpx.post(f"{url}/v1/score", json=EVENTS[:5], headers=headers).json()
    assert_probabilities(results, served_run.expected["xgboost"][:5])
