"""Attacks pass the daily checks and are learned from; faults that resemble them do not pass."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from benchmarks.bad_days import (
    ATTACKS,
    LABEL_CORRUPTIONS,
    ROW_CORRUPTIONS,
    add_attack,
    inject_fault,
)
from fraud_core.data.describe import load_dataset
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.data.table import build_table, read_table
from fraud_core.nightly.attacks import find_fraud_waves
from fraud_core.nightly.audit_log import AuditLog, RetrainRecord
from fraud_core.nightly.data_checks import find_issues
from fraud_core.nightly.day_checks import ValidationConfig
from fraud_core.nightly.snapshot import TableSnapshot
from fraud_core.nightly.validation import validate_snapshot
from fraud_core.score import Scorer
from tests.support.streams import OPTIONS, Feed, generate_payments, get_date, get_run_time

pytestmark = pytest.mark.integration

ROWS = generate_payments(36)
DATASET = load_dataset("rows.parquet", **OPTIONS)
ATTACK_DAY = 30
is_attack_day = pl.col("time").dt.date() == get_date(ATTACK_DAY)
random_fraction = pl.Series(np.random.default_rng(0).random(ROWS.height))


def build_snapshot(rows, run_day, **options):
    dataset = DATASET.model_copy(update={"as_of": get_run_time(run_day), **options})
    return TableSnapshot.from_table(
        build_table(rows, dataset), to_epoch_us(dataset.as_of, dataset), []
    )


def check_rows(rows, reference, run_day=ATTACK_DAY + 4, **options):
    snapshot = build_snapshot(rows, run_day, **options)
    validation = validate_snapshot(
        snapshot, AuditLog(Path("no-log")), reference, ["risk", "channel"]
    )
    return [(issue.day, issue.check) for issue in validation.issues]


def replace_where(condition, rows=ROWS, **values):
    replaced = (
        pl.when(is_attack_day & condition).then(value).otherwise(name).alias(name)
        for name, value in values.items()
    )
    return rows.with_columns(replaced)


@pytest.fixture(scope="module")
def reference():
    return build_snapshot(ROWS, 28).daily_statistics[:-1]


@pytest.mark.parametrize("kind", ATTACKS)
def test_an_attack_is_no_issue_while_it_runs_or_after_its_labels_mature(reference, kind):
    rows = add_attack(ROWS, DATASET, kind, get_date(ATTACK_DAY))

    assert check_rows(rows, reference, ATTACK_DAY) == []
    assert check_rows(rows, reference, ATTACK_DAY + 1) == []
    assert check_rows(rows, reference) == check_rows(rows, None) == []


@pytest.mark.parametrize("amount", [pl.lit(1.0), 3 * pl.col("amount")])
def test_a_fraud_wave_that_adds_no_volume_is_no_issue(reference, amount):
    rows = replace_where(random_fraction < 0.55, fraud=1, channel=pl.lit("web"), amount=amount)

    assert check_rows(rows, reference) == []


def test_a_wave_of_refunds_is_no_issue(reference):
    refunds = generate_payments(36, 3000, seed=1).filter(is_attack_day)
    refunds = refunds.with_columns(id="x" + pl.col("id"), amount=-pl.col("amount"))

    assert check_rows(pl.concat([ROWS, refunds]), reference) == []


def test_retries_of_a_few_rows_are_no_issue_unless_they_repeat_ids(reference):
    retries = pl.concat([ROWS.filter(is_attack_day).head(3)] * 100)
    with_new_ids = retries.with_columns(id=pl.format("x{}", pl.int_range(pl.len())))

    assert check_rows(pl.concat([ROWS, with_new_ids]), reference) == []
    assert check_rows(pl.concat([ROWS, retries]), reference) == [
        (get_date(ATTACK_DAY), "repeated_rows")
    ]


@pytest.mark.parametrize(("kind", "check"), (LABEL_CORRUPTIONS | ROW_CORRUPTIONS).items())
def test_an_issue_is_found_on_a_day_of_high_volume(reference, kind, check):
    sale = (
        generate_payments(36, 1200, seed=1)
        .filter(is_attack_day)
        .with_columns(id="x" + pl.col("id"))
    )
    rows = inject_fault(pl.concat([ROWS, sale]), DATASET, kind, get_date(ATTACK_DAY))

    assert check_rows(rows, reference) == [(get_date(ATTACK_DAY), check)]


@pytest.mark.parametrize(("kind", "check"), (LABEL_CORRUPTIONS | ROW_CORRUPTIONS).items())
def test_an_issue_is_found_as_soon_as_its_day_has_ended_or_matured(kind, check):
    rows = inject_fault(generate_payments(), DATASET, kind, get_date(25))
    reference = build_snapshot(rows, 24).daily_statistics[:-1]
    log, run_day = AuditLog(Path("no-log")), 28 if kind in LABEL_CORRUPTIONS else 26
    run = {"as_of": get_run_time(24), "day": get_date(24), "schedule": "", "time_zone": "UTC"}
    log.entries = [RetrainRecord(name="cards", champion=None, issues=[], feed_lag_us=0, **run)]

    issues = validate_snapshot(build_snapshot(rows, run_day), log, reference, []).new_issues

    assert [(issue.day, issue.check) for issue in issues] == [(get_date(25), check)]


@pytest.mark.parametrize(
    ("condition", "values", "check"),
    [
        (random_fraction < 0.5, {"amount": 100 * pl.col("amount")}, "changed_unit"),
        (True, {"amount": pl.col("amount") / 10}, "changed_unit"),
        (True, {"amount": -pl.col("amount")}, "changed_sign"),
        (random_fraction < 0.7, {"fraud": 1 - pl.col("fraud")}, "flipped_labels"),
        (pl.col("channel") != "web", {"fraud": 1 - pl.col("fraud")}, "flipped_labels"),
    ],
)
def test_corrupted_ordinary_rows_are_an_issue(reference, condition, values, check):
    assert check_rows(replace_where(condition, **values), reference) == [
        (get_date(ATTACK_DAY), check)
    ]


def test_an_attack_in_the_profile_does_not_exempt_flipped_labels_on_the_next_day():
    rows = add_attack(ROWS, DATASET, "card testing", get_date(27))
    reference = build_snapshot(rows, 30).daily_statistics[:28]

    issues = check_rows(inject_fault(rows, DATASET, "flipped labels", get_date(28)), reference)

    assert issues == [(get_date(28), "flipped_labels")]


def test_an_attack_that_an_earlier_release_quarantined_is_released(reference, tmp_path):
    snapshot = build_snapshot(add_attack(ROWS, DATASET, "card testing", get_date(ATTACK_DAY)), 34)
    issues = find_issues(
        snapshot.daily_statistics,
        ValidationConfig(reference, True, ["amount"], "amount", get_date(33)),
    )
    log = AuditLog(tmp_path)
    run = {"as_of": get_run_time(33), "day": get_date(33), "schedule": "", "time_zone": "UTC"}
    log.append_entry(RetrainRecord(name="cards", champion=None, issues=issues, **run))

    assert {issue.check for issue in issues} == {"changed_unit", "flipped_labels"}
    assert validate_snapshot(snapshot, log, reference, []).issues == []


@pytest.mark.parametrize("profile_has_currencies", [True, False])
def test_amounts_are_compared_within_each_currency(profile_has_currencies):
    is_yen = random_fraction < pl.when(is_attack_day).then(0.8).otherwise(0.2)
    rows = ROWS.with_columns(
        currency=pl.when(is_yen).then(pl.lit("JPY")).otherwise(pl.lit("EUR")),
        amount=pl.when(is_yen).then(160 * pl.col("amount")).otherwise("amount"),
    )
    reference = build_snapshot(rows, 28, currency="currency").daily_statistics[:-1]
    if not profile_has_currencies:
        reference = [summary.model_copy(update={"amounts": {}}) for summary in reference]
    in_cents = replace_where(pl.col("currency") == "EUR", rows, amount=100 * pl.col("amount"))
    attacked = add_attack(rows, DATASET, "card testing", get_date(ATTACK_DAY))

    assert check_rows(rows, reference, currency="currency") == []
    assert check_rows(attacked, reference, currency="currency") == []
    issues = check_rows(in_cents, reference, currency="currency")
    assert issues == [(get_date(ATTACK_DAY), "changed_unit")]


def test_only_a_day_with_many_more_frauds_is_a_wave():
    rows = add_attack(ROWS, DATASET, "a fraud wave", get_date(ATTACK_DAY))

    assert find_fraud_waves(build_snapshot(rows, 36).daily_statistics) == [get_date(ATTACK_DAY)]


def test_a_large_wave_is_downsampled_in_training_and_other_rows_are_not():
    snapshot = build_snapshot(add_attack(ROWS, DATASET, "card testing", get_date(22)), 34)
    frame = snapshot.build_training_table([]).frame.sort("time")
    is_wave_fraud = (pl.col("time").dt.date() == get_date(22)) & (pl.col("fraud") == 1)

    training = frame[snapshot.build_split(frame).train]

    available = frame.filter(pl.col("time") <= training["time"].max())
    assert training.filter(is_wave_fraud).height == 300 < available.filter(is_wave_fraud).height
    assert training.filter(~is_wave_fraud).height == available.filter(~is_wave_fraud).height


def test_the_champion_learns_an_attack_without_waiting_for_max_champion_age(tmp_path):
    clean = generate_payments(40)
    attack, repeat = (
        add_attack(clean, DATASET, "card testing", get_date(number))
        .slice(clean.height, 150)
        .with_columns(channel=pl.lit("api"), risk=pl.lit(-5.0))
        for number in (22, 38)
    )
    feed = Feed(tmp_path, pl.concat([clean, attack]), entities=None)

    def score_repeat():
        scorer = Scorer.load(feed.registry.get_bundle_directory(feed.log.champion))
        return scorer.score(repeat.drop("fraud"), reasons=False)["fraud_probability"].mean()

    feed.run_retraining(22)
    before = score_repeat()
    record = feed.run_retraining(38)

    assert record.issues == [] and record.fraud_waves == [get_date(22)]
    assert (record.gate.result, record.outcome) == ("tie", "promoted")
    assert before < 0.01 and score_repeat() > 0.3


@pytest.mark.parametrize("as_of", ["2026-01-25", "2026-03-01", "2026-06-01"])
def test_the_demo_stream_has_no_issue(as_of):
    dataset = load_dataset("ato-stream", as_of=as_of)
    snapshot = TableSnapshot.from_table(
        read_table(dataset), to_epoch_us(dataset.as_of, dataset), []
    )

    assert validate_snapshot(snapshot, AuditLog(Path("no-log")), None, []).issues == []
