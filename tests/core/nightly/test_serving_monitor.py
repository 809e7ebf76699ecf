"""Training-serving skew, live performance and the shadow model, from a real service's log."""

import polars as pl
import pytest
from sklearn.metrics import average_precision_score

from fraud_core.nightly.status import ModelStatus
from fraud_core.report.nightly import render_history_page
from fraud_core.serving.model_source import ModelDirectory
from fraud_core.serving.service import ScoringService, ServiceOptions
from tests.support.serving import to_events
from tests.support.streams import Feed, generate_payments, get_date

payment_day = pl.col("time").dt.date()


def select_days(rows, first, last):
    return rows.filter(payment_day.is_between(get_date(first), get_date(last)))


@pytest.fixture
def start_service(tmp_path):
    """Return a function that serves version 1 of a feed, with history up to day 23."""
    services = []

    def start(feed, shadow=None):
        select_days(feed.rows, 0, 23).write_parquet(history := tmp_path / "history.parquet")
        model, shadow_model = (
            version and ModelDirectory(feed.registry.get_bundle_directory(version))
            for version in ("1", shadow)
        )
        services.append(ScoringService(ServiceOptions(model, shadow_model, str(history))))
        return services[-1]

    yield start
    for service in services:
        service.log.close()


def run_without_training(feed, day_index):
    """Return the serving report of a run whose gate window has too few frauds for a challenger."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fraud_core.nightly.stages.MIN_FRAUDS", 10**6)
        record = feed.run_retraining(day_index)
    assert not record.is_failure
    return record.serving


def test_a_run_finds_no_skew_and_evaluates_the_answers_and_the_shadow(feed, start_service):
    with feed.lock_model() as manager:
        manager.set_policy({"threshold": 0.9})
        manager.roll_back()
    rows, service = select_days(feed.rows, 24, 25), start_service(feed, shadow="2")
    answers = pl.DataFrame(service.score_events(to_events(rows)), infer_schema_length=None)
    service.run_shadow()

    immature, matured = run_without_training(feed, 26), feed.run_retraining(28).serving

    assert immature.live is None and immature.shadow.period is None
    assert (
        immature.shadow.answer_count == len(rows) and 0.5 < immature.shadow.decision_agreement < 1
    )
    for report in (immature, matured):
        assert report.skew.sample_count == len(rows) and not report.skew.has_mismatches
    expected = average_precision_score(rows["fraud"], answers["fraud_probability"])
    assert matured.live.metrics["average_precision"].value == pytest.approx(expected)
    assert matured.live.metrics["alerts"].value == (answers["decision"] != "approve").sum()
    assert matured.shadow.difference["average_precision"].value == 0
    assert matured.shadow.difference["recall"].high < 0
    status = ModelStatus.load("cards")
    for text in ("\n".join(status.format_lines()), render_history_page(status)):
        assert "Its average precision differs by 0.000" in text and "No training-serving" in text


def test_skew_names_a_column_that_is_sent_in_another_unit(feed, start_service):
    rows = select_days(feed.rows, 24, 24).head(100)
    in_cents = pl.when(pl.int_range(100) >= 60).then(100 * pl.col("risk")).otherwise("risk")
    start_service(feed).score_events(to_events(rows.with_columns(risk=in_cents)))

    skew = run_without_training(feed, 25).skew

    assert skew.features["risk"] == pytest.approx(0.4) and "amount" not in skew.features
    assert 0 < skew.score_mismatch_fraction <= 0.4
    assert "risk (40.0%)" in render_history_page(ModelStatus.load("cards"))


def test_posted_labels_evaluate_events_that_the_source_lacks(feed, start_service):
    rows = select_days(feed.rows, 24, 24).with_columns(id="x" + pl.col("id"))
    service = start_service(feed)
    service.score_events(to_events(rows.drop("fraud")))
    assert run_without_training(feed, 27).live is None
    service.add_labels(to_events(rows.filter(fraud=1).select("id", "time", label=1)))

    report = run_without_training(feed, 27)

    assert report.skew is None
    period = report.live.period
    assert (period.row_count, period.fraud_count) == (len(rows), rows["fraud"].sum())


def test_events_with_no_id_are_matched_by_content(tmp_path, start_service):
    feed = Feed(tmp_path, generate_payments(27).drop("id"), id=None, core_features_only=None)
    feed.run_retraining(24)
    rows = select_days(feed.rows, 24, 24).head(100)
    start_service(feed).score_events(to_events(rows))

    report = run_without_training(feed, 27)

    assert report.skew.sample_count == 100 and not report.skew.has_mismatches
    assert report.live.period.fraud_count == rows["fraud"].sum()


@pytest.mark.parametrize("content", [None, b"not a database" * 100], ids=["missing", "corrupt"])
def test_an_unusable_event_log_does_not_fail_the_run(feed, tmp_path, monkeypatch, content):
    assert feed.log.runs[0].serving is None
    monkeypatch.setenv("FRAUDFLOW_EVENT_LOG", str(file := tmp_path / "events.sqlite"))
    if content:
        file.write_bytes(content)

    assert run_without_training(feed, 25).error

    status = ModelStatus.load("cards", feed.log.runs[-1].created_at)
    assert "The event log was not evaluated" in status.format_lines()[-1] and not status.problem
