"""Training-serving skew: logged features and scores against those that training computes."""

import numpy as np
import polars as pl

from fraud_core.data.column_types import ROW, TIME
from fraud_core.nightly.logged_answers import AnswerMatcher
from fraud_core.nightly.monitoring import ModelEvaluator
from fraud_core.nightly.serving_report import ServingSkew
from fraud_core.score.results import PROBABILITY

SAMPLE_SIZE = 2_000
REPORTED_FEATURE_COUNT = 20
SCORE_TOLERANCE = 1e-5
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-4, 1e-6  # Features are float32.


def measure_skew(
    answers: pl.DataFrame, matcher: AnswerMatcher, champion: ModelEvaluator
) -> ServingSkew | None:
    """Recompute a sample of the champion's `answers`. None if the source has none of them."""
    bundle, source = champion.bundle, champion.frame
    answers = answers.filter(pl.col("model_version").str.contains(f"@{bundle.sha256[:12]}"))
    if TIME in source:
        answers = answers.filter(pl.col("event_time") <= source[TIME].max())
    answers = answers.sample(min(len(answers), SAMPLE_SIZE), seed=0)
    answers = matcher.add_source_rows(answers, source).drop_nulls(ROW)
    answers, events, feature_bytes = matcher.read_events(answers)
    if answers.is_empty():
        return None

    rows, features, probabilities = champion.score_rows(answers[ROW])
    served_features = np.frombuffer(b"".join(feature_bytes), np.float32).reshape(features.shape)
    is_equal = _compare_numbers(served_features, features)
    fractions = dict(zip(bundle.plan.features, (1 - is_equal.mean(axis=0)).tolist(), strict=True))
    fractions |= {
        name: 1 - float(_compare_columns(events[name], rows[name]).mean())
        for name in bundle.plan.columns
    }
    # Columns come first: one that differs is the cause of the features that derive from it.
    names = sorted(fractions, key=lambda name: (name not in bundle.plan.columns, -fractions[name]))
    names = [name for name in names if fractions[name]][:REPORTED_FEATURE_COUNT]
    differences = np.abs(answers[PROBABILITY].to_numpy() - probabilities)
    return ServingSkew(
        version=answers["model_version"][-1],
        sample_count=len(answers),
        score_mismatch_fraction=float(np.mean(differences > SCORE_TOLERANCE)),
        max_score_difference=float(differences.max()),
        features={name: fractions[name] for name in names},
    )


def _compare_columns(served: pl.Series, recomputed: pl.Series) -> np.ndarray:
    if recomputed.dtype.is_float():
        return _compare_numbers(served.to_numpy(), recomputed.to_numpy())
    return served.cast(recomputed.dtype, strict=False).eq_missing(recomputed).to_numpy()


def _compare_numbers(served: np.ndarray, recomputed: np.ndarray) -> np.ndarray:
    return np.isclose(served, recomputed, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True)
