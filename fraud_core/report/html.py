"""report.html: a summary and its evidence, in one self-contained file."""

from fraud_core.comparison import Comparison
from fraud_core.evaluation.costs import PolicyOutcome, evaluate_reviews
from fraud_core.evaluation.curves import find_operating_thresholds
from fraud_core.evaluation.no_prior_fraud import SUBSET_METRICS
from fraud_core.models.policy import estimate_daily_rows
from fraud_core.report import (
    costs,
    decision,
    leaderboard,
    model_cards,
    no_prior_fraud,
    plots,
    summary,
)
from fraud_core.report.formatting import METRICS
from fraud_core.report.templating import render_template

MAX_IMPORTANCES = 12
_CALIBRATION_METRICS = ("mean_ratio", "brier_skill", "brier", "log_loss", "ece", "accuracy")
_COST_METRICS = ("fpr_at_95pct_recall", "fpr_at_99pct_recall")


def render_report(comparison: Comparison) -> str:
    recommended = comparison.results[comparison.recommended]
    policy = comparison.policy
    ranking_metrics = [
        key
        for key in METRICS
        if key in recommended.metrics
        and key not in (*_CALIBRATION_METRICS, *_COST_METRICS, *SUBSET_METRICS.values())
    ]
    diagnostics = summary.collect_diagnostics(comparison)
    return render_template(
        "report.html",
        comparison=comparison,
        recommended=recommended,
        summary=summary,
        leaderboard=leaderboard,
        plots=plots,
        model_cards=model_cards,
        warnings=[diagnostic for diagnostic in diagnostics if diagnostic.is_warning],
        notes=[diagnostic for diagnostic in diagnostics if not diagnostic.is_warning],
        ranking_metrics=ranking_metrics,
        calibration_metrics=_CALIBRATION_METRICS,
        policy=policy,
        costs=costs,
        decision=decision,
        no_prior_fraud=no_prior_fraud,
        outcome=comparison.outcomes[comparison.recommended],
        alternatives=costs.evaluate_alternatives(comparison),
        daily_rows=estimate_daily_rows(comparison.prepared.frame),
        operating_points=_evaluate_operating_points(comparison),
        importances=_normalize_importances(
            comparison.models[comparison.recommended].feature_importances
        ),
    )


def _evaluate_operating_points(
    comparison: Comparison,
) -> list[tuple[str, float | None, PolicyOutcome]]:
    """Return each goal's threshold and outcome, and the policy's, by ascending alert count."""
    name, policy = comparison.recommended, comparison.policy
    scores = comparison.results[name].scores
    points: list[tuple[str, float | None, PolicyOutcome]] = [
        (goal, threshold, evaluate_reviews(policy, scores > threshold, comparison.test_set))
        for goal, threshold in find_operating_thresholds(comparison.curves[name]).items()
    ]
    points.append(("The decision rule", policy.threshold, comparison.outcomes[name]))
    return sorted(points, key=lambda point: point[2].alert_count)


def _normalize_importances(importances: dict[str, float]) -> dict[str, float]:
    top_names = sorted(importances, key=lambda name: -importances[name])[:MAX_IMPORTANCES]
    return {
        name: importances[name] / sum(importances.values())
        for name in top_names
        if importances[name]
    }
