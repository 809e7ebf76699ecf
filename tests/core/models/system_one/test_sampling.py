import numpy as np
import pytest
from scipy.special import expit, logit

from fraud_core.models.system_one.sampling import (
    deduplicate_examples,
    draw_sample,
    fit_cascade_threshold,
)


def test_the_cascade_selects_the_most_uncertain_rows_within_its_budget():
    tree = np.concatenate([np.linspace(-2, 2, 100), np.full(900, -9.0), np.full(50, 12.0)])
    assert (np.abs(tree) <= fit_cascade_threshold(tree, 0.99, 1050)).sum() == 100
    assert (np.abs(tree) <= fit_cascade_threshold(tree, 1.0, 999)).sum() == 100
    assert 38 <= (np.abs(tree) <= fit_cascade_threshold(tree, 0.99, 40)).sum() <= 40
    assert fit_cascade_threshold(tree, 1.0, 1050) is None
    assert fit_cascade_threshold(np.zeros(100), 0.99, 10) < 0


@pytest.mark.parametrize(("size", "hardness"), [(20_000, 0.0), (20_000, 0.5), (4000, 1.0)])
def test_the_prior_shift_undoes_the_sampling(size, hardness):
    rng = np.random.default_rng(0)
    tree = rng.normal(-5, 2, 200_000)
    labels = (rng.random(len(tree)) < expit(tree)).astype(float)
    indices, shifts = draw_sample(tree, labels, size, hardness, rng)
    assert len(indices) == pytest.approx(size, rel=0.05)
    assert labels[indices].sum() == pytest.approx(min(labels.sum(), size / 2), rel=0.05)
    assert expit(tree[indices] - shifts).mean() == pytest.approx(labels[indices].mean(), rel=0.04)
    if not hardness:
        assert shifts == pytest.approx(
            logit(labels.mean()) - logit(labels[indices].mean()), abs=0.03
        )


def test_deduplication_preserves_the_weighted_fraud_rate():
    examples = deduplicate_examples(
        [*"aaab", "a"], np.array([0, 0, 0, 1, 1.0]), np.zeros(5), np.ones(5)
    )
    assert examples.prompts == [*"aba"]
    assert np.average(examples.labels, weights=examples.weights) == pytest.approx(2 / 5)
