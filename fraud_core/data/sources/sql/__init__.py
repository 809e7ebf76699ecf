"""The result of a SQL query as a `Source`, streamed in batches on a read-only connection."""

import contextlib
import contextvars
import hashlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.locations import parse_sql_url
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.data.sources.base import SourceKind
from fraud_core.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy import URL

_NO_BOUND_US = 253_370_764_800 * 10**6  # 9999-01-01, the value of :as_of if `as_of` is unset.
# A slow query is repeated for its fingerprint only after this many times its duration.
_SLOW_QUERY_SECONDS, _IDLE_FACTOR = 1.0, 20

_QueryKey = tuple[str, str, object]


@dataclass(frozen=True)
class _SpooledResult:
    digest: str
    paths: list[Path]


@dataclass(frozen=True)
class _Spool:
    stack: contextlib.ExitStack  # Deletes the files.
    results: dict[_QueryKey, _SpooledResult]


_spool: contextvars.ContextVar[_Spool | None] = contextvars.ContextVar("spool", default=None)
_slow_fingerprints: dict[_QueryKey, tuple[str, float]] = {}  # With their monotonic expiry times.


@contextlib.contextmanager
def reuse_query_results() -> Iterator[None]:
    """Run each query at most once in this block, so that its digest and its rows agree."""
    if _spool.get() is not None:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_spool.reset, _spool.set(_Spool(stack, {})))
        yield


@dataclass
class SqlSource:
    location: str
    query: str
    dataset: DatasetConfig
    kind = SourceKind.SQL

    def __repr__(self) -> str:
        return "SqlSource()"  # `location` may hold a password.

    def fetch(self) -> None:
        self._get_spooled_result()

    def get_fingerprint(self) -> str:
        """A server has no metadata on a query's result, so the query is run."""
        url = self._parse_url()
        if url.get_backend_name() == "sqlite":
            paths = (Path(f"{url.database}{suffix}") for suffix in ("", "-wal"))
            stats = [path.stat() for path in paths if path.exists()]
            return f"{self.query} {[(s.st_size, s.st_mtime_ns) for s in stats if s.st_size]}"
        fingerprint, expiry = _slow_fingerprints.get(self._key, ("", 0.0))
        if (started := time.monotonic()) >= expiry:
            fingerprint = self.compute_digest()
            if (seconds := time.monotonic() - started) > _SLOW_QUERY_SECONDS:
                _slow_fingerprints[self._key] = fingerprint, started + _IDLE_FACTOR * seconds
        return fingerprint

    def compute_digest(self) -> str:
        result = self._get_spooled_result() or _consume_batches(self._stream_batches(), None)
        return result.digest

    def read_chunks(self, chunk_size: int | None = None) -> Iterator[tuple[int, pl.DataFrame]]:
        if result := self._get_spooled_result():
            return ((0, pl.read_ipc(path.read_bytes())) for path in result.paths)
        return ((0, batch) for batch in self._stream_batches())

    @property
    def _key(self) -> _QueryKey:
        return self.location, self.query, self.dataset.as_of

    def _get_spooled_result(self) -> _SpooledResult | None:
        if (spool := _spool.get()) is None:
            return None
        if self._key not in spool.results:
            directory = spool.stack.enter_context(tempfile.TemporaryDirectory(prefix="fraudflow-"))
            spool.results[self._key] = _consume_batches(self._stream_batches(), Path(directory))
        return spool.results[self._key]

    def _parse_url(self) -> "URL":
        try:
            return parse_sql_url(self.location)
        except ValueError as error:
            raise InputError(error) from None

    def _stream_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the result in batches. An empty result gives one batch, with its columns."""
        url, query = self._parse_url(), self.query.strip().removesuffix(";")
        # The readers are imported here, because Arrow and SQLAlchemy are slow to import.
        if url.get_backend_name() in ("postgres", "postgresql"):
            from fraud_core.data.sources.sql.postgresql import stream_postgresql

            batches = stream_postgresql(url, query, self._get_bound(), self.dataset.time_zone)
        else:
            from fraud_core.data.sources.sql.generic import stream_generic

            batches = stream_generic(url, query, self._get_bound())
        header = next(batches)
        yield next(batches, header)
        yield from batches

    def _get_bound(self) -> datetime | float:
        """Return the value of :as_of: a time in `time_zone`, or a number in `time_unit`."""
        dataset = self.dataset
        bound = _NO_BOUND_US if dataset.as_of is None else to_epoch_us(dataset.as_of, dataset)
        if dataset.time_unit:
            return bound / MICROSECONDS[dataset.time_unit]
        utc_time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=bound)
        return utc_time.astimezone(ZoneInfo(dataset.time_zone))


def _consume_batches(batches: Iterator[pl.DataFrame], directory: Path | None) -> _SpooledResult:
    """Hash the batches, and write them to `directory` if there is one."""
    digest, paths = hashlib.sha256(), []
    for index, batch in enumerate(batches):
        digest.update(str(batch.schema).encode() + batch.hash_rows().to_numpy().tobytes())
        if directory:
            paths.append(directory / f"{index}.arrow")
            batch.write_ipc(paths[-1], compression="lz4")
    return _SpooledResult(digest.hexdigest(), paths)
