import os
import subprocess
import sys

import pytest

MODULE = """
from fraud_core.utils.jit import jit

@jit()
def increment(number):
    return number + 1

print(increment(1))
"""


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_function_compiles_and_is_cached_where_a_directory_is_writable(tmp_path, is_writable):
    (tmp_path / "module.py").write_text(MODULE)
    cache_path = tmp_path / "__pycache__"
    if not is_writable:
        cache_path.touch()  # Unlike permissions, a file in the directory's place also stops root.
    caches = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(cache_path))

    command = [sys.executable, tmp_path / "module.py"]
    output = subprocess.check_output(command, env=os.environ | caches, text=True)

    assert output == "2\n"
    assert bool(list(tmp_path.rglob("*.nbi"))) == is_writable
