"""Calling one kernel from another by its address, so that each is compiled once and not in every pairing."""

from __future__ import annotations

from typing import Any

from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, types
from minicaffe.backends.cpu.runtime.emitter import INT64, Emitter, emitted


@intrinsic
def own_address(_: Any) -> Any:
    """Of the kernel that is being compiled, which must return it."""
    return emitted(types.int64, (), lambda e: e.builder.ptrtoint(e.builder.function, INT64))


@intrinsic
def call_kernel(_: Any, address: Any, arguments: Any) -> Any:
    """Call the kernel that gave `address`. Nothing checks that it was compiled for such `arguments`."""

    def emit(e: Emitter) -> None:
        convention, kinds = e.context.call_conv, list(arguments)
        function = e.builder.inttoptr(
            e.integer(0), convention.get_function_type(types.int64, kinds).as_pointer()
        )
        convention.call_function(
            e.builder, function, types.int64, kinds, cgutils.unpack_tuple(e.builder, e.values[1])
        )

    return emitted(types.void, (address, arguments), emit)
