"""The flows' parameters and the cron expressions, with no server."""

import asyncio
from datetime import UTC, date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prefect.server.schemas.schedules import CronSchedule

from deployments.schedules import _require_same_table
from flows.benchmark import benchmark
from flows.retrain import retrain
from fraud_core.data.describe import load_dataset
from fraud_core.errors import InputError
from fraud_core.nightly.cron import get_due_times
from tasks.datasets import load_retraining_dataset
from tests.support.streams import generate_payments, write_dataset

ROWS = generate_payments(1)


def test_a_dataset_file_cannot_pin_as_of_and_the_parameter_always_applies(tmp_path):
    file = str(write_dataset(tmp_path, ROWS, as_of="2025-03-10"))
    pinned = load_dataset(file)

    assert load_retraining_dataset(file, None).as_of is None
    assert load_retraining_dataset(pinned, None) == pinned
    for data in (file, pinned):
        assert load_retraining_dataset(data, "2025-03-20").as_of == date(2025, 3, 20)
        with pytest.raises(InputError, match="as_of"):
            load_retraining_dataset(data, "yesterday")


@pytest.mark.parametrize("out", ["results", "./results", "~/results", "s3://bucket/results"])
def test_a_relative_out_fails_before_any_work(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    for state in (retrain.fn(out=out), benchmark.fn(["ato-small"], out=out)):
        assert state.is_failed() and "`out` is a relative path" in state.message
    assert list(tmp_path.iterdir()) == []


def test_a_schedule_passes_to_another_source_only_once_its_own_is_gone(tmp_path):
    eu, us = (load_dataset(write_dataset(tmp_path / name, ROWS)) for name in ("eu", "us"))

    with pytest.raises(InputError, match="its own `name`"):
        _require_same_table(eu, "eu/cards.toml", us)
    (tmp_path / "eu" / "rows.parquet").unlink()
    assert _require_same_table(eu, "eu/cards.toml", us) is None


def test_a_schedule_does_not_pass_to_another_query_of_the_same_database():
    eu, us = (load_dataset("sqlite:///bank.db", query=f"select * from {t}") for t in ("eu", "us"))

    with pytest.raises(InputError, match="another `query`"):
        _require_same_table(eu, "eu/cards.toml", us)


@pytest.mark.parametrize(
    "schedule",
    ["0 0 2 * * *", "0 30 2 * * *", "0 2 */2 * 1", "0 2 1 * */2", "0 2-2 * * *", "0 2 * * 5L"],
)
def test_a_schedule_that_prefect_reads_differently_is_refused(schedule):
    with pytest.raises(InputError, match="differently"):
        get_due_times(schedule, "UTC", datetime.now(UTC))


@settings(max_examples=150)
@given(
    fields=st.tuples(
        st.sampled_from(["0", "30", "*/20", "5/15", "0-10/5"]),
        st.sampled_from(["2", "1,2,3", "*", "*/6", "22-23"]),
        st.sampled_from(["*", "1", "1,15", "L", "1-7"]),
        st.sampled_from(["*", "*/3", "jan-nov"]),
        st.sampled_from(["*", "0", "7", "mon-fri", "5-7", "sat,sun"]),
    ),
    time_zone=st.sampled_from(["UTC", "Europe/Paris"]),
    after=st.sampled_from(["2026-03-28T23:59:07Z", "2026-10-24T23:59:07Z", "2026-06-09T07:00:07Z"]),
)
def test_an_accepted_schedule_is_due_when_prefect_runs_it(fields, time_zone, after):
    schedule, start = " ".join(fields), datetime.fromisoformat(after)

    expected = asyncio.run(CronSchedule(cron=schedule, timezone=time_zone).get_dates(2, start))

    due_times = get_due_times(schedule, time_zone, start)
    assert [due.timestamp() for due in due_times] == sorted(due.timestamp() for due in expected)
