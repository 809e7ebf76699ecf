"""The GRU's input at each of an account's rows, and the window that ends at a row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import load_file, save_file

from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_types import TIME, ColumnType
from fraud_core.data.split import Split
from fraud_core.features.catalog.calendar import HOUR
from fraud_core.features.encoders.ordinal import MAX_CARDINALITY, OrdinalEncoder
from fraud_core.features.encoders.scaler import Scaler
from fraud_core.features.entity_index import EntityIndex
from fraud_core.features.hashing import hash_keys, hash_values
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from fraud_core.models.account_states import AccountStates
from fraud_core.models.base import FitContext
from fraud_core.models.neural.gru.observations import ObservationEncoder
from fraud_core.models.neural.gru.sequences import Sequences, Summaries, get_account_starts
from fraud_core.models.neural.gru.state_filter import (
    StateFilter,
    fit_state_filter,
    initialize_states,
)

MAX_NUMBERS = 16
MAX_CATEGORIES = 8
_MAX_FIT_ROWS = 500_000
_BLOCK_ROWS = 65_536


class StepColumns(BaseModel, frozen=True):
    """The columns that are read at every step. Others are read at the scored row only."""

    numbers: list[str]
    categories: list[str]


@dataclass(frozen=True)
class Steps:
    """The network's inputs for the rows of `Sequences`."""

    numbers: np.ndarray  # (step_count, number_count) scaled.
    categories: np.ndarray  # (step_count, category_count) rows of one embedding.
    log_odds: np.ndarray  # (step_count,) by the state filter; 0 without one.
    account_starts: np.ndarray  # (step_count,)
    earlier_counts: np.ndarray  # (step_count,)
    step_indices: np.ndarray  # The step of each row index.

    def get_windows(self, row_indices: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
        """Return the numbers, categories and presence of each row's window, and its log-odds.

        A window is the row after its latest strictly earlier rows. The first three are
        (length, len(row_indices), ...), and a short window is padded at its start.
        """
        steps = self.step_indices[row_indices]
        earlier = self.earlier_counts[steps] + np.arange(1 - length, 0)[:, None]
        window = np.vstack([self.account_starts[steps] + np.maximum(earlier, 0), steps])
        present = np.vstack([earlier >= 0, np.ones(len(row_indices))]).astype(np.float32)
        return self.numbers[window], self.categories[window], present, self.log_odds[steps]


@dataclass
class StepEncoder:
    columns: StepColumns
    ordinal_encoders: list[OrdinalEncoder]
    observation_encoder: ObservationEncoder | None = None
    state_filter: StateFilter | None = None
    scaler: Scaler | None = None

    @classmethod
    def fit(cls, rows: ModelInput, split: Split, filter_rounds: int, context: FitContext) -> Self:
        """Fit on `split.fit`, or on a sample of its accounts if it is large."""
        index, plan = _sample_accounts(rows, split), rows.plan
        numbers = [name for name in plan.inputs if plan.inputs[name] == ColumnType.NUMBER]
        numbers = list(dict.fromkeys([*plan.baseline_columns, *numbers]))[:MAX_NUMBERS]
        categories = [name for name in plan.inputs if plan.inputs[name] == ColumnType.CATEGORY]
        ordinal_encoders = {
            name: fitted
            for name in categories[:MAX_CATEGORIES]
            if (fitted := OrdinalEncoder.fit(hash_values(rows.frame[name].gather(split.fit))))
        }
        columns = StepColumns(numbers=numbers, categories=list(ordinal_encoders))
        encoder = cls(columns, list(ordinal_encoders.values()))
        labels = split.labels[index.order]
        if filter_rounds and labels.any():  # A sample of a large table may miss every fraud.
            sequences, _ = encoder._read_sequences(rows, index)
            phases = initialize_states(labels, index.offsets)
            encoder.observation_encoder = ObservationEncoder.fit(
                sequences.numbers, sequences.categories, index, phases
            )
            observations = encoder.observation_encoder.transform(sequences, encoder._category_sizes)
            encoder.state_filter, context.curves["filter_loss"] = fit_state_filter(
                observations, labels, filter_rounds
            )
        sequences, _ = encoder._read_sequences(rows, next(index.iter_blocks(_BLOCK_ROWS)))
        encoder.scaler = Scaler.fit(encoder._run_filter(sequences)[0])
        return encoder

    def transform(
        self, rows: ModelInput, row_indices: np.ndarray, states: AccountStates | None = None
    ) -> Steps:
        """Return the steps of the accounts of `row_indices`, which continue from `states`."""
        blocks, step_indices, step_count = [], np.zeros(len(rows), np.intp), 0
        for index in _iter_account_blocks(rows, row_indices):
            sequences, indices = self._read_sequences(rows, index, states)
            blocks.append(self._encode_sequences(sequences, step_count))
            step_indices[index.order] = step_count + indices
            step_count += len(sequences.numbers)
        arrays = [*map(np.concatenate, zip(*blocks, strict=True)), step_indices]
        return Steps(*arrays)

    def create_states(self, plan: FeaturePlan, window: int) -> AccountStates:
        """Return the states of `update_states`, with no account."""
        capacity, category_count = _get_capacity(window), len(self.ordinal_encoders)
        number_count = len(self.columns.numbers) + 1 + _has_hour(plan)
        arrays = {
            "last_times": np.full(1, np.nan),
            "lengths": np.zeros(1, np.int64),
            "numbers": np.zeros((1, capacity, number_count)),
            "categories": np.zeros((1, capacity, category_count), np.int8),
            "is_tied": np.zeros((1, capacity), bool),
        }
        if self.observation_encoder and self.state_filter:
            arrays["frequencies"] = self.observation_encoder.create_prior(self._category_sizes)
            arrays["beliefs"] = self.state_filter.create_prior()
        return AccountStates(arrays)

    def update_states(self, rows: ModelInput, states: AccountStates, window: int) -> None:
        """Replace the summaries of the accounts of `rows` with those after `rows`."""
        for index in _iter_account_blocks(rows, np.arange(len(rows))):
            sequences, _ = self._read_sequences(rows, index, states)
            offsets = sequences.layout.offsets
            summaries = self._summarize_rows(sequences, offsets[:-1], offsets[1:], window)
            last_times = np.fmax(
                rows.frame[TIME].to_numpy()[index.order[index.offsets[1:] - 1]],
                states.arrays["last_times"][sequences.layout.initial_indices],
            )
            states.write_states(
                _hash_accounts(rows, index), {**summaries, "last_times": last_times}
            )

    def list_step_inputs(self, rows: ModelInput) -> list[str | None]:
        """Return the input behind each category, then each number. The gap has none."""
        hours = [HOUR.name] * _has_hour(rows.plan)
        return [*self.columns.categories, *self.columns.numbers, None, *hours]

    def iter_windows(
        self, rows: ModelInput, row_indices: np.ndarray, states: AccountStates | None, window: int
    ) -> Iterator[tuple[np.ndarray, Summaries]]:
        """Yield indices into `row_indices`, and what `encode_occluded` needs of those rows."""
        for index in _iter_account_blocks(rows, row_indices):
            sequences, indices = self._read_sequences(rows, index, states)
            _, selected, matches = np.intersect1d(row_indices, index.order, True, True)
            steps = indices[matches]
            starts = get_account_starts(sequences.layout.offsets)[steps]
            ends = starts + sequences.earlier_counts[steps]
            yield (
                selected,
                {
                    **self._summarize_rows(sequences, starts, ends, window),
                    "scored_numbers": sequences.numbers[steps],
                    "scored_categories": sequences.categories[steps],
                },
            )

    def encode_occluded(
        self, windows: Summaries, window_indices: np.ndarray, columns: np.ndarray
    ) -> Steps:
        """Return steps whose row i is `window_indices[i]`, with `columns[i]` null in its window.

        `columns` are indices into `list_step_inputs`, or -1 for none.
        """
        count = len(window_indices)
        index = EntityIndex(np.arange(count), np.arange(count + 1), np.zeros(count, np.int64))
        numbers, categories = windows["scored_numbers"], windows["scored_categories"]
        scored_rows = Sequences.from_index(
            numbers[window_indices], categories[window_indices], index
        )
        sequences, step_indices = scored_rows.prepend_summaries(windows, window_indices)
        category_count = len(self.ordinal_encoders)
        step_columns = columns.repeat(np.diff(sequences.layout.offsets))
        is_occluded = step_columns[:, None] == np.arange(
            category_count + sequences.numbers.shape[1]
        )
        sequences.categories[is_occluded[:, :category_count]] = 0
        sequences.numbers[is_occluded[:, category_count:]] = np.nan
        return Steps(
            *self._encode_sequences(replace(sequences, is_occluded=is_occluded)), step_indices
        )

    def save(self, directory: Path) -> None:
        assert self.scaler is not None
        directory.mkdir()
        (directory / "columns.json").write_text(self.columns.model_dump_json(), encoding="utf-8")
        self.scaler.save(directory)
        parts: dict[str, Any] = {"signals": self.observation_encoder, "filter": self.state_filter}
        parts |= {f"vocabulary-{index}": part for index, part in enumerate(self.ordinal_encoders)}
        for name, part in parts.items():
            if part is not None:
                arrays = {
                    key: np.ascontiguousarray(array) for key, array in part.to_arrays().items()
                }
                save_file(arrays, directory / f"{name}.safetensors")

    @classmethod
    def load(cls, directory: Path) -> Self:
        def load_arrays(name: str) -> dict[str, np.ndarray]:
            return load_file(directory / f"{name}.safetensors")

        columns = StepColumns.model_validate_json((directory / "columns.json").read_bytes())
        indices = range(len(columns.categories))
        encoder = cls(
            columns,
            [OrdinalEncoder.from_arrays(load_arrays(f"vocabulary-{index}")) for index in indices],
        )
        encoder.scaler = Scaler.load(directory)
        if (directory / "filter.safetensors").exists():
            encoder.observation_encoder = ObservationEncoder.from_arrays(load_arrays("signals"))
            encoder.state_filter = StateFilter.from_arrays(load_arrays("filter"))
        return encoder

    @property
    def _category_sizes(self) -> list[int]:
        return [encoder.size for encoder in self.ordinal_encoders]

    def _read_sequences(
        self, rows: ModelInput, index: EntityIndex, states: AccountStates | None = None
    ) -> tuple[Sequences, np.ndarray]:
        """Return the accounts of `index`, and the index in them of each row of `index.order`.

        The numbers are the columns, the days since the account's previous row, and the hour.
        """
        order, sizes = index.order, np.diff(index.offsets)
        times, last_times = rows.frame[TIME].to_numpy()[order], np.full(len(sizes), np.nan)
        if states:
            state_indices = states.find_indices(_hash_accounts(rows, index))
            last_times = states.arrays["last_times"][state_indices]
        previous = get_account_starts(index.offsets) + index.earlier_counts - 1
        # A late event is earlier than `last_times`.
        first_gaps = np.maximum(times - last_times.repeat(sizes), 0)
        gaps = np.where(index.earlier_counts > 0, times - times[previous], first_gaps)
        columns = [rows.frame[name].gather(order).to_numpy() for name in self.columns.numbers]
        hours = rows.features[order, : _has_hour(rows.plan)]
        numbers = np.column_stack([*columns, gaps / MICROSECONDS["d"], hours]).clip(-1e30, 1e30)
        categories = np.empty((len(order), len(self.ordinal_encoders)), np.int32)
        for column, name in enumerate(self.columns.categories):
            hashes = hash_values(rows.frame[name].gather(order))
            categories[:, column] = self.ordinal_encoders[column].transform(hashes)
        sequences = Sequences.from_index(numbers, categories, index)
        if states:
            return sequences.prepend_summaries(states.arrays, state_indices)
        return sequences, np.arange(len(order))

    def _run_filter(self, sequences: Sequences) -> tuple[np.ndarray, np.ndarray, Summaries]:
        """Return the unscaled step numbers, the filter's log-odds, and its snapshots."""
        if self.observation_encoder is None or self.state_filter is None:
            return sequences.numbers, np.zeros(len(sequences.numbers)), {}
        observations = self.observation_encoder.transform(sequences, self._category_sizes)
        states, residuals, beliefs = self.state_filter.run_filter(observations)
        frequencies = observations.value_frequencies[:, :, 1]
        numbers = np.hstack([sequences.numbers, np.log(states + 1e-4), residuals, frequencies])
        snapshots = {"frequencies": observations.frequency_snapshots, "beliefs": beliefs}
        return numbers, self.state_filter.to_log_odds(states), snapshots

    def _encode_sequences(
        self, sequences: Sequences, first_step: int = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the fields of `Steps`, except `step_indices`."""
        assert self.scaler is not None
        numbers, log_odds, _ = self._run_filter(sequences)
        code_offsets = MAX_CARDINALITY * np.arange(len(self.ordinal_encoders), dtype=np.int32)
        return (
            self.scaler.transform(numbers),
            sequences.categories + code_offsets,
            log_odds,
            first_step + get_account_starts(sequences.layout.offsets),
            sequences.earlier_counts,
        )

    def _summarize_rows(
        self, sequences: Sequences, starts: np.ndarray, ends: np.ndarray, window: int
    ) -> Summaries:
        """Return the summary of each range of rows. A range begins at an account's first row."""
        capacity = _get_capacity(window)
        starts = np.maximum(starts, ends - capacity)
        distinct, inverse = np.unique(starts, return_inverse=True)
        snapshot_indices = np.full(len(sequences.numbers), -1)
        snapshot_indices[distinct] = np.arange(len(distinct))
        layout = sequences.layout._replace(snapshot_indices=snapshot_indices)
        *_, snapshots = self._run_filter(replace(sequences, layout=layout))
        filter_states = {name: array[inverse] for name, array in snapshots.items()}
        return {**sequences.gather_rows(starts, ends, capacity), **filter_states}


def _get_capacity(window: int) -> int:
    """Return the rows in a summary. It needs one, because a snapshot is taken before a row."""
    return max(window - 1, 1)


def _has_hour(plan: FeaturePlan) -> bool:
    return plan.features[:1] == [HOUR.name]


def _hash_accounts(rows: ModelInput, index: EntityIndex) -> np.ndarray:
    accounts = rows.frame[rows.plan.entities[0]]
    return hash_keys(accounts.gather(index.order[index.offsets[:-1]]).to_list())


def _iter_account_blocks(rows: ModelInput, row_indices: np.ndarray) -> Iterator[EntityIndex]:
    """Yield all rows of the accounts of `row_indices`, in blocks of whole accounts."""
    if len(rows) == 1:  # Indexing has a fixed cost that would dominate a single event.
        yield EntityIndex(np.arange(1), np.arange(2), np.arange(1))
        return
    is_requested = np.zeros(len(rows), bool)
    is_requested[row_indices] = True
    index = rows.build_account_index()
    is_selected = np.logical_or.reduceat(is_requested[index.order], index.offsets[:-1])
    yield from _select_accounts(index, is_selected).iter_blocks(_BLOCK_ROWS)


def _sample_accounts(rows: ModelInput, split: Split) -> EntityIndex:
    """Return an index of `split.fit`, limited to about `_MAX_FIT_ROWS` rows of whole accounts."""
    account = rows.plan.entities[0]
    index = EntityIndex.from_frame(rows.frame.select(account, TIME)[split.fit], account)
    sizes = np.diff(index.offsets)
    # A fixed random order, so that the sample has both old and new accounts.
    shuffled = np.random.default_rng(0).permutation(len(sizes))
    is_selected = np.empty(len(sizes), bool)
    is_selected[shuffled] = np.cumsum(sizes[shuffled]) - sizes[shuffled] < _MAX_FIT_ROWS
    return _select_accounts(replace(index, order=split.fit[index.order]), is_selected)


def _select_accounts(index: EntityIndex, is_selected: np.ndarray) -> EntityIndex:
    sizes = np.diff(index.offsets)
    row_mask, offsets = is_selected.repeat(sizes), np.append(0, np.cumsum(sizes[is_selected]))
    return EntityIndex(index.order[row_mask], offsets, index.earlier_counts[row_mask])
