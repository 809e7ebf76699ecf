"""The flow that trains each requested model on each requested dataset, and recommends one."""

import logging
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.futures import PrefectFuture
from prefect.states import Completed, Failed

from flows.outputs import open_outputs
from flows.parameters import require_absolute_paths
from fraud_core.benchmark import BenchmarkStages
from fraud_core.benchmark import benchmark as run_benchmark
from fraud_core.comparison import Comparison
from fraud_core.config.dataset import DatasetConfig
from fraud_core.errors import DoesNotApply, InputError
from fraud_core.models.catalog import choose_models
from fraud_core.prepare import Prepared
from tasks.datasets import choose_datasets
from tasks.gpu_pool import cancel_children
from tasks.preparation import PREPARATION_TASKS
from tasks.results import (
    log_results,
    run_evaluation_task,
    show_results,
)
from tasks.training import run_training_task

logger = logging.getLogger(__name__)


@flow(name="benchmark", on_cancellation=[cancel_children], on_crashed=[cancel_children])
def benchmark(
    datasets: list[str | DatasetConfig],
    models: list[str] | None = None,
    out: str | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Any:
    """Train and compare models. After a failure, the other models finish and the run fails.

    Args:
        datasets: Built-in names or absolute paths of dataset files; "all" is every local set.
        models: Model names, or "all". By default, the quick ones.
        out: Absolute path of a directory for a copy of the results.
        seed: Seed of every model.
        threads: Threads for a model. By default, every core.
    """
    try:
        require_absolute_paths(out=out or None)
        choose_models(models or ())
        configs = choose_datasets(datasets)
    except InputError as error:
        return Failed(message=str(error))

    failures, recommendations = [], []
    for dataset in configs:
        output_directory = Path(out, dataset.name if len(configs) > 1 else "") if out else None
        try:
            comparison = _run_tasks(dataset, models or [], output_directory, seed, threads)
        except (InputError, OSError) as error:
            if len(configs) == 1:
                return Failed(message=str(error))
            is_skipped = isinstance(error, DoesNotApply)
            logger.warning(f"{dataset.name} {'left out' if is_skipped else 'failed'}: {error}")
            failures += [] if is_skipped else [f"{dataset.name}: {error}"]
            continue
        recommendations.append(f"{comparison.recommended} on {dataset.name}")
        failures += [
            f"{model.name} failed on {dataset.name}: {model.reason}"
            for model in comparison.skipped
            if model.failed
        ]
        del comparison  # It holds the table, and the next dataset needs the memory.
    if failures or not recommendations:
        return Failed(message="; ".join(failures) or "No dataset could be used.")
    return Completed(message=f"Recommended: {', '.join(recommendations)}.")


def _run_tasks(
    dataset: DatasetConfig,
    models: list[str],
    output_directory: Path | None,
    seed: int,
    threads: int | None,
) -> Comparison:
    """Run the tasks for one dataset.

    generate_dataset | load_fdb | load_table → split_table → build_features
      → train_xgboost_bag | finetune_system_one | train_model → evaluate_models → log_results
    """
    experiment: PrefectFuture[str]

    def start_training(prepared: Prepared) -> None:
        nonlocal experiment
        experiment = open_outputs(dataset.name, prepared, output_directory)
        names = ", ".join(spec.name for spec in choose_models(models))
        logger.info(f"{dataset.name}: training {names}")

    logger.info(f"{dataset.name}: reading the table and building features")
    stages = BenchmarkStages(
        PREPARATION_TASKS, start_training, run_training_task, run_evaluation_task
    )
    comparison = run_benchmark(dataset, models, seed=seed, threads=threads, stages=stages)
    trained = list(comparison.models.values())
    experiment_id = experiment.result()
    pages = log_results(comparison, comparison.prepared, trained, experiment_id, output_directory)
    show_results(comparison, dataset.name, pages, output_directory)
    return comparison
