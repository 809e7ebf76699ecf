"""The append-only log of one model's runs and promotions. All its other state derives from it."""

import os
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote, unquote

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, computed_field

from fraud_core.config.dataset import DatasetConfig
from fraud_core.errors import InputError
from fraud_core.nightly.gate import GateResult, MetricEstimates
from fraud_core.nightly.input_changes import InputChanges
from fraud_core.nightly.issues import DataQualityIssue, describe_issues
from fraud_core.nightly.serving_report import PeriodSummary, ServingReport
from fraud_core.settings import get_settings
from fraud_core.utils.cache_keys import get_code_version

FORMAT_VERSION = 1
POLICY_CHANGE_FORMAT = 2  # Releases that read only format 1 do not know that entry.
LOG_FILE = "decisions.jsonl"

RetrainOutcome = Literal["promoted", "waiting", "kept", "bad", "failed"]
PolicyOptions = dict[str, int | float | None]  # By field of `CostConfig`.


class _Entry(BaseModel, validate_by_name=True, serialize_by_alias=True):
    format: int = FORMAT_VERSION
    created_at: Annotated[datetime, Field(alias="at")] = Field(
        default_factory=lambda: datetime.now(UTC)
    )


class RetrainRecord(_Entry, validate_by_name=True, serialize_by_alias=True):
    """The outcome of a retraining run, with its metrics. It is also `decision.json`."""

    kind: Literal["night"] = "night"
    outcome: RetrainOutcome = "failed"
    reason: str = ""
    name: str
    as_of: datetime
    day: date  # Of `as_of`, in the dataset's time zone.
    schedule: str
    time_zone: str
    max_champion_age: str = DatasetConfig.model_fields["max_champion_age"].default
    champion: str | None  # The version that was champion when the run began.
    version: str | None = None  # The challenger's, if it won and was registered.
    model: str | None = None

    # All issues that quarantine a day; None if the data was not validated.
    issues: Annotated[list[DataQualityIssue] | None, Field(alias="faults")] = None
    # The issues that no earlier run reported.
    new_issues: Annotated[list[DataQualityIssue], Field(alias="alarms")] = []
    training_period: Annotated[PeriodSummary | None, Field(alias="trained_on")] = None
    evaluation_period: Annotated[PeriodSummary | None, Field(alias="judged_on")] = None
    gate: GateResult | None = None
    inputs: InputChanges | None = None  # None unless a challenger met a champion.
    fraud_waves: list[date] = []  # Those that the challenger trained on and the champion did not.
    performance: MetricEstimates = {}  # The champion's, on the gate window.
    score_drift: float | None = None
    column_drift: dict[str, float] = {}  # The largest PSIs of the table's columns,
    feature_drift: dict[str, float] = {}  # and of the features derived from them.
    serving: ServingReport | None = None  # None if the model has no event log.

    source: str | None = None  # Redacted. None in logs that predate the field.
    accept_source: bool = False
    policy_options: PolicyOptions = {}  # The dataset's own, before overrides by `set-policy`.
    row_count: Annotated[int, Field(alias="rows")] = 0
    feed_lag_us: int | None = None  # From the newest row to `as_of`.
    data_digest: str | None = None
    # A digest of the settings and the valid matured rows.
    training_digest: Annotated[str | None, Field(alias="learned_from")] = None
    code_version: str = Field(default_factory=get_code_version)
    seconds: float = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def promoted(self) -> bool:
        return self.outcome == "promoted"

    @property
    def current_at(self) -> datetime:
        """The latest time that the run accounts for: its start, or an earlier `as_of`."""
        return min(self.created_at, self.as_of)

    @property
    def is_failure(self) -> bool:
        return self.outcome in ("bad", "failed")

    @property
    def summary(self) -> str:
        if self.version:
            role = "champion" if self.promoted else "challenger"
            return f"Version {self.version} is now the {role}."
        return f"Version {self.champion} stays champion." if self.champion else "No champion yet."


class AliasChange(_Entry):
    """A champion chosen by a user. "adopt" is an alias that was moved in the registry directly."""

    kind: Literal["promote", "rollback", "adopt", "policy"]
    champion: str | None  # The previous one.
    version: str
    reason: str = ""
    # For "policy", whose version is a copy of `champion`: each option's old and new value.
    policy_changes: dict[str, tuple[int | float | None, int | float | None]] = {}

    @property
    def summary(self) -> str:
        previous, changes = f"version {self.champion}", self.describe_policy_changes()
        replacement = f", replacing {previous}" if self.champion else ""
        return {
            "promote": f"Version {self.version} was promoted{replacement}.",
            "rollback": f"Rolled back from {previous} to version {self.version}.",
            "adopt": f"Version {self.version} was made champion in the registry{replacement}.",
            "policy": f"Version {self.version} is {previous} with {changes}.",
        }[self.kind]

    def describe_policy_changes(self) -> str:
        def format_value(value: float | None) -> str:
            return "unset" if value is None else f"{value:.12g}"

        return ", ".join(
            f"{name} {format_value(new)} (was {format_value(old)})"
            for name, (old, new) in self.policy_changes.items()
        )


class AliasMoved(_Entry):
    """The registry has carried out the promotion or rollback logged last."""

    kind: Literal["alias_moved"] = "alias_moved"
    version: str


class IssueAcceptance(_Entry, validate_by_name=True, serialize_by_alias=True):
    kind: Literal["accept"] = "accept"
    issues: Annotated[list[DataQualityIssue], Field(alias="faults")]
    reason: str = ""

    @property
    def summary(self) -> str:
        return f"Accepted {'; '.join(describe_issues(self.issues))}."


LogEntry = RetrainRecord | AliasChange | AliasMoved | IssueAcceptance
_ENTRY: TypeAdapter[LogEntry] = TypeAdapter(Annotated[LogEntry, Field(discriminator="kind")])


def serialize_entry(entry: LogEntry) -> bytes:
    return entry.model_dump_json().encode() + b"\n"


def get_state_directory(name: str) -> Path:
    return get_settings().home / "nightly" / quote(name, safe="").replace(".", "%2E")


def list_models_with_file(file_name: str) -> list[str]:
    """Return the models whose state directory holds `file_name`."""
    return sorted(
        unquote(file.parent.name) for file in get_settings().home.glob(f"nightly/*/{file_name}")
    )


class AuditLog:
    """Anyone may read it at any time. Only the holder of the model's lock appends."""

    def __init__(self, directory: Path) -> None:
        self.file = directory / LOG_FILE
        self.load_content(self.file.read_bytes() if self.file.exists() else b"")

    def load_content(self, content: bytes) -> None:
        # What follows the last newline was truncated by a crash or a full disk, and never counted.
        *lines, truncated = content.split(b"\n")
        self.content = content.removesuffix(truncated)
        self.entries = [self._parse_line(line, number) for number, line in enumerate(lines, 1)]

    def append_entry(self, entry: LogEntry) -> None:
        line = serialize_entry(entry)
        with self.file.open("ab") as file:
            file.truncate(len(self.content))
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self.content += line
        self.entries.append(entry)

    def append_failure(self, record: RetrainRecord) -> None:
        """Append the record of a failed run, which changes no other state."""
        self.append_entry(record)

    @property
    def runs(self) -> list[RetrainRecord]:
        return [entry for entry in self.entries if isinstance(entry, RetrainRecord)]

    @property
    def promotions(self) -> list[RetrainRecord | AliasChange]:
        """The entries that made a version champion."""
        return [
            entry
            for entry in self.entries
            if isinstance(entry, AliasChange)
            or (isinstance(entry, RetrainRecord) and entry.promoted)
        ]

    @property
    def champions(self) -> list[str]:
        """The stack of versions that rollbacks would restore, with the current champion last."""
        stack: list[str] = []
        for promotion in self.promotions:
            assert promotion.version is not None
            rejected = promotion.champion if promotion.kind == "rollback" else None
            stack = [
                *(v for v in stack if v not in (rejected, promotion.version)),
                promotion.version,
            ]
        return stack

    @property
    def champion(self) -> str | None:
        return self.promotions[-1].version if self.promotions else None

    @property
    def unfinished_promotion(self) -> RetrainRecord | AliasChange | None:
        """The last promotion, if its process died before it logged that the alias had moved."""
        if not (promotions := self.promotions) or promotions[-1].kind == "adopt":
            return None
        later = self.entries[self.entries.index(promotions[-1]) :]
        return None if any(isinstance(entry, AliasMoved) for entry in later) else promotions[-1]

    @property
    def pending_version(self) -> str | None:
        """The newest winner, if it awaits approval and the champion has not changed since."""
        for entry in reversed(self.entries):
            if isinstance(entry, AliasChange):
                return None
            if isinstance(entry, RetrainRecord) and entry.version:
                return None if entry.promoted else entry.version
        return None

    @property
    def sources(self) -> list[str]:
        """The source of each run that checked its table, oldest first."""
        return [run.source for run in self.runs if run.source and run.issues is not None]

    @property
    def accepted_issues(self) -> list[DataQualityIssue]:
        acceptances = (entry for entry in self.entries if isinstance(entry, IssueAcceptance))
        return [issue for acceptance in acceptances for issue in acceptance.issues]

    @property
    def open_issues(self) -> list[DataQualityIssue]:
        """The issues of the last validation that have not been accepted."""
        checked = [run.issues for run in self.runs if run.issues is not None]
        accepted = {issue.key for issue in self.accepted_issues}
        return [issue for issue in checked[-1] if issue.key not in accepted] if checked else []

    def find_training_run(self, version: str | None) -> RetrainRecord | None:
        """Return the run that trained `version`, or the version of which it is a policy change."""
        for entry in reversed(self.entries):
            if isinstance(entry, RetrainRecord) and version and entry.version == version:
                return entry
            if entry.kind == "policy" and entry.version == version:
                version = entry.champion
        return None

    def _parse_line(self, line: bytes, number: int) -> LogEntry:
        try:
            if (format_version := _Entry.model_validate_json(line).format) > POLICY_CHANGE_FORMAT:
                raise InputError(
                    f"{self.file} is in format {format_version}: upgrade fraudflow to read it"
                )
            return _ENTRY.validate_json(line)
        except ValidationError as error:
            message = f"Line {number} of {self.file} is corrupt: restore the file from a backup"
            raise InputError(message) from error
