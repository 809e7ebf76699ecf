"""Changes of a champion's threshold, costs or review capacity that need no retraining."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from fraud_core.config.costs import CostConfig
from fraud_core.errors import InputError
from fraud_core.models.bundle import METADATA_FILE, BundleMetadata
from fraud_core.models.policy import refit_policy
from fraud_core.nightly.audit_log import AliasChange, AuditLog, PolicyOptions, RetrainRecord
from fraud_core.utils.manifest import write_manifest


def get_policy_options(config: CostConfig) -> PolicyOptions:
    return {name: getattr(config, name) for name in CostConfig.model_fields}


def parse_policy_options(options: Mapping[str, object]) -> PolicyOptions:
    """Validate and convert options of `CostConfig`. None unsets an option."""
    try:
        return CostConfig.model_validate(options).model_dump(exclude_unset=True)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"Invalid `{detail['loc'][0]}`: {detail['msg']}") from None


def get_policy_overrides(log: AuditLog, file_options: PolicyOptions) -> PolicyOptions:
    """Return the options that `set-policy` changed and that replace `file_options` in retraining.

    An override ends when its version is rolled back, or when the dataset file changes that option.
    Without it, the next run would restore the file's value.
    """
    overrides: PolicyOptions = {}
    last_file_options: PolicyOptions = {}

    def apply_file_options(options: PolicyOptions) -> None:
        for name, value in options.items():
            if last_file_options.get(name, value) != value:
                overrides.pop(name, None)
        last_file_options.update(options)

    champions = log.champions
    for entry in log.entries:
        if isinstance(entry, RetrainRecord):
            apply_file_options(entry.policy_options)
        elif isinstance(entry, AliasChange) and entry.version in champions:
            for name, (old_value, new_value) in entry.policy_changes.items():
                last_file_options.setdefault(name, old_value)
                overrides[name] = new_value
    apply_file_options(file_options)
    return overrides


def copy_with_policy(source: Path, destination: Path, options: PolicyOptions) -> None:
    """Copy the saved model `source`, with its policy refitted to `options`. Scores are equal."""
    metadata = BundleMetadata.load(source)
    dataset = metadata.dataset.model_copy(update=options)
    policy = refit_policy(metadata.policy, dataset)
    applied = {"decline_cost": policy.decline_cost, "reviews_per_day": policy.review_fraction}
    for name, value in applied.items():
        if options.get(name) is not None and value is None:
            cause = (
                "`threshold` is set: add `--threshold none`"
                if dataset.threshold is not None
                else "nothing is declined until the model has `amount` and `review_cost`"
            )
            raise InputError(f"{name}={options[name]:g} would have no effect, because {cause}")
    shutil.copytree(source, destination)
    # The other keys stay as they were saved, in the format of the weights beside them.
    document = json.loads((source / METADATA_FILE).read_bytes())
    document["dataset"] |= options
    document["policy"] = policy.model_dump(mode="json")
    (destination / METADATA_FILE).write_text(json.dumps(document, indent=1), encoding="utf-8")
    write_manifest(destination)
