"""Formatting of numbers and metrics, and escaping of users' text."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.maturity import to_local_date
from fraud_core.evaluation.estimate import Estimate
from fraud_core.utils.redaction import redact_card_numbers

Formatter = Callable[[float], str]
UNDEFINED = "\N{EN DASH}"

_MAX_RELATIVE_TIME_US = 10 * 365 * MICROSECONDS["d"]
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Entities work in every Markdown dialect. The last three would start a link with no markup at all.
_MARKDOWN = re.compile(r"[\\`*\[\]<>&|~#$]|(?<![^\W_])_|_(?![^\W_])|@|:(?=//)|(?<=www)\.", re.I)


def sanitize_text(text: object) -> str:
    """Return text on one line, with no control character and nothing shaped like a card number."""
    return redact_card_numbers(_CONTROL.sub(" ", str(text)))


def escape_markdown(text: object) -> str:
    """Return `text` escaped so that Markdown renders it literally."""
    return _MARKDOWN.sub(lambda match: f"&#{ord(match[0])};", sanitize_text(text))


def make_decimal_formatter(digit_count: int) -> Formatter:
    return lambda value: f"{value:z.{digit_count}f}" if math.isfinite(value) else UNDEFINED


def format_percent(fraction: float) -> str:
    """Return a percentage with one decimal, or with two significant digits if it is under 1%."""
    if not math.isfinite(fraction):
        return UNDEFINED
    return (
        f"{fraction:z.1%}" if abs(fraction) >= 0.01 else f"{format_significant(fraction * 100, 2)}%"
    )


def format_approval_rate(alert_fraction: float) -> str:
    """Return 1 - `alert_fraction`, with enough decimals that any alert keeps it under 100%."""
    decimal_count = max(1, -1 - math.floor(math.log10(alert_fraction))) if alert_fraction else 0
    return f"{1 - alert_fraction:.{decimal_count}%}"


def format_significant(value: float, digits: int = 3) -> str:
    """Return a number with at least `digits` significant digits, and no exponent."""
    if not math.isfinite(value):
        return UNDEFINED
    decimal_count = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:z,.{min(max(decimal_count, 0), 8)}f}"


def format_exact(value: float) -> str:
    """Return the shortest text that parses to `value`, with no exponent."""
    return np.format_float_positional(value, trim="-")


def format_date(time_us: int, dataset: DatasetConfig) -> str:
    """Return the local date of a time, or its day number if the table counts time from 0."""
    if is_relative_time(time_us, dataset):
        return f"day {time_us // MICROSECONDS['d']:,}"
    return to_local_date(time_us, dataset).isoformat()


def format_date_range(first_us: int, last_us: int, dataset: DatasetConfig) -> str:
    return " to ".join(dict.fromkeys(format_date(time, dataset) for time in (first_us, last_us)))


def is_relative_time(time_us: int, dataset: DatasetConfig) -> bool:
    """Return whether a time is an offset in `time_unit`, which is stored as a date after 1970."""
    return dataset.time_unit is not None and time_us < _MAX_RELATIVE_TIME_US


def format_integer(value: float) -> str:
    return f"{value:z,.0f}" if math.isfinite(value) else UNDEFINED


def format_signed(value: float) -> str:
    return f"{value:+z.3f}" if math.isfinite(value) else UNDEFINED


def format_duration(seconds: float) -> str:
    return f"{format_significant(seconds, 2)} s" if seconds < 120 else f"{seconds / 60:,.1f} min"


def format_interval(estimate: Estimate, formatter: Formatter) -> str:
    return (
        f"{formatter(estimate.low)} to {formatter(estimate.high)}"
        if estimate.low < estimate.high
        else ""
    )


def format_estimate(estimate: Estimate | None, formatter: Formatter) -> str:
    if estimate is None or not math.isfinite(estimate.value):
        return UNDEFINED
    interval = format_interval(estimate, formatter)
    return formatter(estimate.value) + (f" ({interval})" if interval else "")


@dataclass(frozen=True)
class MetricDisplay:
    title: str
    formatter: Formatter
    description: str


METRICS = {
    "average_precision": MetricDisplay(
        "Average precision",
        make_decimal_formatter(3),
        "The fraction of alerts that are fraud, averaged over all thresholds. Chance scores the "
        "fraud rate, and 1 is perfect.",
    ),
    "auroc": MetricDisplay(
        "AUROC",
        make_decimal_formatter(3),
        "How often a fraud outscores a legitimate row. Chance scores 0.5.",
    ),
    "average_precision_no_prior_fraud": MetricDisplay(
        "Average precision, no prior fraud",
        make_decimal_formatter(3),
        "Average precision on the test rows whose account has no fraud in training. A model that "
        "has only memorised past victims scores the fraud rate of those rows.",
    ),
    "auroc_no_prior_fraud": MetricDisplay(
        "AUROC, no prior fraud", make_decimal_formatter(3), "AUROC on those rows."
    ),
    "recall_at_1pct_fpr": MetricDisplay(
        "Recall at 1% FPR",
        format_percent,
        "Fraud caught when 1% of legitimate rows are flagged (the false-positive rate).",
    ),
    "recall_at_01pct_fpr": MetricDisplay("Recall at 0.1% FPR", format_percent, "The same at 0.1%."),
    "card_precision_at_100": MetricDisplay(
        "Card precision at 100",
        make_decimal_formatter(3),
        "The fraud rate among each day's 100 riskiest accounts. Its interval is over days.",
    ),
    "fpr_at_95pct_recall": MetricDisplay(
        "FPR to catch 95%",
        format_percent,
        "Legitimate rows flagged in order to catch 95% of fraud.",
    ),
    "fpr_at_99pct_recall": MetricDisplay("FPR to catch 99%", format_percent, "The same for 99%."),
    "policy_recall": MetricDisplay(
        "Frauds caught", format_percent, "Frauds that the decision rule reviewed or declined."
    ),
    "reviews": MetricDisplay("Reviews", format_integer, "Rows sent to review."),
    "declines": MetricDisplay("Declines", format_integer, "Rows declined."),
    "saved": MetricDisplay(
        "Money saved",
        format_integer,
        "The loss of approving every row, minus approved fraud and the costs of alerts.",
    ),
    "saved_fraction": MetricDisplay(
        "Fraud loss saved", format_percent, "Money saved, over the loss of approving every row."
    ),
    "frozen_average_precision": MetricDisplay(
        "Frozen average precision",
        make_decimal_formatter(3),
        "Average precision of the first period's model, never retrained.",
    ),
    "retraining_gain": MetricDisplay(
        "Gain from retraining", format_signed, "Average precision minus the frozen model's."
    ),
    "decay_per_period": MetricDisplay(
        "Decay per period",
        make_decimal_formatter(4),
        "The slope of that gain over the frozen model's age, in periods.",
    ),
    "retraining_saved": MetricDisplay(
        "Saved by retraining",
        format_integer,
        "Money saved minus the frozen model's.",
    ),
    "mean_ratio": MetricDisplay(
        "Predicted / actual",
        make_decimal_formatter(2),
        "Predicted over observed frauds. 1 is calibrated.",
    ),
    "brier_skill": MetricDisplay(
        "Brier skill",
        make_decimal_formatter(3),
        "Squared error saved over always predicting the fraud rate.",
    ),
    "brier": MetricDisplay("Brier", format_significant, "Mean squared error of the probabilities."),
    "log_loss": MetricDisplay(
        "Log loss", format_significant, "Mean negative log-likelihood. Lower is better."
    ),
    "ece": MetricDisplay(
        "ECE",
        lambda value: format_significant(value, 2),
        "Expected calibration error, in ten bins of equal width.",
    ),
    "accuracy": MetricDisplay(
        "Accuracy",
        make_decimal_formatter(4),
        "Rows classified correctly at a threshold of 0.5. It is uninformative if fraud is rare.",
    ),
}
