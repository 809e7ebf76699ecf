"""Tasks that train one model each. The store, not Prefect, caches their results."""

import logging

from prefect import task
from prefect.cache_policies import NO_CACHE

from fraud_core.errors import TrainingError
from fraud_core.models.catalog import FAMILIES
from fraud_core.process import train_in_process
from fraud_core.settings import get_settings
from fraud_core.store import ArtifactRef, Store
from fraud_core.train import Job, Trained
from tasks.gpu import has_gpu
from tasks.gpu_pool import NoGpuWorkerError, train_on_gpu_pool
from tasks.progress import show_progress
from tasks.retries import RETRY_OPTIONS

logger = logging.getLogger(__name__)


@task(task_run_name="train_xgboost_bag {job.model.name}", cache_policy=NO_CACHE, **RETRY_OPTIONS)
def train_xgboost_bag(job: Job) -> ArtifactRef:
    """Train the out-of-fold XGBoost bag. It is one task because its members stop early together."""
    return _train_locally(job)


@task(task_run_name="finetune_system_one {job.model.name}", cache_policy=NO_CACHE, **RETRY_OPTIONS)
def finetune_system_one(job: Job) -> ArtifactRef:
    """Download the base encoder and fine-tune it, on the `gpu` pool if that has a worker."""
    return _train_on_best_device(job)


@task(task_run_name="train_model {job.model.name}", cache_policy=NO_CACHE, **RETRY_OPTIONS)
def train_model(job: Job) -> ArtifactRef:
    """Train a model of any other family."""
    return _train_on_best_device(job)


def run_training_task(job: Job) -> ArtifactRef:
    """Run the task that trains the family of `job.model`."""
    tasks = {"xgboost": train_xgboost_bag, "system_one": finetune_system_one}
    return tasks.get(job.model.family, train_model)(job)


def _train_on_best_device(job: Job) -> ArtifactRef:
    is_assigned = job.device == "gpu"  # This is the child run on the gpu pool.
    if is_assigned or not FAMILIES[job.model.family].prefers_gpu or job.model.preset == "cpu":
        return _train_locally(job)
    gpu_job = job.model_copy(update={"device": "gpu"})
    try:
        return train_on_gpu_pool(gpu_job)
    except NoGpuWorkerError as cause:
        device = "GPU" if has_gpu() else "CPU"
        logger.info(f"{job.model.name}: {cause}, so it trains on this machine's {device}")
        return _train_locally(gpu_job if has_gpu() else job)


def _train_locally(job: Job) -> ArtifactRef:
    """Train in a subprocess on this machine, showing progress."""
    name = job.model.name
    if cached := Store(job.store).find(job.key):
        logger.info(f"{name}: reused from an earlier run")
        return cached
    # torch selects a GPU that is too old for it, and then fails.
    hide_gpu = FAMILIES[job.model.family].prefers_gpu and not has_gpu()
    try:
        with show_progress(name) as progress:
            trained = train_in_process(job, progress, hide_gpu=hide_gpu)
    except TrainingError as error:
        log_file = get_settings().log_directory / f"{name}-failure.log"
        log_file.parent.mkdir(exist_ok=True)
        log_file.write_text("\n".join(getattr(error, "__notes__", ())), encoding="utf-8")
        logger.warning(f"{name}: failed; the details are in {log_file}")
        raise
    logger.info(f"{name}: trained in {sum(Trained.open(trained).seconds[name]):.1f} s")
    return trained
