"""The flow that trains one model as a child run on the GPU work pool."""

from typing import Any

from prefect import flow
from prefect.states import Completed, Failed

from fraud_core.errors import ChecksumError, DoesNotApply, FraudflowError
from fraud_core.prepare import Prepared
from fraud_core.train import Job
from fraud_core.utils.cache_keys import get_code_version
from fraud_core.utils.parallel import get_core_count
from tasks.gpu_pool import NOT_APPLICABLE
from tasks.training import run_training_task


@flow(name="train")
def train(job: Job, version: str) -> Any:
    """Train into the store that the job names. A benchmark starts this, and reads its message.

    Args:
        job: The model, its settings, and references to its inputs.
        version: Digest of the parent's code.
    """
    if version != get_code_version():
        return Failed(message="The worker's fraudflow or libraries differ: install the same ones")
    try:
        Prepared.open(job.prepared)
    except (ChecksumError, OSError):
        return Failed(message="The worker cannot read the store: share one, by FRAUDFLOW_STORE")
    # Only a job that is marked as assigned to the gpu pool is not sent there again.
    job = job.model_copy(update={"device": "gpu", "threads": min(job.threads, get_core_count())})
    try:
        return Completed(message=run_training_task(job).model_dump_json())
    except DoesNotApply as error:
        return Completed(name=NOT_APPLICABLE, message=str(error))
    except FraudflowError as error:
        return Failed(message=str(error))
