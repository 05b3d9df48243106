"""The processor, and making a kernel's object code callable. This needs LLVM's linker, but not Numba."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding

YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
ONE_ARGUMENT = 8  # CPython's METH_O
CONSTANTS = (None, NotImplemented, RuntimeError)  # which a wrapper finds ahead of the classes that it checks


class ObjectCode(NamedTuple):
    symbol: str  # of the wrapper
    imports: list[str]  # the functions that it expects to find in the process
    content: bytes


@functools.cache
def processor() -> tuple[str, str]:
    """The name and the features to compile for. Numba's variables can name others than the host's."""
    name, chosen = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if chosen is None:
        try:
            chosen = "" if name == "generic" else binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot tell on every system
            chosen = ""
    return binding.get_host_cpu_name() if name is None else name, chosen


def features() -> str:
    """As in "+avx2,-avx512f"."""
    return processor()[1]


def target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target, (name, chosen) = binding.Target.from_triple(binding.get_process_triple()), processor()
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(name, chosen, 3, relocation, "jitdefault", jit=True)


@functools.cache
def _engine() -> Any:
    if sys.platform == "win32":
        binding.add_symbol(YIELD, ctypes.cast(ctypes.windll.kernel32[YIELD], ctypes.c_void_p).value)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
    # It is never freed, as workers may be in a kernel when the interpreter ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def unresolved(code: ObjectCode) -> list[str]:
    """The imports that this process lacks. LLVM would abort on them."""
    _engine()
    return [name for name in code.imports if not binding.address_of_symbol(name)]


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_definitions: list[_MethodDefinition] = []  # a built-in function points to its own, and does not hold it
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def link(code: ObjectCode) -> int:
    """Load `code`, and give the address of its wrapper."""
    if missing := unresolved(code):
        raise RuntimeError(f"the kernel {code.symbol} calls {', '.join(missing)}, which cannot be found")
    _engine().add_object_file(binding.ObjectFileRef.from_data(code.content))
    _engine().finalize_object()
    address: int = _engine().get_function_address(code.symbol)
    return address


def builtin(name: str, address: int, classes: tuple[type, ...]) -> Callable[[tuple[Any, ...]], Any]:
    """The wrapper at `address` as a function, for a tuple of arguments that has these `classes`."""
    _definitions.append(definition := _MethodDefinition(name.encode(), address, ONE_ARGUMENT, None))
    function: Callable[..., Any] = _new_builtin(ctypes.addressof(definition), (*CONSTANTS, *classes), None)
    return function
