"""A column with a suspect part keeps its signal and loses that part, in training and scoring."""

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import ColumnType
from fraud_core.evaluation.metrics import compute_auroc
from fraud_core.features.masks import ColumnMask
from fraud_core.score import Scorer
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally

ROW_COUNT = 5000
rng = np.random.default_rng(0)
TABLE = generate_payments(ROW_COUNT)
IS_FRAUD = TABLE["fraud"].to_numpy() == 1
IS_ERASED = IS_FRAUD & (rng.random(ROW_COUNT) < 0.3)
IS_RISKY = rng.random(ROW_COUNT) < np.where(IS_FRAUD, 0.6, 0.08)
SERIALS = rng.integers(10**9, 10**10, ROW_COUNT).astype(str)
COLUMNS = {
    "score": (ColumnType.NUMBER, rng.normal(2.0 * IS_FRAUD)),
    "browser": (
        ColumnType.CATEGORY,
        np.where(IS_RISKY, "old", rng.choice(list("abcde"), ROW_COUNT)),
    ),
    "email": (
        ColumnType.EMAIL,
        "u" + SERIALS + np.where(IS_RISKY, "@temp.example", "@mail.example"),
    ),
}


def mask_values(values):
    return pl.Series(values).set(pl.Series(IS_ERASED), None)


@pytest.mark.parametrize("name", COLUMNS)
def test_after_a_mask_a_null_no_longer_marks_frauds(name):
    column_type, values = COLUMNS[name][0], mask_values(COLUMNS[name][1])
    mask = ColumnMask.fit(values, column_type, IS_FRAUD, IS_ERASED)
    masked = ColumnMask.model_validate_json(mask.model_dump_json()).apply(values)
    is_null = masked.is_null().to_numpy()
    assert IS_FRAUD[is_null].mean() < 2 * IS_FRAUD.mean()
    assert is_null.mean() < 0.6
    assert masked.drop_nulls().equals(values.filter(~is_null))
    assert mask.apply(masked).equals(masked)
    assert [mask.apply(values[i : i + 1])[0] for i in range(20)] == masked.head(20).to_list()


@pytest.fixture(scope="module")
def table():
    prefixes = np.where(IS_RISKY, "537001", rng.choice(["411111", "424242"], ROW_COUNT))
    return TABLE.with_columns(
        score=mask_values(COLUMNS["score"][1]),
        browser=mask_values(COLUMNS["browser"][1]).fill_null("s9"),
        pan=prefixes + SERIALS,
    )


@pytest.fixture(scope="module")
def prepared(table, tmp_path_factory):
    return prepare_frame(table, tmp_path_factory.mktemp("masks"))


def test_the_usable_part_stays_and_a_diagnostic_names_keep(prepared):
    plan, model_table = prepared.plan, prepared.rows.frame
    assert set(plan.masks) == {"score", "browser", "pan"} < set(plan.inputs)
    assert not set(plan.masks) & {spec.subject for spec in plan.specs}
    assert set(model_table["pan"]) == {"537001", "411111", "424242"}
    assert "old" in model_table["browser"] and "s9" not in model_table["browser"]
    for name in plan.masks:
        (diagnostic,) = [
            diagnostic for diagnostic in prepared.diagnostics if f"'{name}'" in diagnostic.text
        ]
        assert "`keep`" in diagnostic.text and diagnostic.is_warning == (name != "pan")


def test_keep_removes_the_mask(table, tmp_path):
    prepared = prepare_frame(table, tmp_path, **ROLES, keep=("score", "pan"))
    assert set(prepared.plan.masks) == {"browser"}


@pytest.mark.parametrize("family", ["logistic", "xgboost"])
def test_a_saved_model_uses_the_signal_and_not_the_suspect_part(table, prepared, tmp_path, family):
    model = train_models_locally(prepared, tmp_path, [family], xgboost={"n_seeds": 1})[family]
    scorer, test = Scorer.load(model.bundle_folder), prepared.split.test
    rows = table[prepared.frame["_row"].gather(test)]

    def score_rows(**columns):
        return scorer.score(rows.with_columns(**columns), reasons=False)["fraud_probability"]

    # Every family reads this table, so none can bypass the masks.
    model_rows, indices = scorer.prepare_model_input(rows)
    assert model_rows.frame[indices].equals(prepared.rows.frame[test])
    np.testing.assert_allclose(score_rows(), model.probabilities[test], rtol=1e-5)
    assert compute_auroc(prepared.test_labels, model.probabilities[test]) > 0.95
    erased = score_rows(score=pl.lit(None, pl.Float64), browser=pl.lit("s9"))
    assert erased.filter(prepared.test_labels == 0).mean() < IS_FRAUD.mean()
    assert score_rows(score=4.0).median() > 3 * score_rows(score=0.0).median()
