"""Validation of a snapshot against the champion's profile and the audit log."""

from dataclasses import dataclass
from datetime import timedelta
from statistics import median_low

from fraud_core.nightly.attacks import TrafficAnalyzer
from fraud_core.nightly.audit_log import AuditLog
from fraud_core.nightly.baseline import REFERENCE_DAYS
from fraud_core.nightly.daily_statistics import DailyStatistics
from fraud_core.nightly.data_checks import find_issues
from fraud_core.nightly.day_checks import ValidationConfig
from fraud_core.nightly.issues import DataQualityIssue, IssueKey
from fraud_core.nightly.snapshot import TableSnapshot, to_day_count

LAG_RUN_COUNT = 14


@dataclass(frozen=True)
class ValidationResult:
    issues: list[DataQualityIssue]
    new_issues: list[DataQualityIssue]  # Those that no run before today reported.
    valid_days: list[DailyStatistics]  # Complete days with no issue.


def validate_snapshot(
    snapshot: TableSnapshot,
    log: AuditLog,
    reference_days: list[DailyStatistics] | None,
    inputs: list[str],
) -> ValidationResult:
    """Check every day. `reference_days` and `inputs` are the champion's, if there is one."""
    dataset = snapshot.dataset
    excluded = (dataset.label, *dataset.ignore)
    days = snapshot.daily_statistics
    accepted = {issue.key for issue in log.accepted_issues}
    due_until = snapshot.get_last_due_day(_estimate_baseline_lag(log, accepted, snapshot.feed_lag))
    complete_days = [day for day in days if due_until is None or day.day <= due_until] or days
    roles = filter(None, [dataset.amount, dataset.currency, *dataset.entities])
    reference = (
        _backfill_amount_statistics(reference_days, days) if reference_days else complete_days
    )
    columns = [name for name in snapshot.checked_columns if name != dataset.id]
    config = ValidationConfig(
        reference_days=reference,
        is_validated=bool(reference_days),
        columns=[name for name in dict.fromkeys([*roles, *inputs]) if name not in excluded],
        amount=dataset.amount,
        due_until=due_until,
        unreported_days=snapshot.find_unreported_days(),
        accepted=accepted,
        open_issues=log.open_issues,
        id_column=dataset.id,
        traffic=TrafficAnalyzer(
            snapshot.frame, reference[-REFERENCE_DAYS:], columns, dataset.currency
        ),
    )
    issues = find_issues(days, config)
    reported_keys = _get_reported_keys(log, snapshot)
    if not reference_days:
        # A first run quarantines old issues without failing. Tables often start with low volume.
        window_start = min(snapshot.last_mature_day, days[-1].day) - timedelta(
            to_day_count(dataset.gate_window)
        )
        volume_checks = ("few_rows", "missing_labels")
        issues = [
            issue
            for issue in issues
            if issue.day > window_start or issue.check not in volume_checks
        ]
        issues = [
            issue for issue in issues if (issue.day, issue.check) != (days[0].day, "no_frauds")
        ]
        reported_keys |= {issue.key for issue in issues if issue.day <= window_start}
    issue_dates = {issue.day for issue in issues}
    return ValidationResult(
        issues=issues,
        new_issues=[issue for issue in issues if issue.key not in reported_keys],
        valid_days=[day for day in complete_days if day.day not in issue_dates],
    )


def _backfill_amount_statistics(
    reference: list[DailyStatistics], days: list[DailyStatistics]
) -> list[DailyStatistics]:
    """Fill in from `days` what a profile of format 1, or one with no `currency`, lacks."""
    by_date, completed = {day.day: day for day in days}, []
    for day in reference:
        current = by_date.get(day.day, day)
        update: dict[str, object] = {"amounts": day.amounts or current.amounts}
        if day.negative_fraction is None:
            update["negative_fraction"] = current.negative_fraction
        completed.append(day.model_copy(update=update))
    return completed


def _get_reported_keys(log: AuditLog, snapshot: TableSnapshot) -> set[IssueKey]:
    """Return the issues that stop no run. A new issue stops every run of the day it is found."""
    checked_runs = [run for run in log.runs if run.issues is not None]
    if not checked_runs:
        return set()
    last = checked_runs[-1]
    reported_keys = {issue.key for issue in last.issues or ()}
    return (
        reported_keys
        if last.day < snapshot.today
        else reported_keys - {issue.key for issue in last.new_issues}
    )


def _estimate_baseline_lag(
    log: AuditLog, accepted: set[IssueKey], current_lag: int | None
) -> int | None:
    """Return the feed's median lag. An accepted `feed_stopped` resets it to that run's lag."""
    lags: list[int] = []
    for run in log.runs:
        stops = [issue.key for issue in run.issues or () if issue.check == "feed_stopped"]
        if run.feed_lag_us is None or run.issues is None:
            continue
        if not stops:
            lags.append(run.feed_lag_us)
        elif stops[-1] in accepted:
            lags = [run.feed_lag_us]
    return median_low(lags[-LAG_RUN_COUNT:]) if lags and current_lag is not None else current_lag
