"""A scorer that remembers the rows of earlier calls, for the MLflow model."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl

from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_types import TIME
from fraud_core.models.bundle import ModelBundle
from fraud_core.score.cross_entity import add_event_keys
from fraud_core.score.history import SAME_ROW_TOLERANCE_US, History
from fraud_core.score.online import OnlineScorer
from fraud_core.score.results import compute_results
from fraud_core.score.scorer import Scorer

_HOUR = MICROSECONDS["h"]


def create_online_scorer(history: History, bundle: ModelBundle) -> OnlineScorer:
    """Return the online state after the last row of `history`."""
    frame = history.get_keyed_rows()
    online = OnlineScorer(bundle, frame.schema)
    online.add_history(frame)
    return online


class StatefulScorer:
    """Remembered rows are kept in memory until the history holds them. It is thread-safe.

    New rows in time order are scored on the online state, at a cost that does not grow with their
    history. Other rows, and all rows while that state is being built, are scored by a replay.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._lock = threading.Lock()
        self._history: History | None = None
        self._rows = pl.DataFrame()
        self._row_keys: set[int] = set()
        self._hours: set[int] = set()  # Those with a remembered row, for the staleness check.
        self._online: Future[OnlineScorer] | None = None
        self._online_row_count = 0  # How many of `_rows` the online state has.

    def score(self, raw: Any, *, reasons: bool = True, remember: bool = True) -> pl.DataFrame:
        """Score as `Scorer.score` does. With `remember`, the rows are history for later calls."""
        scorer = self._scorer
        typed = scorer.parse_rows(raw)
        with self._lock:
            history = scorer.get_valid_history(typed, np.fromiter(self._hours, np.int64) * _HOUR)
            if history is None:
                return scorer.score_typed(typed, None, reasons=reasons)
            if history is not self._history:
                self._replace_history(history)
            rows = scorer.label_rows(typed, history)[history.frame.columns]
            keys = self._compute_keys(rows, history)
            is_new = np.array([key not in self._row_keys for key in keys])
            is_new &= history.find_rows(rows) < 0
            if self._has_ids(rows):
                is_new &= keys.is_first_distinct().to_numpy()

            online = self._get_online_scorer(history)
            start_time = rows[TIME].to_numpy().min()
            if online and is_new.all() and start_time >= online.committed_until:
                keyed = add_event_keys(rows, len(history) + len(self._rows) + 1)
                results, _ = online.score_frame(keyed, remember=remember, reasons=reasons)
                self._online_row_count += len(rows) * remember
            else:
                results = self._score_by_replay(rows, keys, history, reasons)
            if remember:
                self._remember_rows(rows.filter(is_new), history)
            return results

    def _score_by_replay(
        self, rows: pl.DataFrame, keys: pl.Series, history: History, reasons: bool
    ) -> pl.DataFrame:
        earlier = self._rows
        earlier = earlier.filter(~self._compute_keys(earlier, history).is_in(keys.implode()))
        model_input, indices = history.build_model_input(earlier.vstack(rows))
        bundle = self._scorer.bundle
        return compute_results(bundle, model_input, indices[len(earlier) :], rows, reasons=reasons)

    def _replace_history(self, history: History) -> None:
        rows = history.frame.clear() if self._history is None else self._rows
        self._history, self._online = history, None
        self._rows, self._row_keys, self._hours = rows.clear(), set(), set()
        rows = self._scorer.label_rows(rows.filter(history.find_rows(rows) < 0), history)
        self._remember_rows(rows, history)

    def _remember_rows(self, rows: pl.DataFrame, history: History) -> None:
        self._rows.extend(rows)
        self._row_keys.update(self._compute_keys(rows, history))
        self._hours.update((rows[TIME] // _HOUR).unique())

    def _get_online_scorer(self, history: History) -> OnlineScorer | None:
        """Return the online state with every remembered row, or None while it is being built."""
        if self._online is None:
            if len(self._rows):  # A single call, as in a script, does not repay the build.
                self._start_build(history)
            return None
        if not self._online.done():
            return None
        online, missing = self._online.result(), self._rows[self._online_row_count :]
        if len(missing):
            if missing[TIME].to_numpy().min() < online.committed_until - SAME_ROW_TOLERANCE_US:
                self._start_build(history)  # The state would count old rows as recent ones.
                return None
            online.add_history(add_event_keys(missing, len(history) + self._online_row_count + 1))
            self._online_row_count = len(self._rows)
        return online

    def _start_build(self, history: History) -> None:
        rows, bundle = self._rows.clone(), self._scorer.bundle
        self._online_row_count = len(rows)
        executor = ThreadPoolExecutor(1)
        self._online = executor.submit(lambda: create_online_scorer(history.extend(rows), bundle))
        executor.shutdown(wait=False)

    def _has_ids(self, rows: pl.DataFrame) -> bool:
        id_column = self._scorer.parser.dataset.id
        return id_column is not None and not rows[id_column].has_nulls()

    def _compute_keys(self, rows: pl.DataFrame, history: History) -> pl.Series:
        """Return a hash of what identifies each row: its id, account and hour, or its values."""
        contents = history.hash_contents(rows)
        if not (id_column := self._scorer.parser.dataset.id):
            return contents
        key = rows[list(dict.fromkeys([id_column, self._scorer.plan.entities[0]]))]
        keys = key.hstack([rows[TIME] // SAME_ROW_TOLERANCE_US]).hash_rows()
        return keys.zip_with(rows[id_column].is_not_null(), contents)
