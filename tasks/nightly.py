"""The stages of a retraining run as tasks, and the tasks that publish and prune after it."""

import functools
import logging
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from fraud_core.nightly import stages
from fraud_core.nightly.audit_log import RetrainRecord
from fraud_core.nightly.cache_pruning import prune_cache
from fraud_core.nightly.issues import describe_issues
from fraud_core.nightly.night import RetrainStages, find_reportable_cause
from fraud_core.nightly.promotion_manager import PromotionManager
from fraud_core.nightly.serving_monitor import monitor_serving
from fraud_core.report.nightly import HISTORY_PAGE_FILE, render_run_markdown, write_history_page
from fraud_core.store import Store
from fraud_core.utils.tracebacks import redact_errors
from tasks.retries import RETRY_OPTIONS
from tasks.tracking.pages import get_inline_artifact_url
from tasks.tracking.registry import MlflowRegistry
from tasks.tracking.retrain_runs import log_retrain_run

logger = logging.getLogger(__name__)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _create_task(
    stage: Callable[Parameters, Result], **options: Any
) -> Callable[Parameters, Result]:
    """Return `stage` as a task of the same name, whose failure message holds no data value."""

    @functools.wraps(stage)
    def run_stage(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with redact_errors():
            try:
                return stage(*arguments, **keywords)
            except Exception as error:
                raise find_reportable_cause(error) or error from None

    run_name = f"{stage.__name__} {{run.dataset.name}}"
    return task(task_run_name=run_name, cache_policy=NO_CACHE, **options)(run_stage)


# MLflow's client retries each request itself, so only tasks that download need task retries.
RETRAIN_TASKS = RetrainStages(
    load_table=_create_task(stages.load_table, **RETRY_OPTIONS),
    validate_data=_create_task(stages.validate_data),
    build_features=_create_task(stages.build_features, **RETRY_OPTIONS),
    monitor_champion=_create_task(stages.monitor_champion),
    monitor_serving=_create_task(monitor_serving),
    evaluate_gate=_create_task(stages.evaluate_gate),
    register_model=_create_task(stages.register_model),
    promote_model=_create_task(stages.promote_model),
)


@task(cache_policy=NO_CACHE)
def log_results(
    record: RetrainRecord, registry: MlflowRegistry, output_directory: Path | None
) -> None:
    """Write the record and the history page to `output_directory`, MLflow, Prefect and the home."""
    for line in describe_issues([i for i in record.issues or () if i not in record.new_issues]):
        logger.warning(f"Quarantined: {line}")
    page_file = write_history_page(record.name)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for directory in filter(None, [output_directory, Path(temporary_directory)]):
            write_run_record(record, directory)
            shutil.copyfile(page_file, directory / HISTORY_PAGE_FILE)
        log_retrain_run(record, registry.run_id, Path(temporary_directory))

    page_url = get_inline_artifact_url(registry.run_id, HISTORY_PAGE_FILE)
    champion = record.version if record.promoted else record.champion
    champion_url = registry.get_version_url(champion) if champion else None
    links = {"Retraining history": page_url, f"Champion: version {champion}": champion_url}
    create_markdown_artifact(
        render_run_markdown(record)
        + "".join(f"\n[{title}]({url})\n" for title, url in links.items() if url),
        key=re.sub("[^a-z0-9]+", "-", f"night-{record.name.lower()}"),
    )
    logger.info(f"History: {page_url or page_file}")
    if champion_url:
        logger.info(f"Champion: {champion_url}")


@task(cache_policy=NO_CACHE)
def prune_artifacts(manager: PromotionManager) -> None:
    """Delete old candidate versions and unused cache entries."""
    manager.prune_versions()
    prune_cache(Store())


def write_run_record(record: RetrainRecord, directory: Path) -> None:
    (directory / "decision.json").write_text(record.model_dump_json(indent=1), encoding="utf-8")
