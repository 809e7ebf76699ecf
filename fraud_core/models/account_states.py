"""Fixed-size state for each account, which lets a sequence model score a stream of events."""

from collections.abc import Mapping
from typing import Protocol, Self, runtime_checkable

import numpy as np

from fraud_core.features.hashing import MISSING
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from fraud_core.models.bundle import ModelBundle

_KEYS = "keys"


class AccountStates:
    """Named arrays with one row per account key. Row 0 is the state of an unknown account."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = dict(arrays)  # They may have unused rows at the end.
        self._indices: dict[int, int] = {MISSING: 0}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore what `to_arrays` returned."""
        states = cls({name: array for name, array in arrays.items() if name != _KEYS})
        states._indices = {key: index for index, key in enumerate(arrays[_KEYS].tolist())}
        return states

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return views of the state, valid until the next `write_states`."""
        count = len(self._indices)
        keys = np.fromiter(self._indices, np.uint64, count)
        return {name: array[:count] for name, array in self.arrays.items()} | {_KEYS: keys}

    def find_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the row of each of `keys`, which are results of `hash_keys`."""
        return np.array([self._indices.get(key, 0) for key in keys.tolist()], np.int64)

    def write_states(self, keys: np.ndarray, states: Mapping[str, np.ndarray]) -> None:
        """Store one row of `states` for each of `keys`, except for null accounts."""
        known = self._indices
        indices = np.array([known.setdefault(key, len(known)) for key in keys.tolist()], np.int64)
        is_stored = indices > 0
        for name, array in self.arrays.items():
            if len(array) < len(known):
                # Pages that are never written take no memory.
                self.arrays[name] = np.empty((2 * len(known), *array.shape[1:]), array.dtype)
                self.arrays[name][: len(array)] = array
            self.arrays[name][indices[is_stored]] = states[name][is_stored]


@runtime_checkable
class SequenceModel(Protocol):
    """A model that reads an account's earlier rows.

    If `rows.account_states` has an entry for the model, `score` continues from those states.
    """

    def create_account_states(self, plan: FeaturePlan) -> AccountStates:
        """Return states with no account."""

    def update_account_states(self, rows: ModelInput) -> None:
        """Add `rows` to `rows.account_states[self]`. They must hold all rows of their instants."""


def find_sequence_models(bundle: ModelBundle) -> list[SequenceModel]:
    """Return those among the model of `bundle` and its ancestors."""
    models: list[SequenceModel] = [bundle.model] if isinstance(bundle.model, SequenceModel) else []
    models += [
        model for parent in bundle.parents.values() for model in find_sequence_models(parent)
    ]
    return list(dict.fromkeys(models))
