"""Selecting the candidate features that lower the out-of-sample loss of a probe."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME, ColumnType
from fraud_core.data.split import Split
from fraud_core.features.batch import compute_features
from fraud_core.features.build import assemble_model_input
from fraud_core.features.encoders.encoder import EncodedFeatures, Encoder
from fraud_core.features.plan import FeaturePlan
from fraud_core.features.selection.key_candidates import generate_key_specs
from fraud_core.features.selection.probe import ProbeResult, run_probe
from fraud_core.features.selection.sample import SelectionSample
from fraud_core.features.spec import FeatureSpec

logger = logging.getLogger(__name__)

MAX_FEATURES = 80  # Besides the required ones.
MIN_CLASS_ROWS, MIN_CLASS_GROUPS = 30, 10
MIN_GAIN = 0.001  # Of the probe's loss.
# Minimum z-scores of a gain. A core feature needs less evidence than another candidate.
_CORE_GROUP_Z, _CORE_MEMBER_Z = 1.0, -1.0
_CANDIDATE_GROUP_Z, _CANDIDATE_MEMBER_Z = 1.5, 1.0
_STANDALONE_Z = 2.0


def select_features(
    frame: pl.DataFrame,
    split: Split,
    plan: FeaturePlan,
    required: Collection[str],
    candidates: Sequence[FeatureSpec],
) -> list[FeatureSpec]:
    """Return those of `plan.specs` and `candidates` that help, and all whose name is `required`.

    A table with too few rows of a class for a measurement gets `plan.specs`.
    """
    specs = _drop_name_conflicts(plan, candidates)
    full_plan = plan.model_copy(update={"specs": specs})
    columns = dict.fromkeys([*full_plan.columns, TIME, LABEL, KNOWN_AT])
    frame = pl.DataFrame([frame[name] for name in columns if name in frame])
    sample = SelectionSample.from_split(frame, split, full_plan.uses_history)
    if not _has_enough_rows(sample.split):
        return list(plan.specs)

    features = compute_features(
        sample.history, full_plan.groups, plan.time_zone, len(specs), sample.row_indices
    )
    key_specs, keys = generate_key_specs(sample, plan)
    specs, features = [*specs, *key_specs], np.hstack([features, keys])
    is_required = np.array([spec.name in required for spec in specs], bool)
    indices = np.flatnonzero(is_required | _find_informative_columns(features))
    if is_required[indices].all():
        return [specs[index] for index in indices]

    inputs = _encode_inputs(sample, plan)
    result = run_probe(inputs, features[:, indices], sample.split)
    is_useful = _find_useful_features(
        result, [specs[i] for i in indices], indices < len(plan.specs)
    )
    indices = indices[is_useful | is_required[indices]]
    if len(indices) > (limit := MAX_FEATURES + is_required.sum()):
        # Measured again, since the gains are now divided among fewer features.
        result = run_probe(inputs, features[:, indices], sample.split)
        gains = [result.measure_gain([index]).fraction for index in range(len(indices))]
        order = np.argsort(-np.where(is_required[indices], np.inf, gains), kind="stable")
        indices = np.sort(indices[order[:limit]])
    logger.info("Selected %d of %d candidate features", len(indices), len(specs))
    return [specs[index] for index in indices]


def _drop_name_conflicts(plan: FeaturePlan, candidates: Sequence[FeatureSpec]) -> list[FeatureSpec]:
    """Return `plan.specs`, then each candidate whose name no column or earlier feature has."""
    specs = dict(plan.specs_by_name)
    for spec in candidates:
        if spec.name not in plan.inputs:
            specs.setdefault(spec.name, spec)
    return list(specs.values())


def _has_enough_rows(split: Split) -> bool:
    return all(
        rows.sum() >= MIN_CLASS_ROWS and len(np.unique(split.groups[rows])) >= MIN_CLASS_GROUPS
        for rows in (split.labels == 1, split.labels == 0)
    )


def _encode_inputs(sample: SelectionSample, plan: FeaturePlan) -> EncodedFeatures:
    """Encode the raw columns out of fold. Free text is omitted, because its classifier is slow."""
    inputs = {name: type_ for name, type_ in plan.inputs.items() if type_ != ColumnType.TEXT}
    rows = sample.history[sample.row_indices]
    no_features = np.empty((len(rows), 0), np.float32)
    if not inputs:
        return EncodedFeatures(no_features, no_features.astype(np.int32))
    masks = {name: mask for name, mask in plan.masks.items() if name in inputs}
    raw_plan = plan.model_copy(update={"inputs": inputs, "masks": masks, "specs": ()})
    model_input = assemble_model_input(rows, no_features, raw_plan)
    return Encoder.fit(model_input, sample.split).transform_training(model_input, sample.split.fit)


def _find_informative_columns(features: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that are neither constant nor a copy of an earlier one."""
    columns = np.nan_to_num(features.T, nan=-np.inf)
    first_indices = {column.tobytes(): i for i, column in reversed(list(enumerate(columns)))}
    is_first = np.isin(np.arange(len(columns)), list(first_indices.values()))
    return is_first & (columns != columns[:, :1]).any(axis=1)


def _find_useful_features(
    result: ProbeResult, specs: Sequence[FeatureSpec], is_core: np.ndarray
) -> np.ndarray:
    """Test the features of one key and family together, since many are too weak to test alone."""
    groups = defaultdict(list)
    for index, spec in enumerate(specs):
        groups[spec.partition_key, spec.family].append(index)
    is_useful = np.zeros(len(specs), bool)
    for members in groups.values():
        group = result.measure_gain(members)
        for index in members:
            gain = result.measure_gain([index])
            if is_core[index]:
                helps_group = group.z_score > _CORE_GROUP_Z and gain.z_score > _CORE_MEMBER_Z
            else:
                helps_group = (
                    group.z_score > _CANDIDATE_GROUP_Z
                    and gain.z_score > _CANDIDATE_MEMBER_Z
                    and gain.fraction > MIN_GAIN / 2
                )
            helps_alone = gain.z_score > _STANDALONE_Z and gain.fraction > MIN_GAIN
            is_useful[index] = helps_alone or (helps_group and group.fraction > MIN_GAIN)
    return is_useful
