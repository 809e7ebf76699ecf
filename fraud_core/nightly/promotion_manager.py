"""Changes of champion: each is logged first, and the registry's alias is moved last."""

import contextlib
import logging
import tempfile
from collections.abc import Collection, Mapping
from datetime import date
from pathlib import Path

from fraud_core.errors import InputError
from fraud_core.models.bundle import BundleMetadata, ModelBundle
from fraud_core.nightly.audit_log import (
    POLICY_CHANGE_FORMAT,
    AliasChange,
    AliasMoved,
    AuditLog,
    IssueAcceptance,
    RetrainRecord,
)
from fraud_core.nightly.backups import fetch_with_backup, prune_backups
from fraud_core.nightly.issues import DataQualityIssue
from fraud_core.nightly.policy_changes import (
    copy_with_policy,
    get_policy_options,
    parse_policy_options,
)
from fraud_core.nightly.profiles import ProfileStore
from fraud_core.nightly.registry import Registry
from fraud_core.score.quarantine import QuarantinedDates

logger = logging.getLogger(__name__)

RETAINED_CANDIDATES = 3
RETAINED_BACKUPS = 3


class PromotionManager:
    """Keeps one model's audit log and registry consistent. Get it from `steward_of`."""

    def __init__(self, registry: Registry, log: AuditLog, log_before_wait: AuditLog | None) -> None:
        """`log_before_wait` is the log before the caller waited for the lock, if it waited."""
        self.registry, self.log, self.name = registry, log, registry.name
        self.profiles = ProfileStore(registry)
        self._log_before_wait = log_before_wait or log
        self._resumed = log.unfinished_promotion
        if self._resumed:
            logger.info(f"Finishing an interrupted change of champion, to version {log.champion}.")
        elif (version := registry.get_alias_version("champion")) and version != log.champion:
            logger.info(f"Version {version} was made champion in the registry: adopting it.")
            log.append_entry(AliasChange(kind="adopt", champion=log.champion, version=version))
        self._apply_log()

    def append_entry(self, entry: RetrainRecord | AliasChange | IssueAcceptance) -> None:
        """Log `entry` and move the aliases. After a failure, calling it again logs it only once."""
        if not any(logged is entry for logged in self.log.entries[-2:]):
            self.log.append_entry(entry)
        self._apply_log()

    def promote_version(self, version: str | None = None, reason: str = "") -> AliasChange:
        """Make `version` the champion, by default the pending challenger."""
        if (resumed := self._pop_resumed("promote")) and version in (None, resumed.version):
            return resumed
        if not version and self._log_before_wait.pending_version != self.log.pending_version:
            raise self._build_conflict_error("challenger")
        if not (version := version or self.registry.get_alias_version("challenger")):
            raise InputError(
                f"No challenger of {self.name} is waiting: name a version with --version"
            )
        if version == self.log.champion:
            raise InputError(f"Version {version} of {self.name} is the champion already")
        if self.load_version(version).dataset.hindsight:
            raise InputError(
                f"Version {version} of {self.name} learned from hindsight data, so it can never "
                "be promoted: train on columns that are known at payment time"
            )
        change = AliasChange(
            kind="promote", champion=self.log.champion, version=version, reason=reason
        )
        self.append_entry(change)
        return change

    def roll_back(self, reason: str = "") -> AliasChange:
        """Reject the champion, and restore the one before it."""
        if resumed := self._pop_resumed("rollback"):  # Repeating it must not go back two steps.
            return resumed
        if self._log_before_wait.champion != self.log.champion:
            raise self._build_conflict_error("champion")
        if len(champions := self.log.champions) < 2:
            raise InputError(f"{self.name} has no earlier champion to go back to")
        self.load_version(champions[-2])
        change = AliasChange(
            kind="rollback", champion=champions[-1], version=champions[-2], reason=reason
        )
        self.append_entry(change)
        return change

    def set_policy(self, options: Mapping[str, object], reason: str = "") -> AliasChange:
        """Promote a copy of the champion with other `options` of `CostConfig`. None unsets one."""
        new_options = parse_policy_options(options)
        if not (champion := self.log.champion):
            raise InputError(f"{self.name} has no champion whose policy could change: retrain it")
        if self._log_before_wait.champion != champion:
            raise self._build_conflict_error("champion")
        source = self._fetch_version(champion)
        old_options = get_policy_options(BundleMetadata.load(source).dataset)
        changed = {name: new for name, new in new_options.items() if new != old_options[name]}
        if not changed:
            if resumed := self._pop_resumed("policy"):
                return resumed
            raise InputError(f"Version {champion} of {self.name} has this policy already")
        change = AliasChange(
            format=POLICY_CHANGE_FORMAT,
            kind="policy",
            champion=champion,
            version="",
            reason=reason,
            policy_changes={name: (old_options[name], new) for name, new in changed.items()},
        )
        with tempfile.TemporaryDirectory() as temporary_directory:
            copy_with_policy(source, copy := Path(temporary_directory, "bundle"), changed)
            description = f"Version {champion}, with {change.describe_policy_changes()}. {reason}"
            change.version = self.registry.register_copy(copy, champion, description.strip())
        self.load_version(change.version)
        if profile := self.profiles.read(champion):
            self.profiles.write(change.version, profile)
        self.append_entry(change)
        return change

    def accept_issues(
        self, days: Collection[date] | None = None, reason: str = ""
    ) -> list[DataQualityIssue]:
        """Release the quarantined `days`, by default all. A new issue of theirs still counts."""
        issues = [issue for issue in self.log.open_issues if days is None or issue.day in days]
        if valid_days := sorted(set(days or ()) - {issue.day for issue in issues}):
            raise InputError(
                f"{valid_days[0]} is not quarantined for {self.name}: `fraudflow status` lists the "
                "days that are"
            )
        if not issues:
            raise InputError(f"No day is quarantined for {self.name}")
        self.append_entry(IssueAcceptance(issues=issues, reason=reason))
        return issues

    def load_version(self, version: str) -> ModelBundle:
        """Load `version`, after synchronizing the registry's files with its backup."""
        return ModelBundle.load(self._fetch_version(version))

    def prune_versions(self) -> None:
        """Delete old versions that never were champion, and the backups of old champions."""
        # A version that the log does not know may have been champion before the log was lost.
        unpromoted = {run.version for run in self.log.runs}
        unpromoted -= {promotion.version for promotion in self.log.promotions}
        candidates = [v for v in self.registry.list_unaliased_versions() if v in unpromoted]
        for version in candidates[:-RETAINED_CANDIDATES]:
            self.profiles.delete(version)
            self.registry.delete_version(version)
        pending = filter(None, [self.log.pending_version])
        prune_backups(self.registry, [*self.log.champions[-RETAINED_BACKUPS:], *pending])

    def _fetch_version(self, version: str) -> Path:
        try:
            self.registry.get_fingerprint(version)
        except InputError as error:
            if version != self.log.champion:
                raise
            raise InputError(
                f"The registry has lost the champion of {self.name}, version {version}: roll back, "
                "promote another version, or start again under another `name`"
            ) from error
        return fetch_with_backup(self.registry, version)

    def _pop_resumed(self, kind: str) -> AliasChange | None:
        """Return the change that this manager finished for a crashed process, if of this `kind`."""
        resumed, self._resumed = self._resumed, None
        return resumed if isinstance(resumed, AliasChange) and resumed.kind == kind else None

    def _build_conflict_error(self, alias: str) -> InputError:
        return InputError(
            f"The {alias} of {self.name} changed while this command waited, so it did nothing: "
            "see `fraudflow status`"
        )

    def _apply_log(self) -> None:
        self._move_aliases()
        save_quarantine(self.name, self.log)

    def _move_aliases(self) -> None:
        champion, pending = self.log.champion, self.log.pending_version
        challenger = self.registry.get_alias_version("challenger")
        # A challenger that a user has set in the registry stays until a run has its own.
        is_outdated = challenger in (champion, *(run.version for run in self.log.runs))
        if challenger != pending and (pending or is_outdated):
            with contextlib.suppress(InputError):  # Deleting a challenger is a way to refuse it.
                self.registry.set_alias("challenger", pending)
        if self.registry.get_alias_version("champion") != champion:
            try:
                self.registry.set_alias("champion", champion)
            except InputError:
                return  # The version was deleted. Runs report it, and a rollback must still work.
        if champion and self.log.unfinished_promotion:
            self.log.append_entry(AliasMoved(version=champion))


def save_quarantine(name: str, log: AuditLog) -> None:
    """Write the open issues of `log` to the file that the scorer reads."""
    issues = log.open_issues
    columns: dict[str, list[date]] = {}
    for issue in issues:
        if issue.column and issue.check != "empty_column":
            columns.setdefault(issue.column, []).append(issue.day)
    QuarantinedDates(
        labels=[issue.day for issue in issues if not issue.invalidates_rows],
        duplicates=[issue.day for issue in issues if issue.check == "repeated_rows"],
        columns=columns,
        sources=sorted(set(log.sources)),
    ).save(name)
