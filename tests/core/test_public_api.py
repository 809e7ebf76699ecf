import ast
import subprocess
import sys
from pathlib import Path

import pytest

import fraud_core


def test_type_checkers_see_the_names_that_are_imported_lazily():
    tree = ast.parse(Path(fraud_core.__file__).read_text())
    (type_checking,) = [node for node in tree.body if isinstance(node, ast.If)]
    modules = {alias.asname: node.module for node in type_checking.body for alias in node.names}

    assert sorted(modules) == fraud_core.__all__
    for name, module in modules.items():
        assert getattr(fraud_core, name) is getattr(sys.modules[module], name)
    with pytest.raises(AttributeError, match="no_such_name"):
        fraud_core.no_such_name  # noqa: B018


def test_importing_the_package_loads_no_dependency():
    code = "import sys; from fraud_core import InputError; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fraud_core.errors" in modules
    assert {"numpy", "polars", "pydantic"}.isdisjoint(modules)
