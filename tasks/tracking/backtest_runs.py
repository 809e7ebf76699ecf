"""A backtest in MLflow: a parent run with the files, and a run with curves for each model."""

import math
from datetime import datetime
from pathlib import Path

from fraud_core.backtest_result import Backtest
from fraud_core.evaluation.estimate import flatten_estimates
from fraud_core.report.backtest.files import MARKDOWN_FILE, PAGE_FILE
from fraud_core.report.plots import assign_colours
from tasks.tracking.benchmark_runs import DESCRIPTION_TAG, format_run_metrics, read_description
from tasks.tracking.logged_models import log_dataset
from tasks.tracking.pages import format_summary_tags, get_result_pages, save_backtest_view
from tasks.tracking.runs import get_mlflow_client, log_values, open_run

_CURVE_METRICS = (
    *("average_precision", "saved", "retraining_gain", "frozen_average_precision"),
    *("auroc", "policy_recall", "mean_ratio"),
)


def log_backtest_runs(
    backtest: Backtest, results_directory: Path, experiment: str, prefect_run_url: str | None
) -> dict[str, str]:
    """Log the files in `results_directory` and the metrics, and return page URLs by title."""
    name = f"{backtest.dataset.name}, backtest {datetime.now():%Y-%m-%d %H:%M}"
    tags = {
        DESCRIPTION_TAG: read_description(results_directory / MARKDOWN_FILE),
        "recommended_model": backtest.recommended,
        **({"prefect_run": prefect_run_url} if prefect_run_url else {}),
    }
    options = backtest.dataset.model_dump(mode="json", exclude_defaults=True)
    with open_run(experiment, name, tags=tags) as parent:
        log_dataset(backtest.prepared, parent)
        log_values(parent, params=options | {"period": backtest.period_length})
        get_mlflow_client().log_artifacts(parent, str(results_directory))
        for entry_name in backtest.results:
            _log_child_run(backtest, entry_name, experiment, parent)
    save_backtest_view(experiment, parent, name, [f"period/{key}" for key in _CURVE_METRICS])
    return get_result_pages(experiment, parent, PAGE_FILE)


def _log_child_run(backtest: Backtest, name: str, experiment: str, parent: str) -> None:
    entry = backtest.results[name]
    tags = {
        **format_summary_tags(entry.metrics, name == backtest.recommended),
        "mlflow.runColor": assign_colours(backtest)[name],
    }
    by_period = [result.results[name].metrics for result in backtest.periods]
    curves = {
        # Step 0 is NaN and so is not logged: a step is then a period's number.
        f"period/{key}": [math.nan, *(m[key].value if key in m else math.nan for m in by_period)]
        for key in _CURVE_METRICS
    }
    metrics = format_run_metrics(flatten_estimates(entry.metrics))
    with open_run(experiment, entry.title, parent, tags) as run:
        log_values(run, params={"model": name}, metrics=metrics, curves=curves)
