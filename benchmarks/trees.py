"""The XGBoost bag: its speed beside the model card's recipe, its accuracy and its calibration."""

import argparse

import numpy as np

from benchmarks.common import (
    create_temporary_store,
    load_article_dataset,
    load_handbook_dataset,
    print_table,
    run_baseline,
    train_locally,
)
from fraud_core.compare import compare
from fraud_core.data.describe import load_dataset
from fraud_core.evaluation.metrics import compute_auroc, compute_average_precision
from fraud_core.prepare import Prepared, prepare

N_SEEDS = 5


def compare_with_card_recipe() -> None:
    card = run_baseline("time_card_tree.py")
    with create_temporary_store() as store:
        prepared = Prepared.open(prepare(load_dataset("fdb:ccfraud"), store))
        labels, test = prepared.test_labels, prepared.split.test
        runs = [
            (
                bag.fit_seconds,
                compute_auroc(labels, scores),
                compute_average_precision(labels, scores),
            )
            for seed in range(N_SEEDS)
            for bag in [train_locally("xgboost", prepared, store, seed)]
            for scores in [bag.probabilities[test]]
        ]
    seconds, *metrics = np.mean(runs, axis=0)
    print_table(
        ["ccfraud", "Fit, s", "Times faster", "AUROC", "Average precision"],
        [
            ["The card's recipe", card["fit_s"], 1, card["auroc"], card["average_precision"]],
            [
                f"`xgboost`, mean of {N_SEEDS} seeds",
                f"{seconds:.1f}",
                f"{card['fit_s'] / seconds:.0f}",
                *(f"{metric:.4f}" for metric in metrics),
            ],
        ],
    )


def measure_accuracy() -> None:
    datasets = {
        "ccfraud": load_dataset("fdb:ccfraud"),
        "The article's rows": load_article_dataset(),
        "The Handbook's week": load_handbook_dataset(),
    }
    rows = []
    for title, dataset in datasets.items():
        with create_temporary_store() as store:
            prepared = Prepared.open(prepare(dataset, store))
            trained = [train_locally(model, prepared, store) for model in ("logistic", "xgboost")]
            for line in compare(prepared, trained, []).leaderboard.iter_rows(named=True):
                intervals = [
                    f"{line[name]:.3f} ({line[f'{name}_low']:.3f} to {line[f'{name}_high']:.3f})"
                    for name in ("auroc", "average_precision", "mean_ratio")
                ]
                sizes = [f"{len(prepared.split.test):,}", f"`{line['model']}`"]
                rows.append([title, *sizes, *intervals, f"{line['fit_seconds']:.1f}"])
    metrics = ["AUROC", "Average precision", "Mean predicted / fraud rate"]
    print_table(["Data", "Test rows", "Model", *metrics, "Fit, s"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-baseline", action="store_true", help="skip the card's slow recipe")
    if not parser.parse_args().no_baseline:
        compare_with_card_recipe()
        print()
    measure_accuracy()
