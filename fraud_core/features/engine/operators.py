"""Stateless operators. Each maps registers of float64 values to another register."""

import numpy as np

from fraud_core.utils.jit import jit_internal

OPERATORS = (
    *("add", "subtract", "multiply", "divide", "modulo", "minimum", "maximum", "greater", "equal"),
    *("where", "coalesce", "abs", "floor", "sqrt", "exp", "log", "arcsinh", "sin", "arcsin"),
)
(
    _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _MODULO, _MINIMUM, _MAXIMUM, _GREATER, _EQUAL,
    _WHERE, _COALESCE, _ABS, _FLOOR, _SQRT, _EXP, _LOG, _ARCSINH, _SIN, _ARCSIN,
) = range(len(OPERATORS))  # fmt: skip


@jit_internal
def run_operator(
    opcode: int, a: np.ndarray, b: np.ndarray, c: np.ndarray, result: np.ndarray
) -> None:
    """Fill `result`. Each operator has its own loop, so that the loop vectorises."""
    count = len(result)
    if opcode == _ADD:
        for i in range(count):
            result[i] = a[i] + b[i]
    elif opcode == _SUBTRACT:
        for i in range(count):
            result[i] = a[i] - b[i]
    elif opcode == _MULTIPLY:
        for i in range(count):
            result[i] = a[i] * b[i]
    elif opcode == _DIVIDE:
        for i in range(count):
            result[i] = a[i] / (b[i] if b[i] != 0 else np.nan)
    elif opcode == _MODULO:
        for i in range(count):
            result[i] = a[i] - np.floor(a[i] / b[i]) * b[i]
    elif opcode == _MINIMUM:
        for i in range(count):
            result[i] = np.minimum(a[i], b[i])
    elif opcode == _MAXIMUM:
        for i in range(count):
            result[i] = np.maximum(a[i], b[i])
    elif opcode == _GREATER:
        for i in range(count):
            result[i] = a[i] > b[i]
    elif opcode == _EQUAL:
        for i in range(count):
            result[i] = a[i] == b[i]
    elif opcode == _WHERE:
        for i in range(count):
            if_true, if_false = b[i], c[i]
            result[i] = if_true if a[i] > 0 else if_false
    elif opcode == _COALESCE:
        for i in range(count):
            value, default = a[i], b[i]
            result[i] = default if np.isnan(value) else value
    else:
        for i in range(count):
            result[i] = _evaluate_unary(opcode, a[i])


@jit_internal
def _evaluate_unary(opcode: int, value: float) -> float:
    if opcode == _ABS:
        return abs(value)
    if opcode == _FLOOR:
        return np.floor(value)
    if opcode == _SQRT:
        return np.sqrt(value)
    if opcode == _EXP:
        return np.exp(value)
    if opcode == _LOG:
        return np.log(value)
    if opcode == _ARCSINH:
        return np.arcsinh(value)
    if opcode == _SIN:
        return np.sin(value)
    return np.arcsin(value)
