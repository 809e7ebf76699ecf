"""The tasks that only a backtest has. It shares loading, training and evaluation with others."""

import shutil
import tempfile
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

import fraud_core.backtest as stages
from fraud_core.backtest_result import Backtest, PeriodResult, pool_periods
from fraud_core.comparison import SkippedModel
from fraud_core.config.dataset import DatasetConfig
from fraud_core.prepare import Prepared
from fraud_core.report.backtest.files import PAGE_FILE, write_backtest
from fraud_core.report.backtest.text import print_backtest, render_backtest_markdown
from fraud_core.store import ArtifactRef, Store
from fraud_core.train import Trained
from fraud_core.utils.tracebacks import redact_errors
from tasks.results import publish_summary
from tasks.retries import RETRY_OPTIONS
from tasks.run_links import get_flow_run_url


@task(task_run_name="split_periods {dataset.name}", cache_policy=NO_CACHE, **RETRY_OPTIONS)
def split_periods(
    table: ArtifactRef, dataset: DatasetConfig, period: str, store: Store
) -> stages.PeriodPlan:
    """Cut the table into periods, and select the rows that train before the first."""
    with redact_errors():
        return stages.split_periods(table, dataset, period, store)


@task(cache_policy=NO_CACHE)
def evaluate_backtest(
    prepared: Prepared,
    period_length: str,
    periods: list[PeriodResult],
    frozen_models: list[Trained],
    skipped: list[SkippedModel],
) -> Backtest:
    """Price the periods, measure decay, and pool the periods."""
    return pool_periods(prepared, period_length, periods, frozen_models, skipped)


def run_pooling_task(
    prepared: Prepared,
    period_length: str,
    periods: list[PeriodResult],
    frozen_models: list[Trained],
    skipped: list[SkippedModel],
) -> Backtest:
    """Run `evaluate_backtest`, with edges from the upstream tasks in the run's graph."""
    upstream_results = [prepared.ref, *(model.ref for model in frozen_models)]
    arguments = (prepared, period_length, periods, frozen_models, skipped)
    return evaluate_backtest(*arguments, wait_for=upstream_results)


@task(cache_policy=NO_CACHE)
def log_backtest(backtest: Backtest, experiment: str, output_directory: Path | None) -> None:
    """Write the result files, log them to MLflow, and display the summary."""
    from tasks.tracking.backtest_runs import log_backtest_runs

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_backtest(backtest, directory)
        if output_directory:  # First, so that an MLflow outage does not lose the files.
            for path in directory.iterdir():
                shutil.copyfile(path, output_directory / path.name)
        pages = log_backtest_runs(backtest, directory, experiment, get_flow_run_url())
    publish_summary(
        f"backtest-{backtest.dataset.name}",
        render_backtest_markdown(backtest),
        lambda console: print_backtest(backtest, console),
        pages,
        output_directory and output_directory / PAGE_FILE,
    )
