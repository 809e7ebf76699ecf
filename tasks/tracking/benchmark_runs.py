"""A benchmark in MLflow: a parent run with the report, and under it a run for each model."""

from datetime import datetime
from pathlib import Path

from PIL import Image

from fraud_core.comparison import Comparison
from fraud_core.prepare import Prepared
from fraud_core.report.plots import assign_colours
from fraud_core.train import Trained
from tasks.tracking.logged_models import get_training_curves, log_dataset, log_model
from tasks.tracking.pages import (
    CALIBRATION_IMAGE,
    format_summary_tags,
    get_result_pages,
    save_comparison_views,
)
from tasks.tracking.runs import get_mlflow_client, log_values, open_run

DESCRIPTION_TAG = "mlflow.note.content"
MAX_DESCRIPTION_LENGTH = 5000


def log_benchmark(
    comparison: Comparison,
    prepared: Prepared,
    trained: list[Trained],
    results: Path,
    experiment: str,
    prefect_run_url: str | None,
) -> dict[str, str]:
    """Log the files in `results`, add the models to them, and return page URLs by title."""
    name = f"{prepared.dataset.name}, {datetime.now():%Y-%m-%d %H:%M}"
    tags = {
        DESCRIPTION_TAG: read_description(results / "leaderboard.md"),
        "recommended_model": comparison.recommended,
        **({"prefect_run": prefect_run_url} if prefect_run_url else {}),
    }
    metrics = format_run_metrics(comparison.figures(comparison.recommended))
    with open_run(experiment, name, tags=tags) as parent:
        log_dataset(prepared, parent)
        options = prepared.dataset.model_dump(mode="json", exclude_defaults=True)
        log_values(parent, params=options, metrics=metrics)
        get_mlflow_client().log_artifacts(parent, str(results))
        for model in trained:
            _log_child(comparison, prepared, model, results, experiment, parent)
    curves = [set(get_training_curves(model)) for model in trained]
    save_comparison_views(experiment, parent, name, metrics, curves)
    if pages := get_result_pages(experiment, parent, "report.html"):
        pages["Calibration maps"] = f"{pages['Report']}#calibration"
    return pages


def _log_child(
    comparison: Comparison,
    prepared: Prepared,
    model: Trained,
    results: Path,
    experiment: str,
    parent: str,
) -> None:
    card = results / "cards" / f"{model.name}.md"
    tags = {
        DESCRIPTION_TAG: read_description(card),
        **format_summary_tags(
            comparison.results[model.name].metrics, model.name == comparison.recommended
        ),
        "mlflow.runColor": assign_colours(comparison)[model.name],
    }
    with open_run(experiment, comparison.results[model.name].title, parent, tags) as run:
        log_dataset(prepared, run)
        log_model(
            model,
            run,
            format_run_metrics(comparison.figures(model.name)),
            results / "models" / model.name,
        )
        with Image.open(results / "calibration" / f"{model.name}.png") as image:
            # MLflow's Compare page aligns files by name, and its charts align images by key.
            get_mlflow_client().log_image(run, image, "calibration.png")
            get_mlflow_client().log_image(run, image, key=CALIBRATION_IMAGE, synchronous=True)


def format_run_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Return the metrics to log. Interval bounds get a prefix, which is a chart section."""
    return {
        f"with_interval/{key}" if key.endswith(("_low", "_high")) else key: value
        for key, value in metrics.items()
    }


def read_description(file: Path) -> str:
    return file.read_text(encoding="utf-8")[:MAX_DESCRIPTION_LENGTH]
