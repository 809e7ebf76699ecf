"""Compiling feature specs to instructions. Equal subexpressions are computed once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fraud_core.features.aggregators import AGGREGATORS
from fraud_core.features.aggregators.base import LABEL, MAX_OUTPUT_COUNT, REPORT, TRANSACTION
from fraud_core.features.aggregators.heap import HEADER_SIZE, JOURNAL_HEADER_SIZE
from fraud_core.features.engine.key_table import RECORD_HEADER_SIZE
from fraud_core.features.engine.operators import OPERATORS
from fraud_core.features.expression import (
    EVENT_KEY,
    Aggregate,
    Constant,
    Expression,
    Input,
    Key,
    Operation,
)
from fraud_core.features.spec import FeatureSpec

# Opcodes below these are indices into OPERATORS.
LOAD_COLUMN, LOAD_CONSTANT, STORE_FEATURE, FIRST_AGGREGATOR = (len(OPERATORS) + n for n in range(4))

INSTRUCTION = np.dtype(
    [
        ("opcode", np.int64),
        ("operands", np.int64, 3),  # Registers.
        ("results", np.int64, MAX_OUTPUT_COUNT),  # Registers; 0 receives unused outputs.
        ("column", np.int64),  # Of the input numbers, or of the output features.
        ("parameter", np.float64),
        ("kinds", np.int64),  # Bit mask of the event kinds that the aggregator records.
        ("write_key", np.int64),  # Indices into `Program.keys`.
        ("read_key", np.int64),
        ("item_key", np.int64),  # -1 if there is none.
        ("state_offset", np.int64),  # Within the key's record.
        ("item_offset", np.int64),
        ("free_list", np.int64),
    ]
)
MAX_KEY_PARTS = 8
KEY = np.dtype(
    [
        ("salt", np.uint64),  # Keys with the same salt share their records.
        ("record_size", np.int64),
        ("part_count", np.int64),
        ("columns", np.int64, MAX_KEY_PARTS),  # Of the input hashes.
        ("is_required", np.int64, MAX_KEY_PARTS),
    ]
)
_SOURCES = {"transaction": TRANSACTION, "label": LABEL, "report": REPORT}
_MAX_STORES_PER_EVENT = 2  # Calls of `store_cell` by one aggregator.


@dataclass(frozen=True)
class Program:
    """Instructions for `kernel.run_block`, and the layout of their inputs and state."""

    instructions: np.ndarray
    keys: np.ndarray
    inputs: tuple[Input, ...]
    hashed_keys: tuple[Key, ...]  # Each is `exact` or `folded`.
    feature_count: int
    register_count: int
    empty_record: int  # Heap address of zeros, which an event with a null key reads.
    static_size: int  # Header, free lists and the empty record.
    max_cells_per_event: int

    @property
    def uses_labels(self) -> bool:
        return bool((self.instructions["kinds"] & (LABEL | REPORT)).any())


def compile_program(specs: Sequence[FeatureSpec]) -> Program:
    """Return the program whose output columns are `specs`, in order."""
    compiler = _Compiler()
    for column, spec in enumerate(specs):
        compiler.emit(STORE_FEATURE, [compiler.compile(spec.expression)], column=column)
    return compiler.link(len(specs))


_Value = tuple[int, int]  # An instruction, and one of its outputs.
_Namespace = tuple[Key, ...]


class _Compiler:
    def __init__(self) -> None:
        self._instructions: dict[tuple, int] = {}
        self._compiled: dict[int, _Value] = {}
        self._fields: list[dict[str, Any]] = []
        self._operands: list[list[_Value]] = []
        self._inputs: dict[Input, int] = {}
        self._keys: dict[tuple[_Namespace, _Namespace], int] = {}
        self._record_sizes: dict[_Namespace, int] = {}
        self._aggregate_count = self._entry_cell_count = 0

    def compile(self, node: Expression) -> _Value:
        if id(node) not in self._compiled:  # Builders reuse a node many times.
            self._compiled[id(node)] = self._compile_node(node)
        return self._compiled[id(node)]

    def _compile_node(self, node: Expression) -> _Value:
        operands = [self.compile(operand) for operand in node.operands]
        if isinstance(node, Input):
            column = self._inputs.setdefault(node, len(self._inputs))
            return self.emit(LOAD_COLUMN, [], column=column), 0
        match node:
            case Constant(value):
                return self.emit(LOAD_CONSTANT, [], parameter=value), 0
            case Operation(operator):
                return self.emit(OPERATORS.index(operator), operands), 0
        assert isinstance(node, Aggregate)
        output = AGGREGATORS[node.aggregator].outputs.index(node.output)
        return self._emit_aggregate(node, operands), output

    def emit(self, opcode: int, operands: list[_Value], **fields: float) -> int:
        """Return the index of the instruction, appending it unless an equal one exists."""
        identity = (opcode, *operands, repr(fields))  # NaN equals itself only as text.
        if identity not in self._instructions:
            self._instructions[identity] = len(self._fields)
            self._fields.append({"opcode": opcode, **fields})
            self._operands.append(operands)
        return self._instructions[identity]

    def link(self, feature_count: int) -> Program:
        instructions = np.zeros(len(self._fields), INSTRUCTION)
        for instruction, fields in zip(instructions, self._fields, strict=True):
            for name, value in fields.items():
                instruction[name] = value
        register_count = self._allocate_registers(instructions)

        hashed_keys: dict[Key, int] = {}
        keys = np.zeros(len(self._keys), KEY)
        for key, (namespace, parts) in zip(keys, self._keys, strict=True):
            key["salt"] = list(self._record_sizes).index(namespace) + 1
            key["record_size"], key["part_count"] = self._record_sizes[namespace], len(parts)
            for index, part in enumerate(parts):
                hashed = part._replace(match="exact") if part.match == "nullable" else part
                key["columns"][index] = hashed_keys.setdefault(hashed, len(hashed_keys))
                key["is_required"][index] = part.match == "exact"

        empty_record = HEADER_SIZE + self._aggregate_count
        journal_cell_count = (JOURNAL_HEADER_SIZE + 1) * (
            _MAX_STORES_PER_EVENT * self._aggregate_count + len(keys)
        )
        return Program(
            instructions=instructions,
            keys=keys,
            inputs=tuple(self._inputs),
            hashed_keys=tuple(hashed_keys),
            feature_count=feature_count,
            register_count=register_count,
            empty_record=empty_record,
            static_size=empty_record + max(self._record_sizes.values(), default=0),
            max_cells_per_event=(
                int(keys["record_size"].sum()) + self._entry_cell_count + journal_cell_count
            ),
        )

    def _emit_aggregate(self, node: Aggregate, operands: list[_Value]) -> int:
        aggregator = AGGREGATORS[node.aggregator]
        # An event has one record for all entities; any other item belongs to its key.
        item = node.item if node.item == (Key(EVENT_KEY),) else (*node.by, *node.item)
        index = self.emit(
            FIRST_AGGREGATOR + list(AGGREGATORS).index(node.aggregator),
            operands,
            parameter=node.parameter,
            kinds=_SOURCES[node.source] | aggregator.extra_kinds,
            write_key=self._get_key_index(node.by, node.by),
            read_key=self._get_key_index(node.by, node.lookup or node.by),
            item_key=self._get_key_index(item, item) if node.item else -1,
        )
        if "state_offset" not in (fields := self._fields[index]):
            fields["state_offset"] = self._extend_record(node.by, aggregator.state_size)
            if node.item:
                fields["item_offset"] = self._extend_record(item, aggregator.item_size)
            fields["free_list"] = HEADER_SIZE + self._aggregate_count
            self._aggregate_count += 1
            self._entry_cell_count += aggregator.entry_size
        return index

    def _get_key_index(self, namespace: _Namespace, parts: _Namespace) -> int:
        if len(parts) > MAX_KEY_PARTS:
            raise ValueError(f"A key has {len(parts)} columns, and the limit is {MAX_KEY_PARTS}")
        return self._keys.setdefault((namespace, parts), len(self._keys))

    def _extend_record(self, namespace: _Namespace, size: int) -> int:
        offset = self._record_sizes.get(namespace, RECORD_HEADER_SIZE)
        self._record_sizes[namespace] = offset + size
        return offset

    def _allocate_registers(self, instructions: np.ndarray) -> int:
        """Reuse a register after its value's last use, so that a block stays in the CPU cache."""
        last_uses = {v: index for index, values in enumerate(self._operands) for v in values}
        registers: dict[_Value, int] = {}
        free: list[int] = []
        unused = itertools.count(1)
        for index, operands in enumerate(self._operands):
            instructions["operands"][index, : len(operands)] = [registers[v] for v in operands]
            for output in range(MAX_OUTPUT_COUNT):
                if (index, output) in last_uses:
                    registers[index, output] = free.pop() if free else next(unused)
                    instructions["results"][index, output] = registers[index, output]
            free += [registers[v] for v in dict.fromkeys(operands) if last_uses[v] == index]
        return next(unused)
