"""Adding derived and looked-up columns to one typed record."""

import functools
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import polars as pl

from fraud_core.data.enrichment.lookup_index import LookupIndexes
from fraud_core.data.schema import Schema, add_computed_columns
from fraud_core.features.engine.events import Record
from fraud_core.score.frames import to_frame
from fraud_core.score.parser import RowParser

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CACHED_RESULT_COUNT = 4096  # For each expression and lookup.
_MAX_CACHED_LENGTH = 256

# The input columns, the output columns, and a cached function from the first to the second.
_Step = tuple[tuple[str, ...], list[str], Any]


class RecordEnricher:
    """Gives the same values as `parse_rows`, and caches them until a lookup changes."""

    def __init__(self, parser: RowParser) -> None:
        self._parser = parser
        self._dtypes = dict(parser.parse_frame(to_frame([], parser.schema)).schema)
        self._compiled: tuple[LookupIndexes | None, list[_Step]] = None, []

    def add_columns(self, record: dict[str, Any], absent: set[str]) -> None:
        """Add each computed column to `record`. It is None if one of its inputs is `absent`."""
        lookups, steps = self._compiled
        if (latest := self._parser.lookups.get_indexes()) is not lookups:
            steps = self._compile_steps(latest)
            self._compiled = latest, steps
        for inputs, outputs, compute_values in steps:
            if not absent.isdisjoint(inputs):
                absent = absent.union(outputs)
                record.update(dict.fromkeys(outputs))
                continue
            values = tuple(record[name] for name in inputs)
            is_long = any(type(v) is str and len(v) > _MAX_CACHED_LENGTH for v in values)
            record.update((compute_values.__wrapped__ if is_long else compute_values)(values))

    def _compile_steps(self, lookups: LookupIndexes) -> list[_Step]:
        schema = self._parser.schema
        groups: dict[int | str, list[str]] = {}  # The columns of one lookup share a step.
        for name, column in schema.computed.items():
            groups.setdefault(name if column.lookup is None else column.lookup, []).append(name)
        steps = []
        for names in groups.values():
            step = schema.model_copy(update={"computed": {n: schema.computed[n] for n in names}})
            inputs = schema.computed[names[0]].inputs
            compute_values = self._compile_step(step, inputs, lookups)
            steps.append((inputs, names, functools.lru_cache(_CACHED_RESULT_COUNT)(compute_values)))
        return steps

    def _compile_step(
        self, step: Schema, inputs: tuple[str, ...], lookups: LookupIndexes
    ) -> Callable[[tuple[Any, ...]], Record]:
        dataset, index = self._parser.dataset, next(iter(step.computed.values())).lookup

        def compute_values(values: tuple[Any, ...]) -> Record:
            typed = dict(zip(inputs, map(self._to_series, inputs, values), strict=True))
            add_computed_columns(typed, step, dataset, lookups)
            return {name: typed[name].item() for name in step.computed}

        if index is None or dataset.label in step.computed:  # An unmatched label has a default.
            return compute_values
        table, has_time = lookups[index], bool(dataset.lookups[index].time)
        columns = {name: table.get_column(name) for name in step.computed}

        def find_values(values: tuple[Any, ...]) -> Record:
            keys = list(map(self._to_series, inputs[: len(inputs) - has_time], values))
            row_index = table.find_row(keys, _to_epoch_us(values[-1]) if has_time else None)
            if row_index is None:
                return dict.fromkeys(columns)
            return {name: column[row_index] for name, column in columns.items()}

        return find_values

    def _to_series(self, name: str, value: Any) -> pl.Series:
        if isinstance(value, datetime):  # Polars converts an integer ten times as fast.
            return pl.Series(name, [_to_epoch_us(value)], pl.Int64).cast(self._dtypes[name])
        return pl.Series(name, [value], self._dtypes[name])


def _to_epoch_us(time: datetime | None) -> int:
    """A missing event time gives 0. The row is refused afterwards."""
    return ((time or _EPOCH) - _EPOCH) // timedelta(microseconds=1)
