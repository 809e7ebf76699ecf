import numpy as np
import pytest
import torch
from scipy.special import expit

from fraud_core.data.split import Split
from fraud_core.models.base import FitContext
from fraud_core.models.neural.torch_training import (
    BestWeights,
    make_deterministic,
    predict,
    train_network,
)
from fraud_core.models.neural.training_loop import TrainingLoop, TrainingSettings

pytestmark = pytest.mark.integration


def build_split(labels, weights=None):
    indices = np.arange(len(labels))
    weights = np.ones(len(indices)) if weights is None else weights
    return Split(
        "random",
        indices[indices % 5 > 0],
        indices[::5],
        indices[:0],
        labels.astype(np.float32),
        weights,
        indices,
    )


def train_linear_network(values, split, **settings):
    context = FitContext()
    make_deterministic(context.seed, context.threads)
    network = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Flatten(0))
    training_loop = TrainingLoop(split, TrainingSettings(weight_decay=0, **settings), seed=0)

    def load_batch(indices):
        return (values[indices, None].astype(np.float32),)

    step_count = train_network(network, load_batch, training_loop, context)
    return training_loop, predict(network, load_batch, np.arange(len(values))), step_count, context


def test_best_weights_are_a_deep_copy():
    network = torch.nn.Linear(2, 1)
    best, expected = BestWeights(network), network.weight.detach().clone()
    assert best.update_if_better(1.0)
    with torch.no_grad():
        network.weight += 1
    assert not best.update_if_better(2.0)
    assert not best.update_if_better(float("nan"))
    best.restore()
    assert torch.equal(network.weight, expected)


def test_steps_sample_every_fraud_and_new_legitimate_rows_but_no_validation_row():
    split = build_split(np.arange(100_000) % 101 == 0)
    sampled_indices = TrainingLoop(split, TrainingSettings(), seed=0).sampled_indices
    frauds = split.fit[split.labels[split.fit] == 1]
    assert np.isin(sampled_indices, split.fit).all()
    assert np.isin(frauds, sampled_indices).all()
    assert len(np.unique(sampled_indices)) > 40 * len(frauds)


@pytest.mark.parametrize(("row_count", "step_count"), [(30, 300), (2_000_000, 2_500)])
def test_the_step_count_is_clamped(row_count, step_count):
    training_loop = TrainingLoop(
        build_split(np.arange(row_count) % 3 == 0), TrainingSettings(), seed=0
    )
    assert len(training_loop.sampled_indices) == step_count


@pytest.mark.parametrize("legitimate_weight", [1, 10])
def test_the_prior_shift_corrects_for_sampling_and_row_weights(legitimate_weight):
    rng = np.random.default_rng(0)
    values = rng.normal(size=100_000)
    labels = rng.random(len(values)) < expit(values - 5)
    split = build_split(labels, np.where(labels, 1.0, legitimate_weight))
    training_loop, log_odds, *_ = train_linear_network(
        values, split, learning_rate=0.2, patience=12
    )
    expected = values - 5 - np.log(legitimate_weight)
    assert np.abs(log_odds + training_loop.prior_shift - expected).mean() < 0.15


def test_early_stopping_restores_the_best_weights():
    values = np.random.default_rng(0).normal(size=2000)
    is_validation = np.arange(2000) % 5 == 0
    split = build_split((values > 0) ^ is_validation)
    training_loop, log_odds, step_count, context = train_linear_network(
        values, split, learning_rate=0.05
    )
    losses = list(context.curves["held_loss"])
    assert step_count < training_loop.step_count
    assert losses[0] < losses[-1]
    assert training_loop.record_validation_loss(
        log_odds[training_loop.validation_indices], context
    ) == pytest.approx(losses[0])
