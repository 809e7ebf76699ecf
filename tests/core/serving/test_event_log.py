import contextlib
import stat

import pytest

from fraud_core.errors import InputError, TransientError
from fraud_core.serving.event_log import open_existing_log, open_log
from fraud_core.serving.event_log.base import EVENT, LABEL, Answer, Entry


@pytest.fixture(params=["sqlite", "redis"])
def url(request):
    return request.getfixturevalue("redis_server").url if request.param == "redis" else None


@pytest.fixture
def log(url):
    with contextlib.closing(open_log("cards", url)) as log:
        yield log


def create_event(event_id, time=5):
    return Entry(EVENT, event_id, time, -(2**62), b'{"note":"\xc3\xa9"}')


def test_entries_are_ordered_and_an_event_id_is_appended_once(log):
    entries = [create_event("a"), create_event(None, None), create_event(None), create_event("a")]
    entries += [Entry(LABEL, "a", 9, 0, b"1")] * 2
    previous, positions = log.append_entries(entries)
    assert previous == 0 and positions[3] == positions[0]
    del entries[3], positions[3]
    assert positions == sorted(set(positions))
    expected = [entry._replace(position=p) for entry, p in zip(entries, positions, strict=True)]
    assert [entry for batch in log.iterate_batches() for entry in batch] == expected
    assert log.read_entries(positions[0], positions[3], limit=2) == expected[1:3]
    assert log.get_entries([positions[2], 1, positions[0]]) == [expected[2], expected[0]]
    assert (log.find_event("a"), log.find_event("b")) == (expected[0], None)
    assert log.append_entries([create_event("a")]) == (positions[-1], positions[:1])


def test_the_first_answer_is_kept_for_every_reader(log, url):
    [position] = log.append_entries([create_event("a")]).positions
    for body in (b"first", b"second"):
        assert log.save_answers([Answer(position, body, body + b"\0")]) == [b"first"]
        log.save_shadow_answers([Answer(position, b"shadow " + body, b"")])
    log.flush()
    with contextlib.closing(open_existing_log("cards", url)) as other:
        assert other.identity == log.identity
        assert other.find_event("a")[-3:] == (b"first", b"first\0", b"shadow first")


def test_expired_entries_and_their_ids_are_deleted(log):
    positions = log.append_entries([create_event(name) for name in "abc"]).positions
    assert [log.delete_entries(positions[1], limit=1) for _ in range(3)] == [1, 1, 0]
    assert log.get_expired_position() == positions[1]
    assert [log.find_event(name) is None for name in "abc"] == [True, True, False]
    log.delete_entries(positions[2], limit=10)
    assert log.get_last_position() == positions[2]
    assert log.append_entries([create_event("a")]).positions[0] > positions[2]


def test_datasets_do_not_share_events(log, url):
    log.append_entries([create_event("a")])
    with contextlib.closing(open_log("loans", url)) as other:
        assert other.find_event("a") is None


def test_the_file_is_private_and_belongs_to_one_dataset(tmp_path):
    assert open_existing_log("cards") is None
    with contextlib.closing(open_log("cards", f"sqlite:///{tmp_path}/events.db")) as log:
        log.append_entries([create_event("a")])
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    with pytest.raises(InputError, match="dataset 'cards'"):
        open_log("loans", str(tmp_path / "events.db"))


def test_a_wrong_location_is_refused_and_left_unchanged(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,b\n" * 100)
    with pytest.raises(InputError, match="cannot be opened as an event log"):
        open_log("cards", str(path))
    assert path.read_text() == "a,b\n" * 100
    with pytest.raises(InputError, match="redis://HOST"):
        open_log("cards", "kafka://broker")
    with pytest.raises(InputError, match="no event log at"):
        open_existing_log("cards", str(tmp_path / "missing.db"))


def test_errors_of_the_server_hide_its_password(redis_server):
    with pytest.raises(InputError, match="credentials") as refused:
        open_log("cards", redis_server.url.replace("test-password", "wrong-password"))
    redis_server.kill()
    with pytest.raises(TransientError, match="unavailable") as unavailable:
        open_log("cards", redis_server.url)
    assert "-password" not in f"{refused.value} {unavailable.value}"


def test_an_unknown_scheme_is_refused_without_its_password():
    with pytest.raises(InputError, match="no event log") as raised:
        open_log("cards", "valkey://:test-password@127.0.0.1/0")
    assert "test-password" not in str(raised.value)


def test_a_changed_password_is_an_outage(redis_server):
    with contextlib.closing(open_log("cards", redis_server.url)) as log:
        log._client.config_set("requirepass", "another-password")
        log._client.connection_pool.disconnect()
        with pytest.raises(TransientError, match="credentials"):
            log.append_entries([create_event("a")])
