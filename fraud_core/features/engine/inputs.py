"""The inputs of a program: functions of a row's raw values, shared by both drivers."""

from typing import Protocol

import numpy as np

from fraud_core.features.expression import CodeOrder, Column, GroupValue, Input, Key, KeyHash
from fraud_core.features.hashing import (
    MISSING,
    Texts,
    combine_hashes,
    compute_code_order,
    hash_keys,
    hash_values,
)


class InputSource(Protocol):
    """A frame, or a single record as arrays of length 1."""

    def get_numbers(self, name: str) -> np.ndarray: ...

    def get_texts(self, name: str) -> Texts: ...

    def get_hashes(self, key: Key) -> np.ndarray: ...


def evaluate_input(node: Input, source: InputSource) -> np.ndarray:
    """Return the float64 value of `node` for each row of `source`."""
    match node:
        case Column(name):
            return source.get_numbers(name)
        case CodeOrder(column, radix):
            return compute_code_order(source.get_texts(column), radix)
        case KeyHash(key):
            hashes = source.get_hashes(key)
            return np.where(hashes == MISSING, np.nan, hashes.astype(np.uint64) % np.uint64(2**52))
    assert isinstance(node, GroupValue)
    return node.look_up(combine_hashes([source.get_hashes(key) for key in node.by]))


def hash_texts(texts: Texts, key: Key) -> np.ndarray:
    return hash_values(texts) if key.match == "folded" else hash_keys(texts, key.part)
