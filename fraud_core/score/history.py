"""The earlier rows that a model's features look back on, indexed by entity and by id."""

import weakref
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl

from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_types import TIME
from fraud_core.data.fraud_reports import label_reported_rows
from fraud_core.data.maturity import get_export_time
from fraud_core.data.ordering import compute_canonical_order, find_first_occurrences
from fraud_core.features import history_checks as checks
from fraud_core.features.batch import compute_features
from fraud_core.features.build import assemble_model_input, sort_canonically
from fraud_core.features.expression import Key
from fraud_core.features.model_input import ModelInput
from fraud_core.models.account_states import find_sequence_models
from fraud_core.score.cross_entity import MAX_PREVIEW_ROWS, CrossEntityFeatures, add_event_keys
from fraud_core.score.hash_index import HashIndex
from fraud_core.score.parser import RowParser

NO_TIME = -(2**62)
# Ids may restart in each file, so rows with one id are one row only if their times are this close.
SAME_ROW_TOLERANCE_US = MICROSECONDS["h"]
REPORT_SCHEMA = pl.Schema({"id": pl.String, "time": pl.Int64})
_MIN_KNOWN_FRACTION = 0.9
_MAX_GATHER_FRACTION = 0.9
_MISTYPED_AFTER_US = 30 * MICROSECONDS["d"]


class History:
    """Immutable typed rows in canonical order, and the fraud reports that were read with them.

    With `is_canonical`, `frame` is the `frame` of another History.
    """

    def __init__(
        self,
        frame: pl.DataFrame,
        parser: RowParser,
        reports: pl.DataFrame | None = None,
        *,
        is_canonical: bool = False,
    ) -> None:
        self._parser, self._plan = parser, parser.bundle.plan
        self.reports = pl.DataFrame(schema=REPORT_SCHEMA) if reports is None else reports
        id_column = parser.dataset.id
        self._id = id_column if id_column and not frame[id_column].has_nulls() else None
        self._columns = parser.history_columns
        if not is_canonical:
            frame = sort_canonically(frame[self._columns], self._plan)
            if self._id and frame[self._id].hash().n_unique() < len(frame):
                # Of a row's copies, one that is labelled as fraud comes last.
                frame = frame.filter(self.hash_contents(frame, [self._id]).is_last_distinct())
        self.frame = frame.rechunk()
        self.times = self.frame[TIME].to_numpy()
        self._indexes: dict[str, HashIndex] = {}

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def end_time(self) -> int:
        """The time of the last row, not counting rows with a mistyped year."""
        if not len(self):
            return NO_TIME
        limit = get_export_time(self.frame, self._parser.dataset) + _MISTYPED_AFTER_US
        return int(self.times[np.searchsorted(self.times, limit, "right") - 1])

    def extend(self, rows: pl.DataFrame, reports: pl.DataFrame | None = None) -> "History":
        """Return a history that also has `rows`, which this one lacks, and `reports`."""
        frame = self.frame.vstack(self.label_rows(rows)[self._columns])
        if reports is None or reports.is_empty():
            return History(frame, self._parser, self.reports) if len(rows) else self
        merged = self.reports[REPORT_SCHEMA.names()].vstack(reports).group_by("id").min()
        dataset = self._parser.dataset
        if self._plan.uses_labels and dataset.id:
            is_reported = frame[dataset.id].is_in(reports["id"].implode()).fill_null(False)
            relabelled = label_reported_rows(frame.filter(is_reported), merged, dataset)
            frame = frame.filter(~is_reported).vstack(relabelled)
        return History(frame, self._parser, merged)

    def label_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Label rows outside the history by its reports, as a benchmark would."""
        dataset = self._parser.dataset
        return label_reported_rows(rows, self.reports, dataset) if dataset.reports else rows

    def build_model_input(
        self, rows: pl.DataFrame, entity: str | None = None
    ) -> tuple[ModelInput, np.ndarray]:
        """Replay the history of the entities of `rows`. Return the input, and each row's index.

        With `entity`, only the features of that entity column are valid. The input holds earlier
        rows only if a model reads them.
        """
        plan = self._plan
        entities = [entity] if entity else plan.entities
        cross_columns = [] if entity else self.cross_entity_features.feature_indices
        if cross_columns and len(rows) > MAX_PREVIEW_ROWS:  # These need a full replay anyway.
            groups, indices, cross_columns = plan.groups, np.arange(len(self)), []
        else:
            keys = [Key(name) for name in entities]
            groups = [g for g in plan.groups if g.partition_key in keys or not len(g.program.keys)]
            indices = self._find_related_rows(rows, entities)
        merged, row_indices = self.merge_rows(rows, indices)
        frame, selected = merged, None
        if not find_sequence_models(self._parser.bundle):
            is_selected = np.bincount(row_indices, minlength=len(merged)) > 0
            selected, row_indices = (
                np.flatnonzero(is_selected),
                (is_selected.cumsum() - 1)[row_indices],
            )
            frame = _gather_rows(merged, selected)
        features = compute_features(merged, groups, plan.time_zone, len(plan.specs), selected)
        if cross_columns:
            values = self.cross_entity_features.compute_features(rows)
            features[row_indices[:, None], cross_columns] = values
        return assemble_model_input(frame, features, plan), row_indices

    def merge_rows(
        self, rows: pl.DataFrame, indices: np.ndarray
    ) -> tuple[pl.DataFrame, np.ndarray]:
        """Return `rows` and the history's sorted `indices` in canonical order, and where each is.

        A row that the history already holds is not added, and so keeps the history's label.
        """
        rows = rows[self._columns]
        # Rows well before the first to score cannot be copies of one, and are already in order.
        overlap = np.searchsorted(self.times, rows[TIME].to_numpy().min() - SAME_ROW_TOLERANCE_US)
        earlier = _gather_rows(self.frame, indices[indices < overlap])
        later, row_indices = self._drop_duplicates(self.frame[indices[indices >= overlap]], rows)
        order = compute_canonical_order(later, self._plan.columns)
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        return earlier.vstack(_gather_rows(later, order)), len(earlier) + ranks[row_indices]

    @cached_property
    def cross_entity_features(self) -> CrossEntityFeatures:
        # With a reference cycle, a replaced history would stay in memory until a full collection.
        return CrossEntityFeatures(weakref.proxy(self), self._plan)

    def get_keyed_rows(self) -> pl.DataFrame:
        """Return the rows for an online state. A row's EVENT_KEY is its index plus one."""
        # Rows with a mistyped year would advance the state's clock.
        row_count = int(np.searchsorted(self.times, self.end_time, "right"))
        return add_event_keys(self.frame.head(row_count), 1)

    def find_rows(self, rows: pl.DataFrame) -> np.ndarray:
        """Return the index of each row, or -1. A row with no id is matched by its values."""
        indices = np.full(len(rows), -1)
        has_id = np.zeros(len(rows), bool)
        if self._id:
            indices = self.find_ids(rows[self._id], rows[TIME].to_numpy())
            has_id = rows[self._id].is_not_null().to_numpy()
        if len(unmatched := np.flatnonzero(~has_id & (rows[TIME].to_numpy() <= self.end_time))):
            hashes = self.hash_contents(rows[unmatched]).to_numpy()
            queries, matches = self._content_index.find_matches(hashes)
            indices[unmatched[queries]] = matches
        return indices

    def find_ids(self, ids: pl.Series, times: np.ndarray | None = None) -> np.ndarray:
        """Return the index of the last row with each id, or -1. `times` must agree, if given."""
        indices = np.full(len(ids), -1)
        if id_column := self._parser.dataset.id:
            queries, matches = self.get_index(id_column).find_matches(ids.hash().to_numpy())
            is_match = ids.is_not_null().to_numpy()[queries]
            if times is not None:
                is_match &= np.abs(self.times[matches] - times[queries]) <= SAME_ROW_TOLERANCE_US
            np.maximum.at(indices, queries[is_match], matches[is_match])
        return indices

    def get_index(self, column: str) -> HashIndex:
        if column not in self._indexes:
            self._indexes[column] = HashIndex(self.frame[column].hash().to_numpy())
        return self._indexes[column]

    def hash_contents(self, rows: pl.DataFrame, ids: Sequence[str] = ()) -> pl.Series:
        """Hash what is known of each row when it is scored, which excludes its outcome."""
        names = self._parser.content_columns
        return rows[list(dict.fromkeys([TIME, *names, *ids]))].hash_rows()

    def require_sufficient(self, rows: pl.DataFrame, is_training_source: bool) -> None:
        """Refuse a history that is shorter than the model's windows, or lacks training's rows.

        A caller may deliberately give the past of only some accounts. So unless
        `is_training_source`, missing rows count only if accounts of `rows` are missing too.
        """
        self._require_coverage(int(rows[TIME].to_numpy().max()))
        if self._completeness >= checks.MIN_COMPLETE_FRACTION:
            return
        if not is_training_source:
            is_known = self._are_known(rows[self._plan.entities[0]].drop_nulls().unique())
            if len(is_known) < checks.MIN_ACCOUNTS or is_known.mean() >= _MIN_KNOWN_FRACTION:
                return
        fix = "give a complete one with --history, or pass --allow-stale"
        checks.require_complete(self._completeness, "the training table", fix)

    def validate_refresh(self, previous: "History") -> None:
        """Raise InputError if rows of `previous`, other than expired ones, have been lost."""
        if not len(previous):
            return
        summary = checks.HistorySummary.from_counts(*previous._daily_counts)
        completeness = checks.compute_completeness(
            *self._daily_counts, summary, may_end_earlier=False
        )
        checks.require_complete(completeness, "the previous history", "or restart to use it")
        if checks.count_covered_days(self._daily_counts[0]) < summary.covered_days:
            self._require_coverage(self.times[-1])

    def require_known_accounts(self, accounts: pl.Series) -> None:
        """Refuse accounts that the history holds in another format. New accounts are accepted."""
        if len(accounts) < checks.MIN_ACCOUNTS:
            return
        distinct = accounts.drop_nulls().unique()
        if len(distinct) >= checks.MIN_ACCOUNTS and not self._are_known(distinct).any():
            checks.require_same_id_format(self._normalized_accounts, distinct)

    def _require_coverage(self, last_time: int) -> None:
        lookback_days = checks.get_lookback_days(self._plan)
        checks.require_coverage(
            self._daily_counts[0], last_time, lookback_days, self._training_summary
        )

    def _are_known(self, accounts: pl.Series) -> np.ndarray:
        return self.get_index(self._plan.entities[0]).has_hashes(accounts.hash().to_numpy())

    @cached_property
    def _daily_counts(self) -> tuple[np.ndarray, np.ndarray]:
        account_keys = self.frame[self._plan.entities[0]].hash().to_numpy()
        return checks.count_rows_by_day(self.times, account_keys)

    @cached_property
    def _training_summary(self) -> checks.HistorySummary:
        bundle = self._parser.bundle
        assert bundle.trained_until is not None  # A model with entities has times.
        return bundle.history_summary or checks.HistorySummary.from_plan(
            bundle.plan, bundle.trained_until
        )

    @cached_property
    def _completeness(self) -> float:
        return checks.compute_completeness(
            *self._daily_counts, self._training_summary, may_end_earlier=True
        )

    @cached_property
    def _normalized_accounts(self) -> pl.Series:
        return checks.normalize_ids(self.frame[self._plan.entities[0]].drop_nulls().unique())

    @cached_property
    def _content_index(self) -> HashIndex:
        return HashIndex(self.hash_contents(self.frame).to_numpy())

    def _find_related_rows(self, rows: pl.DataFrame, entities: Sequence[str]) -> np.ndarray:
        """Return the sorted indices of rows that share an entity with `rows` and are not later.

        If nearly all do, return all: a slice costs less than a gather.
        """
        is_related = np.zeros(len(self), bool)
        for entity in entities:
            hashes = rows[entity].drop_nulls().hash().unique().to_numpy()
            is_related[self.get_index(entity).find_matches(hashes)[1]] = True
        end = np.searchsorted(self.times, rows[TIME].to_numpy().max(), "right")
        if np.count_nonzero(is_related[:end]) > _MAX_GATHER_FRACTION * end:
            return np.arange(end)
        return np.flatnonzero(is_related[:end])

    def _drop_duplicates(
        self, past: pl.DataFrame, rows: pl.DataFrame
    ) -> tuple[pl.DataFrame, np.ndarray]:
        """Return `past` followed by the new ones of `rows`, and the index in it of each row."""
        ids = [self._id] if self._id and not rows[self._id].has_nulls() else []
        both, start = past.vstack(rows), len(past)
        if both[ids[0]].hash().n_unique() == len(both) if ids else past.is_empty():
            return both, np.arange(start, len(both))
        first_copies = find_first_occurrences(self.hash_contents(both, ids))
        is_kept = (np.arange(len(both)) < start) | (first_copies >= start)
        if ids:  # With no id, two equal rows may be two payments.
            is_kept[start:] &= first_copies[start:] == np.arange(start, len(both))
            # A row that comes again with other values replaces its earlier version.
            key = both[list(dict.fromkeys([*ids, self._plan.entities[0]]))]
            keys = key.hstack([both[TIME] // SAME_ROW_TOLERANCE_US]).hash_rows()
            new_keys = keys[start:].filter(is_kept[start:])
            is_kept[:start] &= ~keys[:start].is_in(new_keys.implode()).to_numpy()
            is_kept[first_copies[start:]] = True
        return both[np.flatnonzero(is_kept)], (np.cumsum(is_kept) - 1)[first_copies[start:]]


def _gather_rows(frame: pl.DataFrame, indices: np.ndarray) -> pl.DataFrame:
    """Return `frame[indices]`, without a copy if the indices are consecutive."""
    is_range = len(indices) and (np.diff(indices) == 1).all()
    return frame.slice(int(indices[0]), len(indices)) if is_range else frame[indices]
