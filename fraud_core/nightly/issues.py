"""A data-quality issue of one day, as the audit log stores it."""

from collections.abc import Collection
from datetime import date
from typing import Annotated, Literal

from pydantic import BaseModel, Field

CheckName = Literal[
    "feed_stopped",
    "few_rows",
    "repeated_rows",
    "empty_column",
    "stuck_column",
    "changed_unit",
    "changed_sign",
    "flipped_labels",
    "missing_labels",
    "no_frauds",
    "reports_stopped",
]
LABEL_CHECKS = ("flipped_labels", "missing_labels", "no_frauds", "reports_stopped")
IssueKey = tuple[date, CheckName, str | None]


class DataQualityIssue(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    day: date
    check: CheckName
    column: str | None = None
    text: str
    # Of the day's statistics. While it is unchanged, the day has not been repaired.
    checksum: Annotated[int, Field(alias="evidence")] = 0

    @property
    def key(self) -> IssueKey:
        return self.day, self.check, self.column

    @property
    def invalidates_rows(self) -> bool:
        """False if only the labels are wrong: the rows still serve as history."""
        return self.check not in LABEL_CHECKS


def describe_issues(issues: Collection[DataQualityIssue]) -> list[str]:
    """Return a line for each check and column, with its date range and its latest text."""
    groups: dict[tuple[CheckName, str | None], list[DataQualityIssue]] = {}
    for issue in sorted(issues, key=lambda issue: issue.day):
        groups.setdefault((issue.check, issue.column), []).append(issue)
    return [
        f"{group[0].day}: {group[0].text}"
        if len(group) == 1
        else f"{len(group)} days from {group[0].day} to {group[-1].day}: {group[-1].text}"
        for group in groups.values()
    ]
