"""The article's five models at our defaults, from raw rows to calibrated scores, beside its own.

python -m benchmarks.article [--baseline '{"logistic": 3.0, ...}']
"""

import argparse
import json
import time

from benchmarks.common import (
    create_temporary_store,
    load_article_dataset,
    print_table,
    run_baseline,
)
from fraud_core.benchmark import train_models
from fraud_core.compare import compare
from fraud_core.models.catalog import choose_models
from fraud_core.prepare import Prepared, prepare
from fraud_core.process import train_in_process
from fraud_core.store import ArtifactRef
from fraud_core.train import Job

# AUROC and average precision in "Can Attention Beat XGBoost on Fraud Detection?". They use
# look-ahead features, and the GRU's leave out each account's first nine rows.
PUBLISHED = {
    "logistic": (0.8196, 0.0596),
    "xgboost": (0.8295, 0.0749),
    "gru": (0.8797, 0.1730),
    "tab_transformer": (0.8257, 0.0751),
    "ft_transformer": (0.8286, 0.0680),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=json.loads, help="the last line of time_article.py")
    article_seconds = parser.parse_args().baseline or run_baseline("time_article.py")
    seconds_by_model: dict[str, float] = {}

    def train_and_time(job: Job) -> ArtifactRef:
        started = time.perf_counter()
        trained = train_in_process(job)  # Starting the process and its framework counts too.
        seconds_by_model[job.model.name] = time.perf_counter() - started
        return trained

    with create_temporary_store() as store:
        started = time.perf_counter()
        prepared = prepare(load_article_dataset(), store)
        prepare_seconds = time.perf_counter() - started
        specs = choose_models([*PUBLISHED, "ensemble"])
        trained, skipped = train_models(prepared, specs, store, trainer=train_and_time)
        if skipped:
            raise SystemExit(f"{skipped[0].name} did not finish: {skipped[0].reason}")
        comparison = compare(Prepared.open(prepared), trained)

    def format_metrics(name: str) -> list[str]:
        metrics = comparison.results[name].metrics
        return [f"{metrics[metric].value:.4f}" for metric in ("average_precision", "auroc")]

    def format_seconds(article: float, actual: float) -> list[str]:
        return [f"{article:.1f}", f"{actual:.1f}", f"{article / actual:.1f}"]

    def format_title(name: str) -> str:
        return f"`{name}`" + (" (recommended)" if name == comparison.recommended else "")

    # The article's first listing also simulates the rows, so its time is left out of its total.
    total = format_seconds(
        sum(map(article_seconds.get, PUBLISHED)),
        prepare_seconds + sum(map(seconds_by_model.get, PUBLISHED)),
    )
    print_table(
        ["Stage", "Article, s", "Here, s", "Ratio", "Published AP", "AP here", "AUROC here"],
        [
            ["Reading and features", "", f"{prepare_seconds:.1f}", "", "", "", ""],
            *(
                [
                    format_title(name),
                    *format_seconds(article_seconds[name], seconds_by_model[name]),
                    f"{published_precision:.4f}",
                    *format_metrics(name),
                ]
                for name, (_, published_precision) in PUBLISHED.items()
            ),
            ["**All five**", *total, "", "", ""],
            [
                format_title("ensemble"),
                "",
                f"{seconds_by_model['ensemble']:.1f}",
                "",
                "",
                *format_metrics("ensemble"),
            ],
        ],
    )


if __name__ == "__main__":
    main()
