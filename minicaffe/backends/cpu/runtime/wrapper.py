"""The machine code between Python and a kernel. It takes the arguments apart, and lets go of the GIL.

It has the form of a built-in function's C code, whose `self` is `machine_code.CONSTANTS` and then
`signatures.classes` of the arguments. For other arguments it gives NotImplemented, and does nothing.
"""

from __future__ import annotations

import functools
import itertools
import sys
from typing import Any

from llvmlite import ir
from numba.core import callconv, cgutils, types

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
        # Optimising it would take as long as a small kernel does, and save some nanoseconds.
        function.attributes.add("noinline")
        function.attributes.add("optnone")
        self.context, (self.constants, self.arguments) = context, function.args
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.mismatch = function.append_basic_block()
        self.classes = itertools.count(FIRST_CLASS)
        with self.builder.goto_block(self.mismatch):
            self.call("PyErr_Clear", ir.VoidType())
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

    def unbox(self, value: Any, kind: Any) -> list[Any]:
        """Check `value`, and give the machine's arguments that Numba has for it."""
        self.require_class(value)
        if isinstance(kind, types.BaseTuple):
            self.require(self.read(value, LENGTH, INT64), "==", INT64(len(kind)))
            items = (self.unbox(self.read(value, ITEMS + 8 * index), item) for index, item in enumerate(kind))
            return list(itertools.chain.from_iterable(items))
        if isinstance(kind, types.Array):
            return self.unbox_array(value, kind)
        if kind == types.none:
            return [POINTER(None)]
        if kind == types.boolean:
            return [self.builder.trunc(self.call("PyObject_IsTrue", INT32, value), BYTE)]
        if kind == types.int64:  # its error, for an int that is too large, is looked for afterwards
            return [self.call("PyLong_AsLongLong", INT64, value)]
        return [self.read(value, HEAD, self.context.get_value_type(kind))]  # a float, or a scalar of NumPy's

    def unbox_array(self, value: Any, kind: Any) -> list[Any]:
        self.require_class(dtype := self.read(value, DTYPE))
        self.require(self.read(dtype, BYTE_ORDER, BYTE), "!=", BYTE(SWAPPED))
        self.require(self.read(value, NDIM, INT32), "==", INT32(kind.ndim))
        order = self.builder.and_(self.read(value, FLAGS, INT32), INT32(C_CONTIGUOUS))
        self.require(order, "!=" if kind.layout == "C" else "==", INT32(0))
        shape, strides = (
            [self.read(start, 8 * axis, INT64) for axis in range(kind.ndim)]
            for start in (self.read(value, SHAPE), self.read(value, STRIDES))
        )
        count = functools.reduce(self.builder.mul, shape, INT64(1))
        element = self.context.get_data_type(kind.dtype)
        data, size = self.read(value, DATA, element.as_pointer()), INT64(self.context.get_abi_sizeof(element))
        return [POINTER(None), POINTER(None), count, size, data, *shape, *strides]  # nothing owns it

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
    wrapper, callee = _Wrapper(context, module, symbol), context.declare_function(module, description)
    b, kinds = wrapper.builder, description.argtypes
    result, exception = (b.alloca(parameter.type.pointee) for parameter in callee.args[:2])
    values = wrapper.unbox(wrapper.arguments, types.Tuple(kinds))
    with b.if_then(cgutils.is_not_null(b, wrapper.call("PyErr_Occurred", POINTER))):
        b.ret(POINTER(None))
    state = wrapper.call("PyEval_SaveThread", POINTER)
    status = b.call(callee, [result, exception, *values], attrs=("noinline",))
    wrapper.call("PyEval_RestoreThread", ir.VoidType(), state)
    with b.if_then(
        b.and_(*(b.icmp_signed("!=", status, code) for code in (callconv.RETCODE_OK, callconv.RETCODE_NONE)))
    ):
        message = context.insert_const_string(
            module, f"the kernel {description.qualname} raised an exception"
        )
        wrapper.call(
            "PyErr_SetString", ir.VoidType(), wrapper.read(wrapper.constants, ITEMS + 8 * ERROR), message
        )
        b.ret(POINTER(None))
    wrapper.give(context.get_returned_value(b, description.restype, b.load(result)), description.restype)
