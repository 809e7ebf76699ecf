"""Where a run's results go."""

from pathlib import Path

from prefect.futures import PrefectFuture

from fraud_core.prepare import Prepared
from tasks.results import open_experiment
from tasks.tracking.locations import get_external_tracking_uri


def open_outputs(name: str, prepared: Prepared, directory: Path | None) -> PrefectFuture[str]:
    """Create `directory`, and return the future id of the MLflow experiment `name`.

    Call it after preparation, so that bad input leaves no directory and no experiment.
    """
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    experiment = open_experiment.submit(name, return_state=False, wait_for=[prepared.ref])
    if get_external_tracking_uri():
        experiment.result()  # Report refused credentials now, not after the training.
    return experiment
