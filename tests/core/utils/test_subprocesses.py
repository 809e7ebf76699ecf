import subprocess
import sys

import psutil

from fraud_core.utils.subprocesses import run_module
from tests.support.stack import is_alive, wait_until

PARENT = """
from fraud_core.utils.subprocesses import start_module
child = start_module(["timeit", "--number=1", "import time; time.sleep(900)"])
print(child.pid, flush=True)
child.wait()
"""


def test_a_child_ends_when_its_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        assert is_alive(child)
        parent.kill()
    wait_until(lambda: not is_alive(child))


def test_the_exit_code_and_error_output_are_returned():
    exit_code, error_output = run_module(["json.tool", "--no-such-option"])
    assert exit_code == 2 and "--no-such-option" in error_output
