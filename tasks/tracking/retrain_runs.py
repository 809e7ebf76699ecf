"""A retraining run's record and metrics in MLflow."""

from pathlib import Path

from fraud_core.nightly.audit_log import RetrainRecord
from fraud_core.nightly.serving_report import ServingReport
from fraud_core.report.nightly import render_run_markdown, write_history_page
from tasks.tracking.registry import EXPERIMENT_SUFFIX
from tasks.tracking.runs import get_mlflow_client, log_values


def log_retrain_run(record: RetrainRecord, run_id: str, artifact_directory: Path) -> None:
    gate = record.gate
    estimates = {"champion": record.performance}
    estimates |= {"challenger": gate.challenger, "difference": gate.difference} if gate else {}
    serving = record.serving or ServingReport()
    estimates |= {"live": serving.live.metrics} if serving.live else {}
    estimates |= {"shadow_difference": serving.shadow.difference} if serving.shadow else {}
    metrics: dict[str, float | None] = {
        f"{prefix}/{name}{suffix}": value
        for prefix, by_name in estimates.items()
        for name, estimate in by_name.items()
        for suffix, value in (
            ("", estimate.value),
            ("_low", estimate.low),
            ("_high", estimate.high),
        )
    }
    metrics |= {
        "promoted": record.promoted,
        "score_drift": record.score_drift,
        "largest_column_drift": max(record.column_drift.values(), default=None),
        "largest_feature_drift": max(record.feature_drift.values(), default=None),
        "skew/score_mismatch_fraction": serving.skew.score_mismatch_fraction
        if serving.skew
        else None,
        "days_kept_out": len({issue.day for issue in record.issues or ()}),
        "seconds": record.seconds,
    }
    parameter_names = {"outcome", "as_of", "champion", "version", "data_digest", "code_version"}
    log_values(run_id, params=record.model_dump(include=parameter_names), metrics=metrics)
    client = get_mlflow_client()
    client.log_artifacts(run_id, str(artifact_directory))
    client.set_tag(run_id, "mlflow.note.content", render_run_markdown(record))
    status = "FAILED" if record.is_failure else "FINISHED"
    client.update_run(run_id, name=f"{record.day} {record.outcome}")
    client.set_terminated(run_id, status)


def update_history_page(name: str) -> None:
    """Rewrite the history page in the home and in the latest run, after a command changed it."""
    file, client = write_history_page(name), get_mlflow_client()
    if experiment := client.get_experiment_by_name(name + EXPERIMENT_SUFFIX):
        has_page = "params.outcome LIKE '%'"  # A killed run has neither an outcome nor a page.
        for run in client.search_runs([experiment.experiment_id], has_page, max_results=1):
            client.log_artifact(run.info.run_id, str(file))
