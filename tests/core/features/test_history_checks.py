"""Histories that are too short, half written, or spell their ids differently."""

from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fraud_core.errors import InputError
from fraud_core.features import history_checks as checks
from fraud_core.models.bundle import ModelBundle
from fraud_core.score import Scorer, history_loader
from tests.support.payments import generate_payments, prepare_frame, train_models_locally

DAY_US = 86_400 * 10**6
SPLIT_TIME = datetime(2026, 2, 20)
TABLE = generate_payments()
PAST = TABLE.filter(pl.col("paid_at") < SPLIT_TIME)
NEW_ROWS = TABLE.filter(pl.col("paid_at") >= SPLIT_TIME).head(60)


def summarize_days(days, row_count=100):
    return checks.HistorySummary.from_counts(np.array(days), np.full(len(days), row_count))


def get_last_days(day_count):
    return PAST.filter(pl.col("paid_at") >= SPLIT_TIME - timedelta(day_count))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    trained = train_models_locally(
        prepare_frame(TABLE, directory), directory / "store", ["logistic"]
    )
    return ModelBundle.load(trained["logistic"].bundle_folder)


@pytest.mark.parametrize(
    ("history_days", "training_days", "is_sufficient"),
    [
        (range(170, 200), range(100), True),
        (range(180, 200), range(100), False),
        ([3, 198, 199], range(100), False),
        (range(190, 200), range(10), True),
        (range(196, 200), range(10), False),
        (range(5), range(100), True),
        (range(100, 200, 10), range(100), True),
    ],
    ids=["window", "short", "outlier", "rolling", "shorter", "table start", "sparse"],
)
def test_a_history_covers_the_window_or_the_training_table(
    history_days, training_days, is_sufficient
):
    days = np.array(history_days)
    arguments = days, days[-1] * DAY_US, 30, summarize_days(training_days)

    if is_sufficient:
        assert checks.require_coverage(*arguments) is None
    else:
        with pytest.raises(InputError, match=r"too short.*--allow-stale"):
            checks.require_coverage(*arguments)


@pytest.mark.parametrize(
    ("days", "row_count", "may_end_earlier", "expected"),
    [
        (range(20, 70), 100, False, 1),
        (range(80, 99), 10, False, 1),
        (range(60), 40, True, 0.4),
        (range(59), 100, False, 2 / 3),
        (range(30), 100, True, 1),
    ],
)
def test_completeness_compares_shared_days(days, row_count, may_end_earlier, expected):
    counts = np.full(len(days), row_count)

    completeness = checks.compute_completeness(
        np.array(days), counts, summarize_days(range(60)), may_end_earlier=may_end_earlier
    )

    assert completeness == pytest.approx(expected)


def test_copies_of_a_row_count_once():
    times, accounts = np.array([0, 0, 0, 5, DAY_US]), np.array([1, 1, 2, 2, 2])

    assert [part.tolist() for part in checks.count_rows_by_day(times, accounts)] == [[0, 1], [3, 1]]


@pytest.mark.parametrize(
    ("history_format", "scored_format", "is_refused"),
    [
        ("a{}", "A{}", True),
        ("a{}", "{}", True),
        ("{}", "{:06}", True),
        ("{}", "{}.0", True),
        ("AC-{}", "ac_{:04}", True),
        ("41111111{:04}", "card 4111-1111-{:04}", True),
        ("a{}", "new{}", False),
        ("{}", "new{}", False),
        ("a{}", "a9{:03}", False),
    ],
)
def test_respelled_ids_are_refused_and_new_ids_are_not(history_format, scored_format, is_refused):
    history_ids = checks.normalize_ids(pl.Series(map(history_format.format, range(200))))
    scored_ids = pl.Series("card", [scored_format.format(number) for number in range(60)])

    if is_refused:
        with pytest.raises(InputError, match="60 of them in another format"):
            checks.require_same_id_format(history_ids, scored_ids)
    else:
        assert checks.require_same_id_format(history_ids, scored_ids) is None


def test_a_burst_of_new_accounts_scores_as_each_row_alone(bundle):
    burst = NEW_ROWS.with_columns(card=pl.int_range(pl.len()), shop=pl.format("new{}", "payment"))
    scorer = Scorer(bundle, PAST)

    assert_frame_equal(scorer.score(burst)[-1], scorer.score(burst[-1]))


def test_the_lookback_includes_the_label_delay(bundle):
    assert checks.get_lookback_days(bundle.plan) == 32


def test_a_history_shorter_than_the_windows_is_refused_unless_allowed(bundle):
    without_summary = replace(bundle, history_summary=None)
    for model, day_count in ((bundle, 20), (without_summary, 1)):
        with pytest.raises(InputError, match="too short"):
            Scorer(model, get_last_days(day_count)).score(NEW_ROWS)

    assert Scorer(bundle, get_last_days(1), allow_stale=True).score(NEW_ROWS).height == 60
    assert Scorer(bundle, get_last_days(32)).score(NEW_ROWS).height == 60


@pytest.mark.parametrize(
    "partial",
    [
        PAST.sort("card").head(len(PAST) // 3),
        PAST.sample(fraction=0.9, seed=0),
        PAST.head(-40),
        get_last_days(2),
    ],
    ids=["by account", "shuffled", "by time", "newest first"],
)
def test_a_running_scorer_ignores_a_half_written_export(bundle, tmp_path, monkeypatch, partial):
    monkeypatch.setattr(history_loader, "RECHECK_SECONDS", 0)
    PAST.write_parquet(source := tmp_path / "history.parquet")
    scorer = Scorer(
        replace(bundle, dataset=bundle.dataset.model_copy(update={"source": str(source)}))
    )
    expected = scorer.score(NEW_ROWS)

    def score_after_export(rows):
        scorer._loader.wait_for_reload(60)
        rows.write_parquet(source)
        scorer.score(NEW_ROWS)  # Starts the reload.
        scorer._loader.wait_for_reload(60)
        return scorer.score(NEW_ROWS)

    assert_frame_equal(score_after_export(partial), expected)
    after_expiry = score_after_export(get_last_days(35))
    assert_frame_equal(after_expiry, Scorer(bundle, source).score(NEW_ROWS))
    assert not after_expiry.equals(expected)


def test_a_half_written_export_is_refused_on_the_first_read(bundle, tmp_path):
    PAST.sort("card").head(len(PAST) // 3).write_parquet(source := tmp_path / "history.parquet")
    moved = replace(bundle, dataset=bundle.dataset.model_copy(update={"source": str(source)}))

    for scorer, rows in ((Scorer(moved), NEW_ROWS.head(1)), (Scorer(bundle, source), NEW_ROWS)):
        with pytest.raises(InputError, match=r"incomplete: it has 3\d% of the rows"):
            scorer.score(rows)


def test_the_past_of_only_the_scored_accounts_is_enough(bundle):
    rows = NEW_ROWS.head(20)
    history = PAST.filter(pl.col("card").is_in(rows["card"].implode()))

    assert Scorer(bundle, history).score(rows).height == 20


def test_a_table_that_was_as_short_in_training_is_enough(tmp_path):
    rows = TABLE.with_columns(paid_at=SPLIT_TIME + (pl.col("paid_at") - SPLIT_TIME) / 5)
    keys = {"label": "fraud", "time": "paid_at", "entities": ("card",), "amount": "amount"}
    trained = train_models_locally(
        prepare_frame(rows, tmp_path, **keys), tmp_path / "store", ["logistic"]
    )
    later = rows.with_columns(pl.col("paid_at") + timedelta(100))

    scorer = Scorer.load(trained["logistic"].bundle_folder, history=later.head(-20))

    assert scorer.score(later.tail(20)).height == 20
