import numpy as np
import polars as pl
import pytest

from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.resamples import Resamples
from fraud_core.evaluation.segments import MISSING, OTHER, compute_segment_metrics

ROW_COUNT = 4000
INDEX = np.arange(ROW_COUNT)
LABELS = INDEX % 10 == 0


def compute_groups(values, flagged=LABELS, anonymize=False, accounts=INDEX):
    frame = pl.DataFrame({"value": values})
    rows = EvaluationSet(frame, LABELS, np.ones(ROW_COUNT), Resamples.draw(accounts))
    groups = compute_segment_metrics(rows, "value", np.full(ROW_COUNT, 0.2), flagged, anonymize)
    return {group.name: group for group in groups}


def test_a_group_that_is_flagged_more_is_found_and_a_small_one_is_marked():
    values = ["a"] * 2000 + ["b"] * 1940 + ["c"] * 50 + ["Ann Lee"] * 4 + [None] * 6
    groups = compute_groups(values, LABELS | (INDEX % np.where(INDEX < 2000, 10, 50) == 1))
    assert list(groups) == ["a", "b", "c", OTHER, MISSING]
    a = groups["a"]
    assert (a.fpr.value, a.recall.value, a.mean_ratio.value) == pytest.approx((1 / 9, 1, 2))
    assert a.fpr.low < 1 / 9 < a.fpr.high
    assert [name for name, group in groups.items() if group.has_fpr_disparity] == ["a"]
    assert [name for name, group in groups.items() if not group.is_small] == ["a", "b"]


def test_many_rows_of_a_few_accounts_give_no_disparity():
    flagged = INDEX % np.where(INDEX < 500, 2, 50) == 1
    few = compute_groups(np.where(INDEX < 500, "few", "many"), flagged, accounts=INDEX // 100)[
        "few"
    ]
    assert few.fpr_ratio.low > 10
    assert few.is_small
    assert not few.has_fpr_disparity


def test_numbers_are_binned_unless_they_are_few():
    bins = compute_groups(INDEX / 40)
    assert [group.row_count for group in bins.values()] == pytest.approx([800] * 5, abs=2)
    assert list(compute_groups(INDEX % 2 * 1.0)) == ["0", "1"]


def test_personal_values_are_not_shown():
    assert list(compute_groups(["a@b.org", "c@d.org"] * 2000, anonymize=True)) == [
        "Value 1",
        "Value 2",
    ]


def test_an_empty_column_is_one_group():
    assert list(compute_groups(pl.Series([None] * ROW_COUNT, dtype=pl.String))) == [MISSING]


def test_amounts_are_binned_within_each_currency():
    currencies = pl.Series(["USD"] * 2500 + ["JPY"] * 1480 + ["CHF"] * 15 + [None] * 5)
    amounts = pl.Series((1.0 + INDEX % 100) * np.where(currencies == "JPY", 150, 1)).scatter(
        0, None
    )
    rows = EvaluationSet(
        amounts.to_frame("amount"), LABELS, np.ones(ROW_COUNT), Resamples.draw(INDEX)
    )
    groups = compute_segment_metrics(
        rows, "amount", np.full(ROW_COUNT, 0.2), LABELS, False, currencies
    )
    assert [group.name[:3] for group in groups[:10]] == ["USD"] * 5 + ["JPY"] * 5
    assert [group.row_count for group in groups[:10]] == pytest.approx(
        [500] * 5 + [296] * 5, abs=25
    )
    assert [(group.name, group.row_count) for group in groups[10:]] == [(OTHER, 20), (MISSING, 1)]
