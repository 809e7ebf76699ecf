"""A model's retraining history as a page, and one run's record in Markdown."""

from dataclasses import dataclass
from pathlib import Path

from fraud_core.diagnostics import Diagnostic
from fraud_core.nightly.audit_log import AuditLog, RetrainRecord, get_state_directory
from fraud_core.nightly.drift import LARGE_DRIFT_PSI
from fraud_core.nightly.gate import REPORTED_METRICS, MetricEstimates
from fraud_core.nightly.issues import describe_issues
from fraud_core.nightly.serving_report import PeriodSummary
from fraud_core.nightly.status import ModelStatus
from fraud_core.report.formatting import (
    METRICS,
    escape_markdown,
    format_estimate,
    format_integer,
    format_percent,
)
from fraud_core.report.markdown import render_markdown_table
from fraud_core.report.nightly_charts import render_history_charts
from fraud_core.report.templating import render_template
from fraud_core.utils.atomic import write_text_atomically

HISTORY_PAGE_FILE = "nightly.html"
DISPLAYED_RUN_COUNT = 90  # Every run stores a page, so its size must not grow with the log.
_METRIC_FORMATS = {
    **{
        name: (METRICS[name].title, METRICS[name].formatter)
        for name in ("average_precision", "auroc", "mean_ratio")
    },
    "alerts": ("Alerts", format_integer),
    "precision": ("Alerts that are fraud", format_percent),
    "recall": ("Frauds with an alert", format_percent),
}


@dataclass(frozen=True)
class VersionMetrics:
    version: str
    metrics: MetricEstimates
    period: PeriodSummary


def write_history_page(name: str) -> Path:
    """Write the page of the model `name` to its state directory, and return the file."""
    file = get_state_directory(name) / HISTORY_PAGE_FILE
    write_text_atomically(file, render_history_page(ModelStatus.load(name)))
    return file


def render_history_page(status: ModelStatus) -> str:
    log = status.log
    runs = log.runs[-DISPLAYED_RUN_COUNT:]
    warnings = [status.problem] if status.problem else []
    warnings += [f"Quarantined: {line}." for line in describe_issues(log.open_issues)]
    if status.serving and status.serving.skew and status.serving.skew.has_mismatches:
        warnings.append(str(status.serving.skew))
    return render_template(
        HISTORY_PAGE_FILE,
        status=status,
        runs=runs,
        events=status.list_events(DISPLAYED_RUN_COUNT)[::-1],
        warnings=[Diagnostic(text) for text in warnings],
        champion=find_champion_metrics(log),
        drift_run=next((run for run in reversed(runs) if run.score_drift is not None), None),
        charts=render_history_charts(runs) if any(run.performance for run in runs) else {},
        large_drift=LARGE_DRIFT_PSI,
        metric_formats=_METRIC_FORMATS,
    )


def find_champion_metrics(log: AuditLog) -> VersionMetrics | None:
    """Return the latest gate-window metrics of the current champion, and of no other model."""
    if not (version := log.champion):
        return None
    for run in reversed(log.runs):
        if run.evaluation_period and run.version == version and run.gate:
            return VersionMetrics(version, run.gate.challenger, run.evaluation_period)
        if run.evaluation_period and run.champion == version and run.performance:
            return VersionMetrics(version, run.performance, run.evaluation_period)
    original = log.find_training_run(version)
    if not (original and original.gate and original.evaluation_period):
        return None
    # A policy change keeps the original's probabilities, but not its alerts.
    metrics = {k: v for k, v in original.gate.challenger.items() if k in REPORTED_METRICS}
    return VersionMetrics(version, metrics, original.evaluation_period)


def render_run_markdown(record: RetrainRecord) -> str:
    role = "Previous champion" if record.promoted else "Champion"
    columns = {f"{role}, version {record.champion}": record.performance}
    if record.gate:
        role = "New champion" if record.promoted else "Challenger"
        title = f"{role}, version {record.version}" if record.version else role
        columns[title] = record.gate.challenger
    columns = {title: metrics for title, metrics in columns.items() if metrics}
    rows = [
        [title, *(format_estimate(metrics.get(name), formatter) for metrics in columns.values())]
        for name, (title, formatter) in _METRIC_FORMATS.items()
    ]
    paragraphs = [f"**{escape_markdown(record.summary)}** {escape_markdown(record.reason)}"]
    if columns and record.evaluation_period:
        paragraphs.append(render_markdown_table([str(record.evaluation_period), *columns], rows))
    paragraphs += map(escape_markdown, record.serving.format_lines() if record.serving else [])
    return "\n\n".join(paragraphs) + "\n"
