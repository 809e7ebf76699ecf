from datetime import date

import numpy as np
import polars as pl
import pytest

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME
from fraud_core.data.folds import iter_validation_first_folds
from fraud_core.data.groups import group_rows
from fraud_core.data.splitter import build_split, build_split_from_indices
from fraud_core.errors import InputError

DAY = 86_400_000_000
N_ROWS = 5000


def build_table(has_time=True, n_frauds=250):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "card": rng.integers(0, 200, N_ROWS).astype(str),
            "amount": rng.random(N_ROWS),
            LABEL: rng.permutation(np.arange(N_ROWS) < n_frauds).astype(np.int8),
        }
    )
    times = pl.Series(TIME, np.arange(N_ROWS) * DAY // 50)
    return frame.with_columns(times, (times + 7 * DAY).alias(KNOWN_AT)) if has_time else frame


def split_frame(frame, **options):
    return build_split(
        frame, DatasetConfig(name="t", source="t", label="fraud", **options), ["amount"]
    )


def get_days(frame, indices):
    return frame[TIME].to_numpy()[indices] / DAY


def get_cards(frame, indices):
    return set(frame["card"].gather(indices))


def test_training_ends_a_label_delay_before_the_test_and_validation_rows_are_its_latest():
    frame = build_table()
    split = split_frame(frame, label_delay="7d")
    assert split.strategy == "time"
    assert get_days(frame, split.fit).max() < get_days(frame, split.held).min()
    assert 7 < get_days(frame, split.test).min() - get_days(frame, split.held).max() < 7.1
    assert np.isnan(split.labels[split.test]).all()


def test_rows_whose_label_is_not_final_are_history_only():
    frame = build_table()
    assert get_days(frame, split_frame(frame, label_delay="7d").test).max() < 93
    assert (
        get_days(frame, split_frame(frame, label_delay="7d", as_of=date(1971, 1, 1)).test).max()
        > 99
    )


NAMED_TEST_ROWS = [
    {"test_from": date(1970, 3, 22)},
    {"test_until": date(1970, 5, 1)},
    {"train_column": "is_train"},
]


@pytest.mark.parametrize("options", NAMED_TEST_ROWS)
def test_named_test_rows_must_be_mature_unless_as_of_says_otherwise(options):
    frame = build_table().with_columns(is_train=pl.col(TIME) < 80 * DAY)
    assert 92.9 < get_days(frame, split_frame(frame, label_delay="7d", **options).test).max() < 93
    split = split_frame(frame, label_delay="7d", as_of=date(1970, 5, 1), **options)
    assert split.test[-1] == N_ROWS - 1


@pytest.mark.parametrize("options", [{"test_from": date(1970, 4, 6)}, {"train_column": "is_train"}])
def test_a_test_of_only_immature_rows_is_refused(options):
    frame = build_table().with_columns(is_train=pl.col(TIME) < 95 * DAY)
    with pytest.raises(InputError, match=r"on 1970-04-10, so no label is final.*`as_of`"):
        split_frame(frame, label_delay="7d", **options)


@pytest.mark.parametrize(
    "outlier_days", [[30_000], [130], [400, 420, 9_000], range(365, 465), [400] * 400]
)
def test_mistyped_years_do_not_make_recent_rows_mature(outlier_days):
    frame, times = build_table(), pl.Series(outlier_days) * DAY
    outliers = frame.head(len(times)).with_columns(
        times.alias(TIME), (times + 7 * DAY).alias(KNOWN_AT)
    )
    expected = split_frame(frame, label_delay="7d")
    split = split_frame(pl.concat([frame, outliers]), label_delay="7d")
    assert split.test.tolist() == expected.test.tolist()


def test_an_outage_does_not_end_the_table():
    shift = pl.when(pl.col(TIME) >= 96 * DAY).then(5 * DAY).otherwise(0)
    frame = build_table().with_columns(pl.col(TIME, KNOWN_AT) + shift)
    assert get_days(frame, split_frame(frame, label_delay="7d").test).max() > 95.9


def add_report_lags(frame):
    lags = pl.when(pl.col(LABEL) == 1).then((pl.col("amount") * 40 * DAY).cast(int))
    return frame.with_columns((pl.col(TIME) + lags.fill_null(7 * DAY)).alias(KNOWN_AT))


def test_training_labels_are_as_known_when_the_test_begins():
    frame = add_report_lags(build_table())
    split = split_frame(frame, label_delay="7d", test_from=date(1970, 3, 22))
    is_known_fraud = ((frame[LABEL] == 1) & (frame[KNOWN_AT] <= 80 * DAY)).gather(split.train)
    assert split.labels[split.train].tolist() == is_known_fraud.cast(float).to_list()
    assert is_known_fraud.sum() < frame[LABEL].gather(split.train).sum()


def test_given_indices_lose_the_rows_that_were_immature_when_the_test_begins():
    frame, rows = add_report_lags(build_table()), np.arange(N_ROWS)
    split = build_split_from_indices(frame, "time", rows[:4000], rows[4000:], rows)
    expected = split_frame(frame, label_delay="7d", test_from=date(1970, 3, 22))
    assert split.train.tolist() == list(range(73 * 50))
    np.testing.assert_array_equal(split.labels, expected.labels)


def test_unlabelled_rows_are_in_no_part():
    frame = build_table().with_columns(pl.when(pl.col("amount") > 0.1).then(LABEL).alias(LABEL))
    split = split_frame(frame)
    assert frame[LABEL].gather(np.r_[split.train, split.test]).null_count() == 0


def test_an_entity_split_keeps_each_account_in_one_part():
    frame = build_table(has_time=False)
    split = split_frame(frame, entities=("card",))
    assert split.strategy == "entity"
    assert sum(len(get_cards(frame, part)) for part in (split.fit, split.held, split.test)) == 200
    assert len(split.test) == pytest.approx(1000, abs=30)


def test_a_random_split_is_stratified_and_keeps_repeats_together():
    frame = build_table(has_time=False)
    frame = pl.concat([frame, frame.head(500)])
    split = split_frame(frame)
    assert frame[LABEL].gather(split.test).mean() == pytest.approx(frame[LABEL].mean(), abs=0.002)
    assert not set(frame["amount"].gather(split.test)) & set(frame["amount"].gather(split.train))


def test_a_value_that_many_rows_share_does_not_put_them_in_one_part():
    is_null = (pl.col(LABEL) == 1) & (pl.col("amount") < 0.8)
    frame = build_table(has_time=False).with_columns(amount=pl.when(~is_null).then("amount"))
    assert frame[LABEL].gather(split_frame(frame).test).mean() == pytest.approx(0.05, abs=0.002)


def test_equal_rows_of_a_coarse_table_are_on_both_sides():
    frame = build_table(has_time=False).with_columns(amount=pl.col("card"))
    split = split_frame(frame)
    assert get_cards(frame, split.test) <= get_cards(frame, split.train)


@pytest.mark.parametrize(
    ("is_train", "strategy"),
    [
        (pl.col(TIME) < 70 * DAY, "time"),
        (pl.col("card") < "7", "entity"),
        (pl.col("amount") < 0.8, "random"),
    ],
)
def test_a_train_column_is_used_and_its_strategy_inferred(is_train, strategy):
    frame = build_table().drop(KNOWN_AT).with_columns(is_train=is_train)
    split = split_frame(frame, entities=("card",), train_column="is_train")
    assert split.strategy == strategy
    assert split.train.tolist() == frame["is_train"].arg_true().to_list()


def test_an_account_is_blocked_once_its_fraud_is_known_at_the_start_of_a_day():
    frame = build_table()
    options = {"entities": ("card",), "label_delay": "7d", "test_from": date(1970, 3, 22)}
    all_test_rows = split_frame(frame, **options).test
    unblocked = split_frame(frame, blocked_from=date(1970, 3, 2), **options).test

    day = frame[TIME].to_numpy() // DAY
    card, fraud = frame["card"].to_numpy(), frame[LABEL].to_numpy() == 1
    expected = [
        row
        for row in all_test_rows
        if not (fraud & (card == card[row]) & (day >= 60) & (day <= day[row] - 8)).any()
    ]
    assert unblocked.tolist() == expected != all_test_rows.tolist()


def test_each_training_row_is_scored_by_one_member_that_never_saw_its_account():
    frame = build_table()
    split = split_frame(frame, entities=("card",))
    validation, *others = iter_validation_first_folds(split, 5, seed=3)
    assert split.train[validation.validation_mask].tolist() == split.held.tolist()
    assert split.train[validation.train_mask].tolist() == split.fit.tolist()
    assert (np.sum([fold.validation_mask for fold in (validation, *others)], axis=0) == 1).all()
    for fold in others:
        assert not get_cards(frame, split.train[fold.train_mask]) & get_cards(
            frame, split.train[fold.validation_mask]
        )


def assign_frauds(frame, account_count):
    victim = (pl.int_range(pl.len()) % account_count).cast(str)
    return frame.with_columns(card=pl.when(pl.col(LABEL) == 1).then(victim).otherwise("card"))


@pytest.mark.parametrize(
    "frame",
    [
        assign_frauds(build_table(), 2),
        assign_frauds(build_table(), 4),
        build_table().with_columns(pl.col("card").cast(int).mod(3).cast(str)),
    ],
    ids=["2 fraud accounts", "4 fraud accounts", "3 accounts"],
)
@pytest.mark.parametrize("seed", range(3))
def test_folds_never_divide_an_account(frame, seed):
    split = split_frame(frame, entities=("card",))
    folds = list(iter_validation_first_folds(split, 5, seed))
    assert (np.sum([fold.validation_mask for fold in folds], axis=0) == 1).all()
    for fold in folds[1:]:
        assert fold.validation_mask.any() and set(split.labels[split.train[fold.train_mask]]) == {
            0,
            1,
        }
        assert not get_cards(frame, split.train[fold.train_mask]) & get_cards(
            frame, split.train[fold.validation_mask]
        )


def test_rows_with_no_account_are_groups_of_their_own():
    frame = pl.DataFrame({"card": ["a", None, "b", "a", None]})
    dataset = DatasetConfig(name="t", source="t", entities=("card",))
    assert group_rows(frame, dataset).tolist() == [0, 1, 2, 0, 4]


def test_one_huge_account_is_still_split_into_folds():
    split = split_frame(build_table().with_columns(card=pl.lit("only")), entities=("card",))
    assert set(split.assign_folds(5, 0)[split.train]) == set(range(5))


def test_a_split_of_few_accounts_is_not_reported_as_an_entity_split():
    frame = build_table(has_time=False).with_columns(pl.col("card").str.head(1))
    assert split_frame(frame, entities=("card",)).strategy == "random"
    with pytest.raises(InputError, match="needs 20 accounts, and 'card' has fewer"):
        split_frame(frame, entities=("card",), split="entity")


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (build_table(n_frauds=0), {}, "one class only"),
        (build_table(n_frauds=6), {}, "Too few frauds"),
        (
            assign_frauds(build_table(), 1),
            {"entities": ("card",)},
            "belong to 1 accounts.*`entities`",
        ),
        (build_table(has_time=False), {"split": "time"}, "name its column with `time`"),
        (build_table(), {"split": "entity"}, "`entities`"),
        (build_table(), {"label_delay": "365d"}, "no label is final"),
        (
            build_table().with_columns(_known_at=pl.col(TIME) + 60 * DAY),
            {"label_delay": "60d"},
            "No row is left to train on",
        ),
        (
            build_table().with_columns(
                _known_at=pl.col(TIME) + 200 * DAY * pl.col(LABEL).cast(int)
            ),
            {"label_delay": "0d"},
            "`report_time`.*reported after the test began",
        ),
        (build_table(), {"test_from": date(1980, 1, 1)}, "0 test rows"),
        (build_table(), {"blocked_from": date(1970, 1, 1)}, "blocked_from needs accounts"),
    ],
)
def test_a_split_that_cannot_be_made_names_the_cause(frame, options, message):
    with pytest.raises(InputError, match=message):
        split_frame(frame, **options)


def test_the_folds_of_a_time_split_are_periods():
    split = split_frame(build_table())
    _, *folds = iter_validation_first_folds(split, 5, seed=0)
    periods = np.array_split(split.fit, 4)
    for fold, period in zip(folds, periods, strict=True):
        assert split.train[fold.validation_mask].tolist() == period.tolist()


def test_folds_are_stratified_if_one_period_has_most_frauds():
    labels = (pl.int_range(pl.len()) < 200) | (pl.int_range(pl.len()) % 100 == 0)
    split = split_frame(build_table().with_columns(labels.cast(pl.Int8).alias(LABEL)))
    for fold in list(iter_validation_first_folds(split, 5, seed=0))[1:]:
        assert split.labels[split.train[fold.train_mask]].sum() > 150


def test_two_folds_leave_rows_to_train_on():
    folds = iter_validation_first_folds(split_frame(build_table()), 2, seed=0)
    assert min(fold.train_mask.mean() for fold in folds) > 0.4
