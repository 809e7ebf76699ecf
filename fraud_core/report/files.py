"""A comparison's result files, for `--out` and for MLflow's artifacts."""

from pathlib import Path

from fraud_core.comparison import Comparison
from fraud_core.report.html import render_report
from fraud_core.report.markdown import render_leaderboard_markdown
from fraud_core.report.model_cards import render_model_card
from fraud_core.report.plots import render_calibration_png


def write_results(comparison: Comparison, output_directory: Path) -> None:
    """Write the tables, the report, and each model's card and calibration map.

    Args:
        comparison: The result of `benchmark` or `compare`.
        output_directory: It is created if missing. Files with the same names are replaced.

    Raises:
        OSError: `output_directory` is not writable.

    Example:
        >>> import tempfile
        >>> from fraud_core import load_dataset
        >>> from fraud_core.benchmark import benchmark
        >>> dataset = load_dataset("ato-small", source="generated:ato?rows=20000&seed=1")
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     write_results(benchmark(dataset, ["logistic"]), Path(directory))
        ...     Path(directory, "report.html").exists()
        True
    """
    for name in ("cards", "calibration"):
        (output_directory / name).mkdir(parents=True, exist_ok=True)
    comparison.leaderboard.write_csv(output_directory / "leaderboard.csv")
    comparison.differences.write_csv(output_directory / "differences.csv")
    comparison.predictions.write_parquet(
        output_directory / "predictions.parquet",
        compression="snappy",
        metadata={"hindsight": str(comparison.dataset.hindsight).lower()},
    )
    (output_directory / "leaderboard.md").write_text(
        render_leaderboard_markdown(comparison), "utf-8"
    )
    (output_directory / "report.html").write_text(render_report(comparison), "utf-8")
    for name in comparison.models:
        (output_directory / "cards" / f"{name}.md").write_text(
            render_model_card(comparison, name), "utf-8"
        )
        (output_directory / "calibration" / f"{name}.png").write_bytes(
            render_calibration_png(comparison, name)
        )
