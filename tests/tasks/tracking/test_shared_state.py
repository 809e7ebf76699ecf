"""Workers with separate homes that share one MLflow database. Each test gets an empty one."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow import MlflowClient, MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

from benchmarks.bad_days import inject_fault
from fraud_core.errors import ChecksumError, InputError, TransientError
from fraud_core.nightly import replication, steward
from fraud_core.nightly.audit_log import IssueAcceptance, get_state_directory
from fraud_core.score import Scorer
from fraud_core.score.quarantine import QuarantinedDates
from tasks.tracking import lease
from tasks.tracking.lease import Lease
from tasks.tracking.locations import get_database_file, to_sqlite_url
from tasks.tracking.model_download import fetch_model
from tasks.tracking.registry import MlflowRegistry, refresh_model_state
from tasks.tracking.runs import ensure_experiment, get_mlflow_client
from tasks.tracking.shared_state import list_shared_model_names
from tests.support.streams import Feed, generate_payments, get_date

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def empty_database():
    get_mlflow_client()
    return get_database_file()


@pytest.fixture
def use_home(empty_database, tmp_path, monkeypatch):
    """Return a function that switches to a worker's home, and returns that worker's feed."""
    database = shutil.copyfile(empty_database, tmp_path / "mlflow.db")
    monkeypatch.setenv("FRAUDFLOW_MLFLOW_DATABASE", to_sqlite_url(database))
    monkeypatch.setenv("FRAUDFLOW_ARTIFACTS", str(tmp_path / "artifacts"))
    monkeypatch.setattr(steward, "POLL_INTERVAL_SECONDS", 0.02)
    feed = Feed(tmp_path, generate_payments(30))

    def switch_home(worker):
        monkeypatch.setenv("FRAUDFLOW_HOME", str(tmp_path / worker))
        get_state_directory("cards").mkdir(parents=True, exist_ok=True)
        feed.registry = MlflowRegistry("cards")
        return feed

    return switch_home


def append_entries(feed, *reasons):
    with feed.lock_model() as manager:
        for reason in reasons:
            manager.append_entry(IssueAcceptance(issues=[], reason=reason))


def list_reasons(feed):
    return [entry.reason for entry in feed.log.entries]


def test_workers_continue_one_log_and_a_scorer_gets_the_quarantined_dates(use_home):
    feed = use_home("first")
    assert feed.run_retraining(24).promoted
    feed.rows = inject_fault(feed.rows, feed.dataset, "amounts in cents", get_date(25))

    # The drift needs the profile that the first worker saved.
    record = use_home("second").run_retraining(26)
    assert (record.champion, record.outcome) == ("1", "bad") and record.score_drift is not None

    use_home("scorer")
    refresh_model_state("cards")
    assert QuarantinedDates.load_for_dataset(feed.dataset).days == [get_date(25)]
    assert list_shared_model_names() == ["cards"]

    with use_home("first").lock_model() as manager:
        manager.accept_issues()
        manager.set_policy({"threshold": 0.5})
    use_home("scorer")
    refresh_model_state("cards")
    assert QuarantinedDates.load("cards").days == [] and feed.log.champions == ["1", "2"]
    with fetch_model("models:/cards@champion") as (directory, _):
        assert Scorer.load(directory).bundle.policy.threshold == 0.5


def test_the_logs_and_profiles_of_format_1_homes_are_merged(use_home):
    # Without shared state, a registry writes a home as the earlier release did.
    feed = use_home("first")
    feed.registry.shared_state = None
    feed.run_retraining(24)
    use_home("second").log.append_entry(IssueAcceptance(issues=[], reason="second"))
    second_lines = feed.log.content.splitlines()
    use_home("first").log.append_entry(IssueAcceptance(issues=[], reason="first"))
    *run_lines, last_line = feed.log.content.splitlines()
    with feed.lock_model() as manager:
        profile = manager.profiles.read("1")

    for worker in ("second", "first", "new"):
        with use_home(worker).lock_model() as manager:
            assert manager.log.content.splitlines() == [*run_lines, *second_lines, last_line]
            assert profile and manager.profiles.read("1") == profile


def test_a_log_of_another_registry_is_not_shared(use_home, tmp_path):
    use_home("first")
    Feed(tmp_path, generate_payments(24)).run_retraining(24)

    with pytest.raises(InputError, match="log of other versions"):
        append_entries(use_home("first"), "never logged")
    assert list_shared_model_names() == []


def test_a_new_home_downloads_few_revisions_and_detects_a_corrupt_one(
    use_home, tmp_path, monkeypatch
):
    monkeypatch.setattr(replication, "FULL_REVISION_INTERVAL", 3)
    append_entries(use_home("first"), *"abcde")
    files = sorted(tmp_path.glob("artifacts/**/log/*"), key=lambda file: file.stat().st_mtime_ns)
    for file in files[:3]:
        file.unlink()

    append_entries(feed := use_home("second"))
    assert list_reasons(feed) == list("abcde")
    files[-1].write_bytes(b"")
    with pytest.raises(ChecksumError, match="missing or corrupt"):
        append_entries(use_home("third"))


def test_a_lock_expires_without_heartbeats_and_its_holder_can_write_no_more(use_home, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)
    with use_home("paused").lock_model() as paused:
        append_entries(feed := use_home("live"), "live")

        with pytest.raises(TransientError, match="lost the model's lock"):
            paused.append_entry(IssueAcceptance(issues=[], reason="paused"))
        with pytest.raises(TransientError, match="lost the model's lock"):
            paused.registry.set_alias("champion", None)
        monkeypatch.setattr(Lease, "require_held", lambda self: None)  # It expired after the check.
        with pytest.raises(TransientError, match="Another worker wrote"):
            paused.append_entry(IssueAcceptance(issues=[], reason="paused"))

    append_entries(use_home("paused"))
    assert list_reasons(feed) == ["live"]


def test_a_live_lock_does_not_expire_and_a_dead_one_of_the_same_home_is_free(use_home, monkeypatch):
    monkeypatch.setattr(steward, "LOCK_TIMEOUT_SECONDS", 0)
    state = use_home("first").registry.shared_state
    assert state.try_lock()  # As a process does that is then killed, and loses only its file lock.

    with pytest.raises(TransientError, match="Timed out"):
        append_entries(use_home("second"))
    append_entries(use_home("first"), "after the crash")
    state.release_lock()


def test_a_heartbeat_postpones_the_expiry(use_home, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    client, experiment = get_mlflow_client(), ensure_experiment("lock")
    holder, waiter = (Lease(client, experiment, tmp_path / name) for name in "ab")
    assert holder.try_acquire() and not waiter.try_acquire()
    tags = client.get_experiment(experiment).tags
    while client.get_experiment(experiment).tags == tags:
        time.sleep(0.01)
    now = time.monotonic()
    monkeypatch.setattr(lease, "monotonic", lambda: now + 2 * lease.EXPIRY_SECONDS)

    assert not waiter.try_acquire()
    holder.release()
    assert waiter.try_acquire()
    waiter.release()


def test_a_withdrawn_claim_does_not_age_its_workers_later_lock(use_home, tmp_path, monkeypatch):
    client, experiment = get_mlflow_client(), ensure_experiment("lock")
    first, second, waiter = (Lease(client, experiment, tmp_path / name) for name in "abc")
    assert second.try_acquire() and not waiter.try_acquire()
    second.release()  # As after a collision, it tries again with the same token.
    assert first.try_acquire() and not waiter.try_acquire()
    now = time.monotonic()
    monkeypatch.setattr(lease, "monotonic", lambda: now + 2 * lease.EXPIRY_SECONDS)
    first.release()

    assert second.try_acquire() and not waiter.try_acquire()
    second.release()


def test_a_user_who_may_not_delete_tags_releases_the_lock(use_home, monkeypatch):
    def deny_request(*arguments):
        raise MlflowException("Permission denied", PERMISSION_DENIED)

    monkeypatch.setattr(MlflowClient, "delete_experiment_tag", deny_request)
    monkeypatch.setattr(steward, "LOCK_TIMEOUT_SECONDS", 0)

    for worker in ("first", "second"):
        append_entries(feed := use_home(worker), worker)

    assert list_reasons(feed) == ["first", "second"]


def test_racing_workers_never_hold_the_lock_together(use_home, tmp_path):
    client, experiment = get_mlflow_client(), ensure_experiment("lock")
    for _ in range(10):
        leases = [Lease(client, experiment, tmp_path / str(index)) for index in range(4)]
        with ThreadPoolExecutor(4) as pool:
            holder_count = sum(pool.map(Lease.try_acquire, leases))
        assert holder_count <= 1
        for each in leases:
            each.release()
    assert not any("lock" in key for key in client.get_experiment(experiment).tags)
