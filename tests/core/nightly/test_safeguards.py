"""Runs that must not change the live champion, its log or its quarantined dates."""

import contextlib
import sqlite3
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest

from benchmarks.bad_days import inject_fault
from fraud_core.data.column_format import ColumnFormat
from fraud_core.data.column_types import ColumnType
from fraud_core.nightly.audit_log import AuditLog, RetrainRecord, get_state_directory
from fraud_core.nightly.continuity import should_compare_tables
from fraud_core.nightly.input_changes import InputChanges
from fraud_core.nightly.schedules import save_schedules
from fraud_core.nightly.status import ModelStatus
from fraud_core.score import Scorer
from fraud_core.score.quarantine import QuarantinedDates
from tests.support.streams import START, Feed, SavedFeed, generate_payments, get_date, get_run_time

pytestmark = pytest.mark.integration

ROWS = generate_payments(32)


@pytest.fixture(scope="module")
def saved_state(tmp_path_factory):
    def set_up(feed):
        assert feed.run_retraining(24).promoted
        feed.rows = inject_fault(ROWS, feed.dataset, "flipped labels", get_date(23))
        assert feed.run_retraining(26).outcome == "bad"

    return SavedFeed(tmp_path_factory.mktemp("live"), ROWS, set_up)


@pytest.fixture
def live(saved_state, tmp_path, home):
    """A champion and one quarantined date."""
    return saved_state.restore(home, tmp_path, max_champion_age="0d")


def get_state(feed):
    status = ModelStatus.load("cards").format_lines()
    return (
        feed.log.file.read_bytes(),
        feed.registry.get_alias_version("champion"),
        QuarantinedDates.load("cards"),
        status,
    )


@pytest.mark.parametrize(
    ("run_day", "outcome", "cause"),
    [
        (25, "kept", "before the latest run's"),
        ((date.today() - START).days + 400, "failed", "is in the future"),
    ],
)
def test_a_backdated_or_future_run_changes_nothing(live, run_day, outcome, cause):
    before = get_state(live)

    record = live.run_retraining(run_day)

    assert record.outcome == outcome and cause in record.reason
    assert get_state(live) == before and QuarantinedDates.load("cards").days == [get_date(23)]
    assert live.run_retraining(27).gate is not None


@pytest.mark.parametrize(
    "rows",
    [
        generate_payments(32, seed=1),
        ROWS.with_columns(card="us" + pl.col("card")),
        ROWS.with_columns(pl.col("time") - timedelta(365)),
        ROWS.drop("fraud"),
    ],
    ids=["other rows", "other accounts", "other dates", "other columns"],
)
def test_another_table_with_the_same_name_changes_nothing(live, tmp_path, rows):
    before = get_state(live)
    live.directory, live.rows = tmp_path / "us", rows

    record = live.run_retraining(27)

    assert record.outcome == "failed"
    assert "its own `name`" in record.reason or "no column 'fraud'" in record.reason
    assert get_state(live) == before
    assert QuarantinedDates.load_for_dataset(live.dataset).days == []


def test_another_query_on_the_same_database_changes_nothing(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "payments.db")) as connection:
        for seed, table in enumerate(("eu", "us")):
            generate_payments(25, seed=seed).to_pandas().to_sql(table, connection, index=False)
    source = f"sqlite:///{tmp_path}/payments.db"
    feed = Feed(tmp_path, ROWS.clear(), source=source, query="select * from eu", entities=None)
    assert feed.run_retraining(24).promoted
    before, feed.options["query"] = get_state(feed), "select * from us"

    assert "its own `name`" in feed.run_retraining(25).reason and get_state(feed) == before


def test_a_moved_source_continues_the_log(live, tmp_path):
    previous = live.dataset
    live.directory = tmp_path / "moved"
    live.rows = live.rows.filter(pl.col("time").dt.date() >= get_date(3))

    assert live.run_retraining(27).gate is not None
    assert (
        QuarantinedDates.load_for_dataset(live.dataset).days
        == QuarantinedDates.load_for_dataset(previous).days
        == [get_date(23)]
    )


def test_a_source_with_other_rows_is_accepted_once(live, tmp_path):
    live.directory, live.rows = tmp_path / "new", ROWS.with_columns(card="x" + pl.col("card"))

    assert live.run_retraining(27, accept_source=True).gate is not None
    assert live.run_retraining(28).gate is not None


def test_a_tie_replaces_a_champion_whose_source_is_gone(feed, tmp_path):
    Path(feed.dataset.source).unlink()
    feed.directory = tmp_path / "moved"

    assert feed.run_retraining(24).promoted
    assert Scorer.load(feed.registry.get_bundle_directory("2")).score(feed.rows.tail(5)).height == 5


def test_a_challenger_with_a_new_input_waits_for_promote(live, tmp_path):
    live.directory = tmp_path / "wider"
    signal = pl.col("risk") + pl.col("amount").log()
    live.rows, live.options["ignore"] = live.rows.with_columns(signal=signal), ["channel"]

    record = live.run_retraining(30)

    assert record.outcome == "waiting" and live.registry.get_alias_version("champion") == "1"
    assert record.inputs == InputChanges(added=["signal"], dropped=["channel"])
    assert "Added inputs: 'signal'. Dropped inputs: 'channel'." in record.reason
    with live.lock_model() as manager:
        assert manager.promote_version().version == record.version


@pytest.mark.parametrize(
    ("changes", "is_breaking"),
    [
        (InputChanges(dropped=["a"]), False),
        (InputChanges(changed={"a": (ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY)}), False),
        (InputChanges(changed={"a": (ColumnType.CATEGORY, ColumnType.NUMBER)}), True),
        (InputChanges(added=["a"]), True),
    ],
)
def test_only_inputs_that_could_refuse_a_request_are_breaking(changes, is_breaking):
    assert changes.is_breaking == is_breaking
    assert len(changes.describe_changes()) == 1


def test_a_changed_input_type_is_listed(live, tmp_path):
    live.directory = tmp_path / "retyped"
    codes = pl.col("channel").replace_strict({"shop": 0.5, "web": 1.5, "phone": 2.5})
    live.rows = live.rows.with_columns(codes)

    record = live.run_retraining(30, accept_source=True)

    assert record.inputs == InputChanges(
        changed={"channel": (ColumnType.CATEGORY, ColumnType.NUMBER)}
    )
    assert not record.promoted


def test_another_date_order_is_a_breaking_change(live):
    model = Scorer.load(live.registry.get_bundle_directory("1")).bundle
    day_first, month_first = (
        replace(
            model, schema=model.schema.replace_formats({"time": ColumnFormat(date_order=order)})
        )
        for order in ("dmy", "mdy")
    )

    changes = InputChanges.from_models(day_first, month_first)

    assert changes == InputChanges(reformatted=["time"]) and changes.is_breaking
    assert InputChanges.from_models(model, day_first) == InputChanges()


def append_run(run_day, **fields):
    get_state_directory("cards").mkdir(parents=True, exist_ok=True)
    defaults = {"name": "cards", "schedule": "0 2 * * *", "time_zone": "UTC", "champion": None}
    times = {"as_of": get_run_time(run_day).replace(tzinfo=UTC), "day": get_date(run_day)}
    run = RetrainRecord(
        **defaults | times | {"outcome": "kept", "reason": "Too few frauds."} | fields
    )
    AuditLog(get_state_directory("cards")).append_entry(run)


@pytest.mark.parametrize(
    ("max_champion_age", "elapsed_days", "has_problem"),
    [("30d", 30, False), ("30d", 31, True), ("5d", 6, True), ("0d", 2, False)],
)
@pytest.mark.parametrize("is_pinned", [False, True])
def test_status_fails_when_no_run_is_evaluated_for_too_long(
    max_champion_age, elapsed_days, has_problem, is_pinned
):
    now = datetime.now(UTC)
    append_run(0, created_at=now - timedelta(elapsed_days if is_pinned else 0))
    append_run(0 if is_pinned else elapsed_days, created_at=now, max_champion_age=max_champion_age)

    problem = ModelStatus.load("cards", now).problem

    assert bool(problem) == has_problem
    assert not problem or f"evaluated for {elapsed_days} days" in problem


def test_a_redacted_url_is_compared_by_content_until_it_is_accepted():
    url = "https://example.invalid/payments.csv?-withheld-"
    append_run(0, source=url, champion="1")
    log = AuditLog(get_state_directory("cards"))
    run = log.runs[-1]

    assert should_compare_tables(run, url, log)
    log.append_entry(run.model_copy(update={"accept_source": True}))
    assert not should_compare_tables(run, url, log)
    assert should_compare_tables(run.model_copy(update={"champion": "2"}), url, log)


def test_an_evaluated_run_restarts_the_timeout(live):
    live.run_retraining(27)
    append_run(56)
    assert ModelStatus.load("cards").problem is None
    append_run(58)
    assert "evaluated for 31 days" in ModelStatus.load("cards").problem


def test_a_run_with_an_old_as_of_does_not_make_up_for_a_missed_one(tmp_path):
    save_schedules([Feed(tmp_path, ROWS).dataset], set())
    later = datetime.now(UTC) + timedelta(2)
    append_run(0, created_at=later)

    assert "was missed" in ModelStatus.load("cards", later).problem


def test_status_reports_a_logged_schedule_that_is_no_longer_accepted():
    append_run(0, schedule="0 0 2 * * *")

    assert "five fields" in ModelStatus.load("cards").problem
