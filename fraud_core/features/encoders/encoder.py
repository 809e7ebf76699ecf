"""Encoding of every column type as the numbers and ordinal codes that all models take."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl
from pydantic import BaseModel, Field
from safetensors.numpy import load_file, save_file

from fraud_core.data.column_types import ColumnType
from fraud_core.data.split import Split
from fraud_core.features.encoders.bucket_lookup import BucketLookup
from fraud_core.features.encoders.cross_fitting import CrossFitter
from fraud_core.features.encoders.derived_columns import (
    TEXT_LIKE_TYPES,
    ColumnReader,
    derive_categorical_columns,
    derive_numeric_columns,
)
from fraud_core.features.encoders.key_features import KeyFeatureEncoder
from fraud_core.features.encoders.ordinal import MAX_CARDINALITY, OrdinalEncoder
from fraud_core.features.encoders.target import TargetEncoder
from fraud_core.features.hashing import hash_values
from fraud_core.features.model_input import FrameOrRecord, ModelInput

if TYPE_CHECKING:
    from fraud_core.features.encoders.text import TextClassifier

_LAYOUT_FILE = "encoder.json"
_ARRAYS_FILE = "encoder.safetensors"
_MAX_MAGNITUDE = 1e30  # Sums of such values do not overflow float32.
_MIN_ORDINAL_COVERAGE = 0.5  # Of the rows of a high-cardinality column.


@dataclass(frozen=True)
class EncodedFeatures:
    numbers: np.ndarray  # (row_count, len(number_names)) float32; NaN where missing.
    categories: np.ndarray  # (row_count, len(category_names)) int32; 0 is missing or unseen.


class _Layout(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The output columns, in order. The fitted arrays are saved beside it."""

    inputs: dict[str, ColumnType]
    has_time: Annotated[bool, Field(alias="timed")]
    features: list[str]
    derived_numbers: Annotated[list[str], Field(alias="measures")] = []
    target_encoded: Annotated[list[str], Field(alias="rates")] = []
    texts: list[str] = []
    categories: list[str] = []


@dataclass
class Encoder:
    """Numbers are, in order: numeric inputs, derived numbers, target encodings, text scores and
    features. It stores hash buckets and statistics, never a value. No output depends on the batch.
    """

    _layout: _Layout
    _ordinal_encoders: dict[str, OrdinalEncoder] = field(default_factory=dict)
    _target_encoders: dict[str, TargetEncoder] = field(default_factory=dict)
    _text_classifiers: "dict[str, TextClassifier]" = field(default_factory=dict)
    _key_features: KeyFeatureEncoder = field(default_factory=KeyFeatureEncoder)
    # Each is (output_count, len(_train_indices)).
    _out_of_fold: list[np.ndarray] = field(default_factory=list)
    _train_indices: np.ndarray | None = None

    def __post_init__(self) -> None:
        inputs = self._layout.inputs
        self._numeric_inputs = [name for name in inputs if inputs[name] == ColumnType.NUMBER]
        others = {name: inputs[name] for name in inputs if inputs[name] != ColumnType.NUMBER}
        self._derive_numbers = partial(derive_numeric_columns, others, self._layout.has_time)
        self._derive_keys = partial(derive_categorical_columns, others)

    @classmethod
    def fit(cls, rows: ModelInput, split: Split, seed: int = 0) -> "Encoder":
        """Fit on `split.train`, which includes the validation rows."""
        plan = rows.plan
        encoder = cls(_Layout(inputs=plan.inputs, has_time=plan.has_time, features=plan.features))
        encoder._train_indices = split.train
        encoder._key_features = KeyFeatureEncoder.fit(rows, split, seed)
        if len(encoder._numeric_inputs) < len(plan.inputs):
            frame = rows.frame.drop(encoder._numeric_inputs)[split.train]
            encoder._select_derived_numbers(frame)
            if uncovered_columns := encoder._fit_ordinal_encoders(frame):
                folds = CrossFitter.from_split(split, seed)
                encoder._fit_target_encoders(frame, uncovered_columns, folds)
                encoder._fit_text_classifiers(frame, folds)
        return encoder

    def transform(self, rows: ModelInput, row_indices: np.ndarray) -> EncodedFeatures:
        """Encode rows whose labels the encoder has not seen."""
        values = self._select_rows(rows, row_indices)
        features = rows.features.take(row_indices, axis=0)
        return self._assemble_features(values, self._compute_supervised(values), features)

    def transform_training(self, rows: ModelInput, row_indices: np.ndarray) -> EncodedFeatures:
        """Encode rows of `split.train` out of fold, and any other row as `transform` would."""
        train_indices = self._train_indices
        assert train_indices is not None, "A loaded encoder has no out-of-fold encodings"
        frame = rows.frame[row_indices]
        indices = np.minimum(np.searchsorted(train_indices, row_indices), len(train_indices) - 1)
        empty = np.empty((0, len(indices)), np.float32)
        supervised = np.concatenate([empty, *(array[:, indices] for array in self._out_of_fold)])
        if len(supervised) and len(others := np.flatnonzero(train_indices[indices] != row_indices)):
            supervised[:, others] = self._compute_supervised(frame[others])
        encoded = self._assemble_features(frame, supervised, rows.features[row_indices])
        features = encoded.numbers[:, encoded.numbers.shape[1] - rows.features.shape[1] :]
        self._key_features.restore_out_of_fold(
            features, train_indices[indices] == row_indices, indices
        )
        return encoded

    @property
    def number_names(self) -> list[str]:
        return [name for name, _ in self._numbers]

    @property
    def number_sources(self) -> list[str]:
        """The input column or history feature that each number comes from."""
        return [source for _, source in self._numbers]

    @property
    def category_names(self) -> list[str]:
        """Input columns."""
        return self._layout.categories

    @property
    def category_sizes(self) -> list[int]:
        return [encoder.size for encoder in self._ordinal_encoders.values()]

    def save(self, directory: Path) -> None:
        (directory / _LAYOUT_FILE).write_text(self._layout.model_dump_json(), encoding="utf-8")
        groups: dict[str, dict[str, Any]] = {
            "categories": self._ordinal_encoders,
            "rates": self._target_encoders,
            "texts": self._text_classifiers,
        }
        arrays = {
            f"{group}/{index}/{name}": np.ascontiguousarray(array)
            for group, members in groups.items()
            for index, member in enumerate(members.values())
            for name, array in member.to_arrays().items()
        }
        save_file(arrays, directory / _ARRAYS_FILE)
        self._key_features.save(directory)

    @classmethod
    def load(cls, directory: Path) -> "Encoder":
        layout = _Layout.model_validate_json((directory / _LAYOUT_FILE).read_bytes())
        by_member: dict[str, dict[str, np.ndarray]] = {}
        for key, array in load_file(directory / _ARRAYS_FILE).items():
            member, _, array_name = key.rpartition("/")
            by_member.setdefault(member, {})[array_name] = array

        def load_group(group: str, names: list[str], member_type: Any) -> dict[str, Any]:
            return {
                name: member_type.from_arrays(by_member[f"{group}/{index}"])
                for index, name in enumerate(names)
            }

        return cls(
            layout,
            load_group("categories", layout.categories, OrdinalEncoder),
            load_group("rates", layout.target_encoded, TargetEncoder),
            load_group("texts", layout.texts, _import_text_classifier()) if layout.texts else {},
            KeyFeatureEncoder.load(directory),
        )

    def _select_derived_numbers(self, frame: pl.DataFrame) -> None:
        """Keep those that are not constant."""
        derived = frame.select(c.expression.alias(n) for n, c in self._derive_numbers().items())
        self._layout.derived_numbers = [column.name for column in derived if column.n_unique() > 1]

    def _fit_ordinal_encoders(self, frame: pl.DataFrame) -> set[str]:
        """Return the columns that have too many values for an ordinal encoding alone."""
        uncovered_columns = {key.source for key in self._derive_keys().values()}
        for column, column_type in self._layout.inputs.items():
            if column_type not in (ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY):
                continue
            hashes = hash_values(frame[column])
            if frame[column].n_unique() < MAX_CARDINALITY and column_type == ColumnType.CATEGORY:
                uncovered_columns.remove(column)
            if (encoder := OrdinalEncoder.fit(hashes)) and (
                column_type == ColumnType.CATEGORY
                or np.mean(encoder.transform(hashes) > 0) >= _MIN_ORDINAL_COVERAGE
            ):
                self._ordinal_encoders[column] = encoder
        self._layout.categories = list(self._ordinal_encoders)
        return uncovered_columns

    def _fit_target_encoders(
        self, frame: pl.DataFrame, columns: set[str], folds: CrossFitter
    ) -> None:
        finest_hashes: dict[str, np.ndarray] = {}  # By column: the hashes of its first key.
        groupings = set()
        for name, key in self._derive_keys().items():
            if key.source not in columns:
                continue
            values = frame.select(key.expression).to_series()
            # A prefix with the cardinality of a longer one is redundant.
            if (grouping := (key.source, values.n_unique())) in groupings:
                continue
            groupings.add(grouping)
            hashes = hash_values(values)
            if fitted := TargetEncoder.fit(hashes, folds, finest_hashes.get(key.source)):
                self._target_encoders[name] = fitted[0]
                self._out_of_fold.append(fitted[1])
            finest_hashes.setdefault(key.source, hashes)
        self._layout.target_encoded = list(self._target_encoders)

    def _fit_text_classifiers(self, frame: pl.DataFrame, folds: CrossFitter) -> None:
        for column, column_type in self._layout.inputs.items():
            if column_type in TEXT_LIKE_TYPES and (
                fitted := _import_text_classifier().fit(frame[column], folds)
            ):
                self._text_classifiers[column] = fitted[0]
                self._out_of_fold.append(fitted[1])
        self._layout.texts = list(self._text_classifiers)

    def _select_rows(self, rows: ModelInput, row_indices: np.ndarray) -> FrameOrRecord:
        """Return a single row as a record where possible, which avoids Polars' fixed costs."""
        if len(row_indices) == 1 and self._layout.inputs:
            record = rows.record or rows.frame.row(int(row_indices[0]), named=True)
            if all(r.can_read_record(record) for r in (self._number_reader, self._key_reader)):
                return record
        return rows.frame[row_indices]

    def _compute_supervised(self, values: FrameOrRecord) -> np.ndarray:
        """Return (output_count, row_count) target encodings and text scores."""
        encodings = self._target_lookup.lookup_hashes(self._key_reader.read_hashes(values))
        scores = [model.transform(values[name]) for name, model in self._text_classifiers.items()]
        return np.concatenate([encodings, *scores]) if scores else encodings

    def _assemble_features(
        self, values: FrameOrRecord, supervised: np.ndarray, features: np.ndarray
    ) -> EncodedFeatures:
        unsupervised = self._number_reader.read_numbers(values)
        start, end = len(unsupervised), len(unsupervised) + len(supervised)
        numbers = np.empty((len(features), end + features.shape[1]), np.float32)
        if start:
            numbers[:, :start] = unsupervised.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).T
        if end > start:
            numbers[:, start:end] = supervised.T
        numbers[:, end:] = features
        self._key_features.encode_in_place(numbers[:, end:])
        categories = np.empty((len(features), len(self._ordinal_encoders)), np.int32)
        if self._ordinal_encoders:
            hashes = self._category_reader.read_hashes(values)
            categories[:] = self._ordinal_lookup.lookup_hashes(hashes).T
        return EncodedFeatures(numbers, categories)

    @cached_property
    def _number_reader(self) -> ColumnReader:
        return ColumnReader(
            self._numeric_inputs, self._layout.derived_numbers, self._derive_numbers
        )

    @cached_property
    def _key_reader(self) -> ColumnReader:
        return ColumnReader([], self._layout.target_encoded, self._derive_keys)

    @cached_property
    def _category_reader(self) -> ColumnReader:
        return ColumnReader(self._layout.categories, [], self._derive_keys)

    @cached_property
    def _target_lookup(self) -> BucketLookup:
        return BucketLookup([e.to_table() for e in self._target_encoders.values()], np.float32)

    @cached_property
    def _ordinal_lookup(self) -> BucketLookup:
        return BucketLookup([e.to_table() for e in self._ordinal_encoders.values()], np.int32)

    @cached_property
    def _numbers(self) -> list[tuple[str, str]]:
        """The name and source of each number."""
        derived, keys = self._derive_numbers(), self._derive_keys()
        return [
            *((column, column) for column in self._numeric_inputs),
            *((name, derived[name].source) for name in self._layout.derived_numbers),
            *(
                (f"{name} {output}", keys[name].source)
                for name, encoder in self._target_encoders.items()
                for output in encoder.outputs
            ),
            *((f"{column}: wording", column) for column in self._text_classifiers),
            *((feature, feature) for feature in self._layout.features),
        ]


def _import_text_classifier() -> "type[TextClassifier]":
    from fraud_core.features.encoders.text import TextClassifier  # Only text needs SciPy.

    return TextClassifier
