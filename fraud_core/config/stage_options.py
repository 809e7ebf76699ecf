"""The first stage that reads each option. Cache keys and earlier stages do not see its value.

An option that is not listed here belongs to `load_table`, and so to every stage's cache key.
"""

from collections.abc import Iterable

from fraud_core.config.costs import CostConfig
from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.retraining import RetrainingConfig
from fraud_core.config.split import SPLIT_BOUND_OPTIONS

SPLIT_OPTIONS = ("split", "test_fraction", *SPLIT_BOUND_OPTIONS)
FEATURE_OPTIONS = ("hindsight", "core_features_only")
# Read only by training, evaluation and retraining.
RUN_OPTIONS = (
    "licence",
    "model_settings",
    *CostConfig.model_fields,
    *RetrainingConfig.model_fields,
)


def copy_options(
    dataset: DatasetConfig, source: DatasetConfig, names: Iterable[str]
) -> DatasetConfig:
    """Return `dataset` with the values that `source` has for the options `names`."""
    selected = set(names)
    return dataset.model_copy(update={name: value for name, value in source if name in selected})


def select_load_options(dataset: DatasetConfig) -> DatasetConfig:
    """Return `dataset` with default values for the options of the stages after `load_table`."""
    defaults = DatasetConfig.model_construct(name=dataset.name, source=dataset.source)
    return copy_options(dataset, defaults, [*SPLIT_OPTIONS, *FEATURE_OPTIONS, *RUN_OPTIONS])
