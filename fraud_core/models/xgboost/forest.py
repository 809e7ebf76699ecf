"""A bag's trees as flat arrays, scored by compiled loops without a call per member."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xgboost as xgb

from fraud_core.models.xgboost.bitset_forest import BitsetForest
from fraud_core.models.xgboost.member import FRAUD_WEIGHT_ATTRIBUTE
from fraud_core.utils.jit import jit, jit_internal

_MIN_BITSET_ROWS = 16  # For fewer rows, traversal is faster.
_TREES_PER_GROUP = 8
_FIELDS = (
    "left_children",
    "right_children",
    "split_indices",
    "split_conditions",
    "default_left",
    "sum_hessian",
)


class Forest(NamedTuple):
    """Arrays run over the nodes of all trees, parents before children."""

    starts: np.ndarray  # (tree_count + 1,)
    nodes: np.ndarray  # Records, so that visiting a node reads one cache line.
    categories: np.ndarray  # A bit for each category that goes right. There are at most 64.
    hessians: np.ndarray  # The weight of the training rows that reached the node.
    offset: float  # Summed over the members, like the leaves.
    member_count: int
    bitset_forest: BitsetForest | None  # The same trees, for many rows at once.

    @classmethod
    def from_boosters(cls, boosters: Sequence[xgb.Booster]) -> "Forest":
        fields: dict[str, list[float]] = {name: [] for name in _FIELDS}
        starts, category_masks, offset = [0], {}, 0.0
        for booster in boosters:
            learner = json.loads(booster.save_raw("json"))["learner"]
            (base_rate,) = json.loads(learner["learner_model_param"]["base_score"])
            offset += math.log(base_rate / (1 - base_rate)) - float(
                booster.attr(FRAUD_WEIGHT_ATTRIBUTE) or 0
            )
            for tree in learner["gradient_booster"]["model"]["trees"]:
                for name, values in fields.items():
                    values += tree[name]
                segments = (tree[f"categories_{part}"] for part in ("nodes", "segments", "sizes"))
                for node, first, size in zip(*segments, strict=True):
                    codes = tree["categories"][first : first + size]
                    category_masks[starts[-1] + node] = sum(1 << code for code in codes)
                starts.append(len(fields["left_children"]))

        lefts, rights, columns, numbers, missing_left, hessians = map(np.array, fields.values())
        sizes = np.diff(starts)
        steps = lefts - (np.arange(len(lefts)) - np.repeat(starts[:-1], sizes))
        is_leaf = lefts < 0
        assert (is_leaf | (steps > 0) & (rights == lefts + 1)).all(), "Children must be adjacent"
        categories = np.zeros(len(lefts), np.uint64)
        categories[list(category_masks)] = np.array(list(category_masks.values()), np.uint64)
        index_type = np.promote_types(np.min_scalar_type(sizes.max()), np.uint16)
        node_fields = {
            "number": numbers.astype(np.float32),  # A threshold, or a leaf's value.
            "column": np.where(is_leaf, 0, columns).astype(np.uint32),
            # From a node to its left child, which the right follows; 0 for a leaf.
            "step": np.where(is_leaf, 0, steps).astype(index_type),
            "missing_left": missing_left.astype(bool),
            "is_categorical": categories != 0,
        }
        nodes = np.empty(len(lefts), [(name, array.dtype) for name, array in node_fields.items()])
        for name, array in node_fields.items():
            nodes[name] = array
        trees = np.array(starts), nodes, categories
        return cls(*trees, hessians, offset, len(boosters), BitsetForest.from_nodes(*trees))

    def predict_log_odds(self, matrix: np.ndarray) -> np.ndarray:
        """Return the members' mean log-odds for (row_count, column_count) float32."""
        if self.bitset_forest and len(matrix) >= _MIN_BITSET_ROWS:
            sums = self.bitset_forest.sum_leaves(matrix)
        else:
            sums = _sum_leaves(matrix, *self[:3])
        return (sums + self.offset) / self.member_count

    def compute_node_means(self) -> np.ndarray:
        """Return the hessian-weighted mean leaf value below each node."""
        return _compute_node_means(self.nodes, self.hessians)

    def compute_contributions(
        self, matrix: np.ndarray, node_means: np.ndarray, groups: np.ndarray
    ) -> np.ndarray:
        """Return (group_count, row_count) Saabas attributions; `groups` has each column's group.

        Each split on a row's path credits its column with the change of the node mean. This equals
        XGBoost's `approx_contribs`, and is far faster than exact Shapley values.
        """
        return _sum_contributions(matrix, groups, node_means, *self[:3]).T / self.member_count


@jit_internal
def _find_child(
    values: np.ndarray, index: np.uint64, nodes: np.ndarray, categories: np.ndarray
) -> np.uint64:
    """Return the node after `index` on a row's path. A leaf returns itself."""
    node = nodes[index]
    value = values[node.column]
    if node.is_categorical:
        is_right = categories[index] >> np.uint64(np.int32(value)) & np.uint64(1) != 0
    else:  # Without short-circuit operators, whose branches would be mispredicted.
        is_right = (value >= node.number) | (np.isnan(value) & ~node.missing_left)
    return index + np.uint64(node.step) + np.uint64(is_right & (node.step != 0))


@jit()
def _sum_leaves(
    matrix: np.ndarray, starts: np.ndarray, nodes: np.ndarray, categories: np.ndarray
) -> np.ndarray:
    """Descend several trees in lockstep, so that their memory accesses overlap."""
    sums = np.zeros(len(matrix))
    for row, values in enumerate(matrix):
        indices = starts[:-1].astype(np.uint64)
        for first in range(0, len(indices), _TREES_PER_GROUP):
            trees = range(np.uint64(first), np.uint64(min(first + _TREES_PER_GROUP, len(indices))))
            has_moved = True
            while has_moved:
                has_moved = False
                for tree in trees:
                    child = _find_child(values, indices[tree], nodes, categories)
                    has_moved |= child != indices[tree]
                    indices[tree] = child
            for tree in trees:
                sums[row] += nodes[indices[tree]].number
    return sums


@jit()
def _compute_node_means(nodes: np.ndarray, hessians: np.ndarray) -> np.ndarray:
    means = np.empty(len(nodes))
    for index in range(len(nodes) - 1, -1, -1):
        means[index] = nodes[index].number
        if nodes[index].step:
            left = index + np.int64(nodes[index].step)
            total = means[left] * hessians[left] + means[left + 1] * hessians[left + 1]
            means[index] = total / hessians[index]
    return means


@jit()
def _sum_contributions(
    matrix: np.ndarray,
    groups: np.ndarray,
    node_means: np.ndarray,
    starts: np.ndarray,
    nodes: np.ndarray,
    categories: np.ndarray,
) -> np.ndarray:
    sums = np.zeros((len(matrix), groups.max() + 1))
    for row, values in enumerate(matrix):
        for root in starts[:-1]:
            index = np.uint64(root)
            while nodes[index].step:
                child = _find_child(values, index, nodes, categories)
                sums[row, groups[nodes[index].column]] += node_means[child] - node_means[index]
                index = child
    return sums
