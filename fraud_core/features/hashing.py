"""Hashes that are the same in every version and process, which polars' and Python's are not."""

import zlib
from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from fraud_core.utils.jit import jit

MISSING = 0  # The hash of a null, and of the empty string.
_MIN_VALUES_TO_DEDUPLICATE = (
    200  # Below this, finding the distinct values costs more than it saves.
)

CODE_ORDER_LENGTHS = {10: 6, 36: 4}  # By radix.

Texts = pl.Series | Sequence[str | None]
# The whole value, its first bytes, the text after its last "@", or its IPv4 /24 or IPv6 /48.
# All but "" ignore the case of ASCII letters.
KeyPart = Literal["", "whole", "prefix_2", "prefix_4", "prefix_6", "domain", "network"]
_DOMAIN, _NETWORK = -1, -2  # A positive opcode is a prefix length.
_PART_OPCODES = {"": 0, "whole": 2**62, "domain": _DOMAIN, "network": _NETWORK} | {
    f"prefix_{length}": length for length in (2, 4, 6)
}
_AT_SIGN, _DOT, _COLON, _ZERO, _LOWER_A, _UPPER_A = b"@.:0aA"


def hash_values(values: Texts) -> np.ndarray:
    """Return (len(values),) uint32 hashes of a String column. Case and a final dot do not count."""
    if not isinstance(values, pl.Series):
        return _hash_strings(values)
    if len(values) <= _MIN_VALUES_TO_DEDUPLICATE:
        return _hash_strings(values.to_list())
    values = values.fill_null("")
    distinct = values.unique()
    return values.replace_strict(distinct, pl.Series(_hash_strings(distinct.to_list()))).to_numpy()


def hash_keys(values: Texts, part: KeyPart = "") -> np.ndarray:
    """Return (len(values),) uint64 hashes of the exact text of identifiers, or of their `part`.

    A null, or a value without that part, gives MISSING.
    """
    return _hash_segments(*_concatenate_texts(values), _PART_OPCODES[part])


@jit()
def hash_numbers(values: np.ndarray) -> np.ndarray:
    """Return (len(values),) uint64 hashes of float64 `values`; MISSING for NaN."""
    hashes = (values + 0.0).view(np.uint64)  # Adding 0.0 turns -0.0 into 0.0.
    for index in range(len(values)):
        is_null = np.isnan(values[index])
        hashes[index] = np.uint64(0) if is_null else mix_hash(~hashes[index]) | np.uint64(1)
    return hashes


def combine_hashes(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return one uint64 hash for each row of the equally long hash arrays `parts`."""
    return _combine_rows(np.array(parts, np.uint64))


def compute_code_order(values: Texts, radix: int) -> np.ndarray:
    """Return float64 numbers that sort like the codes; NaN for nulls.

    Only `CODE_ORDER_LENGTHS[radix]` leading digits or letters are read: float32 holds them
    exactly, and they are too few to identify a card. Other characters are skipped.
    """
    return _parse_segments(*_concatenate_texts(values), radix, CODE_ORDER_LENGTHS[radix])


def _concatenate_texts(values: Texts) -> tuple[np.ndarray, np.ndarray]:
    """Return the UTF-8 bytes of all `values`, and the byte length of each."""
    if isinstance(values, pl.Series):
        text = values.cast(pl.String).fill_null("")
        content, lengths = text.str.join("").cast(pl.Binary).item(), text.str.len_bytes().to_numpy()
    else:
        encoded = [(value or "").encode() for value in values]
        content, lengths = b"".join(encoded), np.array([*map(len, encoded)])
    return np.frombuffer(content, np.uint8), lengths.astype(np.int64)


@jit()
def mix_hash(value: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser: a bijection in which every input bit affects every output bit."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


@jit()
def _find_part(content: np.ndarray, start: int, end: int, opcode: int) -> tuple[int, int]:
    if opcode > 0:
        return start, min(end, start + opcode)
    if opcode == _DOMAIN:
        for position in range(end - 1, start - 1, -1):
            if content[position] == _AT_SIGN:
                return position + 1, end
        return end, end
    separator_count = 0
    for position in range(start, end):
        separator_count += content[position] == _DOT or content[position] == _COLON
        if separator_count == 3:
            return start, position
    return end, end


@jit()
def _parse_segments(content: np.ndarray, lengths: np.ndarray, radix: int, width: int) -> np.ndarray:
    numbers = np.empty(len(lengths))
    end = 0
    for index, length in enumerate(lengths):
        start, end = end, end + length
        value, digit_count = 0, 0
        for byte in content[start:end]:
            code = int(np.int64(byte))  # numba's `int` alone would keep the byte unsigned.
            digit, letter = code - _ZERO, (code | 0x20) - _LOWER_A
            digit = digit if 0 <= digit < 10 else 10 + letter if letter >= 0 else radix
            if digit < radix and digit_count < width:
                value, digit_count = value * radix + digit, digit_count + 1
        numbers[index] = value * radix ** (width - digit_count) if digit_count else np.nan
    return numbers


@jit()
def _combine_rows(parts: np.ndarray) -> np.ndarray:
    hashes = np.zeros(parts.shape[1], np.uint64)
    for part in parts:
        for index in range(len(hashes)):
            hashes[index] = mix_hash(hashes[index] ^ part[index])
    return hashes


@jit()
def _hash_segments(content: np.ndarray, lengths: np.ndarray, opcode: int) -> np.ndarray:
    hashes = np.empty(len(lengths), np.uint64)
    offset = 0
    for index, length in enumerate(lengths):
        start, end, offset = offset, offset + length, offset + length
        if opcode:
            start, end = _find_part(content, start, end, opcode)
        value = mix_hash(np.uint64(end - start))
        for word_start in range(start, end, 8):
            word = np.uint64(0)
            for position in range(word_start, min(word_start + 8, end)):
                byte = np.int64(content[position])
                if opcode and 0 <= byte - _UPPER_A < 26:
                    byte += _LOWER_A - _UPPER_A
                word = word << np.uint64(8) | np.uint64(byte)
            value = mix_hash(value ^ word)
        hashes[index] = value
    return hashes


def compute_buckets(hashes: np.ndarray, bits: int, salt: int = 0) -> np.ndarray:
    """Spread uint32 hashes evenly over 2**bits buckets; salts give independent assignments."""
    mixed = (hashes ^ np.uint32(salt)) * np.uint32(0x85EBCA6B)  # MurmurHash3's finaliser.
    mixed ^= mixed >> 13
    mixed *= np.uint32(0xC2B2AE35)
    return mixed >> (32 - bits)


def lookup_values(sorted_keys: np.ndarray, values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the value stored for each key, and 0 for a key that is not among `sorted_keys`."""
    indices = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return values[indices] * (sorted_keys[indices] == keys)


def _hash_strings(values: Sequence[str | None]) -> np.ndarray:
    lowered = [value.lower() if value else "" for value in values]
    hashes = [zlib.crc32((value.rstrip(".") or value).encode()) for value in lowered]
    return np.array(hashes, dtype=np.uint32)
