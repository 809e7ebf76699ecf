import itertools
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME
from fraud_core.data.ordering import compute_canonical_order
from fraud_core.errors import InputError
from fraud_core.features.build import build_model_input
from fraud_core.features.expression import EVENT_KEY
from fraud_core.models.bundle import ModelBundle
from fraud_core.models.catalog import FAMILIES
from fraud_core.score import Scorer
from fraud_core.score.online import OnlineScorer
from fraud_core.score.results import PROBABILITY
from tests.support.payments import generate_payments, prepare_frame, train_models_locally

pytestmark = pytest.mark.integration

HOUR = 3_600_000_000
YEAR = 365 * 24 * HOUR


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A saved model of each family, and the rows that they were trained on."""
    directory = tmp_path_factory.mktemp("saved")
    with zipfile.ZipFile(Path(__file__).parents[2] / "saved_models" / "format-1.zip") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def bundles(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("FRAUDFLOW_SYSTEM_ONE_BASE", "./base")
        ensemble = ModelBundle.load(directory / "ensemble")
    return {**ensemble.parents, "ensemble": ensemble}


@pytest.fixture(scope="module")
def stream(directory, bundles):
    """Typed rows in time order, with few accounts, null accounts, ties and a long pause."""
    rows = pl.read_parquet(directory / "rows.parquet").head(400)
    frame = add_event_keys(Scorer(bundles["xgboost"], no_history=True).parse_rows(rows))
    random = np.random.default_rng(0)
    cards = random.choice(np.array([*frame["card"].unique().sort()[:6], None]), frame.height)
    hours = np.cumsum(random.random(frame.height) < 0.4) + 100 * (np.arange(frame.height) > 385)
    times = frame[TIME][0] + HOUR * hours
    return frame.with_columns(
        pl.Series("card", cards.tolist(), pl.String),
        pl.Series(TIME, times),
        pl.Series(KNOWN_AT, times + 48 * HOUR),
    )


def add_event_keys(frame):
    return frame.with_columns(pl.int_range(1, pl.len() + 1, dtype=pl.UInt64).alias(EVENT_KEY))


def score_batch(bundle, frame):
    scorer = Scorer(bundle, no_history=True)
    return scorer.score_typed(frame, scorer.get_history())


def score_events(scorer, frame, **options):
    results = [scorer.score_event(record, **options)[0] for record in frame.to_dicts()]
    return pl.DataFrame(results, infer_schema_length=None)


def assert_same_results(actual, expected):
    np.testing.assert_allclose(actual[PROBABILITY], expected[PROBABILITY], atol=1e-6, rtol=0)
    assert actual.columns == expected.columns
    assert actual.drop(PROBABILITY).rows() == expected.drop(PROBABILITY).rows()


def read_snapshot(scorer, directory):
    directory.mkdir()
    scorer.save(directory)
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("family", "seed"), [*zip(FAMILIES, itertools.count()), ("gru", 10), ("gru", 11), ("gru", 12)]
)
def test_a_replay_with_restarts_equals_batch(bundles, stream, tmp_path, family, seed):
    bundle, random = bundles[family], np.random.default_rng(seed)
    start = random.integers(300, 330) if family == "gru" else 376
    scorer, parts = OnlineScorer(bundle, stream.schema), []
    scorer.add_history(stream[random.permutation(start - 10)])
    for record in stream[start - 10 : start].to_dicts():
        scorer.add_event(record)
    cuts = [
        start,
        *np.sort(random.choice(range(start + 1, stream.height), 3, False)),
        stream.height,
    ]
    for index, (first, end) in enumerate(itertools.pairwise(cuts), seed):
        scorer.save(tmp_path)
        scorer, part = OnlineScorer.load(tmp_path, bundle, stream.schema), stream[first:end]
        if index % 2:
            parts.append(scorer.score_frame(part.reverse())[0].reverse())
        else:
            parts.append(score_events(scorer, part))
    expected = score_batch(bundle, stream)[start:]
    assert expected["reason_1"].is_not_null().any()
    assert_same_results(pl.concat(parts, how="vertical_relaxed"), expected)


def test_previews_equal_batch_and_change_nothing(bundles, stream):
    scorer, expected = (
        OnlineScorer(bundles["gru"], stream.schema),
        score_batch(bundles["gru"], stream),
    )
    scorer.warm_up()
    scorer.add_history(stream[:350])
    scorer.warm_up()
    assert_same_results(scorer.score_frame(stream[350:], remember=False)[0], expected[350:])
    for index in range(350, 370):
        assert_same_results(score_events(scorer, stream[index], remember=False), expected[index])
        scorer.add_event(stream.row(index, named=True))


def test_adding_and_scoring_leave_the_same_state_even_with_late_events(bundles, stream, tmp_path):
    adder, scorer = (OnlineScorer(bundles["gru"], stream.schema) for _ in range(2))
    for record in stream[[*range(10, 50), 3, 4, *range(50, 60)]].to_dicts():
        adder.add_event(record)
        assert 0 < scorer.score_event(record, reasons=False)[0][PROBABILITY] < 1
    assert read_snapshot(adder, tmp_path / "added") == read_snapshot(scorer, tmp_path / "scored")


def test_the_account_state_does_not_grow_with_its_history(bundles, stream, tmp_path):
    short, long = (OnlineScorer(bundles["gru"], stream.schema) for _ in range(2))
    short.add_history(stream[:100])
    long.add_history(stream)
    sizes = [
        len(read_snapshot(scorer, tmp_path / name)["accounts-0.safetensors"])
        for name, scorer in (("short", short), ("long", long))
    ]
    assert sizes[0] == sizes[1]


def test_mistyped_years_in_the_history_do_not_advance_the_clock(bundles, stream):
    history = pl.concat([stream[:380]] * 8)
    mistyped = stream[:25].with_columns(pl.col(TIME, KNOWN_AT) + 70 * YEAR)
    results = []
    for frames in ([history], [history, mistyped]):
        scorer = OnlineScorer(bundles["gru"], stream.schema)
        scorer.add_history(add_event_keys(pl.concat(frames)))
        results.append(score_events(scorer, stream[380:].with_columns(pl.col(EVENT_KEY) + 10**6)))
    assert_same_results(*results)


def test_a_refused_frame_changes_nothing(bundles, stream, tmp_path):
    scorer = OnlineScorer(bundles["gru"], stream.schema)
    scorer.add_history(stream[:300])
    before = read_snapshot(scorer, tmp_path / "before")
    with pytest.raises(InputError, match="negative"):
        scorer.score_frame(stream[300:].with_columns(-pl.col("amount")))
    assert read_snapshot(scorer, tmp_path / "after") == before


def test_a_pending_report_can_be_replaced_by_an_earlier_one(bundles, stream):
    scorer, frauds = (
        OnlineScorer(bundles["xgboost"], stream.schema),
        stream[:300].filter(**{LABEL: 1}),
    )
    scorer.add_history(stream[:300])
    fraud, known_at = frauds.row(-1, named=True), stream[TIME][299] + 1
    assert not scorer.cancel_report(frauds.row(0, named=True))
    assert scorer.cancel_report(fraud)
    scorer.add_label(fraud | {KNOWN_AT: known_at}, had_label=True)
    changed = stream.with_columns(stream[KNOWN_AT].scatter(fraud[EVENT_KEY] - 1, known_at))
    order = compute_canonical_order(changed, bundles["xgboost"].plan.columns)
    expected = build_model_input(changed[order], bundles["xgboost"].plan).features[
        np.argsort(order)
    ]
    np.testing.assert_array_equal(scorer.score_frame(stream[300:])[1], expected[300:])


@pytest.mark.parametrize("options", [{}, {"time": "paid_at"}], ids=["no time", "no entities"])
def test_a_plan_without_history_equals_batch(tmp_path, options):
    rows = generate_payments(500).select("amount", "channel", "fraud", *options.values())
    prepared = prepare_frame(rows, tmp_path, label="fraud", **options)
    trained = train_models_locally(prepared, tmp_path, ["logistic"])["logistic"]
    batch_scorer = Scorer.load(trained.bundle_folder)
    frame, expected = batch_scorer.parse_rows(rows[:60]), batch_scorer.score(rows[:60])
    scorer = OnlineScorer(batch_scorer.bundle, frame.schema)
    scorer.warm_up()
    scorer.add_history(frame)
    scorer.save(tmp_path)
    scorer = OnlineScorer.load(tmp_path, batch_scorer.bundle, frame.schema)
    assert_same_results(score_events(scorer, frame), expected)
    assert_same_results(scorer.score_frame(frame)[0], expected)


def test_nothing_compiles_after_the_warm_up(directory, stream, tmp_path):
    stream.write_parquet(tmp_path / "stream.parquet")
    script = f"""
import gc, numba, polars as pl
from fraud_core.models.bundle import ModelBundle
from fraud_core.score.online import OnlineScorer
stream = pl.read_parquet({str(tmp_path / "stream.parquet")!r})
for family in ("xgboost", "gru"):
    bundle = ModelBundle.load({str(directory / "ensemble" / "parents")!r} + "/" + family)
    scorer = OnlineScorer(bundle, stream.schema)
    scorer.warm_up()
    functions = [f for f in gc.get_objects() if type(f) is numba.core.registry.CPUDispatcher]
    before = [len(function.signatures) for function in functions]
    results = [scorer.score_event(record)[0] for record in stream[:60].to_dicts()]
    assert any(result["reason_1"] for result in results)
    print([f.__name__ for f, count in zip(functions, before) if len(f.signatures) > count])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n[]\n"
