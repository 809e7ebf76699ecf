"""Promotions, rollbacks, pruning, the audit log and the lock of one home."""

import logging
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from fraud_core.errors import ChecksumError, InputError, TransientError
from fraud_core.nightly import steward
from fraud_core.nightly.audit_log import AuditLog, get_state_directory
from fraud_core.nightly.cache_pruning import prune_cache
from fraud_core.nightly.drift import LARGE_DRIFT_PSI
from fraud_core.nightly.schedules import save_schedules
from fraud_core.nightly.status import ModelStatus
from fraud_core.store import Store
from fraud_core.utils.manifest import verify_manifest
from tests.support.stack import wait_until
from tests.support.streams import Feed, generate_payments

pytestmark = pytest.mark.integration


def add_versions(feed, count, outcome="promoted"):
    return [feed.add_version(outcome) for _ in range(count)]


@pytest.mark.parametrize(
    ("outcome", "command"),
    [
        ("promoted", lambda manager: manager.roll_back()),
        ("promoted", lambda manager: manager.set_policy({"threshold": 0.5})),
        ("waiting", lambda manager: manager.promote_version()),
    ],
    ids=["rollback", "set-policy", "promote"],
)
def test_a_command_that_waited_does_not_act_on_a_newer_version(
    feed, outcome, command, caplog, monkeypatch
):
    monkeypatch.setattr(steward, "POLL_INTERVAL_SECONDS", 0.01)
    feed.add_version(outcome)
    caplog.set_level(logging.INFO, "fraud_core")

    def run_command():
        with feed.lock_model() as manager:
            command(manager)

    with ThreadPoolExecutor() as pool, feed.lock_model() as manager:
        future = pool.submit(run_command)
        wait_until(lambda: "Waiting for another retrain" in caplog.text)
        shutil.copytree(*(feed.registry.get_bundle_directory(version).parent for version in "23"))
        manager.append_entry(manager.log.runs[-1].model_copy(update={"version": "3"}))

    with pytest.raises(InputError, match="changed while this command waited"):
        future.result()


def test_a_lock_timeout_is_transient(feed, monkeypatch):
    monkeypatch.setattr(steward, "LOCK_TIMEOUT_SECONDS", 0)
    with feed.lock_model(), pytest.raises(TransientError, match="lock of model 'cards'"):
        feed.run_retraining(24)


def test_a_new_log_prunes_no_earlier_champion(feed):
    add_versions(feed, 4)
    shutil.rmtree(get_state_directory("cards"))

    with feed.lock_model() as manager:
        manager.prune_versions()

    assert feed.registry.list_unaliased_versions() == ["1", "2", "3", "4"]


def test_repeated_rollbacks_go_further_back_and_the_next_runs_do_not_undo_them(feed):
    feed.options["max_champion_age"] = "0d"
    add_versions(feed, 2)

    with feed.lock_model() as manager:
        assert [manager.roll_back().version for _ in range(2)] == ["2", "1"]
        with pytest.raises(InputError, match="no earlier champion"):
            manager.roll_back()

    assert feed.run_retraining(25).outcome == "waiting"
    assert feed.registry.get_alias_version("champion") == "1"
    assert feed.run_retraining(31).promoted


def test_status_lists_each_command_with_its_versions_and_reason(feed):
    feed.add_version("waiting")

    with feed.lock_model() as manager:
        manager.promote_version(reason="Approved by the committee")
        manager.roll_back("Too many declines")

    promotion, rollback = ModelStatus.load("cards").format_lines()[-2:]
    assert "Version 2 was promoted, replacing version 1. Reason: Approved by" in promotion
    assert "from version 2 to version 1. Reason: Too many declines" in rollback


def test_an_interrupted_rollback_is_finished_and_not_repeated(feed, monkeypatch):
    add_versions(feed, 2)
    with monkeypatch.context() as patch, feed.lock_model() as manager:
        patch.setattr(feed.registry, "set_alias", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            manager.roll_back()
    assert feed.registry.get_alias_version("champion") == "3"
    assert "not finished" in ModelStatus.load("cards").problem

    with feed.lock_model() as manager:
        manager.roll_back()

    assert feed.registry.get_alias_version("champion") == "2"


def test_an_alias_moved_in_the_registry_is_adopted_and_gets_a_profile(feed):
    feed.add_version()
    feed.registry.set_alias("champion", "1")
    for profile in get_state_directory("cards").glob("profiles/*/profile.json"):
        profile.unlink()

    record = feed.run_retraining(24)

    assert record.champion == "1" and record.score_drift < LARGE_DRIFT_PSI
    assert [promotion.kind for promotion in feed.log.promotions] == ["night", "night", "adopt"]


def test_a_corrupt_version_is_restored_from_its_backup_or_refused(feed):
    registered = feed.registry.get_bundle_directory("1")
    (registered / "bundle.json").write_text("{}")

    with feed.lock_model() as manager:
        manager.load_version("1")
        verify_manifest(registered)
        for directory in (registered, *get_state_directory("cards").glob("spares/*/model")):
            (directory / "bundle.json").write_text("{}")
        with pytest.raises(ChecksumError, match="no intact backup"):
            manager.load_version("1")


def test_pruning_retains_champions_and_entries_in_use(feed, home):
    add_versions(feed, 6, "waiting")
    directories = sorted(home.glob("cache/store/*/*/"))
    for directory in directories:
        os.utime(directory, (time.time() - 30 * 86_400,) * 2)
    in_use = Store().find(f"trained/{directories[-1].name}").fetch()
    log_content = feed.log.file.read_bytes()

    with feed.lock_model() as manager:
        manager.prune_versions()
    prune_cache(Store())

    assert feed.registry.list_unaliased_versions() == ["4", "5", "6"]
    assert list(map(feed.registry.get_alias_version, ("champion", "challenger"))) == ["1", "7"]
    assert len(directories) > 1 and [d for d in directories if d.exists()] == [in_use]
    assert feed.log.file.read_bytes() == log_content


def test_the_log_survives_a_truncated_line_and_refuses_a_newer_format(feed):
    content = feed.log.file.read_bytes()
    feed.log.file.write_bytes(content + b'{"format":1,"kind":"ni')

    feed.add_version()

    assert len(feed.log.runs) == 2 and feed.log.file.read_bytes().startswith(content)
    feed.log.file.write_bytes(content + b'{"format":3}\n')
    with pytest.raises(InputError, match="upgrade fraudflow"):
        AuditLog(get_state_directory("cards"))


def test_status_reports_a_missed_run_even_the_first(tmp_path):
    in_two_days = datetime.now(UTC) + timedelta(2)
    save_schedules([Feed(tmp_path, generate_payments(1)).dataset], set())
    assert ModelStatus.load("cards").problem is None
    assert "was missed" in ModelStatus.load("cards", in_two_days).problem

    save_schedules([], set())

    assert ModelStatus.load("cards", in_two_days).problem is None
