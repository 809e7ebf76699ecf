"""Target encoding of the features whose values are keys, such as an exact amount or a pair."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save_file

from fraud_core.data.column_types import TIME
from fraud_core.data.split import Split
from fraud_core.features.encoders.bucket_lookup import BucketLookup
from fraud_core.features.encoders.cross_fitting import VALIDATION_FOLD, CrossFitter
from fraud_core.features.encoders.target import TargetEncoder
from fraud_core.features.model_input import ModelInput

PERIOD_COUNT = 16
_FILE = "key_features.safetensors"


@dataclass(frozen=True, kw_only=True)
class _ForwardFitter(CrossFitter):
    """Encodes each period from the `fit` rows whose labels were mature when it began."""

    times: np.ndarray
    label_delay_us: int

    def sum_by_value(self, value_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts, frauds = np.zeros((2, int(value_indices.max()) + 1))
        row_counts, row_frauds = np.zeros((2, len(value_indices)))
        is_fit, start = self.fold_ids != VALIDATION_FOLD, 0
        periods = np.array_split(np.flatnonzero(is_fit), PERIOD_COUNT)
        periods += np.array_split(np.flatnonzero(~is_fit), PERIOD_COUNT // 4)
        for rows in filter(len, periods):
            end = int(np.searchsorted(self.times, self.times[rows[0]] - self.label_delay_us))
            matured = start + np.flatnonzero(is_fit[start:end])
            counts += np.bincount(value_indices[matured], minlength=len(counts))
            frauds += np.bincount(value_indices[matured], self.labels[matured], len(counts))
            start, values = max(start, end), value_indices[rows]
            row_counts[rows], row_frauds[rows] = counts[values], frauds[values]
        return row_counts, row_frauds


@dataclass
class KeyFeatureEncoder:
    """Replaces each key with the log lift of its fraud rate: 0 if unseen or not predictive."""

    _columns: list[int] = field(default_factory=list)  # Of the feature matrix.
    _encoders: dict[int, TargetEncoder] = field(default_factory=dict)  # By column.
    out_of_fold: np.ndarray | None = None  # (len(split.train), len(_columns)), after `fit`.

    @classmethod
    def fit(cls, rows: ModelInput, split: Split, seed: int) -> Self:
        if not (columns := rows.plan.key_feature_indices):
            return cls()
        folds = CrossFitter.from_split(split, seed)
        if split.strategy == "time":
            folds = _ForwardFitter(
                folds.labels,
                folds.fold_ids,
                times=rows.frame[TIME].to_numpy()[split.train],
                label_delay_us=rows.plan.label_delay_us,
            )
        encoders, out_of_fold = {}, np.zeros((len(split.train), len(columns)), np.float32)
        for index, column in enumerate(columns):
            fitted = TargetEncoder.fit(_to_hashes(rows.features[split.train, column]), folds)
            if fitted and len(fitted[0].outputs) == 2:
                encoders[column], out_of_fold[:, index] = fitted[0], fitted[1][1]
        return cls(columns, encoders, out_of_fold)

    def encode_in_place(self, features: np.ndarray) -> None:
        """Encode rows whose labels the encoder has not seen."""
        if self._columns:
            columns = list(self._encoders)
            statistics = self._lookup.lookup_hashes(_to_hashes(features[:, columns].T))
            features[:, self._columns] = 0
            features[:, columns] = statistics[1::2].T

    def restore_out_of_fold(
        self, features: np.ndarray, is_training: np.ndarray, train_indices: np.ndarray
    ) -> None:
        """Overwrite the rows `is_training`. `train_indices` are all rows' in `split.train`."""
        if self.out_of_fold is not None:
            rows = np.flatnonzero(is_training)
            features[rows[:, None], self._columns] = self.out_of_fold[train_indices[rows]]

    def save(self, directory: Path) -> None:
        if self._columns:
            arrays = {
                f"{column}/{name}": np.ascontiguousarray(array)
                for column, encoder in self._encoders.items()
                for name, array in encoder.to_arrays().items()
            }
            save_file({"columns": np.array(self._columns), **arrays}, directory / _FILE)

    @classmethod
    def load(cls, directory: Path) -> Self:
        if not (directory / _FILE).exists():
            return cls()
        arrays = load_file(directory / _FILE)
        columns = arrays.pop("columns").tolist()
        by_column: dict[int, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            column, _, name = key.partition("/")
            by_column.setdefault(int(column), {})[name] = array
        return cls(columns, {c: TargetEncoder.from_arrays(a) for c, a in by_column.items()})

    @cached_property
    def _lookup(self) -> BucketLookup:
        return BucketLookup([e.to_table() for e in self._encoders.values()], np.float32)


def _to_hashes(keys: np.ndarray) -> np.ndarray:
    return (np.fmax(keys, -1).astype(np.int64) + 1).astype(np.uint32)  # NaN becomes 0.
