"""The float64 array that holds all aggregator state, with an allocator and an undo journal.

Addresses are indices into the array, and 0 is the null address. While a journal is open, the
engine saves each record before its first use, so an aggregator may write its state and its item
directly. It must write an existing queue entry through `store_cell`.
"""

import numpy as np

from fraud_core.utils.jit import jit_internal

TOP = 0  # First unallocated address.
JOURNAL_LIMIT = 1  # TOP when the open journal began; 0 if none is open.
JOURNAL_HEAD = 2  # Latest journal item: (previous item, address, size, old values...).
KEY_COUNT = 3
HEADER_SIZE = 4
JOURNAL_HEADER_SIZE = 3


@jit_internal
def allocate_cells(heap: np.ndarray, size: int) -> int:
    """Return the address of `size` uninitialised cells. The caller has reserved the capacity."""
    address = int(heap[TOP])
    heap[TOP] = address + size
    return address


@jit_internal
def journal_cells(heap: np.ndarray, address: int, size: int) -> None:
    """Save `size` cells, which a rollback restores."""
    item = allocate_cells(heap, JOURNAL_HEADER_SIZE + size)
    heap[item], heap[item + 1], heap[item + 2] = heap[JOURNAL_HEAD], address, size
    for offset in range(size):
        heap[item + JOURNAL_HEADER_SIZE + offset] = heap[address + offset]
    heap[JOURNAL_HEAD] = item


@jit_internal
def store_cell(heap: np.ndarray, address: int, value: float) -> None:
    if address < heap[JOURNAL_LIMIT]:
        journal_cells(heap, address, 1)
    heap[address] = value
