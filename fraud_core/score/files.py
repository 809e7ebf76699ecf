"""Scoring of a file of any size into a CSV or Parquet file."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
from fsspec.utils import glob_translate

from fraud_core.data.column_types import TIME
from fraud_core.errors import InputError
from fraud_core.features.history_checks import find_missing_period, format_time
from fraud_core.score.history import History
from fraud_core.score.output import append_scores, select_writer
from fraud_core.score.partitions import score_spool
from fraud_core.score.results import DECISION
from fraud_core.score.scorer import Scorer
from fraud_core.score.spool import Spool
from fraud_core.utils.atomic import write_atomically
from fraud_core.utils.progress import ProgressCallback
from fraud_core.utils.redaction import redact_url

VERSION_COLUMN = "model_version"
GapFiller = Callable[[History], History]  # Returns the history with the later rows that it knows.


@dataclass(frozen=True)
class ScoringSummary:
    output_path: Path
    version: str
    decision_counts: dict[str, int]
    quarantined_dates: list[date]
    logged_row_count: int = 0  # Rows of the event log that filled a gap in the history.

    def __str__(self) -> str:
        counts = "".join(
            f", {count:,} to {decision}" for decision, count in sorted(self.decision_counts.items())
        )
        row_count = sum(self.decision_counts.values())
        text = f"Scored {row_count:,} rows with {self.version}{counts}. Wrote {self.output_path}"
        if self.logged_row_count:
            text += f"\nThe history was extended by {self.logged_row_count:,} rows of the event log"
        if self.quarantined_dates:
            text += (
                f"\nThe history has bad days, last on {self.quarantined_dates[-1]}, and their "
                "invalid values were left out: `fraudflow status` lists them"
            )
        return text


def score_file(
    scorer: Scorer,
    source: str | Path,
    output_path: str | Path,
    *,
    version: str | None = None,
    reasons: bool = True,
    fill_gap: GapFiller | None = None,
    progress: ProgressCallback = lambda fraction_done, message: None,
) -> ScoringSummary:
    """Write every row of `source`, in order and with its scores, to a CSV or Parquet file.

    Args:
        scorer: The model and its history.
        source: A file, directory, glob or URL.
        output_path: The .csv or .parquet file to write. It appears whole or not at all.
        version: The value of the column `model_version`. By default, `scorer.version`.
        reasons: Explain each row that is not approved.
        fill_gap: Called if the rows to score start after the history, or have a gap.
        progress: Called with the fraction done and a message.

    Returns:
        The number of rows with each decision.

    Raises:
        InputError: A row is invalid, rows are missing from the history, or `output_path` is part
            of an input.

    Example:
        >>> from fraud_core import load_dataset
        >>> from fraud_core.benchmark import benchmark
        >>> source = "generated:ato?rows=3000"
        >>> model = benchmark(load_dataset(source), ["logistic"]).models["logistic"]
        >>> summary = score_file(Scorer.load(model.bundle_folder), source, "scores.csv")
        >>> sum(summary.decision_counts.values())
        3000
    """
    output_path, version = Path(output_path), version or scorer.version
    write_batches = select_writer(output_path)
    dataset = scorer.bundle.dataset
    tables = [source, scorer.history_source.location, dataset.source, dataset.reports]
    for table in [*tables, *(lookup.source for lookup in dataset.lookups)]:
        if table and _is_part_of(table, output_path):
            raise InputError(
                f"{output_path} would be read as {redact_url(str(table))}: give --out another "
                "name or directory"
            )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    decision_counts: Counter[str] = Counter()

    # Beside the output, because the system's temporary directory may be in memory.
    with tempfile.TemporaryDirectory(prefix=".scoring-", dir=output_path.parent) as directory:
        spool = Spool(scorer, source, Path(directory), progress)
        history, logged_row_count = None, 0
        if scorer.plan.entities and spool.row_count:
            progress(0.05, "reading the history")
            keys = spool.scan_typed().select(TIME, scorer.plan.entities[0]).collect()
            history, logged_row_count = _get_gapless_history(scorer, keys, fill_gap)

        def generate_batches() -> Iterator[pl.DataFrame]:
            results = score_spool(scorer, spool, history, reasons, progress)
            for raw, scores in zip(spool.iterate_raw(), results, strict=True):
                decision_counts.update(dict(scores[DECISION].value_counts().rows()))
                yield append_scores(raw, scores.with_columns(pl.lit(version).alias(VERSION_COLUMN)))

        with write_atomically(output_path) as temporary_path, temporary_path.open("wb") as stream:
            write_batches(generate_batches(), stream)
    quarantined_dates = scorer.quarantined_dates.days
    return ScoringSummary(
        output_path, version, dict(decision_counts), quarantined_dates, logged_row_count
    )


def _get_gapless_history(
    scorer: Scorer, keys: pl.DataFrame, fill_gap: GapFiller | None
) -> tuple[History, int]:
    """Return a history that reaches the rows to score, and how many rows `fill_gap` added."""
    history = stored = scorer.get_history()
    times = keys[TIME].to_numpy()
    gap = find_missing_period(stored.times, times)
    if fill_gap and (gap or (len(stored) and times.min() > stored.end_time)):
        extended = fill_gap(stored)
        logged_times = extended.times[extended.times > stored.end_time]
        # The log also reveals a gap that is too short for `find_missing_period`.
        if gap or (logged_times < times.min()).any():
            history = extended
            # The log may itself start long after the history, or lack a period of downtime.
            known_times = np.append(times, logged_times[logged_times < times.max()])
            gap = find_missing_period(stored.times, known_times)
    scorer.validate_history(history, keys)
    if gap and not scorer.allow_stale:
        raise InputError(
            f"Rows are missing from {format_time(gap[0])} to {format_time(gap[1])}: neither the "
            "history, the event log nor the file has any, so velocity features would be too low. "
            "Give them with --history or --event-log, or pass --allow-stale"
        )
    return history, len(history) - len(stored)


def _is_part_of(table: str | Path, file: Path) -> bool:
    """Return whether `table`, which may be a directory or a glob, would include `file`."""
    table, file = Path(table).expanduser().resolve(), file.resolve()
    return file.is_relative_to(table) or bool(re.match(glob_translate(str(table)), str(file)))
