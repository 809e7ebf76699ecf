"""Keeps a serving state current as the model's alias and the history's source change."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import polars as pl
from pydantic_core import from_json

from fraud_core.errors import InputError, TransientError
from fraud_core.models.bundle import ModelBundle
from fraud_core.score.cross_entity import add_event_keys
from fraud_core.score.history import History
from fraud_core.score.history_source import HistorySource
from fraud_core.score.online import OnlineScorer
from fraud_core.score.parser import RowParser
from fraud_core.score.scorer import find_bundle_directory, format_version
from fraud_core.score.stateful import create_online_scorer
from fraud_core.serving.event_log.base import READ_BATCH_SIZE, EventLog
from fraud_core.serving.log_reader import merge_log
from fraud_core.serving.model_source import ModelSource
from fraud_core.serving.snapshots import SnapshotStore
from fraud_core.serving.state import EntryFilter, ServingState

logger = logging.getLogger(__name__)

SOURCE_POLL_SECONDS = 5.0
RETRY_SECONDS = 30.0  # After a model could not be loaded.
# A source that changes all the time, as a database does, is rebuilt for at most this share of time.
MAX_REBUILD_DUTY = 0.05


@dataclass(frozen=True)
class _LoadedModel:
    revision: str
    version: str
    parser: RowParser
    history_source: HistorySource
    files: ExitStack  # Keeps a downloaded model on disk.


class ModelFollower:
    """Holds the state of one role, champion or shadow. Use `state` only under `lock`.

    A new state is built beside the present one, and replaces it at the same log position.
    """

    def __init__(
        self,
        source: ModelSource,
        open_log: Callable[[str], EventLog],
        history: str | None = None,
        no_history: bool = False,
        needs_answer: EntryFilter | None = None,
    ) -> None:
        """Load the model and its state. Logged events that `needs_answer` are answered."""
        self._source, self._history, self._no_history = source, history, no_history
        self.lock = threading.Lock()
        self.latest_event: bytes | None = None  # The payload of the last accepted request.
        self.snapshot_position = -1
        self._candidate: tuple[_LoadedModel, ServingState] | None = None
        self._failed_revision: tuple[str, float] | None = None
        self._next_source_poll = 0.0
        self._model = self._load_model(source.get_revision())
        self.log = open_log(self._model.parser.dataset.name)
        self.state = self._create_state(self._model, None, needs_answer)

    def refresh_model(self) -> None:
        """Swap in the source's model if it has changed. On an error, the present one stays."""
        revision = self._source.get_revision()
        if self._candidate and self._candidate[0].revision != revision:
            self._candidate[0].files.close()
            self._candidate = None
        failed_revision, retry_at = self._failed_revision or (None, 0.0)
        is_waiting = revision == failed_revision and time.monotonic() < retry_at
        if revision == self._model.revision or is_waiting:
            return
        if self._candidate is None:
            self._failed_revision = revision, time.monotonic() + RETRY_SECONDS
            model = self._load_model(revision)
            if (name := model.parser.dataset.name) != self._model.parser.dataset.name:
                raise InputError(f"{model.version} is a model of {name!r}: restart to serve it")
            self._candidate = model, self._create_state(model, self.state.history)
            self._failed_revision = None
        model, state = self._candidate
        state.catch_up()
        self._require_compatible_requests(state)
        self._try_save_snapshot()  # For a rollback.
        self._swap_state(model, state)
        self._candidate, self._next_source_poll = None, 0.0

    def refresh_history(self) -> None:
        """Rebuild the state if the history's source has changed. On an error, it stays."""
        if self.state.history is None or (started := time.monotonic()) < self._next_source_poll:
            return
        try:
            if self._model.history_source.get_version() != self.state.history_version:
                self._swap_state(self._model, self._build_state(self._model, self.state.history))
        finally:
            duration = time.monotonic() - started
            self._next_source_poll = started + max(SOURCE_POLL_SECONDS, duration / MAX_REBUILD_DUTY)

    def save_snapshot(self) -> None:
        """Save the state if it has changed. Call it from the thread that refreshes."""
        if self.state.history is None:
            self.snapshot_position = self.state.position
        elif self.state.position != self.snapshot_position:
            store = self._get_snapshot_store(self._model)
            self.snapshot_position = store.save_state(self.state, self.lock)

    def close(self) -> None:
        self._try_save_snapshot()
        self._model.files.close()
        if self._candidate:
            self._candidate[0].files.close()

    def _load_model(self, revision: str) -> _LoadedModel:
        with ExitStack() as files:
            directory, registered_uri = files.enter_context(self._source.fetch_model(revision))
            bundle = ModelBundle.load(find_bundle_directory(directory))
            parser = RowParser(bundle, reads_id=True)
            source = HistorySource(parser, self._history, self._no_history)
            version = format_version(bundle, registered_uri)
            return _LoadedModel(revision, version, parser, source, files.pop_all())

    def _create_state(
        self, model: _LoadedModel, previous: History | None, needs_answer: EntryFilter | None = None
    ) -> ServingState:
        """Return the model's state, from its snapshot if there is one."""
        parser = model.parser
        if not parser.bundle.plan.entities:
            model.history_source.infer_legacy_formats()
            online = OnlineScorer(
                parser.bundle, add_event_keys(parser.create_empty_frame(), 1).schema
            )
            state = ServingState(model.version, parser, self.log, online)
            state.position = self.log.get_last_position()
        elif restored := self._get_snapshot_store(model).load_state(model.version):
            state = restored
            if answers := state.catch_up(needs_answer=needs_answer):
                self.log.save_answers(answers)
        else:
            state = self._build_state(model, previous, needs_answer)
        _warm_up(state)
        return state

    def _build_state(
        self, model: _LoadedModel, previous: History | None, needs_answer: EntryFilter | None = None
    ) -> ServingState:
        """Read the source, and apply the logged entries that it lacks."""
        parser, source = model.parser, model.history_source
        try:
            version = source.get_version()
            history = source.read_history(version)
        except (InputError, TransientError) as error:
            raise source.describe_failure(error) from None
        source.infer_legacy_formats()
        merged = merge_log(history, parser, self.log)
        if previous is not None:
            merged.history.validate_refresh(previous)
        state = ServingState(
            model.version,
            parser,
            self.log,
            create_online_scorer(merged.history, parser.bundle),
            merged.history,
            version,
            history.end_time,
            report_times=dict(merged.history.reports.select("id", "time").iter_rows()),
            legitimate_ids=merged.legitimate_ids,
        )
        for start in range(0, len(merged.replay_positions), READ_BATCH_SIZE):
            positions = merged.replay_positions[start : start + READ_BATCH_SIZE]
            if answers := state.apply_entries(self.log.get_entries(positions), needs_answer):
                self.log.save_answers(answers)
        state.position = merged.last_position
        return state

    def _require_compatible_requests(self, state: ServingState) -> None:
        """Keep the present model while its callers send what the new one would refuse."""
        if self.latest_event:
            try:
                state.requests.parse_event(from_json(self.latest_event))
            except InputError as error:
                raise InputError(
                    f"{state.model_version} would refuse the latest request, so it is served only "
                    f"once requests suit it. {error}"
                ) from None

    def _swap_state(self, model: _LoadedModel, state: ServingState) -> None:
        _warm_up(state)
        # Each round is shorter than the last, which leaves little to apply under the lock.
        for _ in range(3):
            state.catch_up(self.state.position)
        with self.lock:
            state.catch_up(self.state.position)
            previous, self._model, self.state = self._model, model, state
        self.snapshot_position = -1
        if previous is not model:
            previous.files.close()
        logger.info(
            "Serving %s, with %s rows of history", model.version, f"{len(state.history or ()):,}"
        )
        self._try_save_snapshot()

    def _try_save_snapshot(self) -> None:
        with suppress(OSError):  # The periodic snapshot reports a full or read-only disk.
            self.save_snapshot()

    def _get_snapshot_store(self, model: _LoadedModel) -> SnapshotStore:
        return SnapshotStore(model.parser, model.history_source, self.log)


def _warm_up(state: ServingState) -> None:
    """Do before the first request what would otherwise delay it."""
    state.online.warm_up()
    if state.history is not None:
        state.history.find_ids(pl.Series([""]))
