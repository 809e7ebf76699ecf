"""The result of a backtest: metrics and costs by period, pooled, and without retraining."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from fraud_core.comparison import (
    INCUMBENT,
    Comparison,
    LeaderboardEntry,
    SkippedModel,
    compute_differences,
)
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_types import ROW, TIME
from fraud_core.data.periods import Period, to_local_time
from fraud_core.diagnostics import Diagnostic
from fraud_core.evaluation.costs import PolicyOutcome, evaluate_actions
from fraud_core.evaluation.estimate import Estimate, flatten_estimates
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.intervals import compute_ranking_metrics, measure
from fraud_core.models.policy import Policy
from fraud_core.prepare import Prepared
from fraud_core.train import Trained


@dataclass(frozen=True)
class PeriodResult:
    """What a backtest keeps of one period's `Comparison`, which holds the whole table."""

    period: Period
    training_row_count: int
    row_count: int
    fraud_count: int
    recommended: str
    leaderboard: pl.DataFrame
    results: dict[str, LeaderboardEntry]
    actions: dict[str, np.ndarray]
    diagnostics: list[Diagnostic]  # Of training.

    @classmethod
    def from_comparison(cls, period: Period, comparison: Comparison) -> Self:
        return cls(
            period=period,
            training_row_count=len(comparison.prepared.split.train),
            row_count=len(comparison.test_set),
            fraud_count=comparison.test_set.fraud_count,
            recommended=comparison.recommended,
            leaderboard=comparison.leaderboard,
            results=comparison.results,
            actions={name: comparison.choose_actions(name) for name in comparison.results},
            diagnostics=comparison.diagnostics[len(comparison.prepared.diagnostics) :],
        )


@dataclass(frozen=True, repr=False)
class Backtest:
    """The result of `backtest`. A frozen model is the first period's, never retrained.

    Attributes:
        table: A row for each period and model, as in backtest.csv.
        leaderboard: A row for each model over all periods, as in backtest_pooled.csv.
        differences: Pooled paired differences between models, as in backtest_differences.csv.
        predictions: Each test row's period, label and probabilities.
        recommended: The model that was selected before the first period.
        skipped: The models that failed or do not apply. They are not trained in later periods.

    Example:
        >>> from fraud_core import load_dataset
        >>> from fraud_core.backtest import backtest
        >>> dataset = load_dataset("generated:ato?rows=8000", test_from=60, test_until=80)
        >>> backtest(dataset, ["logistic"], period="10d").table["period"].to_list()
        [1, 2]
    """

    prepared: Prepared
    period_length: str
    periods: list[PeriodResult]  # With the metrics of costs and of the frozen models.
    results: dict[str, LeaderboardEntry]  # Pooled, for the entries that every period has.
    outcomes: dict[tuple[int, str], PolicyOutcome]  # By period number and entry.
    test_set: EvaluationSet  # The rows of all periods.
    policy: Policy  # The first period's. Its costs price every period, so that they add up.
    recommended: str
    skipped: list[SkippedModel]

    def __repr__(self) -> str:
        return (
            f"Backtest({self.dataset.name!r}, {len(self.periods)} periods of {self.period_length})"
        )

    @property
    def dataset(self) -> DatasetConfig:
        return self.prepared.dataset

    def difference(self, name: str, other: str, metric: str = "average_precision") -> Estimate:
        """Return the pooled `metric` of `name` minus that of `other`, with a paired interval."""
        return self.results[name].metrics[metric] - self.results[other].metrics[metric]

    @cached_property
    def table(self) -> pl.DataFrame:
        rows = [
            {
                "period": number,
                "period_start": to_local_time(result.period.start, self.dataset).isoformat(),
                "period_end": to_local_time(result.period.end, self.dataset).isoformat(),
                "model": row["model"],
                "training_rows": result.training_row_count,
                "rows": result.row_count,
                "frauds": result.fraud_count,
                **row,
                **self._flatten_entry(result.results[row["model"]]),
            }
            for number, result in enumerate(self.periods, 1)
            for row in result.leaderboard.iter_rows(named=True)
        ]
        return pl.DataFrame(rows, infer_schema_length=None)

    @cached_property
    def leaderboard(self) -> pl.DataFrame:
        rows = [
            {"model": name, "recommended": name == self.recommended} | self._flatten_entry(result)
            for name, result in self.results.items()
        ]
        return pl.DataFrame(rows, infer_schema_length=None)

    @cached_property
    def differences(self) -> pl.DataFrame:
        return compute_differences(self.results).with_columns(hindsight=self.dataset.hindsight)

    @property
    def costs(self) -> pl.DataFrame:
        """A row for each period, entry and currency."""
        rows = [
            {"period": number, "model": name, "currency": code or None}
            | {"frauds": totals.fraud_count, "fraud_amount": totals.fraud_total.value}
            | {"loss": totals.loss.value, "saved": totals.saved.value}
            for (number, name), outcome in self.outcomes.items()
            for code, totals in outcome.costs.items()
        ]
        return pl.DataFrame(rows, infer_schema_length=None).fill_nan(None)

    @property
    def predictions(self) -> pl.DataFrame:
        row_counts = [result.row_count for result in self.periods]
        columns = {
            "row": self.test_set.frame[ROW],
            "period": np.repeat(np.arange(1, len(row_counts) + 1), row_counts),
            "label": self.test_set.labels.astype(np.int8),
        }
        scores = {name: entry.scores for name, entry in self.results.items() if name != INCUMBENT}
        return pl.DataFrame(columns | scores).sort("row")

    def _flatten_entry(self, entry: LeaderboardEntry) -> dict[str, Any]:
        return flatten_estimates(entry.metrics) | {
            "currency": self.policy.main_currency or None,
            "hindsight": self.dataset.hindsight,
        }


def pool_periods(
    prepared: Prepared,
    period_length: str,
    periods: Sequence[PeriodResult],
    frozen_models: Sequence[Trained],
    skipped: Sequence[SkippedModel],
) -> Backtest:
    """Price each period, compare it with the frozen models, and evaluate all periods together.

    `prepared.split.test` holds the rows of all `periods`, and `frozen_models` have scored them.
    """
    indices, policy = prepared.split.test, frozen_models[0].policy
    test_set = EvaluationSet.from_frame(prepared.frame[indices], prepared.split.groups[indices])
    frozen = {}
    for model in frozen_models:
        scores = model.probabilities[indices]
        actions = model.policy.choose_actions(scores, test_set.frame, validate_signs=False)
        frozen[model.name] = (scores, actions)

    def evaluate_entry(
        entry: LeaderboardEntry, actions: np.ndarray, rows: slice
    ) -> tuple[LeaderboardEntry, PolicyOutcome]:
        subset = test_set.select_rows(rows)
        outcome = evaluate_actions(policy, actions, subset)
        metrics = _get_cost_metrics(outcome, policy)
        if entry.name in frozen:
            frozen_scores, frozen_actions = (values[rows] for values in frozen[entry.name])
            precision, frozen_precision = (
                _estimate_precision(subset, scores) for scores in (entry.scores, frozen_scores)
            )
            metrics["frozen_average_precision"] = frozen_precision
            metrics["retraining_gain"] = precision - frozen_precision
            if totals := evaluate_actions(policy, frozen_actions, subset).costs.get(
                policy.main_currency
            ):
                metrics["retraining_saved"] = totals.loss - metrics["loss"]
        return replace(entry, metrics=entry.metrics | metrics), outcome

    times, outcomes, priced_periods = test_set.frame[TIME].to_numpy(), {}, []
    for number, result in enumerate(periods, 1):
        rows, entries = result.period.select_indices(times), {}
        for name, entry in result.results.items():
            entries[name], outcomes[number, name] = evaluate_entry(
                entry, result.actions[name], rows
            )
        priced_periods.append(replace(result, results=entries))

    pooled = {}
    for name, entry in periods[-1].results.items():
        scores = np.concatenate([result.results[name].scores for result in periods])
        actions = np.concatenate([result.actions[name] for result in periods])
        compute_metrics = measure if name in frozen else compute_ranking_metrics
        metrics = compute_metrics(test_set.labels, scores, test_set.weights, test_set.resamples)
        if name in frozen and len(periods) > 1:
            metrics["decay_per_period"] = _estimate_decay(priced_periods, name)
        entry = replace(entry, scores=scores, metrics=metrics)
        pooled[name], _ = evaluate_entry(entry, actions, slice(None))
    # If the first selection failed in a later period, the next one that did not takes its place.
    recommended = next(result.recommended for result in periods if result.recommended in pooled)
    return Backtest(
        prepared=prepared,
        period_length=period_length,
        periods=priced_periods,
        results=pooled,
        outcomes=outcomes,
        test_set=test_set,
        policy=policy,
        recommended=recommended,
        skipped=list(skipped),
    )


def _get_cost_metrics(outcome: PolicyOutcome, policy: Policy) -> dict[str, Estimate]:
    """Return the counts of `outcome`, and its money on the rows in the main currency."""
    metrics = {
        "reviews": outcome.reviews,
        "declines": outcome.declines,
        "policy_recall": outcome.recall,
        "policy_fpr": outcome.fpr,
    }
    if totals := outcome.costs.get(policy.main_currency):
        metrics |= {"fraud_amount": totals.fraud_total, "money_recall": totals.recall}
        metrics |= {"loss": totals.loss, "saved": totals.saved}
        metrics["saved_fraction"] = totals.saved_fraction
    return metrics


def _estimate_precision(evaluation_set: EvaluationSet, scores: np.ndarray) -> Estimate:
    labels, weights = evaluation_set.labels, evaluation_set.weights
    metrics = compute_ranking_metrics(labels, scores, weights, evaluation_set.resamples)
    return metrics["average_precision"]


def _estimate_decay(periods: Sequence[PeriodResult], name: str) -> Estimate:
    """Return the average precision that the frozen model loses for each period of its age.

    It is the least-squares slope of `retraining_gain` through the origin, weighted by fraud count.
    The difference from the retrained model cancels the periods' own difficulty.
    """
    first = periods[0].period
    ages = np.array([result.period.start - first.start for result in periods])
    ages = ages[:, None] / (first.end - first.start)
    gains = np.array(
        [result.results[name].metrics["retraining_gain"].replicates for result in periods]
    )
    weights = np.array([result.fraud_count for result in periods])[:, None] * np.isfinite(gains)
    covariance = (weights * ages * np.nan_to_num(gains)).sum(axis=0)
    return Estimate(covariance) / Estimate((weights * ages**2).sum(axis=0))
