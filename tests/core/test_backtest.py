"""Walk-forward backtests through the library, on a stream whose fraud pattern changes."""

import re
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score

import fraud_core.prepare
from fraud_core.backtest import BacktestStages, backtest
from fraud_core.benchmark import BenchmarkStages, benchmark
from fraud_core.data.column_types import LABEL, TIME
from fraud_core.data.describe import load_dataset
from fraud_core.data.periods import plan_periods, to_local_time
from fraud_core.errors import InputError, TrainingError
from fraud_core.report.backtest.files import render_backtest_page, write_backtest
from fraud_core.report.backtest.text import print_backtest, render_backtest_markdown
from fraud_core.report.terminal import render_text
from fraud_core.store import Store
from fraud_core.train import train
from tests.support.browser import PHONE, assert_section_links_work, open_page
from tests.support.comparisons import MARKUP_PAYLOAD

START, REVIEW_COST, MODELS = datetime(2025, 3, 1), 3, ["logistic", "xgboost"]
OPTIONS = {"id": "id", "time": "time", "entities": ["card"], "amount": "amount"}
OPTIONS |= {"label_delay": "2d", "baseline_score": "old_score", "review_cost": REVIEW_COST}
OPTIONS |= {"reviews_per_day": 15, "test_from": "2025-03-15", "as_of": "2025-04-30"}
SMALL_BAG = {"n_seeds": 1, "n_folds": 2, "max_trees": 30, "learning_rate": 0.25, "depths": [2]}


def generate_payments(seed=0, row_count=4200):
    """35 days. From day 14, payments by phone are mostly fraud. Reports take up to 4 days."""
    random = np.random.default_rng(seed)
    seconds = np.sort(random.integers(35 * 86_400, size=row_count))
    risk = random.normal(size=row_count)
    channel = random.choice(["shop", "web", "phone"], row_count, p=[0.5, 0.42, 0.08])
    is_fraud = random.logistic(size=row_count) < 2.7 * risk - 5
    is_fraud |= (seconds > 14 * 86_400) & (channel == "phone") & (random.random(row_count) < 0.9)
    times = np.datetime64(START, "us") + seconds * 10**6
    lags = random.integers(4 * 86_400, size=row_count) * 10**6
    return pl.DataFrame(
        {
            "id": [f"t{seed}-{index}" for index in range(row_count)],
            "time": times,
            "card": [f"c{index}" for index in random.integers(300, size=row_count)],
            "amount": random.lognormal(3, 1, row_count).round(2),
            "risk": risk.round(3),
            "channel": channel,
            "old_score": risk + random.normal(0, 2, row_count),
            "reported": np.where(is_fraud, times + lags, np.datetime64("NaT")),
        }
    )


def write_dataset(rows, directory, **options):
    rows.drop("reported").write_parquet(directory / "payments.parquet")
    rows.select("id", "reported").drop_nulls().write_parquet(directory / "reports.parquet")
    options |= {"reports": str(directory / "reports.parquet"), "missing_label": "legitimate"}
    return load_dataset(directory / "payments.parquet", **OPTIONS | options)


def train_small_model(job):
    settings = SMALL_BAG if job.model.family == "xgboost" else {}
    return train(job.model_copy(update={"settings": settings}))


def run_backtest(dataset, store=None, models=MODELS, trainer=train_small_model, period="7d"):
    stages = BacktestStages(train_model=trainer)
    return backtest(dataset, models, period=period, store=store, threads=1, stages=stages)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(generate_payments(), tmp_path_factory.mktemp("payments"))


@pytest.fixture(scope="module")
def result(dataset, store):
    return run_backtest(dataset, store)


@pytest.mark.parametrize("entities", [["card"], []])
def test_a_periods_scores_and_decisions_do_not_depend_on_later_rows_or_labels(entities, tmp_path):
    rows, start, end = generate_payments(), START + timedelta(21), START + timedelta(28)
    # Three times the traffic, in repeated rows, with other values and many more categories.
    later = generate_payments(seed=1).filter(pl.col("time") >= end)
    later = pl.concat([later] * 3).with_columns(
        pl.col("amount") * 50,
        id=pl.format("later-{}", pl.int_range(pl.len())),
        channel=pl.format("channel-{}", pl.int_range(pl.len()) % 800),
    )
    # Period 2 is [start, end). Reports that arrive after its end are dropped, or made up.
    is_late = pl.col("reported").is_null() | (pl.col("reported") >= end)
    made_up = pl.when(pl.int_range(pl.len()) % 3 == 0).then(end + timedelta(1))
    earlier = rows.filter(pl.col("time") < end).with_columns(
        reported=pl.when(is_late).then(made_up).otherwise("reported")
    )
    variants = {"original": rows, "changed": pl.concat([earlier, later])}
    if not entities:  # Without history features, reports that arrive within it must not count.
        is_late = pl.col("reported") >= start
        variants["changed"] = variants["changed"].with_columns(
            reported=pl.when(is_late).then(end).otherwise("reported")
        )
    results = {}
    for name, variant in variants.items():
        (tmp_path / name).mkdir()
        dataset = write_dataset(variant, tmp_path / name, entities=entities)
        results[name] = run_backtest(dataset).periods
    original, changed = results.values()

    for index in (0, 1):
        assert original[index].fraud_count != changed[index].fraud_count
        assert original[index].recommended == changed[index].recommended
        for model in MODELS:
            expected = original[index].results[model].scores
            np.testing.assert_array_equal(changed[index].results[model].scores, expected)
            expected = original[index].actions[model]
            np.testing.assert_array_equal(changed[index].actions[model], expected)


def test_a_period_equals_a_benchmark_with_its_dates(result, dataset, store):
    options = {"test_from": datetime(2025, 3, 15), "test_until": datetime(2025, 3, 22)}
    stages = BenchmarkStages(train_model=train_small_model)
    comparison = benchmark(dataset.model_copy(update=options), MODELS, store=store, stages=stages)
    expected = comparison.leaderboard.drop("fit_seconds", "score_seconds")
    assert result.table.filter(period=1)[expected.columns].equals(expected)
    assert set(comparison.leaderboard.columns) <= set(result.table.columns)


def test_each_period_trains_on_the_mature_rows_before_it(result):
    times = generate_payments()["time"]
    table = result.table.filter(model="logistic")
    starts = [START + timedelta(days) for days in (14, 21, 28)]
    assert table["period_start"].to_list() == [f"{start.isoformat()}+00:00" for start in starts]
    assert table["training_rows"].to_list() == [(times < s - timedelta(2)).sum() for s in starts]
    assert table["rows"].to_list() == [times.is_between(s, s + timedelta(7)).sum() for s in starts]


def test_metrics_and_money_can_be_recomputed_from_the_files(result, tmp_path):
    write_backtest(result, tmp_path)
    predictions = pl.read_parquet(tmp_path / "backtest_predictions.parquet")
    source = generate_payments()[predictions["row"]]
    assert predictions["label"].to_list() == source["reported"].is_not_null().to_list()
    rows = predictions.with_columns(source["amount"], baseline_score=source["old_score"])

    table = pl.read_csv(tmp_path / "backtest.csv")
    assert table["model"].to_list() == [*MODELS, "baseline_score"] * 3
    for row in table.iter_rows(named=True):
        period = rows.filter(period=row["period"])
        expected = average_precision_score(period["label"], period[row["model"]])
        assert row["average_precision"] == pytest.approx(expected)
        is_reviewed = result.periods[row["period"] - 1].actions[row["model"]] > 0
        missed = period.filter(~is_reviewed, label=1)["amount"].sum()
        assert row["loss"] == pytest.approx(missed + REVIEW_COST * is_reviewed.sum())

    pooled = {}
    for row in pl.read_csv(tmp_path / "backtest_pooled.csv").iter_rows(named=True):
        pooled[row["model"]] = average_precision_score(rows["label"], rows[row["model"]])
        assert row["average_precision"] == pytest.approx(pooled[row["model"]])
        assert row["saved"] == pytest.approx(table.filter(model=row["model"])["saved"].sum())
    difference = pl.read_csv(tmp_path / "backtest_differences.csv").filter(
        model="baseline_score", minus="logistic", metric="average_precision"
    )
    assert difference["difference"][0] == pytest.approx(
        pooled["baseline_score"] - pooled["logistic"]
    )
    assert difference["low"][0] < difference["difference"][0] < difference["high"][0] < 0


def test_a_currency_code_stays_text_in_a_spreadsheet(result, tmp_path):
    outcomes = {
        key: replace(outcome, costs={"=A1": outcome.costs[""]})
        for key, outcome in result.outcomes.items()
    }
    write_backtest(replace(result, outcomes=outcomes), tmp_path)
    assert set(pl.read_csv(tmp_path / "backtest_costs.csv")["currency"]) == {"'=A1"}


def test_a_frozen_model_decays_when_the_fraud_pattern_changes(result):
    table = result.table.filter(model="logistic")
    gains, weights = table["retraining_gain"].to_numpy(), table["frauds"].to_numpy()
    assert gains[0] == 0
    assert gains == pytest.approx(table["average_precision"] - table["frozen_average_precision"])
    decay, ages = result.results["logistic"].metrics["decay_per_period"], np.arange(3)
    assert decay.value == pytest.approx(np.sum(weights * ages * gains) / np.sum(weights * ages**2))
    assert decay.low > 0.05


def test_features_are_built_once_and_a_failed_model_stops_no_other(dataset, store, monkeypatch):
    feature_builds, jobs = [], []
    build_model_input = fraud_core.prepare.build_model_input
    monkeypatch.setattr(
        "fraud_core.prepare.build_model_input",
        lambda *arguments: feature_builds.append(1) or build_model_input(*arguments),
    )

    def train_or_fail(job):
        jobs.append(job.model.name)
        if jobs.count("xgboost") == 2 and job.model.name == "xgboost":
            raise TrainingError(MARKUP_PAYLOAD)
        return train_small_model(job)

    result = run_backtest(
        dataset.model_copy(update={"hindsight": True}), store, trainer=train_or_fail
    )
    assert len(feature_builds) == 1
    assert jobs == [*MODELS, *MODELS, "logistic"]
    assert result.table.filter(model="xgboost")["period"].to_list() == [1]
    assert list(result.results) == ["logistic", "baseline_score"]
    terminal_text = render_text(lambda console: print_backtest(result, console))
    assert f"xgboost failed: in period 2: {MARKUP_PAYLOAD}" in terminal_text
    for text in (render_backtest_page(result), render_backtest_markdown(result)):
        assert "Hindsight data" in text
        assert "onerror" in text
        assert "<img src=x" not in text


def test_periods_with_no_fraud_or_no_row_and_too_early_a_default_start(tmp_path):
    day = (pl.col("time") - START).dt.total_days()
    rows = generate_payments().filter(~day.is_between(27, 31))
    has_fraud = day.is_between(16, 26)
    rows = rows.with_columns(reported=pl.when(has_fraud).then("reported"))
    dataset = write_dataset(rows, tmp_path, test_from=None, entities=[])
    result = run_backtest(dataset, models=["logistic"], period="3d")
    table = result.table.filter(model="logistic")
    assert table["period_start"][0] > "2025-03-19"
    assert table["rows"].min() > 0
    assert (table["frauds"][-1], table["average_precision"][-1]) == (0, None)
    assert table["loss"][-1] == REVIEW_COST * table["reviews"][-1]
    page = re.sub(r'base64,[^"]+', "", render_backtest_page(result))
    assert not re.search(r"\b(nan|None|inf)\b", page)


def test_periods_follow_the_local_clock_and_ignore_a_mistyped_year():
    times = pl.datetime_range(START, START + timedelta(40), "1h", eager=True).dt.epoch("us")
    frame = pl.DataFrame({TIME: [*times, 4 * 10**15], LABEL: 0})
    dataset = load_dataset("ato-stream", time_zone="Europe/Berlin", label_delay="0d")
    periods = plan_periods(frame, dataset, "7d", test_fraction=0.5)
    bounds = [
        to_local_time(time, dataset) for time in (*(p.start for p in periods), periods[-1].end)
    ]
    assert [bound.isoformat() for bound in bounds] == [
        "2025-03-21T00:00:00+01:00",
        "2025-03-28T00:00:00+01:00",
        "2025-04-04T00:00:00+02:00",
        "2025-04-11T00:00:00+02:00",
    ]


@pytest.mark.parametrize(
    ("period", "options", "message"),
    [
        ("2 weeks", {}, "period='2 weeks' is not a duration"),
        ("0d", {}, "period='0d' is not a duration"),
        ("1m", {}, "the limit is 366"),
        ("7d", {"model_settings": {"xgbost": {}}}, "xgbost"),
        ("7d", {"time": None}, "needs the time of each row"),
        ("7d", {"test_from": datetime(2026, 1, 1)}, "No row with a mature label"),
        ("7d", {"test_from": START + timedelta(1)}, "No row is left to train on"),
    ],
)
def test_invalid_options_are_refused(dataset, store, period, options, message):
    with pytest.raises(InputError, match=message):
        run_backtest(dataset.model_copy(update=options), store, period=period)


@pytest.mark.parametrize("run", [backtest, benchmark])
@pytest.mark.parametrize(("name", "value"), [("seed", -1), ("threads", 0)])
def test_an_invalid_seed_or_thread_count_is_named(dataset, run, name, value):
    with pytest.raises(InputError, match=f"`{name}` must be"):
        run(dataset, **{name: value})


@pytest.mark.integration
def test_the_page_shows_every_period_and_its_links_work(result, tmp_path):
    write_backtest(result, tmp_path)
    with open_page(tmp_path / "backtest.html") as visit:
        page = visit.page
        assert "3 periods of 7d, 2025-03-15 to 2025-04-04" in page.inner_text("#answer")
        for row in result.table.iter_rows(named=True):
            assert f"{row['average_precision']:.3f}" in page.inner_text("#periods")
            assert f"{row['saved']:,.0f}" in page.inner_text("#periods")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert_section_links_work(page)
        page.set_viewport_size(PHONE)
        assert not visit.has_horizontal_overflow()
    assert visit.errors == []
