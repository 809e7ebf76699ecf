"""Retraining runs through the library."""

import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from benchmarks.bad_days import LABEL_CORRUPTIONS, ROW_CORRUPTIONS, inject_fault
from fraud_core.data.column_types import LABEL, TIME
from fraud_core.errors import InputError
from fraud_core.nightly import snapshot
from fraud_core.nightly.daily_statistics import DAY
from fraud_core.nightly.drift import LARGE_DRIFT_PSI
from fraud_core.nightly.night import run_night
from fraud_core.nightly.status import ModelStatus
from fraud_core.prepare import Prepared
from fraud_core.score import Scorer, score_file
from fraud_core.train import Trained, train
from tests.support.streams import Feed, generate_payments, get_date, get_run_time

pytestmark = pytest.mark.integration

ROWS = generate_payments()
payment_day = pl.col("time").dt.date()


def open_last_prepared(feed):
    return Prepared.open(feed.jobs[-1].prepared)


def test_a_model_trains_on_the_rows_that_were_mature_when_the_gate_window_begins(feed):
    (record,) = feed.log.runs

    assert record.promoted and feed.registry.get_alias_version("champion") == "1"
    period = record.evaluation_period
    assert (period.first, period.last) == (get_date(19), get_date(21))
    assert record.training_period.last == get_date(16)
    assert json.loads(record.model_dump_json())["promoted"] is True


def test_what_is_unknown_at_as_of_changes_nothing(feed, tmp_path, monkeypatch):
    (expected,) = feed.log.runs
    altered = ROWS.with_columns(
        fraud=pl.when(payment_day >= get_date(23)).then(1).otherwise("fraud"),
        amount=pl.when(payment_day > get_date(24)).then(0).otherwise("amount"),
    )
    monkeypatch.setenv("FRAUDFLOW_HOME", str(tmp_path / "other-home"))

    other = Feed(tmp_path / "other", altered)
    assert other.run_retraining(24).gate == expected.gate
    assert open_last_prepared(other).frame.filter(pl.col(DAY) > get_date(21))[LABEL].count() == 0


def test_a_first_model_must_beat_a_random_ranking(tmp_path):
    feed = Feed(tmp_path, ROWS.with_columns(pl.col("fraud").shuffle(1)))

    record = feed.run_retraining(24)

    assert record.outcome == "kept" and "does not beat chance" in record.reason
    assert feed.registry.get_alias_version("champion") is None


def test_a_tie_keeps_the_champion_until_it_is_old(feed):
    feed.options["max_champion_age"] = "7d"

    recent, old = feed.run_retraining(25), feed.run_retraining(31)

    assert (recent.gate.result, recent.outcome) == ("tie", "kept")
    assert (old.gate.result, old.outcome) == ("tie", "promoted")
    assert recent.performance["auroc"].low > 0.8 and recent.score_drift < LARGE_DRIFT_PSI


def test_no_new_data_and_too_few_frauds_keep_the_champion_and_train_nothing(feed):

    assert "No new data" in feed.run_retraining(24).reason
    assert "may have trained on" in feed.run_retraining(22).reason
    feed.rows = ROWS.filter(
        (payment_day != get_date(22)) | (pl.col("fraud") == 0) | (pl.col("risk") > 2.2)
    )
    feed.options["gate_window"] = "1d"
    assert "Too few frauds" in feed.run_retraining(25).reason
    assert not feed.jobs and feed.log.champion == "1"


def test_a_new_pattern_is_no_issue_and_is_learned(feed):
    feed.rows = generate_payments(new_pattern_from=22)

    later = [feed.run_retraining(day_index) for day_index in (27, 38)]

    assert [run.issues for run in later] == [[], []]
    assert later[0].performance["mean_ratio"].high < 0.8
    assert later[-1].promoted and later[-1].gate.difference["average_precision"].low > 0


def test_invalid_days_stop_the_runs_of_one_day_and_stay_out_of_later_ones(feed):
    checks = LABEL_CORRUPTIONS | ROW_CORRUPTIONS
    days = dict(zip(checks, map(get_date, (24, 25, 28, 29, 30, 31, 32)), strict=True))
    for name, day in days.items():
        feed.rows = inject_fault(feed.rows, feed.dataset, name, day)

    first, repeated, later = (feed.run_retraining(day_index) for day_index in (35, 35, 44))

    assert [(i.day, i.check) for i in first.new_issues] == [(days[n], checks[n]) for n in checks]
    assert first.outcome == repeated.outcome == "bad" and first.score_drift is not None
    assert not later.is_failure and len(feed.jobs) == 1
    assert later.training_period.last > max(days.values())
    for name, day in days.items():
        rows = open_last_prepared(feed).frame.filter(pl.col(DAY) == day)
        assert rows[LABEL].count() == 0 and rows.is_empty() == (name in ROW_CORRUPTIONS)


def test_scoring_excludes_invalid_values_until_they_are_accepted(tmp_path, monkeypatch):
    monkeypatch.setattr("fraud_core.score.history_loader.RECHECK_SECONDS", 0)
    history, new = ROWS.filter(payment_day < get_date(28)), ROWS.filter(payment_day == get_date(28))
    feed = Feed(tmp_path, history, id=None)
    feed.run_retraining(22)
    for name, day_index in (
        ("flipped labels", 23),
        ("amounts in cents", 24),
        ("a day loaded twice", 25),
    ):
        feed.rows = inject_fault(feed.rows, feed.dataset, name, get_date(day_index))
    assert len(feed.run_retraining(28).new_issues) == 3
    history = history.with_columns(
        pl.when(payment_day != get_date(23)).then("fraud"),
        pl.when(payment_day != get_date(24)).then("amount"),
    )
    scorer = Scorer.load(feed.registry.get_bundle_directory("1"))

    def assert_same_features(expected_history):
        scorers = (scorer, Scorer(scorer.bundle, expected_history))
        inputs = (each.prepare_model_input(new) for each in scorers)
        np.testing.assert_array_equal(*(rows.features[indices] for rows, indices in inputs))

    assert_same_features(history)
    new.write_parquet(tmp_path / "new.parquet")
    summary = score_file(scorer, tmp_path / "new.parquet", tmp_path / "scores.csv")
    assert f"last on {get_date(25)}" in str(summary)
    with feed.lock_model() as manager:
        manager.accept_issues()
    assert_same_features(feed.rows)


def test_a_repaired_day_is_released_by_the_next_run(feed):
    # Long since trained on.
    feed.rows = inject_fault(ROWS, feed.dataset, "flipped labels", get_date(10))
    assert feed.run_retraining(25).outcome == "bad"

    feed.rows = ROWS

    assert feed.run_retraining(25).issues == []


def test_a_lasting_change_is_accepted_once(feed):
    cents = pl.when(payment_day >= get_date(25)).then(pl.col("amount") * 100).otherwise("amount")
    feed.rows = ROWS.with_columns(amount=cents)
    assert feed.run_retraining(26).outcome == "bad" and ModelStatus.load("cards").problem

    with feed.lock_model() as manager:
        with pytest.raises(InputError, match="is not quarantined"):
            manager.accept_issues([get_date(3)])
        manager.accept_issues()

    assert ModelStatus.load("cards").problem is None
    assert feed.run_retraining(30).issues == []


def test_a_column_that_vanishes_is_invalid_data_and_no_crash(feed):
    feed.rows = ROWS.drop("risk")

    record = feed.run_retraining(25)

    assert record.outcome == "bad" and "risk is 100% empty" in record.reason
    assert record.column_drift["risk"] > 1 > record.column_drift["amount"]


def test_a_whole_table_of_flipped_labels_gives_no_first_model(tmp_path):
    assert (
        Feed(tmp_path, ROWS.with_columns(fraud=1 - pl.col("fraud"))).run_retraining(24).outcome
        == "bad"
    )


def test_reports_count_from_when_they_come_and_a_late_flood_is_caught(tmp_path):
    def build_reports(rows, when):
        return rows.select("id", reported=when)

    late = pl.when(pl.col("risk") > 2).then(timedelta(10)).otherwise(timedelta(1))
    reports = build_reports(ROWS.filter(fraud=1), pl.col("time") + late)
    # On day 24.
    flood = build_reports(
        ROWS.filter(payment_day == get_date(5)), pl.lit(datetime(2025, 3, 27, 12))
    )
    pl.concat([reports, flood]).write_parquet(tmp_path / "reports.parquet")
    feed = Feed(tmp_path, ROWS.drop("fraud"), label=None, reports="reports.parquet")

    first, second = feed.run_retraining(24), feed.run_retraining(25)

    frauds = ROWS.filter(payment_day.is_between(get_date(19), get_date(21)), fraud=1)
    assert (
        first.evaluation_period.fraud_count
        == frauds.filter(pl.col("risk") <= 2).height
        < frauds.height
    )
    assert [(issue.day, issue.check) for issue in second.new_issues] == [
        (get_date(5), "flipped_labels")
    ]


def test_days_that_a_stopped_feed_of_reports_left_half_labelled_are_quarantined(tmp_path):
    frauds = ROWS.filter(fraud=1)
    lag = pl.duration(hours=pl.int_range(pl.len()) * 7 % 200)
    reports = frauds.select("id", reported=pl.col("time") + lag)
    options = {"label": None, "reports": "reports.parquet", "label_delay": "9d"}
    feed = Feed(tmp_path, ROWS.drop("fraud"), **options)
    reports.filter(pl.col("reported") < get_date(31)).write_parquet(tmp_path / "reports.parquet")

    healthy, stopped = feed.run_retraining(31), feed.run_retraining(36)
    reports.write_parquet(tmp_path / "reports.parquet")
    repaired = feed.run_retraining(37)

    assert healthy.promoted and stopped.outcome == "bad"
    assert {(issue.day, issue.check) for issue in stopped.new_issues} == {
        (get_date(day_index), "reports_stopped") for day_index in range(21, 27)
    }
    assert not repaired.is_failure
    assert get_date(26) not in {issue.day for issue in repaired.issues}


def test_reports_that_begin_late_stop_a_run_until_train_from_is_set(tmp_path):
    frauds = ROWS.filter(payment_day >= get_date(15), fraud=1)
    reports = frauds.select("id", reported=pl.col("time") + timedelta(1))
    reports.write_parquet(tmp_path / "reports.parquet")
    feed = Feed(tmp_path, ROWS.drop("fraud"), label=None, reports="reports.parquet")

    with pytest.raises(InputError, match=r"would count as legitimate.*`train_from`"):
        feed.run_retraining(31)
    feed.options["train_from"] = str(get_date(15))
    assert feed.run_retraining(31).training_period.first == get_date(15)


def test_a_tie_replaces_a_champion_with_another_payment_sign(feed):
    is_fraud = pl.col("fraud") == 1
    is_negated = is_fraud & (is_fraud.cum_sum() == 1)
    feed.rows = ROWS.with_columns(amount=pl.col("amount") * (1 - 2 * is_negated))

    record = feed.run_retraining(24)

    assert record.promoted, record.reason
    assert "other costs" in record.reason


def test_the_training_period_is_capped_by_size(feed, monkeypatch):
    monkeypatch.setattr(snapshot, "TRAINING_ROWS", 2_000)
    monkeypatch.setattr(snapshot, "TRAINING_FRAUDS", 200)

    period = feed.run_retraining(31).training_period

    assert period.fraud_count == 200 and period.row_count > 2_000 and period.last == get_date(23)


def test_a_table_with_no_time_is_evaluated_on_accounts_that_no_run_trains_on(tmp_path):
    untimed = ROWS.drop("time")
    feed = Feed(tmp_path, untimed.head(4_000), time=None, label_delay=None)
    feed.run_retraining(1)
    first = open_last_prepared(feed)
    feed.rows = untimed.head(6_000)
    assert feed.run_retraining(2).gate is not None
    second = open_last_prepared(feed)
    flipped = untimed.slice(6_000, 500).with_columns(fraud=1 - pl.col("fraud"))
    feed.rows = pl.concat([feed.rows, flipped])

    assert feed.run_retraining(3).outcome == "bad" and TIME not in second.frame
    trained_on = {
        *first.frame["card"][first.split.train],
        *second.frame["card"][second.split.train],
    }
    assert trained_on.isdisjoint(second.frame["card"][second.split.test])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"label_delay": None}, "no label_delay"),
        ({"hindsight": True}, "can never be promoted"),
        ({"schedule": "at two"}, "no cron line"),
        ({"label": "missing"}, "missing"),
        ({"threshold": 20}, "threshold"),
    ],
)
def test_a_refused_first_run_is_not_logged(tmp_path, options, cause):
    feed = Feed(tmp_path, ROWS, **options)

    with pytest.raises(InputError, match=cause):
        feed.run_retraining(24)
    assert feed.log.entries == []


def test_manual_promotion_waits_and_the_champions_family_is_retrained(tmp_path):
    feed = Feed(tmp_path, ROWS, promotion="manual")

    def get_aliases():
        return [feed.registry.get_alias_version(alias) for alias in ("champion", "challenger")]

    assert feed.run_retraining(24, ["logistic"]).outcome == "waiting"
    assert get_aliases() == [None, "1"]
    with feed.lock_model() as manager:
        manager.promote_version()
        with pytest.raises(InputError, match="No challenger"):
            manager.promote_version()

    assert get_aliases() == ["1", None]
    assert feed.run_retraining(25).model == "logistic"


def test_a_challenger_has_the_champions_settings_except_those_of_the_dataset_file(feed):
    settings = {"model_settings": {"xgboost": {"max_trees": 20}}}
    dataset = feed.dataset.model_copy(update={"as_of": get_run_time(31), **settings})
    results = []

    with feed.lock_model() as manager:
        run_night(dataset, manager, trainer=lambda job: results.append(train(job)) or results[-1])

    champion = Scorer.load(feed.registry.get_bundle_directory("1")).bundle.model.settings
    expected = champion.model_dump(mode="json") | {"max_trees": 20}
    assert champion.max_trees == 30 and Trained.open(*results).settings == expected


def test_new_costs_replace_the_champion_or_wait_if_the_alerts_fail_the_gate(feed):

    feed.options["decline_cost"] = 50
    assert feed.run_retraining(24).promoted
    feed.options["reviews_per_day"] = 5
    limited = feed.run_retraining(24)

    assert (limited.gate.result, limited.outcome) == ("unsafe", "waiting")
    assert feed.registry.get_alias_version("challenger") == limited.version
