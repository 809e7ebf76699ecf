"""Feature expressions: stateless operators over columns and point-in-time aggregates."""

import ast
import base64
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from fraud_core.features.hashing import KeyPart

LOCAL_TIME = "_local_time"  # Virtual column: TIME shifted to the plan's time zone.
EVENT_KEY = "_event_key"  # Virtual key column: links a fraud report to its transaction.
NO_WINDOW = 1e30  # The `parameter` of a windowed aggregator whose entries never expire.


class Key(NamedTuple):
    """A column that groups events.

    An `exact` key has no history where it is null. A `nullable` key treats null as a value, and
    a `folded` key also ignores case. A key that is not `folded` may use only `part` of the text.
    """

    column: str
    match: Literal["exact", "nullable", "folded"] = "exact"
    part: KeyPart = ""


class Expression:
    """A float64 value for each event, NaN where it is undefined. `x / 0` is NaN."""

    def __add__(self, other: "Operand") -> "Expression":
        return apply_operator("add", self, other)

    def __sub__(self, other: "Operand") -> "Expression":
        return apply_operator("subtract", self, other)

    def __rsub__(self, other: "Operand") -> "Expression":
        return apply_operator("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Expression":
        return apply_operator("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Expression":
        return apply_operator("divide", self, other)

    def __gt__(self, other: "Operand") -> "Expression":
        return apply_operator("greater", self, other)

    def apply(self, operator: str, *others: "Operand") -> "Expression":
        """Return `operator(self, *others)`; `operators.OPERATORS` lists the names."""
        return apply_operator(operator, self, *others)

    def keep_where(self, condition: "Expression", otherwise: "Operand" = math.nan) -> "Expression":
        """Return this value where `condition` is positive, and `otherwise` elsewhere."""
        return apply_operator("where", condition, self, otherwise)

    def is_present(self) -> "Expression":
        """Return 0 where this value is NaN, and 1 elsewhere."""
        return self.apply("equal", self)

    def compare_to(self, other: "Expression") -> "Expression":
        """Return 1 where the values are equal, 0 where they differ, and NaN where either is."""
        return self.apply("equal", other).keep_where((self + other).is_present())

    @property
    def operands(self) -> tuple["Expression", ...]:
        return ()


Operand = Expression | float


@dataclass(frozen=True)
class Column(Expression):
    """A numeric column of the event. Dates are microseconds since 1970."""

    name: str


@dataclass(frozen=True)
class CodeOrder(Expression):
    """A number that sorts like the codes in `column`; see `hashing.compute_code_order`."""

    column: str
    radix: int


@dataclass(frozen=True)
class KeyHash(Expression):
    """The hash of a key, NaN for a null. It is only for comparing with the `equal` operator."""

    key: Key


@dataclass(frozen=True)
class GroupValue(Expression):
    """A fitted constant for each value of `by`, such as a median; NaN for an unseen value.

    `table` is the Base64 of sorted uint32 hash buckets, then as many float32 values.
    """

    by: tuple[Key, ...]
    table: str

    @classmethod
    def from_values(cls, by: tuple[Key, ...], hashes: np.ndarray, values: np.ndarray) -> Self:
        """`hashes` are the distinct results of `combine_hashes`, and must not be empty."""
        buckets = _compute_group_buckets(hashes, len(hashes))
        order = np.argsort(buckets, kind="stable")
        content = buckets[order].astype("<u4").tobytes() + values[order].astype("<f4").tobytes()
        return cls(by, base64.b64encode(content).decode())

    def look_up(self, hashes: np.ndarray) -> np.ndarray:
        stored_buckets, values = self._arrays
        buckets = _compute_group_buckets(hashes, len(values))
        indices = np.minimum(stored_buckets.searchsorted(buckets), len(values) - 1)
        return np.where(stored_buckets[indices] == buckets, values[indices], np.nan)

    @functools.cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        buckets, values = np.frombuffer(base64.b64decode(self.table), "<u4").reshape(2, -1)
        return buckets.astype(np.uint64), values.view("<f4").astype(np.float64)


def _compute_group_buckets(hashes: np.ndarray, group_count: int) -> np.ndarray:
    """Keep 9 spare bits: few groups collide, and a bucket is too coarse to identify a value."""
    return hashes >> np.uint64(64 - min(32, group_count.bit_length() + 9))


Input = Column | CodeOrder | KeyHash | GroupValue  # The nodes that read a row's raw values.


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    value: float

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)  # NaN equals itself only as text.

    def __hash__(self) -> int:
        return hash(repr(self))


@dataclass(frozen=True)
class Operation(Expression):
    operator: str
    arguments: tuple[Expression, ...]

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self.arguments


ONE = Constant(1.0)


@dataclass(frozen=True)
class Aggregate(Expression):
    """One output of an aggregator, over strictly earlier events with the same key.

    Attributes:
        aggregator: Name in `aggregators.AGGREGATORS`.
        output: Name among that aggregator's outputs.
        by: Key under which an event is recorded.
        value: Input of the aggregator. It may contain other aggregates.
        parameter: Window in microseconds, decay factor or lag, depending on the aggregator.
        where: Filter. An event is recorded only where it is positive.
        item: Secondary key, for aggregators that keep state for each value.
        lookup: Key under which an event reads, if not `by`; for example the payee's outgoing rows.
        source: Events to record: all transactions, labelled ones, or fraud reports.
    """

    aggregator: str
    output: str
    by: tuple[Key, ...]
    value: Expression = ONE
    parameter: float = 0.0
    where: Expression = ONE
    item: tuple[Key, ...] = ()
    lookup: tuple[Key, ...] = ()
    source: Literal["transaction", "label", "report"] = "transaction"

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self.value, self.where


def apply_operator(operator: str, *operands: Operand) -> Expression:
    arguments = (x if isinstance(x, Expression) else Constant(float(x)) for x in operands)
    return Operation(operator, tuple(arguments))


def walk_expression(expression: Expression) -> Iterator[Expression]:
    """Yield `expression` and every expression inside it."""
    stack = [expression]
    while stack:
        yield (node := stack.pop())
        stack.extend(node.operands)


def list_columns(expression: Expression) -> Iterator[str]:
    """Yield the columns that `expression` reads, virtual ones included, with repeats."""
    for node in walk_expression(expression):
        match node:
            case Column(name) | CodeOrder(name) | KeyHash(Key(name)):
                yield name
            case GroupValue():
                yield from (key.column for key in node.by)
            case Aggregate():
                yield from (key.column for key in (*node.by, *node.item, *node.lookup))


def format_expression(node: object) -> str:
    """Return the stored form of an expression: function calls in Python syntax."""
    match node:
        case Column(name):
            return f"column({name!r})"
        case CodeOrder(column, radix):
            return f"code_order({column!r}, {radix})"
        case KeyHash(key):
            return f"key_hash({list(key)!r})"
        case GroupValue(by, table):
            return f"group_value({format_expression(by)}, {table!r})"
        case Constant(value):
            return repr(value)
        case Operation(operator, arguments):
            return f"{operator}({', '.join(map(format_expression, arguments))})"
        case Aggregate():
            defaults = _get_stored_options(Aggregate("", "", ()))
            options = (
                f"{key}={format_expression(value)}"
                for key, value in _get_stored_options(node).items()
                if key == "by" or value != defaults[key]
            )
            return f"aggregate({', '.join(options)})"
        case tuple():
            return repr([list(key if key.part else key[:2]) for key in node])
    return repr(node)


@functools.lru_cache(maxsize=1024)  # A blend and its base models store the same expressions.
def parse_expression(text: str) -> Expression:
    """Invert `format_expression`. The text is never executed."""
    return _parse_node(ast.parse(text, mode="eval").body)


def _get_stored_options(node: Aggregate) -> dict[str, object]:
    """Return the fields by their keys in a saved model, which `_parse_node` passes as keywords."""
    return {
        "aggregator": node.aggregator,
        "output": node.output,
        "by": node.by,
        "value": node.value,
        "parameter": node.parameter,
        "where": node.where,
        "item": node.item,
        "lookup": node.lookup,
        "source": node.source,
    }


def _parse_node(node: ast.expr) -> Expression:
    match node:
        case ast.Call(ast.Name("column"), [name]):
            return Column(ast.literal_eval(name))
        case ast.Call(ast.Name("code_order"), [column, radix]):
            return CodeOrder(ast.literal_eval(column), ast.literal_eval(radix))
        case ast.Call(ast.Name("key_hash"), [key]):
            return KeyHash(Key(*ast.literal_eval(key)))
        case ast.Call(ast.Name("group_value"), [by, table]):
            return GroupValue(_parse_option("by", by), ast.literal_eval(table))
        case ast.Call(ast.Name("aggregate"), [], keywords):
            return Aggregate(**{str(k.arg): _parse_option(k.arg, k.value) for k in keywords})
        case ast.Call(ast.Name(operator), arguments):
            return Operation(operator, tuple(map(_parse_node, arguments)))
    return Constant(float(ast.unparse(node)))


def _parse_option(name: str | None, node: ast.expr) -> Any:
    if name in ("value", "where"):
        return _parse_node(node)
    option = ast.literal_eval(node)
    return tuple(Key(*key) for key in option) if isinstance(option, list) else option
