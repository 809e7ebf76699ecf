"""The flow that retrains a dataset's champion. `run_night` orders its tasks."""

import logging
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.context import FlowRunContext
from prefect.states import Completed, Failed

from flows.parameters import require_absolute_paths
from fraud_core.benchmark import validate_training_options
from fraud_core.config.dataset import DatasetConfig
from fraud_core.errors import InputError
from fraud_core.models.catalog import choose_models
from fraud_core.nightly.audit_log import RetrainRecord
from fraud_core.nightly.night import require_retrainable, run_night
from fraud_core.nightly.steward import steward_of
from tasks.datasets import load_retraining_dataset
from tasks.gpu_pool import cancel_children
from tasks.nightly import RETRAIN_TASKS, log_results, prune_artifacts, write_run_record
from tasks.tracking.registry import MlflowRegistry
from tasks.training import run_training_task

logger = logging.getLogger(__name__)


@flow(name="retrain", on_cancellation=[cancel_children], on_crashed=[cancel_children])
def retrain(
    data: str | DatasetConfig = "ato-stream",
    as_of: str | None = None,
    models: list[str] | None = None,
    out: str | None = None,
    accept_source: bool = False,
    threads: int | None = None,
) -> Any:
    """Validate the new data, train a challenger, and promote it if it wins. Invalid data fails.

    load_table → validate_data → build_features → train… → monitor_champion → monitor_serving
    → evaluate_gate → register_model → promote_model

    Args:
        data: A built-in name, or the absolute path of a dataset file.
        as_of: Use only what was known at this time. By default, now, whatever the file says.
        models: Models to train; the most complex challenges. By default, the champion's family.
        out: Absolute path of a directory for decision.json and the history page.
        accept_source: The source replaces the champion's table, although their rows differ.
        threads: Threads for a model. By default, every core.
    """
    try:
        require_absolute_paths(out=out or None)
        validate_training_options(threads=threads)
        choose_models(models or ())
        dataset = load_retraining_dataset(data, as_of)
        require_retrainable(dataset)
        if output_directory := Path(out) if out else None:
            output_directory.mkdir(parents=True, exist_ok=True)
        registry = MlflowRegistry(dataset.name)
        due = _wait_until_due()
        with steward_of(registry) as manager:
            if due and any(run.current_at >= due for run in manager.log.runs[-1:]):
                return Completed(name="Skipped", message="A later run has covered this one.")
            registry.end_stale_runs()
            prune_artifacts(manager)  # First, in case the disk is full.
            record = run_night(
                dataset,
                manager,
                models or [],
                trainer=run_training_task,
                threads=threads,
                accept_source=accept_source,
                stages=RETRAIN_TASKS,
            )
            if record in manager.log.runs[-1:]:
                log_results(record, registry, output_directory)
            elif output_directory:  # A refused run is not part of the model's history.
                write_run_record(record, output_directory)
    except (InputError, OSError) as error:
        return Failed(message=str(error))
    return _get_final_state(record)


def _wait_until_due() -> datetime | None:
    """Return when this run was due, if a schedule made it."""
    run = context.flow_run if (context := FlowRunContext.get()) else None
    if not (run and run.auto_scheduled and run.expected_start_time):
        return None
    # Prefect rounds its wait to seconds. A run that began early would count as missed.
    time.sleep(min(max(run.expected_start_time.timestamp() - time.time(), 0), 1))
    return run.expected_start_time


def _get_final_state(record: RetrainRecord) -> Any:
    if record.is_failure:
        logger.error(message := f"{record.name}: {record.reason}")
        return Failed(message=message)
    summary = f"{record.summary} {record.reason}"
    logger.info(summary)
    return Completed(message=summary)
