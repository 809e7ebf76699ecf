"""The compiled entry points. One call evaluates every feature of a block of events."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fraud_core.features.aggregators import AGGREGATORS
from fraud_core.features.aggregators.base import REPORT, Aggregator, Context
from fraud_core.features.aggregators.heap import (
    JOURNAL_HEAD,
    JOURNAL_HEADER_SIZE,
    JOURNAL_LIMIT,
    KEY_COUNT,
    TOP,
)
from fraud_core.features.engine.key_table import find_record, find_slot
from fraud_core.features.engine.operators import run_operator
from fraud_core.features.engine.program import (
    FIRST_AGGREGATOR,
    LOAD_COLUMN,
    LOAD_CONSTANT,
    STORE_FEATURE,
)
from fraud_core.utils.jit import jit, jit_internal


def _build_scan(aggregator: Aggregator) -> Callable[..., None]:
    """Return the loop of an aggregator over events. It implements the rule for tied times.

    All events of one instant read before any of them updates, so they do not see one another.
    Fraud reports are a separate group, because a report counts at its own time.
    """
    read, update = aggregator.read, aggregator.update

    @jit_internal
    def scan(
        instruction: np.void,
        heap: np.ndarray,
        empty_record: int,
        times: np.ndarray,
        kinds: np.ndarray,
        records: np.ndarray,
        registers: np.ndarray,
    ) -> None:
        values, filters = (
            registers[instruction["operands"][0]],
            registers[instruction["operands"][1]],
        )
        first, second, third = instruction["results"]
        read_key, write_key = instruction["read_key"], instruction["write_key"]
        item_key, item_offset = instruction["item_key"], instruction["item_offset"]
        offset, free_list = instruction["state_offset"], instruction["free_list"]
        parameter, recorded_kinds = instruction["parameter"], instruction["kinds"]
        start = 0
        for event in range(len(times)):
            time, kind = times[event], kinds[event]
            item = records[item_key, event] if item_key >= 0 else 0
            state = (records[read_key, event] or empty_record) + offset
            outputs = read(
                heap, Context(state, item and item + item_offset, free_list, parameter, time, kind)
            )
            registers[first, event], registers[second, event], registers[third, event] = outputs
            end = event + 1
            if end < len(times) and times[end] == time and (kinds[end] ^ kind) & REPORT == 0:
                continue
            for tied in range(start, end):
                state = records[write_key, tied]
                if state and kinds[tied] & recorded_kinds and filters[tied] > 0:
                    item = records[item_key, tied] if item_key >= 0 else 0
                    item = item and item + item_offset
                    context = Context(state + offset, item, free_list, parameter, time, kinds[tied])
                    if read_key != write_key:
                        read(heap, context)  # Or a key that is only written never expires entries.
                    update(heap, context, values[tied])
            start = end

    return scan


# Compiled code cannot index a tuple of functions, hence one name and one branch for each.
_scan_0, _scan_1, _scan_2, _scan_3, _scan_4, _scan_5, _scan_6, _scan_7 = map(
    _build_scan, AGGREGATORS.values()
)


def _build_entry_points(source_digest: str) -> tuple[Callable[..., None], ...]:
    """Return `run_block`, `rollback_journal` and `rehash_table`.

    numba invalidates a cached function only when its own file or its closure changes. The closures
    therefore hold `source_digest`, which covers the files of the functions that they call.
    """

    @jit()
    def run_block(
        instructions: np.ndarray,
        keys: np.ndarray,
        empty_record: int,
        register_count: int,
        heap: np.ndarray,
        table: np.ndarray,
        times: np.ndarray,
        kinds: np.ndarray,
        numbers: np.ndarray,
        hashes: np.ndarray,
        features: np.ndarray,
    ) -> None:
        _ = source_digest
        count = len(times)
        records = np.empty((len(keys), count), np.int64)
        for key in range(len(keys)):
            for event in range(count):
                records[key, event] = find_record(heap, table, keys[key], hashes[event])

        registers = np.empty((register_count, count))
        for instruction in instructions:
            opcode, column = instruction["opcode"], instruction["column"]
            a, b, c = instruction["operands"]
            result = instruction["results"][0]
            if opcode < LOAD_COLUMN:
                run_operator(opcode, registers[a], registers[b], registers[c], registers[result])
            elif opcode == LOAD_COLUMN:
                for event in range(count):
                    registers[result, event] = numbers[event, column]
            elif opcode == LOAD_CONSTANT:
                for event in range(count):
                    registers[result, event] = instruction["parameter"]
            elif opcode == STORE_FEATURE:
                for event in range(count):
                    value = np.float32(registers[a, event])
                    features[event, column] = np.nan if np.isinf(value) else value
            else:
                index = opcode - FIRST_AGGREGATOR
                arguments = (instruction, heap, empty_record, times, kinds, records, registers)
                if index == 0:
                    _scan_0(*arguments)
                elif index == 1:
                    _scan_1(*arguments)
                elif index == 2:
                    _scan_2(*arguments)
                elif index == 3:
                    _scan_3(*arguments)
                elif index == 4:
                    _scan_4(*arguments)
                elif index == 5:
                    _scan_5(*arguments)
                elif index == 6:
                    _scan_6(*arguments)
                else:
                    _scan_7(*arguments)

    @jit()
    def rollback_journal(heap: np.ndarray, table: np.ndarray) -> None:
        _ = source_digest
        item = int(heap[JOURNAL_HEAD])
        while item:
            address, size = int(heap[item + 1]), int(heap[item + 2])
            for offset in range(size):
                heap[address + offset] = heap[item + JOURNAL_HEADER_SIZE + offset]
            if address < 0:  # Removing keys in reverse order keeps every probe sequence intact.
                table[-1 - address, 0] = table[-1 - address, 1] = 0
                heap[KEY_COUNT] -= 1
            item = int(heap[item])
        heap[TOP] = heap[JOURNAL_LIMIT]
        heap[JOURNAL_LIMIT] = heap[JOURNAL_HEAD] = 0

    @jit()
    def rehash_table(old: np.ndarray, new: np.ndarray) -> None:
        _ = source_digest
        for old_slot in range(len(old)):
            if old[old_slot, 0]:
                slot = find_slot(new, old[old_slot, 0])
                new[slot, 0], new[slot, 1] = old[old_slot, 0], old[old_slot, 1]

    return run_block, rollback_journal, rehash_table


def _compute_source_digest() -> str:
    package = Path(__file__).parents[1]
    paths = [
        *package.glob("aggregators/*.py"),
        *package.glob("engine/*.py"),
        package / "hashing.py",
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


ENGINE_VERSION = _compute_source_digest()  # A saved state is valid only for the same version.
run_block, rollback_journal, rehash_table = _build_entry_points(ENGINE_VERSION)
