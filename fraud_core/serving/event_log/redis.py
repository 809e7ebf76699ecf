"""The event log that replicas share: a stream on a Redis or Valkey server."""

import contextlib
import logging
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from fraud_core.errors import InputError, TransientError
from fraud_core.serving.event_log.base import EVENT, Answer, AppendResult, Entry, EventLog
from fraud_core.utils.redaction import redact_url

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 2
# An entry's stream ID is POSITION-0. Lua's numbers hold a position exactly, but print it rounded.
_APPEND_SCRIPT = f"""
local stream, event_ids, metadata = KEYS[1], KEYS[2], KEYS[3]
local previous = redis.call('HGET', metadata, 'last') or '0'
local clock = redis.call('TIME')
local next_position = math.max(previous + 1, clock[1] * 1000000 + clock[2])
local result = {{previous}}
for i = 1, #ARGV, 5 do
  local is_identified = ARGV[i] == '{EVENT}' and ARGV[i + 1] ~= ''
  local position = is_identified and redis.call('HGET', event_ids, ARGV[i + 1])
  if not position then
    position = string.format('%.0f', next_position)
    next_position = next_position + 1
    redis.call('XADD', stream, position .. '-0', 'kind', ARGV[i], 'event_id', ARGV[i + 1],
      'time', ARGV[i + 2], 'history_end', ARGV[i + 3], 'payload', ARGV[i + 4])
    redis.call('HSET', metadata, 'last', position)
    if is_identified then redis.call('HSET', event_ids, ARGV[i + 1], position) end
  end
  table.insert(result, position)
end
return result
"""
_SAVE_ANSWERS_SCRIPT = """
local result = {}
for i = 1, #ARGV, 3 do
  if redis.call('HSETNX', KEYS[1], ARGV[i], ARGV[i + 1]) == 1 then
    redis.call('HSET', KEYS[2], ARGV[i], ARGV[i + 2])
  end
  table.insert(result, redis.call('HGET', KEYS[1], ARGV[i]))
end
return result
"""


class RedisLog(EventLog):
    """Stream entries are immutable, so answers are kept in hashes, by position."""

    def __init__(self, url: str, dataset_name: str) -> None:
        self._shown_url = redact_url(url)
        try:
            client = redis.Redis.from_url(
                url,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),  # An append that is sent twice could count twice.
                protocol=2,
            )
        except ValueError:
            raise InputError(f"{self._shown_url} is no valid Redis URL") from None
        self._client: Any = client
        prefix = f"fraudflow:{{{dataset_name}}}"
        self._stream, self._event_ids = f"{prefix}:entries", f"{prefix}:event_ids"
        self._metadata = f"{prefix}:metadata"
        self._hashes = [f"{prefix}:{name}" for name in ("answers", "features", "shadow_answers")]
        self._append = self._client.register_script(_APPEND_SCRIPT)
        self._save_answers = self._client.register_script(_SAVE_ANSWERS_SCRIPT)
        with self._translate_errors(authentication_error=InputError):
            client.hsetnx(self._metadata, "identity", uuid.uuid4().hex)
            identity: Any = client.hget(self._metadata, "identity")
            self.identity = identity.decode()
            with contextlib.suppress(redis.ResponseError):  # A managed server may forbid INFO.
                if self._client.info("persistence").get("aof_enabled") == 0:
                    logger.warning(
                        "%s loses recent events when it restarts: set `appendonly yes` there",
                        self._shown_url,
                    )

    def append_entries(self, entries: Sequence[Entry]) -> AppendResult:
        values = ["" if value is None else value for entry in entries for value in entry[:5]]
        with self._translate_errors():
            keys = [self._stream, self._event_ids, self._metadata]
            previous, *positions = map(int, self._append(keys, values))
        return AppendResult(previous, positions)

    def read_entries(self, after: int, until: int, limit: int) -> list[Entry]:
        with self._translate_errors():
            return self._create_entries(self._client.xrange(self._stream, after + 1, until, limit))

    def get_entries(self, positions: Sequence[int]) -> list[Entry]:
        with self._translate_errors(), self._client.pipeline(transaction=False) as pipeline:
            for position in map(int, positions):
                pipeline.xrange(self._stream, position, position)
            return self._create_entries([item for found in pipeline.execute() for item in found])

    def find_event(self, event_id: str) -> Entry | None:
        with self._translate_errors():
            position = self._client.hget(self._event_ids, event_id)
        return next(iter(self.get_entries([int(position)])), None) if position else None

    def save_answers(self, answers: Sequence[Answer]) -> list[bytes]:
        values = [value for answer in answers for value in answer]
        with self._translate_errors():
            return self._save_answers(self._hashes[:2], values)

    def save_shadow_answers(self, answers: Sequence[Answer]) -> None:
        with self._translate_errors(), self._client.pipeline(transaction=False) as pipeline:
            for answer in answers:
                pipeline.hsetnx(self._hashes[2], answer.position, answer.body)
            pipeline.execute()

    def get_last_position(self) -> int:
        return self._get_position("last")

    def get_expired_position(self) -> int:
        return self._get_position("expired")

    def delete_entries(self, until: int, limit: int) -> int:
        if not (entries := self.read_entries(0, until, limit)):
            return 0
        event_ids = [e.event_id for e in entries if e.kind == EVENT and e.event_id is not None]
        with self._translate_errors(), self._client.pipeline() as pipeline:
            pipeline.xtrim(self._stream, minid=entries[-1].position + 1, approximate=False)
            pipeline.hset(self._metadata, "expired", entries[-1].position)
            for name in self._hashes:
                pipeline.hdel(name, *(entry.position for entry in entries))
            if event_ids:
                pipeline.hdel(self._event_ids, *event_ids)
            pipeline.execute()
        return len(entries)

    def flush(self) -> None:
        """The server's `appendfsync` setting decides."""

    def close(self) -> None:
        self._client.close()

    def _get_position(self, name: str) -> int:
        with self._translate_errors():
            return int(self._client.hget(self._metadata, name) or 0)

    def _create_entries(self, items: list[tuple[bytes, dict[bytes, bytes]]]) -> list[Entry]:
        if not items:
            return []
        positions = [int(stream_id.partition(b"-")[0]) for stream_id, _ in items]
        with self._client.pipeline(transaction=False) as pipeline:
            for name in self._hashes:
                pipeline.hmget(name, positions)
            columns = pipeline.execute()
        return [
            Entry(
                int(fields[b"kind"]),
                fields[b"event_id"].decode() or None,
                int(fields[b"time"]) if fields[b"time"] else None,
                int(fields[b"history_end"]),
                fields[b"payload"],
                *stored,
            )
            for (_, fields), *stored in zip(items, positions, *columns, strict=True)
        ]

    @contextlib.contextmanager
    def _translate_errors(
        self, authentication_error: type[Exception] = TransientError
    ) -> Iterator[None]:
        """After the start, a changed password is an outage, and no fault of the request."""
        try:
            yield
        except redis.AuthenticationError:
            message = f"The event log {self._shown_url} refuses the credentials"
            raise authentication_error(message) from None
        except redis.RedisError as error:
            # The server's message may quote the command, and so the event.
            cause = type(error).__name__
            raise TransientError(
                f"The event log {self._shown_url} is unavailable ({cause})"
            ) from None
