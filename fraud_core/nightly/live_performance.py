"""Metrics of the service's logged answers, and of a shadow model's, on labels that have matured."""

from collections.abc import Collection
from datetime import date

import numpy as np
import polars as pl

from fraud_core.data.column_types import LABEL, ROW
from fraud_core.data.groups import group_rows
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.nightly.daily_statistics import DAY
from fraud_core.nightly.gate import (
    MIN_FRAUDS,
    MetricEstimates,
    compute_gate_metrics,
    select_finite_estimates,
)
from fraud_core.nightly.logged_answers import AnswerMatcher
from fraud_core.nightly.serving_report import LivePerformance, ShadowComparison
from fraud_core.nightly.snapshot import TableSnapshot, summarize_period, to_day_count
from fraud_core.score.results import DECISION, PROBABILITY

_GROUP = "group"  # The cluster in which a row is resampled.


def label_answers(
    answers: pl.DataFrame,
    posted_labels: pl.DataFrame,
    matcher: AnswerMatcher,
    snapshot: TableSnapshot,
    quarantined_days: Collection[date],
) -> pl.DataFrame:
    """Return the matured `answers` that have a label, with LABEL. `answers` has DAY.

    A fraud label of either the source or `posted_labels` counts. If any label was posted, an event
    that the source lacks is legitimate until it gets one, unless the service declined it.
    """
    source, quarantined = snapshot.frame, pl.lit(list(quarantined_days), pl.List(pl.Date))
    if snapshot.has_time:
        answers = answers.filter(snapshot.is_mature, ~pl.col(DAY).is_in(quarantined))
        posted_labels = posted_labels.filter(pl.col("time") <= snapshot.as_of)
    answers = matcher.add_source_rows(answers, source)
    source = source.filter(source[ROW].is_in(answers[ROW].drop_nulls().implode()))
    source_labels = source.select(
        ROW, source_label=pl.when(~pl.col(DAY).is_in(quarantined)).then(LABEL)
    )
    groups = group_rows(source, snapshot.dataset) if len(source) else np.zeros(0, np.int64)
    source_labels = source_labels.with_columns(pl.Series(_GROUP, groups, pl.Int64))
    posted = posted_labels.group_by(event_id="id").agg(posted_label=pl.max("label"))
    answers = answers.join(source_labels, ROW, "left").join(posted, "event_id", "left")

    is_presumed_legitimate = (
        pl.lit(snapshot.has_time and len(posted) > 0)
        & pl.col(ROW).is_null()
        & pl.col("event_id").is_not_null()
        & (pl.col(DECISION) != "decline")
    )
    label = pl.max_horizontal(
        "source_label", "posted_label", pl.when(is_presumed_legitimate).then(0)
    )
    answers = answers.sort("position").with_columns(
        label.alias(LABEL), pl.col(_GROUP).fill_null(len(source) + pl.int_range(pl.len()))
    )
    return answers.drop_nulls(LABEL)


def measure_live_performance(
    labelled: pl.DataFrame, snapshot: TableSnapshot
) -> LivePerformance | None:
    if (rows := _select_window(labelled, snapshot)).is_empty():
        return None
    metrics = _compute_metrics(_build_evaluation_set(rows), PROBABILITY, DECISION)
    return LivePerformance(
        versions=rows["model_version"].unique(maintain_order=True).to_list(),
        period=summarize_period(rows),
        metrics=select_finite_estimates(metrics),
    )


def compare_shadow(
    answers: pl.DataFrame, labelled: pl.DataFrame, snapshot: TableSnapshot
) -> ShadowComparison | None:
    """Compare the latest shadow model with the returned answers, on the events that both scored."""
    if (versions := answers["shadow_version"].drop_nulls()).is_empty():
        return None
    is_shadowed = pl.col("shadow_version") == (version := versions[-1])
    answers, rows = (
        answers.filter(is_shadowed),
        _select_window(labelled.filter(is_shadowed), snapshot),
    )
    agreement_count = int((answers[DECISION] == answers["shadow_decision"]).sum())
    comparison = ShadowComparison(
        version=version,
        answer_count=len(answers),
        decision_agreement=agreement_count / len(answers),
    )
    fraud_count = int(rows[LABEL].sum())
    if min(fraud_count, len(rows) - fraud_count) < MIN_FRAUDS:
        return comparison
    evaluation_set = _build_evaluation_set(rows)
    champion = _compute_metrics(evaluation_set, PROBABILITY, DECISION)
    shadow = _compute_metrics(evaluation_set, "shadow_probability", "shadow_decision")
    difference = {name: shadow[name] - champion[name] for name in shadow}
    return comparison.model_copy(
        update={
            "period": summarize_period(rows),
            "champion": select_finite_estimates(champion),
            "shadow": select_finite_estimates(shadow),
            "difference": select_finite_estimates(difference),
        }
    )


def _select_window(labelled: pl.DataFrame, snapshot: TableSnapshot) -> pl.DataFrame:
    """Return the rows of the newest `gate_window` days that have any."""
    day_count = max(to_day_count(snapshot.dataset.gate_window), 1)
    return labelled.filter(pl.col(DAY).rank("dense", descending=True) <= day_count)


def _build_evaluation_set(rows: pl.DataFrame) -> EvaluationSet:
    return EvaluationSet.from_frame(rows, rows[_GROUP].to_numpy())


def _compute_metrics(
    evaluation_set: EvaluationSet, probability_column: str, decision_column: str
) -> MetricEstimates:
    rows = evaluation_set.frame
    is_alert = (rows[decision_column] != "approve").to_numpy()
    return compute_gate_metrics(evaluation_set, rows[probability_column].to_numpy(), is_alert)
