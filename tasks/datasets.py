"""Resolution of a flow's dataset parameters to `DatasetConfig` values."""

from collections import Counter
from collections.abc import Sequence

from pydantic import ValidationError

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.describe import load_dataset
from fraud_core.data.sources.fdb import list_local_fdb_datasets
from fraud_core.errors import InputError


def choose_datasets(requested: Sequence[str | DatasetConfig]) -> list[DatasetConfig]:
    """Load each name or file. "all" is `ato`, ccfraud, and every other local FDB set."""
    if list(requested) == ["all"]:
        requested = list(dict.fromkeys(["ato", "fdb:ccfraud", *list_local_fdb_datasets()]))
    datasets = [load_dataset(data) if isinstance(data, str) else data for data in requested]
    if not datasets:
        raise InputError("No dataset was given: name one, such as ato")
    name, count = Counter(dataset.name for dataset in datasets).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} datasets are named {name}: give each a `name` of its own")
    return datasets


def load_retraining_dataset(data: str | DatasetConfig, as_of: str | None) -> DatasetConfig:
    """Return the dataset of a retraining run, with the flow's `as_of` parameter applied.

    The `as_of` of a dataset file is ignored: it would pin every scheduled run to one date.
    """
    if isinstance(data, str):
        dataset = load_dataset(data, as_of=as_of or None)
        return dataset if as_of else dataset.model_copy(update={"as_of": None})
    if not as_of:
        return data
    try:
        return DatasetConfig.model_validate(data.model_dump() | {"as_of": as_of})
    except ValidationError:
        raise InputError(f"as_of={as_of!r} is not a time: write it like 2026-01-31T14:30") from None
