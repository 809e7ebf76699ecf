"""The event log: an embedded SQLite file, or a stream on a Redis or Valkey server."""

from pathlib import Path

from fraud_core.errors import InputError
from fraud_core.serving.event_log.base import EventLog
from fraud_core.serving.event_log.sqlite import SqliteLog
from fraud_core.settings import get_settings
from fraud_core.utils.redaction import redact_url

_REDIS_SCHEMES = ("redis://", "rediss://", "unix://")
_SQLITE_SCHEME = "sqlite:///"


def get_serving_directory(dataset_name: str) -> Path:
    return get_settings().home / "serving" / dataset_name


def open_log(dataset_name: str, url: str | None = None) -> EventLog:
    """Open or create a dataset's log: at `url`, else at FRAUDFLOW_EVENT_LOG, else in the home."""
    url = url or get_settings().event_log_url
    if url and url.startswith(_REDIS_SCHEMES):
        from fraud_core.serving.event_log.redis import RedisLog

        return RedisLog(url, dataset_name)
    return SqliteLog(_get_path(dataset_name, url), dataset_name)


def open_existing_log(dataset_name: str, url: str | None = None) -> EventLog | None:
    """Like `open_log`, but return None in place of creating the home's file."""
    url = url or get_settings().event_log_url
    if not (url or "").startswith(_REDIS_SCHEMES) and not _get_path(dataset_name, url).is_file():
        if url:
            raise InputError(f"There is no event log at {url}: name the one that the service uses")
        return None
    return open_log(dataset_name, url)


def _get_path(dataset_name: str, url: str | None) -> Path:
    if not url:
        return get_serving_directory(dataset_name) / "events.sqlite"
    if "://" in (path := url.removeprefix(_SQLITE_SCHEME)):
        raise InputError(
            f"{redact_url(url)} is no event log: give a file path, sqlite:///PATH, redis://HOST or "
            "rediss://HOST"
        )
    return Path(path).expanduser()
