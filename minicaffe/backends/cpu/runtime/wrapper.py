"""The machine code between Python and a kernel. It takes the arguments apart, and lets go of the GIL.

It has the form of a built-in function's C code, whose `self` is `machine_code.CONSTANTS` and then
`signatures.classes` of the arguments. For other arguments it gives NotImplemented, and does nothing.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

BYTE, INT32, INT64, POINTER = ir.IntType(8), ir.IntType(32), ir.IntType(64), cgutils.voidptr_t
NONE, NOT_IMPLEMENTED, ERROR, FIRST_CLASS = range(4)  # in `self`

# Offsets in objects. Those of NumPy's arrays and dtypes are part of its binary interface.
HEAD = object.__basicsize__
CLASS, LENGTH, ITEMS = HEAD - 8, HEAD, tuple.__basicsize__
DATA, NDIM, SHAPE, STRIDES, _, DTYPE, FLAGS = range(HEAD, HEAD + 56, 8)
BYTE_ORDER, SWAPPED = HEAD + 10, ord(">" if sys.byteorder == "little" else "<")
C_CONTIGUOUS = 1


class _Wrapper:
    def __init__(self, context: Any, module: Any, symbol: str) -> None:
        function = ir.Function(module, ir.FunctionType(POINTER, [POINTER, POINTER]), symbol)
        self.context, (self.constants, self.arguments) = context, function.args
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.mismatch = function.append_basic_block()
        self.classes = itertools.count(FIRST_CLASS)
        with self.builder.goto_block(self.mismatch):
            self.give_constant(NOT_IMPLEMENTED)

    def read(self, start: Any, offset: int, kind: Any = POINTER) -> Any:
        b = self.builder
        return b.load(b.bitcast(b.gep(start, [INT64(offset)]), kind.as_pointer()))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def give_constant(self, index: int) -> None:
        self.call("Py_IncRef", ir.VoidType(), constant := self.read(self.constants, ITEMS + 8 * index))
        self.builder.ret(constant)

    def require(self, left: Any, relation: str, right: Any) -> None:
        onward = self.builder.append_basic_block()
        self.builder.cbranch(self.builder.icmp_unsigned(relation, left, right), onward, self.mismatch)
        self.builder.position_at_end(onward)

    def require_class(self, value: Any) -> None:
        self.require(self.read(value, CLASS), "==", self.read(self.constants, ITEMS + 8 * next(self.classes)))

    def check(self, value: Any, kind: Any) -> None:
        self.require_class(value)
        if isinstance(kind, types.BaseTuple):
            self.require(self.read(value, LENGTH, INT64), "==", INT64(len(kind)))
            for index, item in enumerate(kind):
                self.check(self.read(value, ITEMS + 8 * index), item)
        elif isinstance(kind, types.Array):
            self.require_class(dtype := self.read(value, DTYPE))
            self.require(self.read(dtype, BYTE_ORDER, BYTE), "!=", BYTE(SWAPPED))
            self.require(self.read(value, NDIM, INT32), "==", INT32(kind.ndim))
            order = self.builder.and_(self.read(value, FLAGS, INT32), INT32(C_CONTIGUOUS))
            self.require(order, "!=" if kind.layout == "C" else "==", INT32(0))

    def items(self, value: Any, kinds: Any) -> list[Any]:
        return [self.unbox(self.read(value, ITEMS + 8 * index), kind) for index, kind in enumerate(kinds)]

    def unbox(self, value: Any, kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return self.context.make_tuple(self.builder, kind, self.items(value, kind))
        if isinstance(kind, types.Array):
            array = self.context.make_array(kind)(self.context, self.builder)
            shape, strides = (
                [self.read(self.read(value, field), 8 * axis, INT64) for axis in range(kind.ndim)]
                for field in (SHAPE, STRIDES)
            )
            size = self.context.get_abi_sizeof(array.data.type.pointee)
            data = self.read(value, DATA, array.data.type)
            self.context.populate_array(
                array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None
            )
            return array._getvalue()
        if kind == types.none:
            return self.context.get_dummy_value()
        if kind == types.boolean:
            return self.builder.trunc(self.call("PyObject_IsTrue", INT32, value), ir.IntType(1))
        if kind == types.int64:
            return self.call("PyLong_AsLongLong", INT64, value)
        return self.read(value, HEAD, self.context.get_value_type(kind))  # a float, or a scalar of NumPy's

    def give(self, value: Any, kind: Any) -> None:
        if kind == types.none:
            self.give_constant(NONE)
            return
        name, wide = (
            ("PyFloat_FromDouble", types.float64)
            if isinstance(kind, types.Float)
            else ("PyLong_FromLongLong", types.int64)
        )
        self.builder.ret(self.call(name, POINTER, self.context.cast(self.builder, value, kind, wide)))


def emit_wrapper(context: Any, module: Any, symbol: str, description: Any) -> None:
    """Define `symbol` in `module`, to call the function that Numba gave this `description`."""
    wrapper = _Wrapper(context, module, symbol)
    b, kinds = wrapper.builder, description.argtypes
    wrapper.check(wrapper.arguments, types.Tuple(kinds))
    values = wrapper.items(wrapper.arguments, kinds)
    with b.if_then(cgutils.is_not_null(b, wrapper.call("PyErr_Occurred", POINTER))):  # an int was too large
        b.ret(POINTER(None))
    state = wrapper.call("PyEval_SaveThread", POINTER)
    callee = context.declare_function(module, description)
    status, result = context.call_conv.call_function(
        b, callee, description.restype, kinds, values, attrs=("noinline",)
    )
    wrapper.call("PyEval_RestoreThread", ir.VoidType(), state)
    with b.if_then(status.is_error):
        message = context.insert_const_string(
            module, f"the kernel {description.qualname} raised an exception"
        )
        wrapper.call(
            "PyErr_SetString", ir.VoidType(), wrapper.read(wrapper.constants, ITEMS + 8 * ERROR), message
        )
        b.ret(POINTER(None))
    wrapper.give(result, description.restype)
