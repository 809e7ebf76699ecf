"""The event log as tables, for the nightly checks and for extending a history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fraud_core.data.column_types import LABEL as LABEL_COLUMN
from fraud_core.data.fraud_reports import label_reported_rows
from fraud_core.score.history import NO_TIME, REPORT_SCHEMA, History
from fraud_core.score.parser import RowParser
from fraud_core.score.results import DECISION, PROBABILITY
from fraud_core.serving.event_log.base import EVENT, LABEL, Entry, EventLog
from fraud_core.serving.requests import RequestParser

_ANSWER_FIELDS = pl.Struct(
    {"model_version": pl.String, PROBABILITY: pl.Float64, DECISION: pl.String}
)
_SHADOW_COLUMNS = ("shadow_version", "shadow_probability", "shadow_decision")
_LOGGED_ID = "_logged_id"
_LABEL_SCHEMA = pl.Schema({"id": pl.String, "label": pl.Int8, "time": pl.Int64})


def read_answers(log: EventLog, since_time: int | None = None) -> pl.DataFrame:
    """Return a row for each answered event whose time is at least `since_time`."""
    schema = {"position": pl.UInt64, "event_id": pl.String, "event_time": pl.Int64}
    schema |= {"answer": pl.Binary, "shadow": pl.Binary}
    answer, shadow = (
        pl.col(name).cast(pl.String).str.json_decode(_ANSWER_FIELDS)
        for name in ("answer", "shadow")
    )

    def decode_answers(entries: Sequence[Entry]) -> pl.DataFrame:
        rows = [
            (entry.position, entry.event_id, entry.time, entry.answer, entry.shadow_answer)
            for entry in entries
            if entry.answer and (since_time is None or (entry.time or since_time) >= since_time)
        ]
        frame = pl.DataFrame(rows, schema, orient="row")
        frame = frame.with_columns(answer, shadow.struct.rename_fields(_SHADOW_COLUMNS))
        return frame.unnest("answer", "shadow")

    return pl.concat([decode_answers([]), *map(decode_answers, log.iterate_batches())])


def read_logged_labels(log: EventLog) -> pl.DataFrame:
    """Return `id`, `label` and `time` of each posted label, in the order of arrival."""
    batches = log.iterate_batches()
    return _tabulate_labels([entry for batch in batches for entry in batch if entry.kind == LABEL])


def extend_history(history: History, parser: RowParser, log: EventLog) -> History:
    """Return `history` with every logged event that it lacks, and every posted label."""
    # The service parsed the logged events, so the options of a file to score do not apply.
    return merge_log(history, parser.copy_without_file_options(), log, merges_all=True).history


@dataclass(frozen=True)
class MergedLog:
    history: History
    legitimate_ids: set[str]  # Those of merged labels with the value 0.
    replay_positions: list[int]  # Of the entries that were not merged.
    last_position: int


def merge_log(
    history: History, parser: RowParser, log: EventLog, *, merges_all: bool = False
) -> MergedLog:
    """Drop the logged events that `history` holds, and merge the entries that it has overtaken.

    The other entries were, or would have been, applied in arrival order to a state built from this
    history. They are replayed in the same way, so that all replicas agree.
    """
    requests, last_position = RequestParser(parser), log.get_last_position()
    frames, labels, replay_positions = [history.frame.clear()], [], []
    for entries in _iterate_missing_entries(history, requests, log, last_position):
        records = []
        for entry in entries:
            is_overtaken = max(entry.time or NO_TIME, entry.history_end + 1) <= history.end_time
            if not (merges_all or is_overtaken):
                replay_positions.append(entry.position)
            elif entry.kind == LABEL:
                labels.append(entry)
            elif record := requests.parse_logged_event(entry.payload):
                records.append(record)
        frames.append(pl.DataFrame(records, history.frame.schema))

    posted = _tabulate_labels(labels)
    legitimate_ids = posted.filter(label=0)["id"]
    history = history.extend(pl.concat(frames), posted.filter(label=1)[REPORT_SCHEMA.names()])
    dataset = parser.dataset
    # `extend` has applied the fraud labels, if the rows have ids.
    if parser.bundle.plan.uses_labels and len(legitimate_ids if dataset.id else posted):
        frame = history.frame
        if dataset.id:
            ids = frame[dataset.id]
        else:
            ids = _find_logged_ids(history, requests, log, posted["id"].unique())
            with_id = dataset.model_copy(update={"id": ids.name})
            frame = label_reported_rows(frame.with_columns(ids), history.reports, with_id)
        is_filled = ids.is_in(legitimate_ids.implode()) & frame[LABEL_COLUMN].is_null()
        if dataset.declined:
            is_filled &= frame[dataset.declined].ne_missing(1)
        frame = frame.with_columns(frame[LABEL_COLUMN].set(is_filled.fill_null(False), 0))
        history = History(frame, parser, history.reports)
    return MergedLog(history, set(legitimate_ids), replay_positions, last_position)


def _find_logged_ids(
    history: History, requests: RequestParser, log: EventLog, event_ids: pl.Series
) -> pl.Series:
    """Return for each row of a table with no id column its logged id, if among `event_ids`."""
    records = {
        event_id: record
        for event_id in event_ids
        if (entry := log.find_event(event_id))
        if (record := requests.parse_logged_event(entry.payload))
    }
    indices = history.find_rows(pl.DataFrame(list(records.values()), history.frame.schema))
    found_ids = pl.Series(list(records), dtype=pl.String).filter(indices >= 0)
    ids = pl.Series(_LOGGED_ID, dtype=pl.String).clear(len(history))
    return ids.scatter(indices[indices >= 0], found_ids)


def _iterate_missing_entries(
    history: History, requests: RequestParser, log: EventLog, last_position: int
) -> Iterator[list[Entry]]:
    """Yield batches of labels and of events that `history` lacks. Few payloads are parsed."""
    for entries in log.iterate_batches(until=last_position):
        ids = pl.Series([e.event_id if e.kind == EVENT else None for e in entries], dtype=pl.String)
        times = np.array([entry.time or NO_TIME for entry in entries])
        is_known = history.find_ids(ids, times) >= 0
        candidates = {
            index: record
            for index, entry in enumerate(entries)
            if entry.kind == EVENT and not is_known[index] and times[index] <= history.end_time
            if (record := requests.parse_logged_event(entry.payload))
        }
        if candidates:
            rows = pl.DataFrame(list(candidates.values()), history.frame.schema)
            is_known[list(candidates)] = history.find_rows(rows) >= 0
        yield [entry for entry, known in zip(entries, is_known, strict=True) if not known]


def _tabulate_labels(entries: Sequence[Entry]) -> pl.DataFrame:
    rows = [(entry.event_id, int(entry.payload), entry.time) for entry in entries]
    return pl.DataFrame(rows, _LABEL_SCHEMA, orient="row")
