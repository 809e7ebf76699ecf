"""Tasks that evaluate a benchmark's models, log the results to MLflow and display them."""

import logging
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from rich.console import Console

from fraud_core.compare import compare
from fraud_core.comparison import Comparison, SkippedModel
from fraud_core.prepare import Prepared
from fraud_core.report.files import write_results
from fraud_core.report.markdown import render_leaderboard_markdown
from fraud_core.report.terminal import print_leaderboard, render_text
from fraud_core.train import Trained
from tasks.console import log_to_prefect
from tasks.run_links import get_flow_run_url

logger = logging.getLogger(__name__)


@task(cache_policy=NO_CACHE)
def open_experiment(name: str) -> str:
    """Return the dataset's MLflow experiment. Submit it, and MLflow loads while models train."""
    from tasks.tracking.runs import end_stale_runs, ensure_experiment

    end_stale_runs()
    return ensure_experiment(name)


@task(cache_policy=NO_CACHE)
def evaluate_models(
    prepared: Prepared, trained: list[Trained], skipped: list[SkippedModel]
) -> Comparison:
    """Measure every model on the same test rows, and recommend one."""
    return compare(prepared, trained, skipped)


def run_evaluation_task(
    prepared: Prepared, trained: list[Trained], skipped: list[SkippedModel]
) -> Comparison:
    # Prefect draws an edge for each task's result that it sees, and these objects hide theirs.
    upstream_results = [prepared.ref, *(model.ref for model in trained)]
    return evaluate_models(prepared, trained, skipped, wait_for=upstream_results)


@task(cache_policy=NO_CACHE)
def log_results(
    comparison: Comparison,
    prepared: Prepared,
    trained: list[Trained],
    experiment: str,
    output_directory: Path | None,
) -> dict[str, str]:
    """Write the report and log it with the models. Return the URLs of its pages by title.

    The MLflow client retries each request. A retry of the whole task would log the runs twice.
    """
    from tasks.tracking.benchmark_runs import log_benchmark

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_results(comparison, directory)
        pages = log_benchmark(
            comparison, prepared, trained, directory, experiment, get_flow_run_url()
        )
        if output_directory:
            _copy_results(directory, output_directory)
    return pages


@task(cache_policy=NO_CACHE)
def show_results(
    comparison: Comparison, name: str, pages: dict[str, str], output_directory: Path | None
) -> None:
    """Put the leaderboard and the links in the terminal and on the Prefect run's page."""
    publish_summary(
        f"leaderboard-{name}",
        render_leaderboard_markdown(comparison),
        lambda console: print_leaderboard(comparison, console),
        pages,
        output_directory and output_directory / "report.html",
    )


def publish_summary(
    key: str,
    markdown: str,
    print_summary: Callable[[Console], None],
    pages: dict[str, str],
    page_file: Path | None,
) -> None:
    """Show a summary and its links in a Prefect artifact, in the run's log and in the terminal."""
    links = " · ".join(f"[{title}]({url})" for title, url in pages.items())
    create_markdown_artifact(
        f"{links}\n\n{markdown}",
        key=re.sub("[^a-z0-9]+", "-", key.lower()),
        description="The results, with links to the report and to MLflow.",
    )
    log_to_prefect(render_text(print_summary))
    print_summary(Console())
    for title, url in pages.items():
        logger.info(f"{title}: {url}")
    if page_file:
        logger.info(f"Report: {page_file}")
    if not pages:
        logger.info("Logged to MLflow: `fraudflow up` shows it.")


def _copy_results(directory: Path, output_directory: Path) -> None:
    for model in (directory / "models").iterdir():
        # Files left from a previous run's model would make this one differ from its manifest.
        if ((previous := output_directory / "models" / model.name) / "MLmodel").exists():
            shutil.rmtree(previous)
    for path in directory.iterdir():
        if path.is_dir():
            shutil.copytree(path, output_directory / path.name, dirs_exist_ok=True)
        else:
            shutil.copyfile(path, output_directory / path.name)
