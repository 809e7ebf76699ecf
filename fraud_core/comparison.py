"""The result of a benchmark: each model's metrics on the same test rows."""

import html
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_types import REPORT_COLUMN_PREFIX, ROW, ColumnType
from fraud_core.diagnostics import Diagnostic
from fraud_core.evaluation.costs import PolicyOutcome, evaluate_actions
from fraud_core.evaluation.curves import ReliabilityCurve, compute_reliability
from fraud_core.evaluation.estimate import Estimate, flatten_estimates
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.metrics import ThresholdCurve
from fraud_core.evaluation.no_prior_fraud import NoPriorFraudSubset
from fraud_core.evaluation.segments import (
    FraudGroup,
    SegmentMetrics,
    compute_recall_by_group,
    compute_segment_metrics,
)
from fraud_core.evaluation.selection import ModelSelection
from fraud_core.models.policy import APPROVE, REVIEW, Policy
from fraud_core.prepare import Prepared
from fraud_core.train import Trained
from fraud_core.utils.redaction import redact_card_numbers

if TYPE_CHECKING:
    import pandas as pd

INCUMBENT = "baseline_score"
MAIN_METRICS = ("average_precision", "auroc", "recall_at_1pct_fpr", "mean_ratio")
_PERSONAL_TYPES = (ColumnType.TEXT, ColumnType.URL, ColumnType.EMAIL, ColumnType.IP)


@dataclass(frozen=True)
class SkippedModel:
    """A model with no result: it does not apply here, or it failed."""

    name: str
    reason: str
    failed: bool = False


@dataclass(frozen=True)
class LeaderboardEntry:
    """A row of the leaderboard: a model, or the incumbent."""

    name: str
    title: str
    scores: np.ndarray  # For the test rows. A model's are probabilities.
    metrics: dict[str, Estimate]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `benchmark` or `compare`: every model's metrics on the same test rows.

    A notebook displays it as its leaderboard.

    Attributes:
        recommended: The name of the model that was selected on the training rows.
        leaderboard: A row for each model, as in leaderboard.csv.
        differences: Paired differences between models, as in differences.csv.
        predictions: Each test row's label and probabilities.
        models: The trained models by name.
        skipped: The models that failed or do not apply, with the reasons.

    Example:
        >>> from fraud_core import load_dataset
        >>> from fraud_core.benchmark import benchmark
        >>> dataset = load_dataset("ato-small", source="generated:ato?rows=20000&seed=1")
        >>> comparison = benchmark(dataset, ["logistic"])
        >>> comparison.recommended, comparison.leaderboard.height
        ('logistic', 1)
    """

    prepared: Prepared
    models: dict[str, Trained]  # Simplest first.
    skipped: list[SkippedModel]
    selection: ModelSelection
    test_set: EvaluationSet
    results: dict[str, LeaderboardEntry]  # The models, then the incumbent if there is one.
    actions: np.ndarray  # The recommended model's action for each test row.
    alert_count: Estimate  # The number of alerts behind `recall_at_same_alerts`.
    no_prior_fraud: NoPriorFraudSubset | None  # None if the table has no accounts.

    def __repr__(self) -> str:
        return f"{self._caption}\n{self._build_display_table().to_string()}"

    def _repr_html_(self) -> str:
        # The classes stop MathJax from typesetting text between dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self._caption)}</p>'
            f"{self._build_display_table().to_html(escape=True, border=0)}</div>"
        )

    @property
    def _caption(self) -> str:
        return redact_card_numbers(
            f"{self.dataset.name}{' (hindsight data)' * self.dataset.hindsight}: "
            f"{len(self.test_set):,} test rows, {self.test_set.fraud_count:,} frauds, 95% intervals"
            + "".join(f". {model.name}: {model.reason}" for model in self.skipped)
        )

    def _build_display_table(self) -> "pd.DataFrame":
        import pandas as pd

        rows = {
            name: {"title": result.title, "recommended": "yes" * (name == self.recommended)}
            | {key: str(result.metrics.get(key, "")) for key in MAIN_METRICS}
            for name, result in self.results.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index")

    @property
    def dataset(self) -> DatasetConfig:
        return self.prepared.dataset

    @property
    def recommended(self) -> str:
        return self.selection.model

    @property
    def policy(self) -> Policy:
        """The recommended model's policy."""
        return self.models[self.recommended].policy

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The diagnostics of reading, splitting and training."""
        model_diagnostics = [
            Diagnostic(f"{self.results[name].title}: {diagnostic.text}", diagnostic.is_warning)
            for name, model in self.models.items()
            for diagnostic in model.diagnostics
        ]
        return [*self.prepared.diagnostics, *model_diagnostics]

    def difference(self, name: str, other: str, metric: str = "average_precision") -> Estimate:
        """Return `metric` of `name` minus that of `other`, with a paired interval."""
        return self.results[name].metrics[metric] - self.results[other].metrics[metric]

    def figures(self, name: str) -> dict[str, float]:
        """Return the finite metrics, interval bounds and timings of the entry `name`."""
        metrics = flatten_estimates(self.results[name].metrics)
        if subset := self.no_prior_fraud:
            metrics["rows_no_prior_fraud"] = subset.row_count
            metrics["frauds_no_prior_fraud"] = subset.fraud_count
        if model := self.models.get(name):
            metrics["held_average_precision"] = self.selection.average_precision[name].value
            metrics |= {"fit_seconds": model.fit_seconds, "score_seconds": model.score_seconds}
        return {key: float(value) for key, value in metrics.items() if np.isfinite(value)}

    @cached_property
    def leaderboard(self) -> pl.DataFrame:
        rows = [
            {"model": name, "recommended": name == self.recommended}
            | self.figures(name)
            | {"hindsight": self.dataset.hindsight}
            | ({"base": base} if (base := get_base_encoder(self.models, name)) else {})
            for name in self.results
        ]
        return pl.DataFrame(rows, infer_schema_length=None)

    @cached_property
    def differences(self) -> pl.DataFrame:
        """Every metric of every result minus that of every other, with paired intervals."""
        return compute_differences(self.results).with_columns(hindsight=self.dataset.hindsight)

    @property
    def predictions(self) -> pl.DataFrame:
        """Each test row's index in the source, its label, and each model's probability."""
        columns = {"row": self.test_set.frame[ROW], "label": self.test_set.labels.astype(np.int8)}
        scores = {name: self.results[name].scores for name in self.models}
        return pl.DataFrame(columns | scores).sort("row")

    @cached_property
    def curves(self) -> dict[str, ThresholdCurve]:
        return {
            name: ThresholdCurve.from_scores(
                self.test_set.labels, result.scores, self.test_set.weights
            )
            for name, result in self.results.items()
        }

    @cached_property
    def reliability_curves(self) -> dict[str, ReliabilityCurve]:
        fraud_count = self.test_set.fraud_count
        return {name: compute_reliability(self.curves[name], fraud_count) for name in self.models}

    def choose_actions(self, name: str) -> np.ndarray:
        """Return the action for each test row of a model's own policy, or of the incumbent.

        The incumbent reviews its top scores. Ties cannot be separated by a threshold, so their
        number is the attainable one that is nearest to `alert_count`.
        """
        scores = self.results[name].scores
        if model := self.models.get(name):
            return model.policy.choose_actions(scores, self.test_set.frame, validate_signs=False)
        curve = self.curves[name]
        index = 1 + np.abs(curve.alerts[1:] - self.alert_count.value).argmin()
        return np.where((scores >= curve.thresholds[index]) & (scores > -np.inf), REVIEW, APPROVE)

    @cached_property
    def outcomes(self) -> dict[str, PolicyOutcome]:
        """The outcome of `choose_actions` for each entry. All models have the same costs."""
        return {
            name: evaluate_actions(self.policy, self.choose_actions(name), self.test_set)
            for name in self.results
        }

    @cached_property
    def report_segments(self) -> dict[str, list[FraudGroup]]:
        """The recommended policy's recall by each column of `reports` that `segments` names."""
        test, is_flagged = self.test_set, self.actions != APPROVE
        return {
            name: compute_recall_by_group(test, REPORT_COLUMN_PREFIX + name, is_flagged)
            for name in self.dataset.segments
            if name not in test.frame
        }

    @cached_property
    def segments(self) -> dict[str, list[SegmentMetrics]]:
        """The recommended model's errors by each column of `protected` and `segments`."""
        dataset, column_types = self.dataset, self.prepared.schema.column_types
        policy = self.policy
        currencies = policy.get_currencies(self.test_set.frame) if policy.currency else None
        return {
            column: compute_segment_metrics(
                self.test_set,
                column,
                self.results[self.recommended].scores,
                self.actions != APPROVE,
                anonymize=column in (dataset.id, dataset.account)
                or column_types.get(column) in _PERSONAL_TYPES,
                currencies=currencies if column == policy.amount else None,
            )
            for column in dict.fromkeys([*dataset.protected, *dataset.segments])
            if column in self.test_set.frame
        }


def compute_differences(results: dict[str, LeaderboardEntry]) -> pl.DataFrame:
    """Return each entry minus each earlier one, on every metric that both have."""
    rows = [
        (name, other, metric, difference.value, difference.low, difference.high)
        for index, (name, result) in enumerate(results.items())
        for other in list(results)[:index]
        for metric, estimate in result.metrics.items()
        if metric in results[other].metrics
        for difference in [estimate - results[other].metrics[metric]]
    ]
    schema: dict[str, pl.DataType] = dict.fromkeys(("model", "minus", "metric"), pl.String())
    schema |= dict.fromkeys(("difference", "low", "high"), pl.Float64())
    return pl.DataFrame(rows, schema=schema, orient="row").fill_nan(None)


def get_base_encoder(models: dict[str, Trained], name: str) -> str | None:
    """Return the pretrained encoder of the model `name`, or None if it has none."""
    return str(models[name].facts.get("base", "")) or None if name in models else None
