import numpy as np
import polars as pl
import pytest

from fraud_core.errors import InputError
from fraud_core.score import Scorer, history_loader
from fraud_core.score.stateful import StatefulScorer
from tests.support.serving import LIVE, PAST, TABLE, assert_probabilities

ROWS = LIVE.head(100)  # Longer than the 36 hours after which a history is stale.


@pytest.fixture
def model(served_run):
    return served_run.models["logistic"]


@pytest.fixture
def expected(model):
    return Scorer.load(model, PAST).score(ROWS)["fraud_probability"].to_numpy()


def score_singly(scorer, rows):
    results = []
    for row in rows.iter_slices(1):
        results += scorer.score(row, reasons=False).to_dicts()
        if scorer._online:
            scorer._online.result()
    return results


def test_calls_remember_earlier_rows_and_need_no_replay(model, expected, monkeypatch):
    scorer = StatefulScorer(Scorer.load(model, PAST))
    results = score_singly(scorer, ROWS[:2])
    monkeypatch.setattr(scorer, "_score_by_replay", None)
    assert_probabilities(results + score_singly(scorer, ROWS[2:]), expected)


@pytest.mark.parametrize("dropped", [[], ["payment"]])
def test_repeated_and_what_if_rows_change_no_later_score(model, expected, dropped):
    scorer, rows = StatefulScorer(Scorer.load(model, PAST)), ROWS.drop(dropped)
    score_singly(scorer, rows[:10])
    assert_probabilities(scorer.score(rows[:20]).to_dicts(), expected[:20])
    what_if = ROWS[20:40].with_columns(payment=-pl.col("payment"), amount=999.0).drop(dropped)
    scorer.score(what_if, remember=False)
    assert_probabilities(scorer.score(rows[20:]).to_dicts(), expected[20:])


def test_rows_out_of_order_count_at_their_own_time(model, expected):
    scorer = StatefulScorer(Scorer.load(model, PAST))
    score_singly(scorer, ROWS[10:30])
    assert_probabilities(scorer.score(ROWS[:10]).to_dicts(), expected[:10])
    assert_probabilities(score_singly(scorer, ROWS[30:50]), expected[30:50])


def test_a_newer_export_replaces_the_remembered_rows(model, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(history_loader, "RECHECK_SECONDS", 0)
    monkeypatch.setattr(history_loader, "RELOAD_TIMEOUT_SECONDS", 60)
    PAST.write_parquet(history := tmp_path / "history.parquet")
    scorer = StatefulScorer(Scorer.load(model, history))
    scorer.score(ROWS[:30])
    TABLE.head(len(PAST) + 20).write_parquet(history)
    assert_probabilities(score_singly(scorer, ROWS[30:50]), expected[30:50])
    assert len(scorer._rows) == 30


def test_a_refused_call_is_not_remembered(model, expected):
    scorer = StatefulScorer(Scorer.load(model, PAST))
    with pytest.raises(InputError, match="stale"):
        scorer.score(pl.concat([ROWS[:9].with_columns(payment=-1 - pl.col("payment")), LIVE[-1:]]))
    np.testing.assert_allclose(scorer.score(ROWS)["fraud_probability"], expected)
