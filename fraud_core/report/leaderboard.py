"""The columns, row order and published results that all leaderboard renderings share."""

import math

from fraud_core.comparison import Comparison, LeaderboardEntry
from fraud_core.data.sources.fdb import get_published_results
from fraud_core.report.formatting import METRICS, UNDEFINED, format_duration


def rank_results(comparison: Comparison) -> list[LeaderboardEntry]:
    """Return the results by descending average precision on the test rows."""
    results = comparison.results.values()
    return sorted(results, key=lambda result: -result.metrics["average_precision"].value)


def format_times(comparison: Comparison, name: str) -> tuple[str, str]:
    """Return how long a model took to fit, and to score the test rows."""
    if model := comparison.models.get(name):
        return format_duration(model.fit_seconds), format_duration(model.score_seconds)
    return UNDEFINED, UNDEFINED


def format_published_results(comparison: Comparison, metrics: list[str]) -> dict[str, list[str]]:
    """Return published metrics on the same test rows, by system. A sampled dataset has none."""
    return {
        result.system: [METRICS[key].formatter(getattr(result, key, math.nan)) for key in metrics]
        for result in get_published_results(comparison.dataset, len(comparison.test_set))
    }
