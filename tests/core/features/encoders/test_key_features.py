"""A row's key is encoded only from `fit` labels that were mature at its time."""

from dataclasses import replace

import numpy as np
import polars as pl

from fraud_core.data.column_types import TIME
from fraud_core.data.split import Split
from fraud_core.features.catalog.stateless import build_key_spec
from fraud_core.features.encoders.key_features import KeyFeatureEncoder
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan

ROW_COUNT, FIT_COUNT, DELAY = 2000, 1600, 300
INDICES = np.arange(ROW_COUNT)
KEYS = np.random.default_rng(0).integers(0, 100, ROW_COUNT)
LABELS = (KEYS % 5 == 0).astype(np.float32)
SPLIT = Split(
    "time", INDICES[:FIT_COUNT], INDICES[FIT_COUNT:], INDICES[:0], LABELS, INDICES * 0 + 1, INDICES
)


def encode_out_of_fold(split, delay=DELAY):
    plan = FeaturePlan(
        inputs={}, has_time=True, label_delay_us=delay, specs=[build_key_spec(["price"], ())]
    )
    rows = ModelInput(pl.DataFrame({TIME: INDICES}), KEYS[:, None].astype(np.float32), plan)
    return KeyFeatureEncoder.fit(rows, split, seed=0).out_of_fold[:, 0]


def flip_labels(split, indices):
    return replace(split, labels=np.where(np.isin(INDICES, indices), 1 - LABELS, LABELS))


def test_a_label_reaches_no_row_before_it_is_mature():
    original, changed = encode_out_of_fold(SPLIT), encode_out_of_fold(flip_labels(SPLIT, [1000]))
    assert 1000 + DELAY < np.flatnonzero(original != changed).min() < FIT_COUNT


def test_a_validation_label_reaches_no_training_row():
    original = encode_out_of_fold(SPLIT, delay=0)
    assert np.corrcoef(original, LABELS)[0, 1] > 0.5
    changed = encode_out_of_fold(flip_labels(SPLIT, SPLIT.held), delay=0)
    np.testing.assert_array_equal(changed, original)
