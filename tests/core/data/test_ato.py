from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fraud_core.data import ato
from fraud_core.data.describe import load_dataset
from fraud_core.data.files import read_raw
from fraud_core.data.sources import ato_article
from fraud_core.data.sources.factory import compute_source_digest
from fraud_core.data.table import read_table
from fraud_core.errors import InputError

# As the article prints them: rows, mean amount, unusual merchants and foreign payments in percent.
PRINTED = {
    ato.NORMAL: (427_372, 104.1, 40.1, 8.1),
    ato.PROBING: (15_607, 72.6, 54.8, 8.2),
    ato.FRAUD: (5_000, 195.1, 68.2, 19.1),
    ato.DORMANT: (52_021, 27.3, 20.1, 3.0),
}
POINTS = 3.5  # Two samples of 5,000 frauds differ by a standard error of up to 1 point.
SIGNALS = {
    "large": pl.col("amount_acct_ratio") > 1.8,
    "unusual": pl.col("is_unusual_merchant"),
    "foreign": pl.col("is_foreign"),
    "odd_hour": pl.col("hour_deviation") > 3,
}


def compute_percentages(rows):
    return rows.select(**{name: 100 * signal.mean() for name, signal in SIGNALS.items()}).row(0)


@pytest.fixture(scope="module")
def generated():
    return ato_article.add_lookahead_columns(ato.generate(500_000, with_state=True))


@pytest.fixture(scope="module")
def article():
    return read_raw("generated:ato-article", load_dataset("ato-article"))


@pytest.mark.parametrize("state", PRINTED)
def test_each_state_has_the_statistics_that_the_article_prints(generated, state):
    rows = generated.filter(state=state)
    n_rows, amount, unusual, foreign = PRINTED[state]
    assert len(rows) == pytest.approx(n_rows, rel=0.06)
    assert rows["txn_amount"].mean() == pytest.approx(amount, rel=0.08)
    assert compute_percentages(rows)[1:3] == pytest.approx((unusual, foreign), abs=POINTS)


def test_signals_separate_as_the_article_prints(generated):
    normal, fraud = generated.filter(state=ato.NORMAL), generated.filter(fraud=1)
    assert compute_percentages(normal) == pytest.approx((14.7, 40.1, 8.1, 49.9), abs=0.5)
    assert compute_percentages(fraud) == pytest.approx((45.2, 68.2, 19.1, 53.8), abs=POINTS)


@pytest.mark.parametrize("n_rows", [1, 99, 12_345])
def test_any_size_is_exact_and_in_order(n_rows):
    rows = ato.generate(n_rows, seed=3)
    assert (len(rows), rows["fraud"].sum()) == (n_rows, round(n_rows / 100))
    assert_frame_equal(rows, rows.sort("account_id", "timestamp", maintain_order=True))
    assert "state" not in rows


def test_the_seed_determines_the_rows():
    assert ato.generate(2000, seed=1).equals(ato.generate(2000, seed=1))
    assert not ato.generate(2000, seed=1).equals(ato.generate(2000, seed=2))


def test_constants_can_be_varied_by_argument_or_in_the_source():
    constants = replace(ato.ARTICLE_CONSTANTS, fraud_rate=0.02, home_country_share=(1, 1, 0, 1))
    rows = ato.generate(5000, 7, constants)
    assert rows["fraud"].sum() == 100
    assert ((rows["country"] != "US") == rows["fraud"].cast(bool)).all()
    dataset = load_dataset(
        "generated:ato?rows=5000&seed=7&fraud_rate=.02&home_country_share=1,1,0,1"
    )
    assert_frame_equal(read_raw(dataset.source, dataset), rows)
    with pytest.raises(InputError, match="cannot give a fraud rate"):
        ato.generate(500, constants=replace(ato.ARTICLE_CONSTANTS, leave_chance=(0, 0, 0, 0)))


def test_ato_article_reproduces_the_published_statistics(article):
    assert (article["is_train"].sum(), len(article)) == (400_083, 500_000)
    frauds = article.filter(fraud=1)
    assert compute_percentages(frauds) == pytest.approx((45.2, 68.2, 19.1, 53.8), abs=0.1)
    assert frauds["txn_amount"].mean() == pytest.approx(195.1, abs=0.051)
    dataset = load_dataset("ato-article")
    assert dataset.hindsight and len(dataset.features) == 13
    assert set(dataset.features) <= set(article.columns)


def test_ato_article_is_the_output_of_the_listing(article, shared_data):
    listed = pl.read_parquet(shared_data / "ato" / "article_rows.parquet")
    derived = ato_article.add_lookahead_columns(listed)
    assert_frame_equal(derived.cast(article.schema), article)


def load_stream(as_of):
    return load_dataset("generated:ato-stream?accounts=200&start=2026-01-01", as_of=as_of)


def test_past_days_of_the_stream_never_change():
    days = [date(2026, 1, 30), date(2026, 1, 31), date(2026, 2, 1), date(2026, 4, 15)]
    frames = [read_table(load_stream(day)).frame for day in days]
    for day, frame in zip(days, frames, strict=True):
        assert frame["timestamp"].max().date() == day - timedelta(days=1)
        assert_frame_equal(frame, frames[-1].head(len(frame)))
    assert len({compute_source_digest(load_stream(day)) for day in days}) == len(days)


def test_the_stream_runs_up_to_today():
    start = datetime.now(UTC).date() - timedelta(days=70)
    frame = read_table(load_dataset(f"generated:ato-stream?start={start}")).frame
    assert (frame["timestamp"].max().date() - start).days in (69, 70)  # Midnight may just pass.
    assert frame["txn_id"].is_unique().all() and frame["_label"].sum() > 10 * 50
