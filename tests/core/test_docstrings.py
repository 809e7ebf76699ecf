"""Every public name has a docstring whose example runs."""

import doctest
import inspect
import logging
import pkgutil

import pytest

import fraud_core
from tests.support.tiny_laya import write_tiny_checkpoint

pytestmark = pytest.mark.integration

STAGES = ("backtest", "benchmark", "compare", "prepare", "train")
PUBLIC_PATHS = [
    *(f"fraud_core:{name}" for name in fraud_core.__all__),
    *(f"fraud_core.{name}:{name}" for name in STAGES),
]


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    """Examples that train the same model reuse it."""
    directory = tmp_path_factory.mktemp("home")
    write_tiny_checkpoint(directory / "base")
    return directory


@pytest.mark.parametrize("path", PUBLIC_PATHS)
def test_the_example_runs(path, shared_home, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAUDFLOW_HOME", str(shared_home))
    monkeypatch.setenv("FRAUDFLOW_SYSTEM_ONE_BASE", str(shared_home / "base"))
    # A command that ran earlier in this process has left a handler that prints.
    monkeypatch.setattr(logging.getLogger("fraud_core"), "handlers", [])
    monkeypatch.chdir(tmp_path)
    target, runner, output = pkgutil.resolve_name(path), doctest.DocTestRunner(verbose=False), []
    for example in doctest.DocTestFinder().find(target):
        runner.run(example, out=output.append)
    assert not runner.failures, "".join(output)
    is_exception = inspect.isclass(target) and issubclass(target, Exception)
    assert target.__doc__ and (runner.tries or is_exception), "The docstring has no example"
