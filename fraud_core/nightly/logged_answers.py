"""The scoring service's logged answers, matched to the rows of the source."""

from functools import cached_property

import polars as pl

from fraud_core.data.column_types import ROW, TIME
from fraud_core.models.bundle import ModelBundle
from fraud_core.score.parser import RowParser
from fraud_core.serving.event_log.base import READ_BATCH_SIZE, EventLog
from fraud_core.serving.requests import RequestParser

# With no id, a match needs each event parsed. More answers than this are sampled.
MAX_PARSED_EVENTS = 100_000


class AnswerMatcher:
    """Reads logged events as `bundle` parses them. `answers` are rows of `read_answers`."""

    def __init__(self, log: EventLog, bundle: ModelBundle) -> None:
        self._log, self._bundle = log, bundle

    def add_source_rows(self, answers: pl.DataFrame, source: pl.DataFrame) -> pl.DataFrame:
        """Add the ROW of each answer's event in `source`, or null: by id, or else by content."""
        if (id_column := self._bundle.dataset.id) and id_column in source:
            keys, source_keys = answers["event_id"], source[id_column].cast(pl.String)
        else:
            answers = answers.sample(min(len(answers), MAX_PARSED_EVENTS), seed=0)
            answers, events, _ = self.read_events(answers)
            names = [n for n in (TIME, *self._bundle.plan.columns) if n in events and n in source]
            values = (events[name].cast(source[name].dtype, strict=False) for name in names)
            keys = pl.DataFrame(list(values)).hash_rows()
            source_keys = pl.DataFrame([source[name] for name in names]).hash_rows()
        rows = pl.DataFrame({"key": source_keys, ROW: source[ROW]})
        rows = rows.filter(source_keys.is_in(keys.implode())).unique("key", keep="last")
        matched = answers.with_columns(key=keys).join(rows, "key", "left", maintain_order="left")
        return matched.drop("key")

    def read_events(self, answers: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame, list[bytes]]:
        """Return the answers whose events have not expired, those events, and their features."""
        requests, schema = RequestParser(self._parser), self._parser.create_empty_frame().schema
        answers = answers.sort("position")
        positions, frames, features = [], [pl.DataFrame(schema=schema)], []
        for batch in answers.iter_slices(READ_BATCH_SIZE):
            records = []
            for entry in self._log.get_entries(batch["position"].to_list()):
                if record := requests.parse_logged_event(entry.payload):
                    positions.append(entry.position)
                    records.append(record)
                    features.append(entry.features or b"")
            frames.append(pl.DataFrame(records, schema))
        is_read = answers["position"].is_in(pl.Series(positions, dtype=pl.UInt64).implode())
        return answers.filter(is_read), pl.concat(frames), features

    @cached_property
    def _parser(self) -> RowParser:
        return RowParser(self._bundle, reads_id=True)
