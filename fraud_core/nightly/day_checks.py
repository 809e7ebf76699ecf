"""Checks of one day against a baseline.

The limits are wide on purpose. They detect a broken feed, and pass what a model should learn: a
low-volume weekend, a sale, a new type of fraud.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date

from scipy import special

from fraud_core.nightly.attacks import TrafficAnalyzer
from fraud_core.nightly.daily_statistics import ColumnStatistics, DailyStatistics
from fraud_core.nightly.issues import CheckName, DataQualityIssue, IssueKey

MIN_ROWS = 20  # No check applies to fewer rows.
MIN_COUNT_RATIO = 0.2  # A count below this fraction of the baseline is an issue.
AMOUNT_FACTOR = 4
NUMBER_FACTOR = 30
MAX_SIGN_SHIFT = 2 / 3  # In the fraction of the amounts that are negative.
SIGNIFICANCE = 1e-5


@dataclass(frozen=True)
class ValidationConfig:
    reference_days: Sequence[DailyStatistics]  # From which the baseline is computed.
    is_validated: bool  # `reference_days` passed the checks of the champion's run.
    columns: Sequence[str]  # The model's inputs and role columns.
    amount: str | None
    due_until: date | None  # The last day that should be complete; None with no time column.
    unreported_days: Sequence[date] = ()  # Matured days still due reports when reports stopped.
    accepted: Collection[IssueKey] = ()
    open_issues: Collection[DataQualityIssue] = ()  # Found by earlier runs.
    id_column: str | None = None
    traffic: TrafficAnalyzer | None = None  # Without it, no anomaly is attributed to an attack.


def find_day_issues(
    day: DailyStatistics, baseline: DailyStatistics, config: ValidationConfig
) -> Iterator[DataQualityIssue]:
    """Yield the issues that `day` has relative to `baseline`."""

    def build_issue(check: CheckName, text: str, column: str | None = None) -> DataQualityIssue:
        return DataQualityIssue(day=day.day, check=check, column=column, text=text)

    is_due = config.due_until is not None and day.day <= config.due_until
    if (
        is_due
        and baseline.row_count >= MIN_ROWS
        and day.row_count < MIN_COUNT_RATIO * baseline.row_count
    ):
        yield build_issue("few_rows", f"only {day.row_count:,} rows came")
    if _has_too_many_repeats(day, baseline):
        yield build_issue(
            "repeated_rows",
            f"{day.duplicate_count:,} of {day.row_count:,} rows repeat earlier ones",
        )
    if _has_too_many_frauds(day, baseline):
        yield build_issue("flipped_labels", f"{_get_fraud_rate(day):.0%} of the labels say fraud")
    expected_labels = day.mature_count * baseline.labelled_count / max(baseline.mature_count, 1)
    if expected_labels >= MIN_ROWS and day.labelled_count < 0.5 * expected_labels:
        yield build_issue(
            "missing_labels",
            f"{1 - day.labelled_count / day.mature_count:.0%} of labels are missing",
        )

    for name in config.columns:
        if not (expected := baseline.columns.get(name)):
            continue
        actual = day.columns.get(name, ColumnStatistics(non_null_count=0, distinct_count=0))
        expected_non_null_count = day.row_count * expected.non_null_count / baseline.row_count
        if expected_non_null_count < MIN_ROWS:
            continue
        if actual.non_null_count < MIN_COUNT_RATIO * expected_non_null_count:
            yield build_issue(
                "empty_column",
                f"{name} is {1 - actual.non_null_count / day.row_count:.0%} empty",
                name,
            )
        elif (
            actual.distinct_count == 1
            and expected.distinct_count >= 10
            and actual.non_null_count > expected.non_null_count / 2
        ):
            yield build_issue("stuck_column", f"{name} has one value in every row", name)
        elif changes := _find_unit_changes(day, baseline, name, config):
            currency, statistics = next(iter(changes.items()))
            magnitude = float(f"{math.exp(statistics.log_mean or 0):.2g}")
            text = f"{name} has changed in size, to about {magnitude:,g} {currency or ''}"
            yield build_issue("changed_unit", text.rstrip(), name)
        elif name == config.amount and _has_changed_sign(day, baseline):
            yield build_issue(
                "changed_sign", f"{name} is {day.negative_fraction:.0%} negative", name
            )


def is_consistent_with(
    day: DailyStatistics,
    precedent: DailyStatistics,
    issue: DataQualityIssue,
    config: ValidationConfig,
) -> bool:
    """Return whether `issue` disappears when `day` is compared with the valid day `precedent`."""
    if issue.check == "flipped_labels":
        return precedent.fraud_count >= MIN_ROWS and _get_fraud_rate(day) <= 2 * _get_fraud_rate(
            precedent
        )
    if issue.check == "missing_labels" and precedent.mature_count < MIN_ROWS:
        return False
    return all(other.key != issue.key for other in find_day_issues(day, precedent, config))


def is_explained_by_attack(
    day: DailyStatistics,
    baseline: DailyStatistics,
    issue: DataQualityIssue,
    config: ValidationConfig,
) -> bool:
    """Return whether `issue` is explained by attack traffic beside intact ordinary traffic."""
    if (traffic := config.traffic) is None:
        return False
    if issue.check == "repeated_rows":
        repeat_count = traffic.count_repeated_rows(day, config.id_column)
        return not _has_too_many_repeats(
            day.model_copy(update={"duplicate_count": repeat_count}), baseline
        )
    labelled_fraction = baseline.labelled_count / max(baseline.mature_count, 1)
    if issue.check == "missing_labels":  # Declined attempts have no label.
        fraction = labelled_fraction * day.mature_count / day.row_count
        return traffic.has_ordinary_count(day, baseline, day.labelled_count, fraction)
    if issue.check == "flipped_labels":
        # The larger class is the legitimate one, even if the whole table is flipped.
        fraction = max(_get_fraud_rate(baseline), 1 - _get_fraud_rate(baseline))
        count = day.row_count - day.fraud_count
        if day.mature_count == day.row_count and labelled_fraction:
            count, fraction = (
                day.labelled_count - day.mature_fraud_count,
                fraction * labelled_fraction,
            )
        return traffic.has_ordinary_count(day, baseline, count, fraction) or (
            count >= MIN_COUNT_RATIO * fraction * min(day.row_count, baseline.row_count)
            and traffic.has_distinct_frauds(day)
        )
    if issue.column is None or issue.column not in day.columns:
        return False
    if issue.check == "empty_column":
        count, expected_count = (
            statistics.columns[issue.column].non_null_count for statistics in (day, baseline)
        )
        fraction = expected_count / baseline.row_count
        return count > 0 and traffic.has_ordinary_count(day, baseline, count, fraction)
    if issue.check == "changed_sign":  # A wave of refunds leaves the payments intact.
        fraction, baseline_fraction = day.negative_fraction or 0, baseline.negative_fraction or 0
        if baseline_fraction < 0.5:
            fraction, baseline_fraction = 1 - fraction, 1 - baseline_fraction
        return traffic.has_ordinary_count(
            day, baseline, round(fraction * day.row_count), baseline_fraction
        )
    return issue.check == "changed_unit" and all(
        traffic.has_ordinary_magnitudes(day, baseline, issue.column, currency)
        for currency in _find_unit_changes(day, baseline, issue.column, config)
    )


def _has_too_many_repeats(day: DailyStatistics, baseline: DailyStatistics) -> bool:
    return (
        day.duplicate_count
        >= MIN_ROWS + (0.05 + 1.5 * baseline.duplicate_count / baseline.row_count) * day.row_count
    )


def _has_changed_sign(day: DailyStatistics, baseline: DailyStatistics) -> bool:
    if day.negative_fraction is None or baseline.negative_fraction is None:
        return False
    return abs(day.negative_fraction - baseline.negative_fraction) > MAX_SIGN_SHIFT


def _find_unit_changes(
    day: DailyStatistics, baseline: DailyStatistics, column: str, config: ValidationConfig
) -> dict[str | None, ColumnStatistics]:
    """Return the statistics of `column` whose magnitude changed, by currency or under None."""
    if column == config.amount and day.amounts:
        return {
            currency: statistics
            for currency, statistics in day.amounts.items()
            if currency in baseline.amounts
            and statistics.non_null_count >= MIN_ROWS
            and _has_changed_unit(statistics, baseline.amounts[currency], AMOUNT_FACTOR)
        }
    factor = AMOUNT_FACTOR if column == config.amount else NUMBER_FACTOR
    statistics = day.columns[column]
    return (
        {None: statistics}
        if _has_changed_unit(statistics, baseline.columns[column], factor)
        else {}
    )


def _get_fraud_rate(day: DailyStatistics) -> float:
    return max(day.mature_fraud_count / max(day.labelled_count, 1), day.fraud_count / day.row_count)


def _has_too_many_frauds(day: DailyStatistics, baseline: DailyStatistics) -> bool:
    # A baseline rate above 0.5 means that the whole table is flipped.
    rate = min(_get_fraud_rate(baseline), 1 - _get_fraud_rate(baseline))
    limit = max(min(max(20 * rate, 0.2), 0.5), rate + 0.2)
    return any(
        fraud_count > limit * row_count
        and special.bdtrc(fraud_count - 1, row_count, max(rate, limit / 2)) < SIGNIFICANCE
        for fraud_count, row_count in (
            (day.mature_fraud_count, day.labelled_count),
            (day.fraud_count, day.row_count),
        )
    )


def _has_changed_unit(actual: ColumnStatistics, expected: ColumnStatistics, factor: float) -> bool:
    if actual.log_mean is None or expected.log_mean is None:
        return False
    if not actual.log_std or not expected.log_std:  # One value a day: a date part or a counter.
        return False
    noise = (
        6 * expected.log_std * math.sqrt(1 / actual.distinct_count + 1 / expected.distinct_count)
    )
    return abs(actual.log_mean - expected.log_mean) > max(math.log(factor), min(noise, 4))
