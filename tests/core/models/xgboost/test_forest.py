import numpy as np
import pytest
import xgboost as xgb

from fraud_core.models.xgboost.forest import Forest
from fraud_core.models.xgboost.member import FRAUD_WEIGHT_ATTRIBUTE


@pytest.mark.parametrize(("types", "depth"), [("qqqq", 8), ("qqcc", 8), ("qqcc", 12)])
def test_the_forest_scores_and_explains_as_xgboost_does_in_any_batch(types, depth):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(1500, 2)).round(1)  # Rounded, so that values fall on thresholds.
    numbers[rng.random(numbers.shape) < 0.2] = np.nan
    codes = rng.integers(0, [64, 3], (1500, 2))
    matrix = np.hstack([numbers, codes]).astype(np.float32)
    risk = np.nan_to_num(numbers, nan=1) @ [1, -1] + np.isin(codes[:, 0], [0, 31, 63]) * 3
    labels = risk + (codes[:, 1] == 1) > rng.logistic(1, size=1500)
    table = xgb.DMatrix(matrix[:1000], labels[:1000], feature_types=list(types))
    shapes = [
        {"max_depth": 1},
        {"max_depth": depth, "min_child_weight": 0, "base_score": 0.02},
        {"min_child_weight": 1e9},
    ]
    boosters = [xgb.train({"objective": "binary:logistic", **shape}, table, 20) for shape in shapes]
    boosters[0].set_attr(**{FRAUD_WEIGHT_ATTRIBUTE: "1.5"})

    forest = Forest.from_boosters(boosters)
    scores = forest.predict_log_odds(matrix)
    assert (forest.bitset_forest is None) == (depth > 8)

    margins = [booster.inplace_predict(matrix, predict_type="margin") for booster in boosters]
    np.testing.assert_allclose(scores, np.mean(margins, axis=0) - 0.5, atol=1e-5)
    for part in (slice(0), slice(7, 8), slice(20, 35), slice(20, 36), slice(100, 1130)):
        np.testing.assert_array_equal(forest.predict_log_odds(matrix[part]), scores[part])

    rows = xgb.DMatrix(matrix, feature_types=list(types))
    expected = np.mean(
        [booster.predict(rows, pred_contribs=True, approx_contribs=True) for booster in boosters], 0
    ).T
    actual = forest.compute_contributions(
        matrix, forest.compute_node_means(), np.array([1, 0, 2, 1])
    )
    np.testing.assert_allclose(
        actual, [expected[1], expected[0] + expected[3], expected[2]], atol=1e-5
    )
