"""The outcome of a gate result: promote, wait for approval, or keep the champion."""

from datetime import date, timedelta

from fraud_core.config.costs import CostConfig
from fraud_core.config.dataset import DatasetConfig
from fraud_core.models.bundle import ModelBundle
from fraud_core.models.policy import Policy
from fraud_core.nightly.audit_log import AuditLog, RetrainOutcome, RetrainRecord
from fraud_core.nightly.continuity import is_source_missing
from fraud_core.nightly.monitoring import ReferenceProfile
from fraud_core.nightly.snapshot import to_day_count

_COST_KEYS = ("amount", *CostConfig.model_fields)
_UNIT_FIELDS = ("currency", "payment_sign")  # Of the policy, which infers them from the rows.


def choose_outcome(
    record: RetrainRecord,
    dataset: DatasetConfig,
    policy: Policy,
    champion: ModelBundle | None,
    profile: ReferenceProfile | None,
    log: AuditLog,
) -> tuple[RetrainOutcome, str]:
    """Return the outcome of an evaluated challenger, whose `policy` this is, and the reason."""
    assert record.gate is not None and record.training_period is not None
    result, trained_until = record.gate.result, record.training_period.last
    input_changes = record.inputs.describe_changes() if record.inputs else []
    reason = " ".join([record.gate.reason, *input_changes])
    has_new_costs = champion is not None and _has_other_costs(champion, dataset, policy)
    if has_new_costs and record.gate.fails_only_on_alerts:
        return "waiting", f"{reason} New costs may be why, so it waits for `fraudflow promote`."
    if result == "tie" and has_new_costs:
        reason += " The champion decides by other costs than the dataset's, so a tie replaces it."
    elif result == "tie" and champion:
        if not (cause := _find_replacement_cause(record, dataset, champion, profile)):
            return "kept", reason
        reason += f" {cause}, so a tie replaces it."
    elif result != "better":
        return "kept", reason

    if record.inputs and record.inputs.is_breaking:
        return "waiting", (
            f"{reason} Current scoring requests may not fit these inputs, so it waits for "
            "`fraudflow promote`: update the requests first, or list the columns in `ignore`."
        )
    is_external = log.find_training_run(record.champion) is None
    if champion and is_external and champion.dataset.source != record.source:
        return "waiting", (
            f"{reason} The champion was registered by hand and names another `source`, which may "
            "be another table, so the challenger waits for `fraudflow promote`."
        )
    if dataset.promotion == "manual":
        return "waiting", f"{reason} It waits for `fraudflow promote`."
    rejected_until = _get_last_rejected_day(log)
    if rejected_until and trained_until < rejected_until + timedelta(
        to_day_count(dataset.gate_window)
    ):
        return "waiting", (
            f"{reason} It learned from nearly the same rows as a version that was rolled back, "
            "so it waits for `fraudflow promote`."
        )
    return "promoted", reason


def _has_other_costs(champion: ModelBundle, dataset: DatasetConfig, policy: Policy) -> bool:
    """Costs are saved in a model, so new ones take effect only with a new champion."""
    return any(
        getattr(champion.dataset, key) != getattr(dataset, key) for key in _COST_KEYS
    ) or any(getattr(champion.policy, field) != getattr(policy, field) for field in _UNIT_FIELDS)


def _find_replacement_cause(
    record: RetrainRecord,
    dataset: DatasetConfig,
    champion: ModelBundle,
    profile: ReferenceProfile | None,
) -> str | None:
    """Return why the champion is outdated in a way that the gate window cannot show, if it is."""
    assert record.training_period is not None
    if champion.plan.entities and is_source_missing(champion.dataset.source):
        return "The `source` from which the champion reads its history has moved"
    if record.fraud_waves:
        return f"The champion has not trained on the fraud wave of {record.fraud_waves[-1]}"
    if profile:
        age = (record.training_period.last - profile.last_training_day).days
        if age >= to_day_count(dataset.max_champion_age):
            return f"The champion has reached max_champion_age ({age}d)"
    return None


def _get_last_rejected_day(log: AuditLog) -> date | None:
    """Return the newest training day of the versions rolled back since the last promotion."""
    rejected = set()
    for promotion in reversed(log.promotions):
        if promotion.kind != "rollback":
            break
        rejected.add(promotion.champion)
    periods = [run.training_period for run in log.runs if run.version in rejected]
    return max((period.last for period in periods if period), default=None)
