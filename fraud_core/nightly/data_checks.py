"""Runs all data-quality checks, and exempts attacks and accepted changes.

Every run checks every day, so it also detects labels that mature, arrive late or are rewritten.
"""

import zlib
from collections.abc import Sequence

from fraud_core.nightly.baseline import REFERENCE_DAYS, compute_baseline
from fraud_core.nightly.daily_statistics import DailyStatistics
from fraud_core.nightly.day_checks import (
    ValidationConfig,
    find_day_issues,
    is_consistent_with,
    is_explained_by_attack,
)
from fraud_core.nightly.issues import CheckName, DataQualityIssue, IssueKey
from fraud_core.nightly.period_checks import find_periods_without_fraud, find_periods_without_rows


def find_issues(
    days: Sequence[DailyStatistics], config: ValidationConfig
) -> list[DataQualityIssue]:
    """Return the issues of `days`, oldest first."""
    recent = config.reference_days[-REFERENCE_DAYS:]
    overall_baseline = compute_baseline(recent)
    by_weekday = {
        weekday: compute_baseline(group)
        for weekday in range(7)
        if len(group := [day for day in recent if day.day.weekday() == weekday]) >= 3
    }
    validated_by_date = {day.day: day for day in config.reference_days if config.is_validated}
    issues: list[DataQualityIssue] = []
    attack_keys: set[IssueKey] = set()
    ongoing_changes: dict[tuple[CheckName, str | None], DailyStatistics] = {}
    for day in days:
        baseline = by_weekday.get(day.day.weekday(), overall_baseline)
        exempt_changes = {}
        for issue in find_day_issues(day, baseline, config):
            if is_explained_by_attack(day, baseline, issue, config):
                attack_keys.add(issue.key)
                continue
            # An anomalous day is valid if it was validated so, or continues an accepted change.
            group_key = issue.check, issue.column
            precedents = [
                precedent
                for precedent in (validated_by_date.get(day.day), ongoing_changes.get(group_key))
                if precedent
            ]
            if issue.key in config.accepted or any(
                is_consistent_with(day, other, issue, config) for other in precedents
            ):
                exempt_changes[group_key] = day
            elif day is not days[0] or issue.check != "few_rows":  # A table may begin at noon.
                issues.append(issue)
        ongoing_changes = exempt_changes
    if not any((day, "reports_stopped", None) in config.accepted for day in config.unreported_days):
        text = "fraud reports have stopped coming, so frauds would pass as legitimate"
        issues += [
            DataQualityIssue(day=day, check="reports_stopped", text=text)
            for day in config.unreported_days
        ]
    mislabelled_dates = {issue.day for issue in issues if not issue.invalidates_rows}
    issues += find_periods_without_fraud(
        [day for day in days if day.day not in mislabelled_dates], config
    )
    by_date = {day.day: day for day in days}
    issues = [
        f.model_copy(update={"checksum": _compute_checksum(by_date[f.day], f)}) for f in issues
    ]
    # The baseline changes with the champion, which must not release an unrepaired day.
    issues += [
        issue
        for issue in config.open_issues
        if issue.day in by_date
        and issue.checksum == _compute_checksum(by_date[issue.day], issue)
        and issue.key not in attack_keys
    ]
    issues += find_periods_without_rows(days, config)
    unique = {issue.key: issue for issue in issues if issue.key not in config.accepted}
    return sorted(unique.values(), key=lambda issue: issue.day)


def _compute_checksum(day: DailyStatistics, issue: DataQualityIssue) -> int:
    """Return a checksum of the day's statistics. The log stores it, so the text is fixed."""
    text = f"{day.labelled_count}, {day.fraud_count}"
    if issue.invalidates_rows:
        column = day.columns.get(issue.column or "")
        column_text = column and (
            f"ColumnDay(filled={column.non_null_count}, distinct={column.distinct_count}, "
            f"magnitude={column.log_mean}, spread={column.log_std})"
        )
        text = f"{day.duplicate_count}, {column_text}"
    if issue.check == "changed_sign":
        text = f"{day.negative_fraction}"
    return zlib.crc32(f"({day.row_count}, {text})".encode())
