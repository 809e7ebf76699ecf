"""A model's champion, recent history and health, read from the home's audit log."""

from dataclasses import dataclass
from datetime import UTC, date, datetime

from fraud_core.nightly.audit_log import (
    LOG_FILE,
    AliasChange,
    AliasMoved,
    AuditLog,
    IssueAcceptance,
    RetrainRecord,
    get_state_directory,
    list_models_with_file,
)
from fraud_core.nightly.health import find_problem
from fraud_core.nightly.issues import describe_issues
from fraud_core.nightly.schedules import SCHEDULE_FILE
from fraud_core.nightly.serving_report import ServingReport

DISPLAYED_RUN_COUNT = 7


def list_model_names() -> list[str]:
    return sorted({*list_models_with_file(LOG_FILE), *list_models_with_file(SCHEDULE_FILE)})


@dataclass(frozen=True)
class HistoryEvent:
    day: date
    label: str  # A run's outcome, or the command.
    text: str
    is_failure: bool = False

    @classmethod
    def from_entry(cls, entry: RetrainRecord | AliasChange | IssueAcceptance) -> "HistoryEvent":
        if isinstance(entry, RetrainRecord):
            text = f"{entry.summary} {entry.reason}" if entry.version else entry.reason
            return cls(entry.day, entry.outcome, text, entry.is_failure)
        reason = f" Reason: {entry.reason}" if entry.reason else ""
        return cls(entry.created_at.date(), entry.kind, entry.summary + reason)


@dataclass(frozen=True)
class ModelStatus:
    name: str
    log: AuditLog
    problem: str | None

    @classmethod
    def load(cls, name: str, now: datetime | None = None) -> "ModelStatus":
        log = AuditLog(get_state_directory(name))
        return cls(name, log, find_problem(name, log, now or datetime.now(UTC)))

    @property
    def headline(self) -> str:
        if not self.log.promotions:
            return f"{self.name} has no champion yet"
        since = self.log.promotions[-1].created_at
        return f"{self.name}: version {self.log.champion} is champion since {since:%F %R} UTC"

    @property
    def serving(self) -> ServingReport | None:
        """The serving report of the latest run that validated its table."""
        runs = (run for run in reversed(self.log.runs) if run.issues is not None)
        return next((run.serving for run in runs), None)

    def list_events(self, run_count: int) -> list[HistoryEvent]:
        """Return the last `run_count` runs and the commands between and after them, in order."""
        runs, entries = self.log.runs, self.log.entries
        start = entries.index(runs[-run_count]) if len(runs) > run_count else 0
        return [
            HistoryEvent.from_entry(e) for e in entries[start:] if not isinstance(e, AliasMoved)
        ]

    def format_lines(self) -> list[str]:
        log, events = self.log, self.list_events(DISPLAYED_RUN_COUNT)
        lines = [f"{event.day}  {event.label:8}  {event.text}" for event in events]
        lines += self.serving.format_lines() if self.serving else []
        lines += [f"Quarantined: {line}" for line in describe_issues(log.open_issues)]
        if log.pending_version:
            lines.append(
                f"Version {log.pending_version} waits for `fraudflow promote {self.name}`."
            )
        if self.problem:
            lines.append(f"PROBLEM: {self.problem}")
        return [self.headline, *(f"  {line}" for line in lines)]
