"""Bit-parallel scoring of many rows: a set of rows is a bitset, and a split is a bitwise AND.

For each block of rows, binning gives the bitset of every distinct threshold. Each tree then splits
the block from the root down, and collects a row's branches, one bit per depth, as the index of its
leaf. This visits every node, but for hundreds of rows per instruction.
"""

from typing import NamedTuple

import numpy as np

from fraud_core.models.xgboost.simd import WORD_COUNT, fill_vector, load_vector, store_vector
from fraud_core.utils.jit import jit, jit_internal

MAX_DEPTH = 8  # A leaf index is one byte.
_ROWS_PER_BLOCK = 64 * WORD_COUNT
_CATEGORY_COUNT = 64
_LOW_BITS = 0x0101010101010101
_SPLIT = np.dtype(
    [
        ("bitset", np.uint32),  # The rows at or above the threshold, or category 0.
        ("missing_bitset", np.uint32),  # The column's missing rows if they go right; else empty.
        ("node", np.uint16),  # These two are relative to the root.
        ("left_child", np.uint16),
        ("depth", np.uint32),
        (
            "category_changes",
            np.uint64,
        ),  # Bit i is set if categories i - 1 and i go different ways.
    ]
)


class BitsetForest(NamedTuple):
    """Bitset i belongs to `thresholds[i]`. A column's first one holds its missing rows instead."""

    thresholds: np.ndarray  # For each column, -inf and then its sorted thresholds.
    threshold_starts: np.ndarray  # (column_count + 1,)
    splits: np.ndarray  # Of all trees, parents before children.
    split_starts: np.ndarray  # (tree_count + 1,)
    leaves: np.ndarray  # For each tree, 2**depth values.
    leaf_starts: np.ndarray  # (tree_count + 1,)

    @classmethod
    def from_nodes(
        cls, starts: np.ndarray, nodes: np.ndarray, categories: np.ndarray
    ) -> "BitsetForest | None":
        """Convert the arrays of a `Forest`. Return None if a tree is deeper than MAX_DEPTH."""
        depths, paths = _compute_paths(nodes)
        if depths.max() > MAX_DEPTH:
            return None
        trees = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        is_split = nodes["step"] > 0
        leaf_starts = np.append(0, np.cumsum(1 << np.maximum.reduceat(depths, starts[:-1])))
        leaves = np.zeros(leaf_starts[-1], np.float32)
        leaves[(leaf_starts[trees] + paths)[~is_split]] = nodes["number"][~is_split]

        indices = np.flatnonzero(is_split)
        split_nodes, masks = nodes[indices], categories[indices]
        splits = np.zeros(len(indices), _SPLIT)
        splits["node"] = indices - starts[trees[indices]]
        splits["left_child"] = splits["node"] + split_nodes["step"]
        splits["depth"] = depths[indices]
        splits["category_changes"] = masks ^ masks << np.uint64(1)

        columns, thresholds, threshold_starts = split_nodes["column"].copy(), [], [0]
        for column in range(columns.max(initial=0) + 1):
            selected, start = np.flatnonzero(columns == column), threshold_starts[-1]
            values, inverse = np.unique(split_nodes["number"][selected], return_inverse=True)
            if masks[selected].any():
                values, inverse = np.arange(_CATEGORY_COUNT), np.zeros_like(inverse)
            splits["bitset"][selected], splits["missing_bitset"][selected] = (
                start + 1 + inverse,
                start,
            )
            thresholds += [-np.inf, *values.tolist()]
            threshold_starts.append(len(thresholds))
        splits["missing_bitset"][split_nodes["missing_left"]] = len(thresholds)
        return cls(
            np.array(thresholds, np.float32),
            np.array(threshold_starts),
            splits,
            np.searchsorted(indices, starts),
            leaves,
            leaf_starts,
        )

    def sum_leaves(self, matrix: np.ndarray) -> np.ndarray:
        """Return the sum of each row's leaves, added in the order of the trees."""
        return _sum_leaves(matrix, *self)


@jit()
def _compute_paths(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's depth, and its branches as bits: bit d is set for right at depth d."""
    depths, paths = np.zeros(len(nodes), np.int64), np.zeros(len(nodes), np.int64)
    for index in range(len(nodes)):
        if nodes[index].step:
            left = index + np.int64(nodes[index].step)
            depths[left] = depths[left + 1] = depths[index] + 1
            paths[left], paths[left + 1] = paths[index], paths[index] | 1 << min(depths[index], 62)
    return depths, paths


@jit()
def _sum_leaves(
    matrix: np.ndarray,
    thresholds: np.ndarray,
    threshold_starts: np.ndarray,
    splits: np.ndarray,
    split_starts: np.ndarray,
    leaves: np.ndarray,
    leaf_starts: np.ndarray,
) -> np.ndarray:
    sums = np.zeros(len(matrix))
    bitsets = _allocate_bitsets(len(thresholds) + 1)  # The last stays empty.
    values, bins = np.empty(_ROWS_PER_BLOCK, np.float32), np.empty(_ROWS_PER_BLOCK, np.uint32)
    reached = _allocate_bitsets(2 << MAX_DEPTH)
    branches, words = _allocate_bitsets(MAX_DEPTH), _allocate_bitsets(8)
    leaf_indices = words.reshape(-1).view(np.uint8)
    for start in range(0, len(matrix), _ROWS_PER_BLOCK):
        block, block_sums = (
            matrix[start : start + _ROWS_PER_BLOCK],
            sums[start : start + _ROWS_PER_BLOCK],
        )
        for column in range(len(threshold_starts) - 1):
            first, end = threshold_starts[column], threshold_starts[column + 1]
            if end - first > 1:
                for row in range(len(block)):
                    values[row] = block[row, column]
                _fill_bitsets(values[: len(block)], thresholds[first:end], bins, bitsets[first:end])
        for tree in range(len(split_starts) - 1):
            _split_rows(
                splits[split_starts[tree] : split_starts[tree + 1]], bitsets, reached, branches
            )
            _transpose_bits(branches, words)
            tree_leaves = leaves[leaf_starts[tree] : leaf_starts[tree + 1]]
            for row in range(len(block_sums)):
                block_sums[row] += tree_leaves[leaf_indices[row]]
    return sums


@jit()
def _allocate_bitsets(count: int) -> np.ndarray:
    """Return (count, WORD_COUNT) zeros, with each row aligned to a cache line."""
    buffer = np.zeros((count + 1) * WORD_COUNT, np.uint64)
    start = -np.int64(buffer.ctypes.data // 8) % WORD_COUNT
    return buffer[start : start + count * WORD_COUNT].reshape(count, WORD_COUNT)


@jit_internal
def _fill_bitsets(
    values: np.ndarray, thresholds: np.ndarray, bins: np.ndarray, bitsets: np.ndarray
) -> None:
    """Set bitset i to the rows with `values >= thresholds[i]`, and bitset 0 to the missing ones."""
    bins[:] = 0
    remaining = len(thresholds)
    while remaining > 1:  # A binary search without branches, for all rows in lockstep.
        half = np.uint32(remaining // 2)
        for row in range(len(values)):
            bins[row] += half * np.uint32(thresholds[np.uint32(bins[row] + half)] <= values[row])
        remaining -= remaining // 2
    for index in range(len(thresholds)):
        store_vector(bitsets, index, fill_vector(0))
    for row in range(len(values)):
        # The bit that `_transpose_bits` maps to byte `row`.
        word, bit = row // 8 % WORD_COUNT, row % 8 * 8 + row // (8 * WORD_COUNT)
        is_set = np.uint64((bins[row] > 0) | np.isnan(values[row]))
        bitsets[bins[row], word] |= is_set << np.uint64(bit)
    rows = fill_vector(0)
    for index in range(len(thresholds) - 1, 0, -1):
        rows = rows | load_vector(bitsets, index)
        store_vector(bitsets, index, rows)


@jit_internal
def _split_rows(
    splits: np.ndarray, bitsets: np.ndarray, reached: np.ndarray, branches: np.ndarray
) -> None:
    """Set `branches[d]` to the rows that go right at depth d of one tree."""
    store_vector(reached, 0, fill_vector(-1))
    for depth in range(MAX_DEPTH):
        store_vector(branches, depth, fill_vector(0))
    for split in splits:
        condition = load_vector(bitsets, split.bitset) | load_vector(bitsets, split.missing_bitset)
        if split.category_changes:
            condition = fill_vector(0)
            for category in range(_CATEGORY_COUNT):
                if split.category_changes >> np.uint64(category) & np.uint64(1):
                    condition = condition ^ load_vector(bitsets, split.bitset + category)
        rows = load_vector(reached, split.node)
        right_rows = rows & condition
        store_vector(reached, split.left_child, rows ^ right_rows)
        store_vector(reached, split.left_child + 1, right_rows)
        store_vector(branches, split.depth, load_vector(branches, split.depth) | right_rows)


@jit_internal
def _transpose_bits(branches: np.ndarray, words: np.ndarray) -> None:
    """Write one byte per row into `words`, whose bit d is the row's bit in `branches[d]`."""
    for shift in range(8):
        vector = fill_vector(0)
        for depth in range(MAX_DEPTH):
            bits = load_vector(branches, depth) >> fill_vector(shift) & fill_vector(_LOW_BITS)
            vector = vector | bits << fill_vector(depth)
        store_vector(words, shift, vector)
