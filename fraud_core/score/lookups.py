"""A saved model's lookup tables: indexed once, and reloaded in the background when they change."""

import logging
import threading
import time
from dataclasses import dataclass
from pathlib import PurePosixPath

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.enrichment import LookupConfig
from fraud_core.config.locations import is_sql_url
from fraud_core.data.enrichment.lookup_index import NO_LOOKUPS, LookupIndex, LookupIndexes
from fraud_core.data.enrichment.lookups import locate_lookup_errors, read_lookup
from fraud_core.data.schema import Schema
from fraud_core.data.sources.factory import open_lookup_source
from fraud_core.data.sources.sql import reuse_query_results
from fraud_core.errors import FraudflowError, InputError
from fraud_core.settings import get_settings

logger = logging.getLogger(__name__)

LOCAL_RECHECK_SECONDS = 1.0
REMOTE_RECHECK_SECONDS = 60.0
RELOAD_TIMEOUT_SECONDS = 0.25  # How long the call that starts a check waits for it.


@dataclass(frozen=True)
class _LoadedLookup:
    fingerprint: str
    table: LookupIndex


class LookupLoader:
    """The lookups that the columns of `schema` come from. Only the first load blocks a call."""

    def __init__(self, schema: Schema, dataset: DatasetConfig) -> None:
        self._schema, self._dataset = schema, dataset
        indices = {column.lookup for column in schema.computed.values()}
        self._configs = {
            index: _relocate_lookup(config)
            for index, config in enumerate(dataset.lookups)
            if index in indices
        }
        sources = [config.source for config in self._configs.values()]
        self._is_remote = any("://" in s and not s.startswith("sqlite") for s in sources)
        self._loaded: dict[int, _LoadedLookup] = {}
        self._indexes: LookupIndexes | None = None if self._configs else NO_LOOKUPS
        self._checked_at = 0.0
        self._reload: threading.Thread | None = None
        self._start_lock, self._load_lock = threading.Lock(), threading.Lock()

    def get_indexes(self) -> LookupIndexes:
        """Return the newest lookups, and start a check for changes if the last one is too old."""
        if self._indexes is None:
            self._load_changed()
        elif self._configs and (started := self._start_reload_if_due()):
            started.join(RELOAD_TIMEOUT_SECONDS)
        assert self._indexes is not None
        return self._indexes

    def refresh_fingerprint(self) -> str:
        """Reload what has changed, and return a value that identifies the loaded versions."""
        if self._indexes is None:
            self._load_changed()
        elif self._configs:
            self._try_reload()
        return "\n".join(loaded.fingerprint for loaded in self._loaded.values())

    def _start_reload_if_due(self) -> threading.Thread | None:
        interval = REMOTE_RECHECK_SECONDS if self._is_remote else LOCAL_RECHECK_SECONDS
        with self._start_lock:
            is_running = self._reload is not None and self._reload.is_alive()
            if is_running or time.monotonic() < self._checked_at + interval:
                return None
            self._reload = threading.Thread(target=self._try_reload, daemon=True)
            self._reload.start()
            return self._reload

    def _try_reload(self) -> None:
        try:
            self._load_changed()
        except Exception as error:
            # An export may be half written. Other libraries' messages may quote rows or URLs.
            cause = error if isinstance(error, FraudflowError) else type(error).__name__
            logger.warning("A lookup was not reloaded, so its last version is used: %s", cause)
            # An invalid file would otherwise be parsed again every second.
            self._checked_at = time.monotonic() + 10 * LOCAL_RECHECK_SECONDS

    def _load_changed(self) -> None:
        with self._load_lock, reuse_query_results():
            for index, config in self._configs.items():
                with locate_lookup_errors(index):
                    self._load_lookup(index, config)
                indexes = {key: loaded.table for key, loaded in self._loaded.items()}
                if len(indexes) == len(self._configs) and indexes != self._indexes:
                    self._indexes = indexes
            self._checked_at = time.monotonic()

    def _load_lookup(self, index: int, config: LookupConfig) -> None:
        try:
            fingerprint = open_lookup_source(config, self._dataset).get_fingerprint()
        except InputError as error:
            if is_sql_url(config.source):
                raise
            raise InputError(
                f"{error}, or set FRAUDFLOW_LOOKUPS to the directory that holds the lookup now"
            ) from None
        if index not in self._loaded or self._loaded[index].fingerprint != fingerprint:
            table = read_lookup(config, self._dataset).build_index(
                index, self._schema, self._dataset
            )
            self._loaded = self._loaded | {index: _LoadedLookup(fingerprint, table)}


def _relocate_lookup(config: LookupConfig) -> LookupConfig:
    """Return `config` with its file in the directory FRAUDFLOW_LOOKUPS, if that is set."""
    directory = get_settings().lookup_location
    if not directory or is_sql_url(config.source):
        return config
    path = PurePosixPath(
        config.source.partition("?")[0] if "://" in config.source else config.source
    )
    # A glob keeps its directory, as in customers/*.csv.
    name = f"{path.parent.name}/{path.name}" if "*" in path.name else path.name
    return config.model_copy(update={"source": f"{directory.rstrip('/')}/{name}"})
