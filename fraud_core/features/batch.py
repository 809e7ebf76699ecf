"""The batch driver: the features of every row of a frame, one partition at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from fraud_core.features.aggregators.base import TRANSACTION
from fraud_core.features.engine.events import Events, FrameEncoder, Schedule, split_blocks
from fraud_core.features.engine.program import Program, compile_program
from fraud_core.features.engine.state import FeatureState
from fraud_core.features.expression import Key
from fraud_core.features.spec import FeatureSpec
from fraud_core.utils.jit import jit
from fraud_core.utils.parallel import map_in_parallel

EVENTS_PER_PARTITION = 32_768  # The state of a partition fits in the CPU cache.


@dataclass(frozen=True)
class FeatureGroup:
    """Features that can be computed separately for each value of `partition_key`."""

    partition_key: Key | None
    feature_indices: list[int]
    program: Program


def group_features(specs: Sequence[FeatureSpec]) -> list[FeatureGroup]:
    indices = defaultdict(list)
    for index, spec in enumerate(specs):
        indices[spec.partition_key, bool(spec.aggregates)].append(index)
    return [
        FeatureGroup(key, members, compile_program([specs[index] for index in members]))
        for (key, _), members in indices.items()
    ]


def compute_features(
    frame: pl.DataFrame,
    groups: Sequence[FeatureGroup],
    time_zone: str,
    feature_count: int,
    row_indices: np.ndarray | None = None,
) -> np.ndarray:
    """Return (row_count, feature_count) float32 for `frame`, which is in canonical order.

    With `row_indices`, all rows are history and only those are returned. The columns of features
    that are not in `groups` are uninitialised.
    """
    destinations = np.arange(row_count := frame.height)
    if row_indices is not None:
        destinations = np.full(frame.height, -1)
        destinations[row_indices] = np.arange(row_count := len(row_indices))
    features = np.empty((row_count, feature_count), np.float32)
    encoder = FrameEncoder(frame, time_zone)
    uses_labels = any(group.program.uses_labels for group in groups)
    schedule = Schedule.list_events(frame, uses_labels).sort_by_time()
    for group in groups:
        columns = np.array(group.feature_indices)
        events = schedule
        if row_indices is not None and not len(group.program.keys):  # No history is needed.
            events = schedule.take(np.flatnonzero(destinations[schedule.row_indices] >= 0))
        for partition, values in _run_group(events, group, encoder):
            rows = destinations[partition.row_indices]
            _write_feature_rows(values, rows, partition.kinds, columns, features)
    return features


def _run_group(
    schedule: Schedule, group: FeatureGroup, encoder: FrameEncoder
) -> Iterator[tuple[Schedule, np.ndarray]]:
    """Yield parts of `schedule` with their features."""
    program = group.program
    if group.partition_key is None and len(program.keys):
        state = FeatureState(program)  # Shared by consecutive blocks, which bound the memory.
        for block in map(schedule.take, split_blocks(schedule.times, EVENTS_PER_PARTITION)):
            yield block, state.apply_events(encoder.encode_events(program, block))
        return
    partitions = list(_split_partitions(schedule, group.partition_key, encoder))
    jobs = ((program, encoder.encode_events(program, partition)) for partition in partitions)
    yield from zip(partitions, map_in_parallel(_run_partition, jobs), strict=True)


def _run_partition(job: tuple[Program, Events]) -> np.ndarray:
    program, events = job
    return FeatureState(program).apply_events(events)


@jit()
def _write_feature_rows(
    values: np.ndarray,
    rows: np.ndarray,
    kinds: np.ndarray,
    columns: np.ndarray,
    features: np.ndarray,
) -> None:
    for event in range(len(rows)):
        if kinds[event] & TRANSACTION and rows[event] >= 0:
            for index in range(len(columns)):
                features[np.uint64(rows[event]), np.uint64(columns[index])] = values[event, index]


def _split_partitions(
    schedule: Schedule, key: Key | None, encoder: FrameEncoder
) -> Iterator[Schedule]:
    count = len(schedule.times)
    boundaries = np.arange(0, count, EVENTS_PER_PARTITION)
    if key is None or len(boundaries) <= 1:
        yield from (schedule.take(slice(*bounds)) for bounds in pairwise([*boundaries, count]))
        return
    # NumPy sorts 16-bit numbers in linear time, and a stable sort keeps the time order.
    buckets = encoder.get_hashes(key).astype(np.uint16).take(schedule.row_indices)
    order = np.argsort(buckets, kind="stable")
    buckets = buckets.take(order)
    starts = np.unique(np.searchsorted(buckets, buckets[boundaries]))
    yield from (schedule.take(order[start:end]) for start, end in pairwise([*starts, count]))
