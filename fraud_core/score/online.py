"""Scoring of events as they arrive, with the results of batch scoring."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from safetensors.numpy import load_file, save_file

from fraud_core.data.column_types import TIME
from fraud_core.data.ordering import compute_canonical_order
from fraud_core.features.batch import compute_features
from fraud_core.features.build import assemble_model_input
from fraud_core.features.engine.events import Record
from fraud_core.features.engine.kernel import ENGINE_VERSION
from fraud_core.features.model_input import ModelInput
from fraud_core.features.online import OnlineFeatures
from fraud_core.models.account_states import AccountStates, find_sequence_models
from fraud_core.models.bundle import ModelBundle
from fraud_core.score.explanations import compute_reasons
from fraud_core.score.results import compute_event_result, compute_results, get_result_schema

_FEATURES_FILE = "features.safetensors"
_PENDING_FILE = "pending.arrow"
_ACCOUNTS_FILE = "accounts-{}.safetensors"
_HISTORY_ROWS_PER_BATCH = 100_000


def _compute_state_version() -> str:
    """Return a digest of the source files that define the layout of a saved state."""
    package = Path(__file__).parents[1]
    patterns = ("*/online.py", "models/account_states.py", "models/neural/gru/*.py")
    paths = sorted(path for pattern in patterns for path in package.glob(pattern))
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(ENGINE_VERSION.encode() + sources).hexdigest()


STATE_VERSION = _compute_state_version()  # A saved state is valid only for the same version.


class OnlineScorer:
    """A model with the state of a stream of typed rows. It is not thread-safe.

    A row has the columns that `OnlineFeatures` documents, and the policy's amount and currency.
    Columns that are not in `schema` are ignored. The state depends only on the sequence of rows and
    labels that were added, and not on whether they were scored.
    """

    def __init__(self, bundle: ModelBundle, schema: pl.Schema) -> None:
        self.bundle, self.schema = bundle, pl.Schema(schema)
        self._plan = plan = bundle.plan
        self._features = OnlineFeatures(plan)
        self._account_states: dict[Any, AccountStates] = {
            model: model.create_account_states(plan) for model in find_sequence_models(bundle)
        }
        self._has_state = plan.uses_history or bool(self._account_states)
        self._stateless_groups = [group for group in plan.groups if not len(group.program.keys)]
        columns = [*plan.columns, TIME] if plan.has_time else plan.columns
        self._model_schema = {name: self.schema[name] for name in columns}

    @classmethod
    def load(cls, directory: Path, bundle: ModelBundle, schema: pl.Schema) -> Self:
        """Restore what `save` wrote for the same bundle, schema and `STATE_VERSION`."""
        scorer = cls(bundle, schema)
        scorer._features = OnlineFeatures.from_snapshot(
            bundle.plan,
            load_file(directory / _FEATURES_FILE),
            pl.read_ipc((directory / _PENDING_FILE).read_bytes()),
        )
        for index, model in enumerate(scorer._account_states):
            arrays = load_file(directory / _ACCOUNTS_FILE.format(index))
            scorer._account_states[model] = AccountStates.from_arrays(arrays)
        return scorer

    def save(self, directory: Path) -> None:
        """Write the state into an existing directory. Pending events are saved as raw values."""
        arrays, pending_rows = self._features.to_snapshot(self.schema)
        save_file(arrays, directory / _FEATURES_FILE)
        pending_rows.write_ipc(directory / _PENDING_FILE)
        for index, states in enumerate(self._account_states.values()):
            save_file(states.to_arrays(), directory / _ACCOUNTS_FILE.format(index))

    @property
    def committed_until(self) -> int:
        """An event with an earlier TIME is late: it is scored on the present state."""
        return self._features.committed_until

    def add_history(self, frame: pl.DataFrame) -> None:
        """Add rows in any order, without scoring them."""
        if not self._has_state or frame.is_empty():
            return
        frame, order = self._select_columns(frame), frame[TIME].arg_sort().to_numpy()
        for batch in np.array_split(order, math.ceil(frame.height / _HISTORY_ROWS_PER_BATCH)):
            self._commit_rows(self._features.add_frame(frame[batch])[1])

    def add_event(self, record: Record) -> None:
        """Change the state as `score_event` would, without scoring."""
        if self._has_state:
            self._add_record(record)

    def add_label(self, record: Record, had_label: bool) -> None:
        """Record the label of an earlier row; see `OnlineFeatures.add_label`."""
        self._features.add_label(record, had_label)

    def cancel_report(self, record: Record) -> bool:
        """Remove a pending fraud report; see `OnlineFeatures.cancel_report`."""
        return self._features.cancel_report(record)

    def validate_frame(self, frame: pl.DataFrame) -> None:
        """Raise the InputError that `score_frame` would. A single event is never refused."""
        self.bundle.policy.choose_actions(np.zeros(frame.height), frame)

    def score_event(
        self, record: Record, *, remember: bool = True, reasons: bool = True
    ) -> tuple[dict[str, Any], np.ndarray]:
        """Return the result columns of one row, and its (feature_count,) features."""
        if remember and self._has_state:
            features = self._add_record(record)
        else:
            features = self._features.preview_event(record)
        rows, row_index = self._build_event_input(record, features)
        result = compute_event_result(self.bundle, rows, row_index, record, reasons=reasons)
        return result, features[0]

    def score_frame(
        self, frame: pl.DataFrame, *, remember: bool = True, reasons: bool = True
    ) -> tuple[pl.DataFrame, np.ndarray]:
        """Return the results and features of rows, which are history for one another too."""
        if frame.is_empty():
            features = np.empty((0, len(self._plan.specs)), np.float32)
            return pl.DataFrame(schema=get_result_schema(reasons)), features
        frame = self._select_columns(frame)
        self.validate_frame(frame)
        earlier, committed = [], frame.clear()
        if self._account_states:
            earlier = self._features.get_uncommitted_rows(int(frame[TIME].to_numpy().max()))
        if not self._has_state:
            features = self._compute_stateless_features(frame)
        elif remember:
            features, committed = self._features.add_frame(frame)
        else:
            features = self._features.preview_frame(frame)
        try:
            rows, row_indices = self._build_model_input(frame, features, earlier)
            return compute_results(self.bundle, rows, row_indices, frame, reasons=reasons), features
        finally:  # The rows are scored on the account states that precede them.
            self._commit_rows(committed)

    def warm_up(self) -> None:
        """Compile and load all that scoring needs. The state does not change."""
        frame = pl.DataFrame([pl.Series(n, [1]).cast(dtype) for n, dtype in self.schema.items()])
        record = frame.row(0, named=True) | {TIME: max(self.committed_until, 0)}
        _, features = self.score_event(record, remember=False)
        self.score_frame(pl.DataFrame([record] * 16, self.schema), remember=False, reasons=False)
        if self._account_states:
            self._compute_stateless_features(self._build_frame([record]))
        rows, index = self._build_event_input(record, features[None])
        indices = np.array([index])
        compute_reasons(self.bundle, self.bundle.add_parent_scores(rows, indices), indices)

    def _add_record(self, record: Record) -> np.ndarray:
        features, committed = self._features.add_event(record)
        if committed and self._account_states:
            self._commit_rows(self._build_frame(committed))
        return features

    def _commit_rows(self, frame: pl.DataFrame) -> None:
        """Add rows that the feature state has committed to the sequence models' states."""
        if self._account_states and frame.height:
            rows = assemble_model_input(frame, self._compute_stateless_features(frame), self._plan)
            rows = replace(rows, account_states=self._account_states)
            for model in self._account_states:
                model.update_account_states(rows)

    def _build_event_input(self, record: Record, features: np.ndarray) -> tuple[ModelInput, int]:
        plan, earlier = self._plan, []
        if self._account_states:
            earlier = [
                row
                for row in self._features.get_uncommitted_rows(record[TIME])
                if row[plan.entities[0]] == record[plan.entities[0]] and row is not record
            ]
        if earlier or plan.masks or plan.negates_amount:
            rows, indices = self._build_model_input(self._build_frame([record]), features, earlier)
            return rows, int(indices[0])
        schema, states = self._model_schema, self._account_states
        return ModelInput.from_record(record, schema, features, plan, states), 0

    def _build_model_input(
        self, frame: pl.DataFrame, features: np.ndarray, earlier: Sequence[Record]
    ) -> tuple[ModelInput, np.ndarray]:
        """Return the input for `frame`, and its rows' indices. `earlier` are uncommitted rows."""
        row_count = frame.height
        if not self._account_states:
            return assemble_model_input(frame, features, self._plan), np.arange(row_count)
        if earlier:
            earlier_frame = pl.DataFrame(earlier, frame.schema)
            features = np.vstack([features, self._compute_stateless_features(earlier_frame)])
            frame = frame.vstack(earlier_frame)
        order = compute_canonical_order(frame, self._plan.columns)
        rows = assemble_model_input(frame[order], features[order], self._plan)
        return replace(rows, account_states=self._account_states), np.argsort(order)[:row_count]

    def _compute_stateless_features(self, frame: pl.DataFrame) -> np.ndarray:
        """Return the feature matrix, with the columns of history features uninitialised."""
        plan = self._plan
        return compute_features(frame, self._stateless_groups, plan.time_zone, len(plan.specs))

    def _build_frame(self, records: Sequence[Record]) -> pl.DataFrame:
        return pl.DataFrame(records, self._model_schema)

    def _select_columns(self, frame: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame([frame[name] for name in self.schema])
