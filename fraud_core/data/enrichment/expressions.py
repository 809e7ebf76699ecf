"""Compiling a row expression with Polars, and evaluating it on typed columns.

Typing changes how values look: `mcc` becomes text, and `status` becomes 0 or 1. Each column is
therefore cast to suit its neighboring tokens, so that `mcc = 5999` and `status = 'declined'` hold.
"""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import polars as pl

from fraud_core.data.column_names import find_column, quote_text
from fraud_core.data.enrichment.tokens import (
    NUMERIC_FUNCTIONS,
    TEXT_FUNCTIONS,
    Token,
    TokenType,
    tokenize_expression,
)
from fraud_core.data.labels import FLAG_WORDS
from fraud_core.data.parsing.text_times import convert_to_utc
from fraud_core.data.parsing.values import cast_to_text
from fraud_core.errors import InputError

_COMPARISONS = frozenset({"=", "==", "!=", "<>", "<", "<=", ">", ">="})
_ARITHMETIC = frozenset("+-*/%")
_CONDITION_STARTS = frozenset({"", "(", "and", "or", "not", "when"})
_CONDITION_ENDS = frozenset({"", ")", ",", "and", "or", "then"})
_UNIT = "operand_unit"  # A column of ones.
_NO_TOKEN = Token(TokenType.SYMBOL, "")


class ValueType(Enum):
    """The type of a typed column, or the type to which an expression casts it."""

    NUMBER = auto()
    FLAG = auto()  # Stored as 0 and 1. As a cast, Boolean.
    TEXT = auto()
    TIME = auto()


@dataclass(frozen=True)
class RowExpression:
    expression: pl.Expr
    operands: dict[str, tuple[str, ValueType]]  # Each operand's column and cast.
    has_unit_operand: bool

    def evaluate_rows(self, typed: Mapping[str, pl.Series], time_zone: str) -> pl.Series:
        """Return the value of each row. Times are wall-clock times of `time_zone`."""
        frame = pl.DataFrame(
            {
                operand: _cast_column(typed[name], cast, time_zone)
                for operand, (name, cast) in self.operands.items()
            }
        )
        if self.has_unit_operand:
            frame.insert_column(0, pl.Series(_UNIT, np.ones(len(frame))))
        try:
            values = frame.select(self.expression).to_series()
        except pl.exceptions.PolarsError:
            raise self._describe_failure(frame) from None
        if len(values) != len(frame):  # Polars has folded it into a constant.
            values = values.new_from_index(0, len(frame))
        is_time = values.dtype in (pl.Date, pl.Datetime)
        return convert_to_utc(values, time_zone) if is_time else values

    def _describe_failure(self, frame: pl.DataFrame) -> InputError:
        """Polars quotes values in its errors, so only an error on no rows is shown."""
        try:
            frame.clear().select(self.expression)
        except pl.exceptions.PolarsError as error:
            return InputError(_format_error(error, self.operands))
        return InputError("it fails on a value: use TRY_CAST, which gives null where CAST fails")


@functools.lru_cache(maxsize=1024)
def compile_expression(text: str, columns: tuple[tuple[str, ValueType], ...]) -> RowExpression:
    """Compile `text`, given the name and type of each column that it reads."""
    tokens, types = tokenize_expression(text), dict(columns)
    words = [token.text for token in tokens]
    operand_names: dict[tuple[str, ValueType], str] = {}
    for index, token in enumerate(tokens):
        if token.type != TokenType.COLUMN:
            continue
        name = find_column(token.text, list(types)) or token.text
        literals = _find_compared_literals(tokens, index)
        cast = _choose_cast(tokens, index, types[name], [tokens[i] for i in literals])
        for i in literals:
            words[i] = _convert_literal(tokens[i], name, types[name], cast)
        words[index] = operand_names.setdefault((name, cast), f"operand_{len(operand_names)}")
    operands = {operand: column for column, operand in operand_names.items()}
    # Polars divides a long column by a constant as a product with its reciprocal, which rounds
    # differently from the division of one row. A column as divisor is exact for both.
    divisors = _find_constant_divisors(tokens)
    for start, end in divisors:
        words[start] = f"({_UNIT} * {words[start]}"
        words[end] += ")"
    try:
        return RowExpression(pl.sql_expr(" ".join(words)), operands, bool(divisors))
    except pl.exceptions.PolarsError as error:
        raise InputError(_format_error(error, operands)) from None


def _get_syntax(tokens: Sequence[Token], index: int) -> str:
    """Return the operator or keyword at `index`, "" outside the expression, and else "value"."""
    token = tokens[index] if 0 <= index < len(tokens) else _NO_TOKEN
    return token.text if token.type in (TokenType.SYMBOL, TokenType.KEYWORD) else "value"


def _find_constant_divisors(tokens: Sequence[Token]) -> list[tuple[int, int]]:
    """Return the first and last index of each operand after / or % that has no column."""
    divisors = []
    for index in (i for i in range(len(tokens)) if _get_syntax(tokens, i) in ("/", "%")):
        depth = 0
        for end in range(index + 1, len(tokens)):
            syntax = _get_syntax(tokens, end)
            depth += (syntax == "(") - (syntax == ")")
            if tokens[end].type == TokenType.COLUMN:
                break
            if depth == 0 and (syntax == ")" or tokens[end].type == TokenType.NUMBER):
                divisors.append((index + 1, end))
                break
            if depth <= 0 and tokens[end].type != TokenType.FUNCTION and syntax not in ("-", "+"):
                break
    return divisors


def _find_compared_literals(tokens: Sequence[Token], index: int) -> list[int]:
    """Return the indices of the literals to which the column at `index` is directly compared."""
    before, after = _get_syntax(tokens, index - 1), _get_syntax(tokens, index + 1)
    if {before, after} & {*_ARITHMETIC, "||", "::"}:
        return []
    start = index + 1 + (after == "not")
    operator = _get_syntax(tokens, start)
    if operator in _COMPARISONS:
        candidates = [start + 1]
    elif operator == "between":
        candidates = [start + 1, start + 3]
    elif operator == "in":
        ends = (i for i in range(start, len(tokens)) if _get_syntax(tokens, i) == ")")
        candidates = list(range(start + 2, next(ends, start)))
    elif operator == "is":  # IS TRUE, IS NOT FALSE, IS DISTINCT FROM 'x'.
        skipped = ("is", "not", "distinct", "from")
        candidates = [
            next(i for i in itertools.count(start) if _get_syntax(tokens, i) not in skipped)
        ]
    elif before == "case":
        candidates = _find_case_values(tokens, index)
    elif before == "(" and tokens[index].function in ("coalesce", "ifnull", "nullif"):
        candidates = [index + 2] if after == "," else []
    else:
        candidates = [index - 2] if before in _COMPARISONS else []
    return [i for i in candidates if 0 <= i < len(tokens) and _is_literal(tokens[i])]


def _find_case_values(tokens: Sequence[Token], index: int) -> list[int]:
    """Return the index after each WHEN of `CASE column WHEN ...`, without nested CASEs."""
    indices, depth = [], 1
    for i in range(index, len(tokens)):
        word = _get_syntax(tokens, i)
        if not (depth := depth + (word == "case") - (word == "end")):
            break
        if word == "when" and depth == 1:
            indices.append(i + 1)
    return indices


def _is_literal(token: Token) -> bool:
    is_boolean = token.type == TokenType.KEYWORD and token.text in ("true", "false")
    return is_boolean or token.type in (TokenType.NUMBER, TokenType.STRING)


def _choose_cast(
    tokens: Sequence[Token], index: int, column_type: ValueType, literals: list[Token]
) -> ValueType:
    before, after = _get_syntax(tokens, index - 1), _get_syntax(tokens, index + 1)
    function, literal_types = tokens[index].function, {token.type for token in literals}
    is_argument = before in ("(", ",") and after in (")", ",", "from")
    operator = _get_syntax(tokens, index + 1 + (after == "not"))
    if {before, after} & _ARITHMETIC or (is_argument and function in NUMERIC_FUNCTIONS):
        has_interval = any(_get_syntax(tokens, i) == "interval" for i in range(len(tokens)))
        is_time = column_type == ValueType.TIME and has_interval
        return ValueType.TIME if is_time else ValueType.NUMBER
    is_text_argument = is_argument and before == "(" and function in TEXT_FUNCTIONS
    is_concatenated = "||" in (before, after) or (is_argument and function.startswith("concat"))
    is_cast_to_text = after in ("as", "::") and _get_syntax(tokens, index + 2) in (
        "text",
        "varchar",
    )
    if is_concatenated or is_cast_to_text:
        return ValueType.TEXT
    if is_text_argument or operator in ("like", "ilike"):
        if column_type == ValueType.FLAG:  # Its text is 0 or 1, which would match no word.
            name = quote_text(tokens[index].text)
            raise InputError(f"{name} is read as a Boolean, not as text: compare it with = or IN")
        return ValueType.TEXT
    if column_type == ValueType.TIME:
        return ValueType.NUMBER if TokenType.NUMBER in literal_types else ValueType.TIME
    if column_type == ValueType.TEXT:
        return ValueType.NUMBER if literal_types == {TokenType.NUMBER} else ValueType.TEXT
    is_condition = before in _CONDITION_STARTS and after in _CONDITION_ENDS
    is_condition &= not is_argument or (function, before) == ("if", "(")
    is_flag = column_type == ValueType.FLAG and is_condition
    return ValueType.FLAG if is_flag or TokenType.KEYWORD in literal_types else ValueType.NUMBER


def _convert_literal(literal: Token, name: str, column_type: ValueType, cast: ValueType) -> str:
    """Return the SQL of a literal in the type of the column to which it is compared."""
    if literal.type != TokenType.STRING or cast == ValueType.TEXT:
        return (
            f"'{literal.text}'"
            if literal.type == TokenType.NUMBER and cast == ValueType.TEXT
            else literal.text
        )
    if cast == ValueType.TIME:
        return f"timestamp {literal.text}"
    word = literal.text[1:-1].strip().lower()
    if column_type == ValueType.FLAG and word in FLAG_WORDS:
        return str(FLAG_WORDS[word])
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", word):
        return word
    expected = "a Boolean" if column_type == ValueType.FLAG else "a number"
    raise InputError(f"{quote_text(name)} is read as {expected}: compare it with one")


def _cast_column(values: pl.Series, cast: ValueType, time_zone: str) -> pl.Series:
    if values.dtype == pl.Datetime:
        if cast == ValueType.NUMBER:
            # NumPy, because Polars rounds a long column differently from one row.
            return pl.Series(values.cast(pl.Int64).to_numpy() / 1e6, nan_to_null=True)
        values = values.dt.convert_time_zone(time_zone).dt.replace_time_zone(None)
    if cast == ValueType.NUMBER and values.dtype != pl.Float64:
        return values.cast(pl.Float64, strict=False)
    if cast == ValueType.FLAG:
        return values.cast(pl.Boolean)
    return cast_to_text(values) if cast == ValueType.TEXT else values


def _format_error(error: Exception, operands: Mapping[str, tuple[str, ValueType]]) -> str:
    cause = re.sub(
        r"operand_\d+",
        lambda match: operands[match[0]][0] if match[0] in operands else match[0],
        str(error).strip().partition("\n")[0],
    )
    return f"it is not valid SQL for these columns ({cause[:200]}): correct it"
