import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import LABEL, TIME, ColumnType
from fraud_core.data.splitter import build_split_from_indices
from fraud_core.evaluation.metrics import compute_auroc, compute_average_precision
from fraud_core.features.encoders import text
from fraud_core.features.encoders.encoder import Encoder
from fraud_core.features.encoders.scaler import Scaler
from fraud_core.features.hashing import compute_buckets, hash_values
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from tests.support.payments import prepare_frame

ROW_COUNT, TRAIN_COUNT = 2000, 1500
CARD = "4111111111111111"
COLUMN_TYPES = {
    "amount": ColumnType.NUMBER,
    "channel": ColumnType.CATEGORY,
    "card": ColumnType.HIGH_CARDINALITY,
    "noise": ColumnType.HIGH_CARDINALITY,
    "memo": ColumnType.TEXT,
    "link": ColumnType.URL,
    "email": ColumnType.EMAIL,
    "ip": ColumnType.IP,
    "opened": ColumnType.DATE,
    "shipped": ColumnType.DATE,
}


def build_rows_and_split(columns, column_types, labels, groups=None, strategy="random"):
    frame = pl.DataFrame({**columns, LABEL: labels})
    row_count = len(frame)
    groups = np.arange(row_count) if groups is None else groups
    split = build_split_from_indices(
        frame, strategy, np.arange(TRAIN_COUNT), np.arange(TRAIN_COUNT, row_count), groups
    )
    plan = FeaturePlan(inputs=column_types, has_time=TIME in frame)
    return ModelInput(frame.drop(LABEL), np.empty((row_count, 0), np.float32), plan), split


@pytest.fixture(scope="module")
def labels():
    return (np.random.default_rng(0).random(ROW_COUNT) < 0.15).astype(int)


@pytest.fixture(scope="module")
def fitted(labels):
    """Every column but `noise` has a signal that suits its type, in 80% of the frauds."""
    rng = np.random.default_rng(1)

    def draw_values(fraud, other):
        has_signal = labels * (rng.random(ROW_COUNT) < 0.8)
        values = [
            (fraud if is_signal else other)(int(rng.integers(10**6))) for is_signal in has_signal
        ]
        return [None if rng.random() < 0.03 else value for value in values]

    start = datetime(2026, 1, 1, tzinfo=UTC)
    times = pl.Series([start + timedelta(hours=hour) for hour in range(ROW_COUNT)])
    ages = pl.Series(
        draw_values(lambda n: timedelta(seconds=n % 60), lambda n: timedelta(minutes=n))
    )
    columns = {
        "amount": draw_values(lambda n: 1e300, lambda n: n / 100),
        "channel": draw_values(lambda n: "zanzibar", lambda n: ("till", "phone", CARD)[n % 3]),
        "card": draw_values(lambda n: f"55001{n % 3}{n:010}", lambda n: f"4111{n % 40:02}{n:010}"),
        "noise": [f"k{n}" for n in rng.integers(0, 500, ROW_COUNT)],
        "memo": draw_values(
            lambda n: f"URGENT pr1ze {n} ünï 🎁", lambda n: f"rent {n}, card {CARD}"
        ),
        "link": draw_values(lambda n: f"http://a{n}.zanzibar.tk/x", lambda n: f"b{n % 99}.com/{n}"),
        "email": draw_values(lambda n: f"u{n}@zanzibar.io", lambda n: f"u{n}@mail{n % 9}.co.uk"),
        "ip": draw_values(
            lambda n: f"2001:db8:{n % 9999}::1", lambda n: f"10.{n % 99}.{n % 251}.7"
        ),
        "opened": times - ages,
        "shipped": times + timedelta(days=1),
        TIME: times.dt.epoch("us"),
    }
    rows, split = build_rows_and_split(columns, COLUMN_TYPES, labels)
    return Encoder.fit(rows, split), rows, split


@pytest.mark.parametrize(
    "name",
    [
        "amount",
        "card: first 6 fraud rate",
        "memo: wording",
        "link: wording",
        "link: domain fraud rate",
        "email: domain fraud rate",
        "ip: first 1 fraud rate",
        "opened: age",
        "shipped: time since opened",
    ],
)
def test_each_column_type_carries_its_signal_to_unseen_rows(fitted, labels, name):
    encoder, rows, split = fitted
    values = encoder.transform(rows, split.test).numbers[:, encoder.number_names.index(name)]
    known = ~np.isnan(values)
    assert np.isfinite(values[known]).all()
    assert abs(compute_auroc(labels[split.test][known], values[known]) - 0.5) > 0.3


def test_a_prefix_that_is_redundant_with_the_full_code_is_dropped():
    rng = np.random.default_rng(4)
    device = rng.integers(0, 300, ROW_COUNT)
    codes = np.array([rng.bytes(6).hex() for _ in range(300)])[device]
    rows, split = build_rows_and_split(
        {"device": codes}, {"device": ColumnType.HIGH_CARDINALITY}, (device < 40) * 1
    )
    names = Encoder.fit(rows, split).number_names
    assert "device: value fraud rate" in names
    assert not [name for name in names if "first 4" in name or "first 3" in name]


def test_an_uninformative_code_gets_no_fraud_rate(fitted):
    names = fitted[0].number_names
    assert "noise: value frequency" in names
    assert "noise: value fraud rate" not in names


def test_a_burst_of_fraud_does_not_predict_itself_but_a_lasting_risk_does():
    rng = np.random.default_rng(3)
    till, town = rng.integers(0, 10, ROW_COUNT), rng.integers(0, 100, ROW_COUNT)
    in_burst = till == np.arange(ROW_COUNT) // 240  # Each period has one compromised till.
    labels = (in_burst | (town < 10)).astype(int)
    columns = {"till": till.astype(str), "town": town.astype(str), TIME: np.arange(ROW_COUNT)}
    column_types = {"till": ColumnType.HIGH_CARDINALITY, "town": ColumnType.HIGH_CARDINALITY}
    names = {
        strategy: Encoder.fit(
            *build_rows_and_split(columns, column_types, labels, strategy=strategy)
        ).number_names
        for strategy in ("random", "time")
    }
    assert "till: value fraud rate" in names["random"]
    assert "till: value fraud rate" not in names["time"]
    assert "town: value fraud rate" in names["time"]


def test_a_row_is_encoded_the_same_alone_in_a_batch_and_after_loading(fitted, tmp_path):
    encoder, rows, _ = fitted
    encoder.save(tmp_path)
    loaded = Encoder.load(tmp_path)
    expected = encoder.transform(rows, np.arange(ROW_COUNT))
    assert loaded.number_names == encoder.number_names
    assert len(loaded.number_sources) == expected.numbers.shape[1]
    for indices in ([], [7], [1999, 3, 3], *([row] for row in range(40))):
        part = loaded.transform(rows, np.array(indices, int))
        np.testing.assert_array_equal(part.numbers, expected.numbers[indices])
        np.testing.assert_array_equal(part.categories, expected.categories[indices])


def test_the_saved_state_holds_no_value_and_no_full_hash_of_one(fitted, tmp_path):
    fitted[0].save(tmp_path)
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    for secret in (CARD.encode(), b"zanzibar", hash_values(pl.Series([CARD])).tobytes()):
        assert secret not in stored


def test_unseen_and_missing_categories_are_zero(fitted):
    encoder, rows, _ = fitted
    values = pl.Series("channel", ["pigeon", None, "till", "phone", "PHONE."])
    changed = replace(rows, frame=rows.frame.head(5).with_columns(values))
    codes = encoder.transform(changed, np.arange(5)).categories[:, 0].tolist()
    assert codes[:2] == [0, 0]
    assert 0 != codes[2] != codes[3] == codes[4] != 0
    assert encoder.category_sizes[0] == 5


def test_no_training_row_is_encoded_with_a_validation_label(fitted):
    encoder, rows, split = fitted
    flipped = split.labels.copy()
    flipped[split.held] = 1 - flipped[split.held]
    other = replace(split, labels=flipped)
    object.__setattr__(
        other, "assign_folds", split.assign_folds
    )  # Folds are stratified by the labels.
    refitted = Encoder.fit(rows, other)
    np.testing.assert_array_equal(
        refitted.transform_training(rows, split.train).numbers,
        encoder.transform_training(rows, split.train).numbers,
    )
    final = [each.transform(rows, split.test).numbers for each in (encoder, refitted)]
    assert not np.array_equal(*final, equal_nan=True)


def test_other_rows_among_training_rows_get_the_final_state(fitted):
    encoder, rows, split = fitted
    mixed = encoder.transform_training(rows, np.arange(ROW_COUNT)).numbers
    np.testing.assert_array_equal(mixed[split.test], encoder.transform(rows, split.test).numbers)


@pytest.mark.parametrize("kind", [ColumnType.HIGH_CARDINALITY, ColumnType.TEXT, ColumnType.EMAIL])
def test_an_account_cannot_infer_its_label_from_its_own_rows(kind):
    accounts = np.arange(ROW_COUNT) // 4
    rng = np.random.default_rng(2)
    labels = (rng.random(ROW_COUNT // 4) < 0.3).astype(int)[accounts]
    names = [f"{rng.bytes(6).hex()}@mail.com" for _ in range(ROW_COUNT // 4)]
    columns = {"own": [names[account] for account in accounts]}
    rows, split = build_rows_and_split(columns, {"own": kind}, labels, accounts)
    numbers = Encoder.fit(rows, split).transform_training(rows, split.train).numbers
    assert numbers.shape[1]
    for values in np.nan_to_num(numbers.T):
        assert abs(compute_auroc(labels[split.train], values) - 0.5) < 0.1


def test_text_over_the_character_budget_is_still_scored_out_of_fold(fitted, labels, monkeypatch):
    _, rows, split = fitted
    monkeypatch.setattr(text, "_MAX_FIT_CHARACTERS", 20_000)
    rows = replace(rows, plan=FeaturePlan(inputs={"memo": ColumnType.TEXT}))
    scores = Encoder.fit(rows, split).transform_training(rows, split.train).numbers[:, -1]
    assert np.count_nonzero(scores) == TRAIN_COUNT
    assert compute_auroc(labels[split.train], scores) > 0.8


def test_the_text_score_alone_finds_real_spam(shared_data, tmp_path):
    messages = pl.read_csv(shared_data / "own" / "sms_spam.csv.gz")
    prepared = prepare_frame(messages, tmp_path, label="kind", positive="spam")
    rows, split = prepared.rows, prepared.split
    encoder = Encoder.fit(rows, split)
    numbers = encoder.transform_training(rows, split.train).numbers
    scores = numbers[:, encoder.number_names.index("message: wording")]
    assert compute_average_precision(split.labels[split.train], scores) > 0.97


def test_hashes_never_change_since_saved_models_depend_on_them():
    hashes = hash_values(pl.Series(["web", None, "é"] * 100))
    assert hashes[:3].tolist() == hash_values(pl.Series(["web", None, "é"])).tolist()
    assert compute_buckets(hashes[:3], 16, salt=1).tolist() == [10381, 20814, 1405]


def test_encoding_loads_neither_scikit_learn_nor_scipy():
    slow_modules = {"sklearn", "scipy.sparse"}  # numba imports only SciPy's empty top level.
    module = "fraud_core.features.encoders.encoder"
    check = f"import sys, {module}; print({slow_modules} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"


def test_the_scaler_compresses_tails_keeps_order_and_imputes_nulls(tmp_path):
    rng = np.random.default_rng(0)
    heavy, rare = rng.lognormal(0, 3, 5000), rng.random(5000) < 0.05
    with_missing = np.where(rare, np.nan, 1e6 + rng.normal(size=5000))
    numbers = np.column_stack([heavy, rare, with_missing, np.ones(5000), np.full(5000, np.nan)])
    Scaler.fit(numbers.astype(np.float32)).save(tmp_path)
    scaler = Scaler.load(tmp_path)
    scaled = scaler.transform(numbers.astype(np.float32))
    np.testing.assert_allclose(scaled.std(axis=0), [1, 1, 1, 0, 0], atol=0.05)
    assert (np.diff(scaled[np.argsort(heavy), 0]) >= 0).all()
    assert scaler.has_missing.tolist() == [False, False, True, False, True]
    extreme = scaler.transform(np.array([[1e30] * 5, [-np.inf] * 5, [np.nan] * 5], np.float32))
    assert np.abs(extreme).max() <= 10
    assert not extreme[2].any()
