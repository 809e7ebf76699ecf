"""The stages from a dataset to the split and the features that every model of a run shares.

Each stage returns a reference to a store entry, which it reuses if the same inputs, options and
code produced one before. All references given to a stage must belong to its `store`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.stage_options import (
    FEATURE_OPTIONS,
    RUN_OPTIONS,
    SPLIT_OPTIONS,
    copy_options,
    select_load_options,
)
from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME
from fraud_core.data.currency import estimate_currency_scales
from fraud_core.data.fraud_reports import require_matched_reports
from fraud_core.data.ordering import compute_canonical_order
from fraud_core.data.sources.factory import compute_source_digest, fetch_sources
from fraud_core.data.sources.sql import reuse_query_results
from fraud_core.data.sources.versions import get_source_versions
from fraud_core.data.split import Split
from fraud_core.data.splitter import build_split
from fraud_core.data.stored_table import (
    ROWS_FILE,
    TableMetadata,
    open_table,
    read_rows,
    save_table,
    write_rows,
)
from fraud_core.data.table import TypedTable, read_table
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import InputError
from fraud_core.features.build import assemble_model_input, build_model_input
from fraud_core.features.leakage.screening import get_content_columns, screen_inputs
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from fraud_core.features.planner import plan_features
from fraud_core.features.split_diagnostics import diagnose_split
from fraud_core.store import ArtifactRef, RelativeRef, Store
from fraud_core.utils.cache_keys import compute_cache_key
from fraud_core.utils.manifest import compute_sha256

Splitter = Callable[[pl.DataFrame], Split]

_FEATURES_FILE, _SPLIT_FILE = "features.npy", "split.npz"
_PLAN_FILE, _PREPARED_FILE = "plan.json", "prepared.json"
_SOURCE_CHANGED = Diagnostic(
    "The source changed while it was read, so its newest rows may be missing or incomplete.",
    is_warning=True,
)


class _PlanMetadata(BaseModel):
    plan: FeaturePlan
    diagnostics: list[Diagnostic]


class _PreparedMetadata(TableMetadata):
    """The only file of a prepared entry, so that a change to `RUN_OPTIONS` copies no rows."""

    rows: RelativeRef
    split: RelativeRef
    features: RelativeRef

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls.model_validate_json((directory / _PREPARED_FILE).read_bytes())

    def save(self, store: Store) -> ArtifactRef:
        text = self.model_dump_json()
        return store.get_or_create(
            _compute_key("prepared", text),
            lambda directory: (directory / _PREPARED_FILE).write_text(text, encoding="utf-8"),
        )


class Prepared:
    """A stored table in canonical order, with its split and features, each read at first use.

    Attributes:
        ref: The reference that a `Job` takes as `prepared`.
        dataset: The dataset's options, with column names spelled as in `frame`.
        plan: The input columns and engineered features that models read.
        digest: The sha256 of the source's content.
        diagnostics: Remarks and warnings from reading, splitting and leakage screening.

    Example:
        >>> from fraud_core.data.describe import load_dataset
        >>> prepared = Prepared.open(prepare(load_dataset("generated:ato?rows=5000"), Store()))
        >>> prepared.rows.features.shape == (len(prepared.frame), len(prepared.plan.features))
        True
    """

    def __init__(self, ref: ArtifactRef, directory: Path) -> None:
        metadata = _PreparedMetadata.load(directory)
        self._rows_directory = ref.resolve(metadata.rows).fetch()
        self._split_directory = ref.resolve(metadata.split).fetch()
        self._features_directory = ref.resolve(metadata.features).fetch()
        plan_json = (self._features_directory / _PLAN_FILE).read_bytes()
        plan_metadata = _PlanMetadata.model_validate_json(plan_json)
        self.ref = ref
        self.dataset = metadata.dataset
        self.schema = metadata.table_schema
        self.plan = plan_metadata.plan
        self.digest = metadata.digest
        self.diagnostics = [*metadata.diagnostics, *plan_metadata.diagnostics]

    @classmethod
    def open(cls, ref: ArtifactRef) -> Self:
        """Open the result of `prepare`.

        Args:
            ref: The reference that `prepare` returned.

        Returns:
            The prepared dataset, downloaded first if the store is remote.

        Raises:
            ChecksumError: A stored file is missing or has changed.
        """
        return cls(ref, ref.fetch())

    @cached_property
    def frame(self) -> pl.DataFrame:
        """Every typed column, and the reserved columns that reading adds."""
        return read_rows(self._rows_directory)

    def read_columns(self, *names: str | None) -> pl.DataFrame:
        """Return those of the columns `names` that the table has, without reading the others."""
        return read_rows(self._rows_directory, names)

    @cached_property
    def rows(self) -> ModelInput:
        features = np.load(self._features_directory / _FEATURES_FILE, mmap_mode="r")
        return assemble_model_input(
            self.read_columns(*self.plan.columns, TIME), features, self.plan
        )

    @cached_property
    def split(self) -> Split:
        return Split.load(self._split_directory / _SPLIT_FILE)

    @property
    def test_labels(self) -> np.ndarray:
        return self.frame[LABEL].gather(self.split.test).to_numpy()


@reuse_query_results()
def load_table(dataset: DatasetConfig, store: Store) -> ArtifactRef:
    """Download, generate or read the rows of `dataset`, and store them typed and sorted."""
    dataset = select_load_options(dataset)
    fetch_sources(dataset, generate=False)
    # JSON omits passwords and signatures, and keeps the order of `derived`, which is the columns'.
    versions, options = get_source_versions(dataset), dataset.model_dump_json()
    if ref := store.find(_compute_key("source", options, compute_source_digest(dataset))):
        return ref
    table = _validate_and_sort(read_table(dataset))
    if get_source_versions(dataset) != versions:
        # `table.digest` may describe other bytes than those parsed, so it must not be a key.
        digest = compute_sha256(repr(_hash_frame(table.frame)).encode())
        diagnostics = [_SOURCE_CHANGED, *table.diagnostics]
        return _store_by_content(replace(table, digest=digest, diagnostics=diagnostics), store)
    key = _compute_key("source", options, table.digest)
    return store.get_or_create(key, lambda directory: save_table(table, directory))


def store_table(table: TypedTable, store: Store) -> ArtifactRef:
    """Return what `load_table` does, for a table that the caller has read and perhaps changed."""
    table = replace(table, dataset=select_load_options(table.dataset))
    return _store_by_content(_validate_and_sort(table), store)


def split_table(
    table: ArtifactRef, dataset: DatasetConfig, store: Store, splitter: Splitter | None = None
) -> ArtifactRef:
    """Assign the rows of `table` to training, validation and test, by `splitter` if given."""
    if splitter:
        return _store_split(splitter(read_rows(table.fetch())), store)

    def write_split(directory: Path) -> None:
        typed = _open_with_options(table, dataset, SPLIT_OPTIONS)
        split = build_split(typed.frame, typed.dataset, get_content_columns(typed))
        split.save(directory / _SPLIT_FILE)

    key = _compute_key("split", table.sha256, dataset.model_dump(include=set(SPLIT_OPTIONS)))
    return store.get_or_create(key, write_split)


def build_features(
    table: ArtifactRef, split: ArtifactRef, dataset: DatasetConfig, store: Store
) -> ArtifactRef:
    """Screen `table` for leakage and build its features. `Prepared.open` takes the result."""
    options, table_directory = (*SPLIT_OPTIONS, *FEATURE_OPTIONS), table.fetch()
    metadata = TableMetadata.load(table_directory)
    metadata.dataset = copy_options(metadata.dataset, dataset, (*options, *RUN_OPTIONS))
    if dataset.review_cost is not None and metadata.dataset.currency:
        # It refuses costs of ambiguous currency. `load_table` does not see the costs.
        columns = (metadata.dataset.amount, metadata.dataset.currency)
        estimate_currency_scales(read_rows(table_directory, columns), metadata.dataset)

    def write_features(directory: Path) -> None:
        # In two steps, so that the whole table and its features are never in memory together.
        plan = _write_plan(directory, _open_with_options(table, dataset, options), split)
        rows_directory = directory if (directory / ROWS_FILE).exists() else table_directory
        frame = read_rows(rows_directory, [*plan.columns, TIME, LABEL, KNOWN_AT])
        frame = _mask_unavailable_labels(frame, Split.load(directory / _SPLIT_FILE))
        np.save(directory / _FEATURES_FILE, build_model_input(frame, plan).features)

    values = dataset.model_dump(include=set(options))
    key = _compute_key("features", table.sha256, split.sha256, values)
    features = store.get_or_create(key, write_features)
    rows = features if (features.fetch() / ROWS_FILE).exists() else table
    return _PreparedMetadata(
        **dict(metadata),
        rows=rows.to_relative(),
        split=features.to_relative(),
        features=features.to_relative(),
    ).save(store)


def replace_split(prepared: ArtifactRef, split: Split, store: Store) -> ArtifactRef:
    """Return `prepared` with another `split` of its `frame`. Rows and features are not copied."""
    metadata = _PreparedMetadata.load(prepared.fetch())
    metadata.split = _store_split(split, store).to_relative()
    return metadata.save(store)


@dataclass(frozen=True)
class PreparationStages:
    """The functions that `prepare` calls. A flow passes the tasks that wrap them."""

    load_table: Callable[[DatasetConfig, Store], ArtifactRef] = load_table
    split_table: Callable[[ArtifactRef, DatasetConfig, Store], ArtifactRef] = split_table
    build_features: Callable[[ArtifactRef, ArtifactRef, DatasetConfig, Store], ArtifactRef] = (
        build_features
    )


def prepare(
    dataset: DatasetConfig, store: Store, stages: PreparationStages | None = None
) -> ArtifactRef:
    """Load the table, split it and build its features, unless `store` has the result.

    Args:
        dataset: The table and its columns' roles.
        store: Where each stage's result is cached.
        stages: Replacements for the stages, such as Prefect tasks.

    Returns:
        The reference that `Prepared.open` takes.

    Raises:
        InputError: The table cannot be read or split.
        TransientError: Its source is unavailable.

    Example:
        >>> from fraud_core import load_dataset
        >>> len(Prepared.open(prepare(load_dataset("generated:ato?rows=3000"), Store())).frame)
        3000
    """
    stages = stages or PreparationStages()
    table = stages.load_table(dataset, store)
    split = stages.split_table(table, dataset, store)
    return stages.build_features(table, split, dataset, store)


def prepare_table(table: TypedTable, store: Store, splitter: Splitter | None = None) -> ArtifactRef:
    """Run `prepare` on a table that the caller has read, with `splitter` if given."""
    stages = PreparationStages(
        load_table=lambda dataset, store: store_table(table, store),
        split_table=lambda ref, dataset, store: split_table(ref, dataset, store, splitter),
    )
    return prepare(table.dataset, store, stages)


def _compute_key(stage: str, *inputs: object) -> str:
    return compute_cache_key("prepared", stage, *inputs)


def _hash_frame(frame: pl.DataFrame) -> object:
    return frame.columns, frame.hash_rows().sum()


def _validate_and_sort(table: TypedTable) -> TypedTable:
    require_matched_reports(table.diagnostics)
    dataset = table.dataset
    keys = [*dataset.entities, *table.candidate_columns, dataset.train_column, dataset.id]
    order = compute_canonical_order(table.frame, filter(None, keys))
    return table if _is_identity(order) else replace(table, frame=table.frame[order])


def _is_identity(permutation: np.ndarray) -> bool:
    return bool((permutation[1:] > permutation[:-1]).all())


def _store_by_content(table: TypedTable, store: Store) -> ArtifactRef:
    metadata = TableMetadata.from_table(table).model_dump_json()
    key = _compute_key("table", metadata, _hash_frame(table.frame))
    return store.get_or_create(key, lambda directory: save_table(table, directory))


def _store_split(split: Split, store: Store) -> ArtifactRef:
    arrays = (split.fit, split.held, split.test, split.labels, split.weights, split.groups)
    hashes = [compute_sha256(array.tobytes()) for array in arrays]
    key = _compute_key("given split", split.strategy, hashes)
    return store.get_or_create(key, lambda directory: split.save(directory / _SPLIT_FILE))


def _open_with_options(
    table: ArtifactRef, dataset: DatasetConfig, options: tuple[str, ...]
) -> TypedTable:
    typed = open_table(table.fetch())
    return replace(typed, dataset=copy_options(typed.dataset, dataset, options))


def _write_plan(directory: Path, table: TypedTable, split_ref: ArtifactRef) -> FeaturePlan:
    """Write the plan and the split, and the rows too if the plan changes their order."""
    frame, dataset = table.frame, table.dataset
    split = Split.load(split_ref.fetch() / _SPLIT_FILE)
    screening = screen_inputs(frame, table.candidate_columns, dataset, split)
    plan = plan_features(frame, screening.inputs, dataset, split, screening.masks, table.schema)
    if not plan.inputs and not plan.features:
        raise InputError(
            "No column is left to learn from: check `ignore` and `features`, or bring back a "
            "column that looks like an id or a leak with `keep`"
        )

    # Scoring knows only the plan's columns, so they alone must determine the order of tied rows.
    order = compute_canonical_order(frame, plan.columns)
    if not _is_identity(order):
        frame, split = frame[order], split.reorder(order)
        write_rows(frame, directory)
    diagnostics = [*screening.diagnostics, *diagnose_split(frame, dataset, plan, split)]
    plan_json = _PlanMetadata(plan=plan, diagnostics=diagnostics).model_dump_json()
    (directory / _PLAN_FILE).write_text(plan_json, encoding="utf-8")
    split.save(directory / _SPLIT_FILE)
    return plan


def _mask_unavailable_labels(frame: pl.DataFrame, split: Split) -> pl.DataFrame:
    """Set validation and test labels to null, unless time already hides them from earlier rows."""
    if split.strategy == "time":
        return frame
    is_fit = np.zeros(frame.height, bool)
    is_fit[split.fit] = True
    return frame.with_columns(pl.when(pl.Series(is_fit)).then(pl.col(LABEL)).alias(LABEL))
