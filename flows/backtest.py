"""The flow that retrains and tests models period by period."""

import logging
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.futures import PrefectFuture
from prefect.states import Completed, Failed

from flows.outputs import open_outputs
from flows.parameters import require_absolute_paths
from fraud_core.backtest import DEFAULT_PERIOD, BacktestStages
from fraud_core.backtest import backtest as run_backtest
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.describe import load_dataset
from fraud_core.errors import InputError
from fraud_core.prepare import Prepared
from tasks.backtest import log_backtest, run_pooling_task, split_periods
from tasks.gpu_pool import cancel_children
from tasks.preparation import PREPARATION_TASKS
from tasks.results import run_evaluation_task
from tasks.training import run_training_task

logger = logging.getLogger(__name__)


@flow(name="backtest", on_cancellation=[cancel_children], on_crashed=[cancel_children])
def backtest(
    data: str | DatasetConfig,
    period: str = DEFAULT_PERIOD,
    models: list[str] | None = None,
    out: str | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Any:
    """Retrain models at the start of each period on the labels known then, and test on it.

    Args:
        data: A built-in name, or the absolute path of a dataset file.
        period: The length of a period, such as 14d.
        models: Model names, or "all". By default, the quick ones.
        out: Absolute path of a directory for a copy of the results.
        seed: Seed of every model.
        threads: Threads for a model. By default, every core.
    """
    output_directory = Path(out) if out else None
    experiment: PrefectFuture[str]

    def start_training(prepared: Prepared) -> None:
        nonlocal experiment
        experiment = open_outputs(prepared.dataset.name, prepared, output_directory)

    stages = BacktestStages(
        preparation=PREPARATION_TASKS,
        split_periods=split_periods,
        on_prepared=start_training,
        train_model=run_training_task,
        evaluate_models=run_evaluation_task,
        pool_periods=run_pooling_task,
    )
    try:
        require_absolute_paths(out=out or None)
        dataset = load_dataset(data) if isinstance(data, str) else data
        logger.info(f"{dataset.name}: reading the table and building features")
        result = run_backtest(
            dataset, models or (), period=period, seed=seed, threads=threads, stages=stages
        )
        log_backtest(result, experiment.result(), output_directory)
    except (InputError, OSError) as error:
        return Failed(message=str(error))
    if failures := [model for model in result.skipped if model.failed]:
        return Failed(
            message="; ".join(f"{model.name} failed: {model.reason}" for model in failures)
        )
    return Completed(message=f"Backtested {len(result.periods)} periods of {period}.")
