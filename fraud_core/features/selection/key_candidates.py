"""Candidate keys for target encoding: exact numbers, entities, and pairs of columns."""

import itertools
from collections.abc import Sequence

import numpy as np
import polars as pl

from fraud_core.data.column_types import ColumnType
from fraud_core.features.batch import compute_features, group_features
from fraud_core.features.catalog.stateless import build_key_spec
from fraud_core.features.encoders.key_features import KeyFeatureEncoder
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from fraud_core.features.selection.sample import SelectionSample
from fraud_core.features.spec import FeatureSpec

MAX_KEY_COLUMNS = 12
MAX_PAIRED_COLUMNS = 4
_MIN_DISTINCT_VALUES = 64  # A tree can isolate each of fewer values itself.
_MAX_DISTINCT_FRACTION = 0.8
_KEY_TYPES = (ColumnType.NUMBER, ColumnType.HIGH_CARDINALITY)


def generate_key_specs(
    sample: SelectionSample, plan: FeaturePlan
) -> tuple[list[FeatureSpec], np.ndarray]:
    """Return candidates, and their (sample rows, candidates) out-of-fold encodings."""
    rows = sample.key_rows
    names = [n for n, type_ in plan.inputs.items() if type_ in _KEY_TYPES and n not in plan.masks]
    names.sort(key=lambda name: name != plan.amount)
    # Other splits validate on new accounts.
    entities = plan.entities if sample.split.strategy == "time" else ()
    recurring = (name for name in [*entities, *names] if _is_key(rows[name]))
    columns = list(itertools.islice(dict.fromkeys(recurring), MAX_KEY_COLUMNS))
    singles = [build_key_spec([name], plan.inputs) for name in columns]
    encodings = _encode_keys(sample, plan, singles)

    labels = sample.split.labels
    strengths = (labels - labels.mean()) @ encodings / np.maximum(encodings.std(axis=0), 1e-9)
    best = [columns[i] for i in np.argsort(-strengths, kind="stable") if strengths[i] > 0]
    pairs = [
        build_key_spec(pair, plan.inputs)
        for pair in itertools.combinations(sorted(best[:MAX_PAIRED_COLUMNS]), 2)
    ]
    # The encoder already learns the fraud rate of each code among the inputs.
    indices = [
        i for i, name in enumerate(columns) if plan.inputs.get(name) != ColumnType.HIGH_CARDINALITY
    ]
    specs = [*(singles[index] for index in indices), *pairs]
    return specs, np.hstack([encodings[:, indices], _encode_keys(sample, plan, pairs)])


def _is_key(values: pl.Series) -> bool:
    return _MIN_DISTINCT_VALUES <= values.n_unique() <= _MAX_DISTINCT_FRACTION * values.count()


def _encode_keys(
    sample: SelectionSample, plan: FeaturePlan, specs: Sequence[FeatureSpec]
) -> np.ndarray:
    if not specs:
        return np.empty((len(sample.row_indices), 0), np.float32)
    keys = compute_features(sample.key_rows, group_features(specs), "UTC", len(specs))
    rows = ModelInput(sample.key_rows, keys, plan.model_copy(update={"specs": specs}))
    encoder = KeyFeatureEncoder.fit(rows, sample.key_split, seed=0)
    assert encoder.out_of_fold is not None
    return encoder.out_of_fold[sample.key_row_indices]
