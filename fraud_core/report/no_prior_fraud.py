"""Performance on accounts with no fraud in training, as text."""

from collections.abc import Iterator

from fraud_core.comparison import Comparison
from fraud_core.diagnostics import Diagnostic
from fraud_core.evaluation.no_prior_fraud import MIN_FRAUDS, SUBSET_METRICS
from fraud_core.report.formatting import format_estimate, make_decimal_formatter

MIN_RETAINED_PRECISION = 0.5  # The subset's average precision, as a fraction of the overall one.
MAX_FRAUD_RATE_RATIO = 5  # The other test rows' fraud rate, as a multiple of the subset's.


def list_metrics(comparison: Comparison) -> list[str]:
    """Return the subset's metric names; none without accounts, or with too few frauds."""
    subset = comparison.no_prior_fraud
    return list(SUBSET_METRICS.values()) if subset and subset.is_measurable else []


def describe_rows(comparison: Comparison) -> str:
    subset = comparison.no_prior_fraud
    assert subset is not None
    return (
        f"{subset.row_count:,} test rows ({subset.fraud_count:,} frauds) whose account has no "
        "fraud in training"
    )


def describe_performance(comparison: Comparison) -> Iterator[str]:
    """Yield the recommended model's metrics on the subset beside the overall ones."""
    if not (subset := comparison.no_prior_fraud):
        return
    if not subset.is_measurable:
        yield (
            f"The {describe_rows(comparison)} are too few to measure separately: that needs "
            f"{MIN_FRAUDS} frauds and a legitimate row."
        )
    elif subset.row_count == len(comparison.test_set):
        yield "No test row's account has a fraud in training."
    else:
        metrics, formatter = (
            comparison.results[comparison.recommended].metrics,
            make_decimal_formatter(3),
        )
        precision, auroc = (
            f"{format_estimate(metrics[key], formatter)} against {metrics[overall].value:.3f}"
            for overall, key in SUBSET_METRICS.items()
        )
        yield (
            f"On the {describe_rows(comparison)}, its average precision is {precision} overall, "
            f"and its AUROC {auroc}."
        )


def detect_memorization(comparison: Comparison) -> Iterator[Diagnostic]:
    """Yield a warning if the overall metrics depend on accounts that had a fraud in training."""
    subset, test = comparison.no_prior_fraud, comparison.test_set
    if not subset or subset.row_count in (0, len(test)):
        return
    other_fraud_count = test.fraud_count - subset.fraud_count
    if subset.is_measurable:
        metrics = comparison.results[comparison.recommended].metrics
        overall, on_subset = (
            metrics["average_precision"],
            metrics[SUBSET_METRICS["average_precision"]],
        )
        is_inflated = (
            on_subset.value < MIN_RETAINED_PRECISION * overall.value
            and (overall - on_subset).low > 0
        )
    else:
        # One fraud is added, so that a small subset with none is no evidence.
        subset_rate = (subset.fraud_count + 1) / subset.row_count
        other_rate = other_fraud_count / (len(test) - subset.row_count)
        is_inflated = other_rate > MAX_FRAUD_RATE_RATIO * subset_rate
    if is_inflated:
        yield Diagnostic(
            f"{other_fraud_count:,} of the {test.fraud_count:,} test frauds are on accounts with a "
            "fraud in training, and the overall metrics depend on those: they do not hold for an "
            'account\'s first fraud. `split = "entity"` tests on other accounts only.',
            is_warning=True,
        )
