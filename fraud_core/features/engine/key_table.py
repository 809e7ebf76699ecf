"""An open-addressing hash table from 64-bit key hashes to heap addresses.

The table is (capacity, 2) uint64, with a power of two as its capacity. Hash 0 marks a free slot.
"""

import numpy as np

from fraud_core.features.aggregators.heap import (
    JOURNAL_LIMIT,
    KEY_COUNT,
    allocate_cells,
    journal_cells,
)
from fraud_core.features.hashing import mix_hash
from fraud_core.utils.jit import jit_internal

_IS_JOURNALLED = 0
RECORD_HEADER_SIZE = 1


@jit_internal
def find_slot(table: np.ndarray, key_hash: np.uint64) -> int:
    """Return the slot that holds `key_hash`, or the free slot where it belongs."""
    mask = len(table) - 1
    slot = int(np.int64(key_hash >> np.uint64(1))) & mask
    while table[slot, 0] != 0 and table[slot, 0] != key_hash:
        slot = (slot + 1) & mask
    return slot


@jit_internal
def find_record(heap: np.ndarray, table: np.ndarray, key: np.void, hashes: np.ndarray) -> int:
    """Return the address of an event's record for `key`, creating it; 0 if the key is null."""
    key_hash = key["salt"]
    for part in range(key["part_count"]):
        part_hash = hashes[key["columns"][part]]
        if part_hash == 0 and key["is_required"][part]:
            return 0
        key_hash = mix_hash(mix_hash(key_hash) ^ part_hash)
    key_hash |= np.uint64(1)
    slot = find_slot(table, key_hash)
    size = key["record_size"]
    if table[slot, 0] == 0:
        record = allocate_cells(heap, size)
        for address in range(record, record + size):
            heap[address] = 0
        table[slot, 0], table[slot, 1] = key_hash, record
        heap[KEY_COUNT] += 1
        if heap[JOURNAL_LIMIT]:
            journal_cells(heap, -1 - slot, 0)  # A negative address is a table slot.
        return record
    record = int(np.int64(table[slot, 1]))
    if record < heap[JOURNAL_LIMIT] and not heap[record + _IS_JOURNALLED]:
        journal_cells(heap, record, size)
        heap[record + _IS_JOURNALLED] = 1
    return record
