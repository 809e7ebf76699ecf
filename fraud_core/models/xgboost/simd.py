"""A vector of eight uint64 words for compiled code, with the operators &, |, ^, << and >>.

numba does not vectorise loops this short, so the vector instructions are emitted directly.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

WORD_COUNT = 8  # One cache line.
_LLVM_TYPE = ir.VectorType(ir.IntType(64), WORD_COUNT)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("uint64_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, _LLVM_TYPE)


_VECTOR = _VectorType()


def _get_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _LLVM_TYPE.as_pointer()), [arguments[1]])


@intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Return row `index` of a C-contiguous (n, WORD_COUNT) uint64 array, unchecked."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_row_pointer(context, builder, signature, arguments), align=8)

    return _VECTOR(array, types.int64), generate_code


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """The inverse of `load_vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_row_pointer(context, builder, signature, arguments), 8)

    return types.void(array, types.int64, _VECTOR), generate_code


@intrinsic
def fill_vector(typing_context: Any, word: Any) -> Any:
    """Return a vector whose words all equal the integer `word`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _LLVM_TYPE(None)
        for index in range(WORD_COUNT):
            vector = builder.insert_element(vector, arguments[0], ir.IntType(32)(index))
        return vector

    return _VECTOR(types.int64), generate_code


def _register_operator(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        return _VECTOR(left, right), lambda _, builder, __, values: getattr(builder, instruction)(
            *values
        )

    @overload(function)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # numba compares signatures.
        return (
            (lambda left, right: apply_instruction(left, right))
            if left == right == _VECTOR
            else None
        )


_register_operator(operator.and_, "and_")
_register_operator(operator.or_, "or_")
_register_operator(operator.xor, "xor")
_register_operator(operator.lshift, "shl")
_register_operator(operator.rshift, "lshr")
