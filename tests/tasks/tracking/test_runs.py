"""MLflow's runs, on a real database."""

import subprocess
import sys

from tasks.tracking.runs import end_stale_runs, ensure_experiment, get_mlflow_client, open_run

DIES_IN_A_RUN = """
import os, signal, sys
from tasks.tracking.runs import open_run
with open_run(sys.argv[1], "killed"):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_run_is_ended_and_a_live_one_is_not():
    experiment = ensure_experiment("killed runs")
    subprocess.run([sys.executable, "-c", DIES_IN_A_RUN, experiment])

    with open_run(experiment, "live"):
        end_stale_runs()
        states = {
            run.info.run_name: run.info.status
            for run in get_mlflow_client().search_runs([experiment])
        }

    assert states == {"killed": "KILLED", "live": "RUNNING"}
