"""What a retraining run measures on the scoring service's event log."""

from datetime import date
from typing import Annotated

from pydantic import BaseModel, Field

from fraud_core.nightly.gate import MetricEstimates

DESCRIBED_FEATURE_COUNT = 3


class PeriodSummary(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """The size and the date range of a set of rows."""

    first: date
    last: date
    row_count: Annotated[int, Field(alias="rows")]
    fraud_count: Annotated[int, Field(alias="frauds")]

    def __str__(self) -> str:
        return f"{self.first} to {self.last}: {self.row_count:,} rows, {self.fraud_count:,} frauds"


class ServingSkew(BaseModel, frozen=True):
    """The champion's logged answers, against the same events recomputed from the source."""

    version: str
    sample_count: int
    score_mismatch_fraction: float
    max_score_difference: float
    features: dict[str, float]  # The fraction of the sample that differs, where it is above 0.

    @property
    def has_mismatches(self) -> bool:
        return bool(self.score_mismatch_fraction or self.features)

    def __str__(self) -> str:
        if not self.has_mismatches:
            return f"No training-serving skew in {self.sample_count:,} answers of {self.version}."
        largest = list(self.features.items())[:DESCRIBED_FEATURE_COUNT]
        features = ", ".join(f"{name} ({fraction:.1%})" for name, fraction in largest)
        return (
            f"Training-serving skew of {self.version}: {self.score_mismatch_fraction:.1%} of "
            f"{self.sample_count:,} scores differ, by up to {self.max_score_difference:.2g}."
        ) + (f" Inputs that differ: {features}." if features else "")


class LivePerformance(BaseModel, frozen=True):
    """The metrics of the probabilities and decisions that the service returned."""

    versions: list[str]
    period: PeriodSummary
    metrics: MetricEstimates

    def __str__(self) -> str:
        precision = self.metrics.get("average_precision", "undefined")
        return f"Live average precision is {precision} ({self.period})."


class ShadowComparison(BaseModel, frozen=True):
    """The latest shadow model, against the answers that were returned for the same events."""

    version: str
    answer_count: int
    decision_agreement: float  # The fraction of all its answers, matured or not.
    period: PeriodSummary | None = None  # Of the matured answers. None until there are any.
    champion: MetricEstimates = {}
    shadow: MetricEstimates = {}
    difference: MetricEstimates = {}  # Shadow minus champion, paired.

    def __str__(self) -> str:
        text = (
            f"Shadow {self.version} agrees with the champion on {self.decision_agreement:.1%} of "
            f"{self.answer_count:,} decisions."
        )
        if not (gain := self.difference.get("average_precision")):
            return f"{text} Too few labels have matured to compare them."
        return f"{text} Its average precision differs by {gain} ({self.period})."


class ServingReport(BaseModel, frozen=True):
    """A part is None if the event log has no answer that it applies to."""

    answer_count: int = 0
    skew: ServingSkew | None = None
    live: LivePerformance | None = None
    shadow: ShadowComparison | None = None
    error: str | None = None  # Why the event log could not be evaluated.

    def format_lines(self) -> list[str]:
        lines = [str(part) for part in (self.live, self.skew, self.shadow) if part]
        return lines + ([f"The event log was not evaluated: {self.error}"] if self.error else [])
