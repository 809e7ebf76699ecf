"""How much a network's validation score gains from selecting its checkpoint on the same rows.

    python -m benchmarks.checkpoint_bias DATA [DATA ...] [--models gru,ft_transformer]

Each check's validation scores are recorded, and the validation accounts are halved at random. A
half is measured at the checkpoint that it selects, and at the one that the other half selects. The
mean difference is the optimism with half the rows, which is at least that with all of them.
"""

import argparse
from unittest import mock

import numpy as np
from scipy.special import expit

from benchmarks.common import create_temporary_store, print_table
from fraud_core.data.describe import load_dataset
from fraud_core.data.groups import assign_group_quantiles
from fraud_core.errors import DoesNotApply
from fraud_core.evaluation.intervals import compute_ranking_metrics
from fraud_core.evaluation.metrics import compute_average_precision
from fraud_core.evaluation.resamples import Resamples
from fraud_core.models.base import FitContext
from fraud_core.models.catalog import ModelSpec, create_model
from fraud_core.models.neural.training_loop import TrainingLoop
from fraud_core.prepare import Prepared, prepare

HALVING_COUNT = 50


def record_checkpoints(spec: ModelSpec, prepared: Prepared) -> tuple[TrainingLoop, np.ndarray]:
    """Fit without early stopping; return the loop and (n_checks, n_validation_rows) log-odds."""
    record = TrainingLoop.record_validation_loss
    with mock.patch.object(TrainingLoop, record.__name__, autospec=True, side_effect=record) as spy:
        create_model(spec, {"patience": 1000}).fit(prepared.rows, prepared.split, FitContext())
    calls = [call.args for call in spy.call_args_list]
    return calls[0][0], np.array([log_odds for _, log_odds, _ in calls], np.float64)


def measure_optimism(loop: TrainingLoop, log_odds: np.ndarray) -> list[str]:
    split, indices = loop.split, loop.validation_indices
    labels, groups = split.labels[indices], split.groups[indices]
    row_losses = loop._validation_weights * (np.logaddexp(0, log_odds) - labels * log_odds)
    classes = labels.astype(int)  # The loop samples each class; these weights undo that.
    weights = (np.bincount(split.labels[split.held].astype(int)) / np.bincount(classes))[classes]
    precision_gains, probability_ratios = [], []
    for seed in range(HALVING_COUNT):
        is_first = assign_group_quantiles(groups, labels, seed) < 0.5
        for half in (is_first, ~is_first):
            biased, unbiased = (
                log_odds[row_losses[:, mask].sum(axis=1).argmin(), half] for mask in (half, ~half)
            )
            first, second = (
                compute_average_precision(labels[half], scores, weights[half])
                for scores in (biased, unbiased)
            )
            precision_gains.append(first - second)
            first, second = (
                weights[half] @ expit(scores + loop.prior_shift) for scores in (biased, unbiased)
            )
            probability_ratios.append(first / second)
    best = log_odds[row_losses.sum(axis=1).argmin()]
    precision = compute_ranking_metrics(labels, best, weights, Resamples.draw(groups))
    return [
        f"{labels.sum():.0f}",
        f"{np.mean(precision_gains):+.4f}",
        f"{precision['average_precision'].standard_error:.4f}",
        f"{np.mean(probability_ratios):.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="dataset files or built-in names")
    parser.add_argument("--models", default="gru,tab_transformer,ft_transformer")
    arguments, rows = parser.parse_args(), []
    for data in arguments.data:
        with create_temporary_store() as store:
            prepared = Prepared.open(prepare(load_dataset(data), store))
            for spec in map(ModelSpec.parse, arguments.models.split(",")):
                try:
                    values = measure_optimism(*record_checkpoints(spec, prepared))
                except DoesNotApply:
                    continue
                rows.append([prepared.dataset.name, f"`{spec.name}`", *values])
    header = [
        "Validation frauds",
        "Optimism in AP",
        "Standard error of AP",
        "Mean probability ratio",
    ]
    print_table(["Data", "Model", *header], rows)


if __name__ == "__main__":
    main()
