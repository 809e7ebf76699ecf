"""Saved views and URLs of MLflow's UI. At 1280 px, its panels leave about 700 px for a view."""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import urldefrag, urlencode

from fraud_core.evaluation.estimate import Estimate
from fraud_core.report.formatting import METRICS, format_estimate
from tasks.tracking.runs import get_mlflow_client, get_page_url
from tasks.tracking.server import INLINE_PARAMETER

CALIBRATION_IMAGE = "calibration"
_SUMMARY_METRICS = ("average_precision", "auroc", "recall_at_1pct_fpr", "mean_ratio")
_CHART_METRICS = (
    *("average_precision", "average_precision_no_prior_fraud", "auroc", "auroc_no_prior_fraud"),
    *("recall_at_1pct_fpr", "brier_skill", "mean_ratio", "fit_seconds"),
)

Chart = dict[str, Any]


def format_summary_tags(metrics: Mapping[str, Estimate], is_recommended: bool) -> dict[str, str]:
    """Return the tags that are the view's columns: a metric column cannot hold an interval."""
    return {"recommended": "yes" if is_recommended else "no"} | {
        key: format_estimate(metrics.get(key), METRICS[key].formatter) for key in _SUMMARY_METRICS
    }


def save_comparison_views(
    experiment: str, parent: str, name: str, metrics: Collection[str], curves: Sequence[set[str]]
) -> None:
    """Add views of a benchmark's models to the Views menu. `curves` has each model's keys."""
    # With a second key, even an empty one, MLflow gives every model's image the same width.
    maps = {
        "type": "IMAGE",
        "imageKeys": [CALIBRATION_IMAGE, ""],
        "step": 0,
        "showRunParams": False,
    }
    bars = [{"type": "BAR", "metricKey": key} for key in _CHART_METRICS if key in metrics]
    all_curves = set().union(*curves)
    sections: dict[str, list[Chart]] = {"Calibration": [maps], "Test rows": bars}
    _save_view(experiment, parent, name, sections, hidden_metrics=all_curves)

    # A chart's legend names every run in its view, so each view has only the runs with its curves.
    curves_by_models: dict[tuple[bool, ...], list[str]] = {}
    for key in sorted(all_curves):
        curves_by_models.setdefault(tuple(key in keys for keys in curves), []).append(key)
    for keys in curves_by_models.values():
        sections = {"training": _create_line_charts(keys)}
        _save_view(experiment, parent, f"{name}: {keys[0]}", sections, all_curves, keys[0])


def save_backtest_view(experiment: str, parent: str, name: str, curves: Sequence[str]) -> None:
    """Add a view of a backtest's `curves` by period to the Views menu."""
    _save_view(experiment, parent, name, {"period": _create_line_charts(curves)})


def get_result_pages(experiment: str, parent: str, page_file: str) -> dict[str, str]:
    """Return URLs by title; none while no server is up."""
    path, query = f"experiments/{experiment}/runs", f"&viewStateShareKey={parent}&compareRunsMode="
    pages = {
        "Report": get_inline_artifact_url(parent, page_file),
        "Models in MLflow": get_page_url(path, f"{query}TABLE"),
        "Charts in MLflow": get_page_url(path, f"{query}CHART"),
    }
    return {title: url for title, url in pages.items() if url}


def get_inline_artifact_url(run_id: str, path: str) -> str | None:
    """Return the URL of an HTML artifact. A server without our plug-in sends it as a download."""
    if not (ui_url := get_page_url("")):
        return None
    query = urlencode({"run_uuid": run_id, "path": path, INLINE_PARAMETER: "true"})
    return f"{urldefrag(ui_url).url}get-artifact?{query}"


def _create_line_charts(keys: Sequence[str]) -> list[Chart]:
    return [
        {"type": "LINE", "metricKey": key, "xAxisKey": "step", "lineSmoothness": 0} for key in keys
    ]


def _save_view(
    experiment: str,
    parent: str,
    name: str,
    sections: Mapping[str, list[Chart]],
    hidden_metrics: Collection[str] = (),
    required_metric: str | None = None,
) -> None:
    """Save a view of the children of `parent`, or of those that have `required_metric`.

    MLflow would add a chart for each metric, unless it is one of `hidden_metrics`.
    """
    view_id, search_filter = parent, f"tags.mlflow.parentRunId = '{parent}'"
    if required_metric:
        view_id += "-" + required_metric.replace("/", "-")
        search_filter += f" and metrics.`{required_metric}` > -1e300"
    charts = [
        {**chart, "metricSectionId": section}
        for section, section_charts in sections.items()
        for chart in section_charts
    ]
    hidden = set(hidden_metrics) - {chart.get("metricKey") for chart in charts}
    charts += [
        {"type": "BAR", "metricKey": key, "metricSectionId": next(iter(sections)), "deleted": True}
        for key in sorted(hidden)
    ]
    widths = {"tags.`recommended`": 125}
    widths |= {f"tags.`{key}`": 190 for key in _SUMMARY_METRICS}
    state = {
        "searchFilter": search_filter,
        # In any order but by date, MLflow lists child runs flat instead of folding them away.
        "orderByKey": "metrics.`average_precision`",
        "orderByAsc": False,
        "selectedColumns": list(widths),
        "columnOrder": list(widths),
        "columnWidths": widths,
        "runsHiddenMode": "SHOW_ALL",
        "runListHidden": True,  # In the chart layout only.
        "isAccordionReordered": True,  # Charts that MLflow adds itself go after ours.
        "compareRunSections": [
            {"uuid": section, "name": section, "display": True, "isReordered": True}
            | {"columns": 2 if section == "Test rows" else 1}
            for section in sections
        ],
        "compareRunCharts": [
            {**chart, "uuid": str(index), "isGenerated": True} for index, chart in enumerate(charts)
        ],
    }
    view = {"name": name, "createdAt": int(time.time() * 1000), "state": json.dumps(state)}
    get_mlflow_client().set_experiment_tag(
        experiment, f"mlflow.sharedViewState.{view_id}", json.dumps(view)
    )
