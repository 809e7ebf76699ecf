"""The article's figures: published, reproduced with its hindsight columns, and without them.

    python -m benchmarks.reproduce_article

Every figure is on the article's test rows. An interval resamples accounts, and a difference is
paired; a star marks one whose interval leaves out zero.
"""

import numpy as np
import polars as pl

from benchmarks.article import PUBLISHED
from benchmarks.common import (
    create_temporary_store,
    format_difference,
    load_article_dataset,
    print_table,
)
from fraud_core.benchmark import benchmark
from fraud_core.comparison import Comparison
from fraud_core.data.describe import load_dataset
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.intervals import compute_ranking_metrics
from fraud_core.evaluation.resamples import Resamples

GRU_WINDOW = 10
TOLERANCE = 0.01  # Of AUROC.


def collect_test_rows(comparison: Comparison) -> pl.DataFrame:
    """Return the test rows and their scores, in an order that both datasets share."""
    scores = {
        model.spec.family: comparison.results[n].scores for n, model in comparison.models.items()
    }
    rows = comparison.test_set.frame.select("account_id", "timestamp", "txn_amount")
    return rows.with_columns(label=comparison.test_set.labels, **scores).sort(rows.columns)


def main() -> None:
    with create_temporary_store() as store:
        presets = [f"{name}:article" for name in PUBLISHED]
        comparisons = (
            benchmark(load_dataset("ato-article"), presets, store=store),
            benchmark(load_article_dataset(), list(PUBLISHED), store=store),
        )
        if skipped := [model for comparison in comparisons for model in comparison.skipped]:
            raise SystemExit(f"{skipped[0].name} did not finish: {skipped[0].reason}")
        reproduced, point_in_time = map(collect_test_rows, comparisons)
    if not reproduced["account_id", "label"].equals(point_in_time["account_id", "label"]):
        raise SystemExit("ato-article and article_rows.parquet have different test rows")
    resamples = Resamples.draw(point_in_time["account_id"].to_numpy())
    row_numbers = (
        point_in_time.select(pl.int_range(1, pl.len() + 1).over("account_id"))
        .to_series()
        .to_numpy()
    )

    def compute_metrics(rows: pl.DataFrame, name: str, first_row: int) -> tuple[Estimate, Estimate]:
        indices = np.flatnonzero(row_numbers >= first_row)
        labels, scores = rows["label"].to_numpy()[indices], rows[name].to_numpy()[indices]
        metrics = compute_ranking_metrics(labels, scores, None, resamples.select_rows(indices))
        return metrics["auroc"], metrics["average_precision"]

    lines, missed = [], []
    for name, published in PUBLISHED.items():
        first_row = GRU_WINDOW if name == "gru" else 1
        runs = [compute_metrics(rows, name, first_row) for rows in (reproduced, point_in_time)]
        trees = [
            compute_metrics(rows, "xgboost", first_row) for rows in (reproduced, point_in_time)
        ]
        differences = [
            format_difference(run[1] - tree[1]) for run, tree in zip(runs, trees, strict=True)
        ]
        lines.append(
            [
                f"`{name}`" + (", from the tenth row" if name == "gru" else ""),
                "{:.4f} / {:.4f}".format(*published),
                *(f"{auroc.value:.4f} / {precision.value:.4f}" for auroc, precision in runs),
                *(["", ""] if name == "xgboost" else differences),
                format_difference(runs[1][1] - runs[0][1]),
            ]
        )
        if abs(runs[0][0].value - published[0]) > TOLERANCE:
            missed.append(name)
    header = [
        "Model",
        "Published AUROC / AP (hindsight)",
        "Reproduced (hindsight)",
        "Without hindsight, defaults",
        "AP over `xgboost`, reproduced",
        "AP over `xgboost`, without hindsight",
        "AP without hindsight over reproduced",
    ]
    print_table(header, lines)
    if missed:
        raise SystemExit(f"More than {TOLERANCE} AUROC from the published figure: {missed}")


if __name__ == "__main__":
    main()
