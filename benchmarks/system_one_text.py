"""Does System One help on real text? Five pooled folds of the SMS Spam Collection.

The tree under it sees only each message's length and counts. Repeated messages share a fold.
"""

import sys
from dataclasses import replace

import numpy as np
import polars as pl

from benchmarks.common import get_data_directory, print_table
from fraud_core.data.column_types import LABEL, ColumnType
from fraud_core.data.ordering import find_first_occurrences
from fraud_core.data.split import Split
from fraud_core.data.splitter import build_split_from_indices
from fraud_core.evaluation.intervals import compute_ranking_metrics
from fraud_core.evaluation.resamples import Resamples
from fraud_core.features.encoders.derived_columns import derive_numeric_columns
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from fraud_core.models.base import FitContext, Model
from fraud_core.models.bundle import to_log_odds
from fraud_core.models.calibration import fit_calibration
from fraud_core.models.system_one.blend import SystemOneBlend
from fraud_core.models.system_one.model import SystemOne
from fraud_core.models.xgboost.model import BaggedXGBoost

FOLD_COUNT = 5
TEXT = {"message": ColumnType.TEXT}
TREE = "Tree on length and counts"


def read_messages() -> pl.DataFrame:
    frame = pl.read_csv(get_data_directory() / "own" / "sms_spam.csv.gz")
    return frame.select("message", (pl.col("kind") == "spam").cast(pl.Int8).alias(LABEL))


def build_splits(frame: pl.DataFrame) -> list[Split]:
    groups, all_indices = find_first_occurrences(frame["message"]), np.arange(frame.height)
    folds = build_split_from_indices(
        frame, "random", all_indices, all_indices[:0], groups
    ).assign_folds(FOLD_COUNT, seed=0)
    return [
        build_split_from_indices(
            frame, "random", all_indices[folds != fold], all_indices[folds == fold], groups
        )
        for fold in range(FOLD_COUNT)
    ]


def build_model_inputs(frame: pl.DataFrame) -> tuple[ModelInput, ModelInput]:
    derived_columns = derive_numeric_columns(TEXT, has_time=False)
    counts = frame.select(**{name: column.expression for name, column in derived_columns.items()})
    no_features = np.empty((frame.height, 0), np.float32)
    count_plan = FeaturePlan(inputs=dict.fromkeys(derived_columns, ColumnType.NUMBER))
    return (
        ModelInput(frame.select("message"), no_features, FeaturePlan(inputs=TEXT)),
        ModelInput(counts.cast(pl.Float64), no_features, count_plan),
    )


def fit_calibrated_logits(model: Model, rows: ModelInput, split: Split) -> np.ndarray:
    """Fit, and return calibrated log-odds as a child model would get them."""
    log_odds = model.fit(rows, split, FitContext(threads=pl.thread_pool_size()))
    indices = np.flatnonzero(~np.isnan(log_odds))
    calibration = fit_calibration(
        log_odds[indices], split.labels[indices], groups=split.groups[indices]
    )
    log_odds[split.test] = model.score(rows, split.test)
    scored = ~np.isnan(log_odds)
    log_odds[scored] = to_log_odds(calibration.to_probabilities(log_odds[scored]))
    return log_odds


def score_fold(
    text: ModelInput, counts: ModelInput, split: Split
) -> tuple[pl.DataFrame, SystemOne]:
    test, tree_settings = split.test, BaggedXGBoost.presets["default"]
    tree = fit_calibrated_logits(BaggedXGBoost(tree_settings), counts, split)
    text_tree = fit_calibrated_logits(BaggedXGBoost(tree_settings), text, split)

    rows = replace(text, parent_scores={"xgboost": tree})
    model = SystemOne(SystemOne.presets["cpu"])
    out_of_fold_logits = model.fit(rows, split, FitContext(threads=pl.thread_pool_size()))
    corrections, encoded = model.compute_corrections(rows, test), model.is_encoded(rows, test)
    gated, ungated = tree[test] + corrections * encoded, tree[test] + corrections

    out_of_fold_logits[test] = gated
    blend_input = replace(text, parent_scores={"xgboost": tree, "system_one": out_of_fold_logits})
    blend = fit_calibrated_logits(
        SystemOneBlend(SystemOneBlend.presets["default"]), blend_input, split
    )
    scores = {
        TREE: tree[test],
        "System One on that tree": gated,
        "System One with no gate": ungated,
        "Blend": blend[test],
        "Tree with full text features": text_tree[test],
    }
    return pl.DataFrame({"row": test, "encoded": encoded, **scores}), model


def main() -> None:
    frame = read_messages()
    splits, folds = build_splits(frame), []
    for split in splits:
        scores, model = score_fold(*build_model_inputs(frame), split)
        folds.append(scores)
        print(f"fold {len(folds)}: {model.get_fitted_params()}", file=sys.stderr)
    pooled = pl.concat(folds).sort("row")
    labels, resamples = frame[LABEL].to_numpy(), Resamples.draw(splits[0].groups)
    precision = {
        column.name: compute_ranking_metrics(labels, column.to_numpy(), None, resamples)[
            "average_precision"
        ]
        for column in pooled.drop("row", "encoded")
    }
    encoded_fractions = {"System One with no gate": 1.0} | dict.fromkeys(
        ["System One on that tree", "Blend"], pooled["encoded"].to_numpy().mean()
    )
    lines = []
    for name, estimate in precision.items():
        gain = estimate - precision[TREE]
        lines.append(
            [
                name,
                f"{estimate.value:.4f} [{estimate.low:.4f}, {estimate.high:.4f}]",
                f"{gain.value:+.4f} [{gain.low:+.4f}, {gain.high:+.4f}]",
                f"{encoded_fractions.get(name, 0):.0%}",
            ]
        )
    title = f"SMS spam, base {model.get_fitted_params()['base']}"
    print_table(
        [title, "Average precision", "Paired difference from the first tree", "Encoded"], lines
    )


if __name__ == "__main__":
    main()
