"""Bootstrap intervals for 8 models on 100,000 rows, beside scikit-learn in a loop."""

import argparse
import time

import numpy as np
from scipy.special import expit
from sklearn import metrics

from benchmarks.common import print_table
from fraud_core.evaluation.intervals import measure
from fraud_core.evaluation.resamples import RESAMPLE_COUNT, Resamples

ROW_COUNT, MODEL_COUNT = 100_000, 8


def compute_reference_metrics(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> dict:
    """Return the leaderboard's metrics the way that the article and the model card get them."""
    labels, scores, weights = (values[weights > 0] for values in (labels, scores, weights))
    fpr, recall, _ = metrics.roc_curve(
        labels, scores, sample_weight=weights, drop_intermediate=False
    )
    rate = np.average(labels, weights=weights)
    brier = metrics.brier_score_loss(labels, scores, sample_weight=weights)
    bins = np.digitize(scores, np.linspace(0, 1, 11)[1:-1])
    return {
        "auroc": metrics.auc(fpr, recall),
        "average_precision": metrics.average_precision_score(labels, scores, sample_weight=weights),
        "recall_at_1pct_fpr": np.interp(0.01, fpr, recall),
        "recall_at_01pct_fpr": np.interp(0.001, fpr, recall),
        "fpr_at_95pct_recall": fpr[np.argmax(recall >= 0.95)],
        "fpr_at_99pct_recall": fpr[np.argmax(recall >= 0.99)],
        "brier": brier,
        "brier_skill": 1 - brier / (rate * (1 - rate)),
        "log_loss": metrics.log_loss(labels, scores, sample_weight=weights),
        "ece": np.abs(np.bincount(bins, weights * (scores - labels))).sum() / weights.sum(),
        "mean_ratio": np.average(scores, weights=weights) / rate,
        "accuracy": np.average((scores >= 0.5) == labels, weights=weights),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resamples", type=int, default=25, help="how many scikit-learn runs")
    loop_count = min(parser.parse_args().resamples, RESAMPLE_COUNT)

    random = np.random.default_rng(0)
    risk = random.normal(-6, 1.8, ROW_COUNT)
    labels = (random.random(ROW_COUNT) < expit(risk)).astype(int)
    models = [expit(risk + random.normal(0, 0.5, ROW_COUNT)) for _ in range(MODEL_COUNT)]
    accounts = random.integers(ROW_COUNT // 5, size=ROW_COUNT)
    # Loads the kernel.
    measure(labels[:999], models[0][:999], None, Resamples.draw(accounts[:999]))

    started = time.perf_counter()
    resamples = Resamples.draw(accounts)
    model_metrics = [measure(labels, scores, None, resamples) for scores in models]
    kernel_seconds = time.perf_counter() - started

    started, max_error = time.perf_counter(), 0.0
    for replicate in range(1, 1 + loop_count):
        weights = resamples.float_counts[resamples.clusters, replicate]
        for scores, estimates in zip(models, model_metrics, strict=True):
            for name, value in compute_reference_metrics(labels, scores, weights).items():
                max_error = max(max_error, abs(value - estimates[name].replicates[replicate]))
    sklearn_seconds = (time.perf_counter() - started) * RESAMPLE_COUNT / loop_count

    loop = f"scikit-learn in a loop (timed on {loop_count} resamples, scaled to {RESAMPLE_COUNT:,})"
    speed_up = f"{sklearn_seconds / kernel_seconds:,.0f}x"
    print_table(
        ["12 metrics, 8 models, 100,000 rows", "Seconds", "Speed", "Largest gap in a value"],
        [
            [loop, f"{sklearn_seconds:.0f}", "1x", ""],
            ["fraudflow", f"{kernel_seconds:.2f}", speed_up, f"{max_error:.0e}"],
        ],
    )


if __name__ == "__main__":
    main()
