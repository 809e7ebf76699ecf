"""Scoring of spooled rows in partitions, each of which holds whole entities."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from fraud_core.data.column_types import ROW
from fraud_core.score.history import History
from fraud_core.score.results import compute_results
from fraud_core.score.scorer import Scorer
from fraud_core.score.spool import Spool
from fraud_core.utils.progress import ProgressCallback

VALUES_PER_PARTITION = 150_000_000  # Of columns and features: about a gigabyte.


def score_spool(
    scorer: Scorer, spool: Spool, history: History | None, reasons: bool, progress: ProgressCallback
) -> Iterator[pl.DataFrame]:
    """Yield the result columns of each batch of `spool`."""
    results = None
    if history is not None:
        results = _score_by_account(scorer, spool, history, reasons, progress)
    first_row, start = 0, 0.0 if results is None else 0.9
    for index, size in enumerate(spool.batch_sizes):
        fraction_done = start + (1 - start) * index / len(spool.batch_sizes)
        progress(fraction_done, f"wrote {first_row:,} of {spool.row_count:,} rows")
        if results is None:
            yield scorer.score_typed(spool.read_batch("typed", index), None, reasons=reasons)
        else:
            batch = results.filter(pl.col(ROW).is_between(first_row, first_row + size - 1))
            yield batch.sort(ROW).drop(ROW).collect()
        first_row += size


def _score_by_account(
    scorer: Scorer, spool: Spool, history: History, reasons: bool, progress: ProgressCallback
) -> pl.LazyFrame:
    """Score partitions of whole accounts, since any row may be another's history.

    Such a partition lacks rows of the other entities, so their features are computed first, each
    in partitions of its own, and kept on disk.
    """
    plan, typed = scorer.plan, spool.scan_typed()
    account, *others = plan.entities
    value_count = spool.row_count * (len(plan.columns) + len(plan.features))
    partition_count = math.ceil(value_count / VALUES_PER_PARTITION)
    if partition_count == 1:
        progress(0.1, f"scoring by {account}")
        rows = typed.collect()
        return scorer.score_typed(rows, history, reasons=reasons).hstack([rows[ROW]]).lazy()

    steps = itertools.count()

    def iterate_partitions(entity: str) -> Iterator[pl.DataFrame]:
        for index in range(partition_count):
            fraction_done = next(steps) / (len(plan.entities) * partition_count)
            progress(0.1 + 0.8 * fraction_done, f"scoring by {entity}")
            partition = typed.filter(pl.col(entity).hash() % partition_count == index).collect()
            if len(partition):
                yield scorer.label_rows(partition, history)

    stored: list[tuple[list[int], np.ndarray]] = []  # Feature indices, and their values by ROW.
    for entity in others:
        columns = [i for i, spec in enumerate(plan.specs) if spec.partition_column == entity]
        if not columns:
            continue
        path = spool.directory / f"features-{len(stored)}"
        values = np.memmap(path, np.float32, "w+", shape=(spool.row_count, len(columns)))
        stored.append((columns, values))
        for partition in iterate_partitions(entity):
            model_input, indices = history.build_model_input(partition, entity)
            values[partition[ROW].to_numpy()] = model_input.features[indices[:, None], columns]
    if columns := history.cross_entity_features.feature_indices:
        rows = scorer.label_rows(typed.collect(), history)
        stored.append((columns, history.cross_entity_features.compute_features(rows)))

    paths: list[Path] = []
    for partition in iterate_partitions(account):
        model_input, indices = history.build_model_input(partition, account)
        for columns, features in stored:
            model_input.features[indices[:, None], columns] = features[partition[ROW].to_numpy()]
        results = compute_results(scorer.bundle, model_input, indices, partition, reasons=reasons)
        paths.append(spool.directory / f"results-{len(paths)}")
        row_group_size = max(1000, max(spool.batch_sizes) // partition_count)
        results.hstack([partition[ROW]]).write_parquet(
            paths[-1], compression="lz4", row_group_size=row_group_size
        )
    return pl.scan_parquet(paths, glob=False, hive_partitioning=False)
