"""Preparing and training as a whole: reuse, isolation, and the bags' out-of-fold scores."""

import os
import signal

import numpy as np
import polars as pl
import psutil
import pytest

from fraud_core.benchmark import train_models
from fraud_core.errors import InputError, TrainingError
from fraud_core.evaluation.metrics import compute_auroc
from fraud_core.models.catalog import ModelSpec, choose_models
from fraud_core.process import train_in_process
from fraud_core.store import Store
from fraud_core.train import Job, Trained, train
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return prepare_frame(generate_payments(), tmp_path_factory.mktemp("payments"))


def create_job(model, prepared, directory, **fields):
    return Job(model=ModelSpec.parse(model), prepared=prepared.ref, store=str(directory), **fields)


@pytest.mark.parametrize("roles", [ROLES, {"label": "fraud", "id": "payment"}])
def test_a_shuffled_file_gives_the_same_split_and_features(tmp_path, roles):
    shuffled = generate_payments().sample(fraction=1, shuffle=True, seed=1)
    first = prepare_frame(generate_payments(), tmp_path / "first", **roles)
    second = prepare_frame(shuffled, tmp_path / "second", **roles)
    assert first.frame["payment"].equals(second.frame["payment"])
    np.testing.assert_array_equal(first.split.test, second.split.test)
    np.testing.assert_array_equal(first.rows.features, second.rows.features)


def test_outside_a_time_split_only_fit_labels_reach_features(tmp_path):
    frame = generate_payments().with_columns(is_train=pl.col("payment") % 5 > 0)
    flipped = frame.with_columns(
        fraud=pl.when("is_train").then("fraud").otherwise(1 - pl.col("fraud"))
    )
    roles = {**ROLES, "test_from": None, "train_column": "is_train"}
    first = prepare_frame(frame, tmp_path / "first", **roles)
    second = prepare_frame(flipped, tmp_path / "second", **roles)
    assert first.plan.uses_labels
    np.testing.assert_array_equal(first.rows.features, second.rows.features)


def test_the_same_bytes_are_reused_and_an_edited_file_is_not(tmp_path):
    first = prepare_frame(generate_payments(), tmp_path)
    assert prepare_frame(generate_payments(), tmp_path).ref == first.ref
    edited = generate_payments()
    edited[-1, "amount"] = 1.0
    assert prepare_frame(edited, tmp_path).ref.url != first.ref.url


def test_a_finished_job_is_not_trained_again(prepared, tmp_path):
    messages = []
    job = create_job("logistic", prepared, tmp_path)
    first = train_in_process(job, lambda fraction_done, message: messages.append(message))
    assert messages
    assert train_in_process(job, lambda *_: pytest.fail("trained again")) == first
    assert job.model_copy(update={"seed": 1}).key != job.key


def test_a_killed_process_is_one_failed_model(prepared, tmp_path):
    def kill_child(fraction_done, message):
        (child,) = [p for p in psutil.Process().children() if "fraud_core.process" in p.cmdline()]
        os.kill(child.pid, signal.SIGKILL)

    def run_job(job):
        return train_in_process(job, kill_child) if job.model.family == "xgboost" else train(job)

    specs = choose_models(["logistic", "xgboost", "system_one"])
    trained, skipped = train_models(prepared.ref, specs, Store(tmp_path), trainer=run_job)
    assert [model.name for model in trained] == ["logistic"]
    assert [(line.name, line.failed) for line in skipped] == [
        ("xgboost", True),
        ("system_one", False),
    ]
    assert "signal 9" in skipped[0].reason


def test_errors_cross_the_process_boundary_in_one_line(prepared, tmp_path):
    with pytest.raises(InputError, match="Setting max_trees of xgboost"):
        train_in_process(create_job("xgboost", prepared, tmp_path, settings={"max_trees": 0}))
    with pytest.raises(TrainingError, match="XGBoostError") as failure:  # Too large for an int32.
        train_in_process(create_job("xgboost", prepared, tmp_path, settings={"depths": [2**40]}))
    assert "\n" not in str(failure.value)


def test_the_bag_has_15_members_and_a_score_for_every_training_row(prepared, tmp_path):
    bag = train_models_locally(prepared, tmp_path, ["xgboost"])["xgboost"]
    assert bag.facts["members"] == 15
    assert np.isfinite(bag.probabilities[prepared.split.train]).all()
    losses = bag.curves["out_of_fold_log_loss"]
    assert losses[int(bag.facts["trees"]) // 10 - 1] == pytest.approx(min(losses), rel=2e-3)


def test_the_bag_is_the_same_on_any_number_of_threads(prepared, tmp_path):
    one, two = (
        Trained.open(train(create_job("xgboost", prepared, tmp_path / str(n), threads=n)))
        for n in (1, 2)
    )
    np.testing.assert_array_equal(one.probabilities, two.probabilities)


@pytest.mark.parametrize("model", ["logistic", "xgboost"])
def test_out_of_fold_scores_do_not_predict_shuffled_labels(tmp_path, model):
    noise = generate_payments().with_columns(pl.col("fraud").shuffle(seed=0))
    prepared = prepare_frame(noise, tmp_path)
    settings = {"min_trees": 100} if model == "xgboost" else {"inverse_penalties": [100]}
    trained = Trained.open(train(create_job(model, prepared, tmp_path, settings=settings)))
    rows = prepared.split.train
    assert compute_auroc(prepared.split.labels[rows], trained.probabilities[rows]) < 0.58


@pytest.mark.parametrize("model", ["logistic", "xgboost"])
def test_weights_restore_the_fraud_rate_of_a_sampled_extract(tmp_path, model):
    extract = generate_payments().with_columns(
        sample_weight=pl.when(pl.col("fraud") == 0).then(10).otherwise(1)
    )
    prepared = prepare_frame(extract, tmp_path, **ROLES, weight="sample_weight")
    test, weights = prepared.split.test, prepared.split.weights[prepared.split.test]
    predicted = train_models_locally(prepared, tmp_path, [model])[model].probabilities[test]
    assert np.average(predicted, weights=weights) == pytest.approx(6 / (6 + 940), rel=0.4)


def test_models_are_chosen_with_their_parents_first():
    names = [spec.name for spec in choose_models(["system_one_blend", "xgboost:card"])]
    assert names == ["xgboost-card", "system_one", "system_one_blend"]
    with pytest.raises(InputError, match="no model 'forest': choose from logistic"):
        choose_models(["forest"])
    with pytest.raises(InputError, match="no preset 'big'"):
        choose_models(["xgboost:big"])
