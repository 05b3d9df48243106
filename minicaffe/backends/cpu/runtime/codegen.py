"""From a Python function to object code: Numba types and lowers it, and LLVM optimises the whole once.

Left to itself, Numba optimises each subroutine and makes machine code of it, and then again in each caller.
"""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core import codegen, compiler, registry, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import templates

from minicaffe.backends.cpu.runtime import deferred, machine_code
from minicaffe.backends.cpu.runtime.signatures import ArrayKind, Kind, TupleKind
from minicaffe.backends.cpu.runtime.wrapper import emit_wrapper


class _Library(codegen.JITCodeLibrary):
    """A function's instructions as Numba lowered them, and the libraries of those that it calls."""

    attributes: tuple[str, ...] = ()  # for LLVM

    def add_ir_module(self, module: Any) -> None:
        for function, attribute in itertools.product(module.functions, self.attributes):
            if not function.is_declaration:
                function.attributes.add(attribute)
        super().add_ir_module(module)

    def add_llvm_module(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout
        self._final_module.link_in(module)

    def finalize(self) -> None:
        self._finalized = True

    def with_callees(self) -> Any:
        found = [self]
        for library in found:
            if isinstance(library, _Library):  # Numba's own hold their callees already
                found += [other for other in dict.fromkeys(library._linking_libraries) if other not in found]
        whole = self._final_module.clone()
        for library in found[1:]:
            whole.link_in(library._final_module, preserve=True)
        return whole


class _Compiler(compiler.CompilerBase):
    """Without the passes for what no kernel has: inner functions, `with`, and arithmetic on whole arrays."""

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        needless = "WithLifting", "InlineClosureLikes", "NopythonRewrites"
        pipeline.passes = [step for step in pipeline.passes if step[0].__name__ not in needless]
        pipeline.finalize()
        return [pipeline]


@functools.cache
def _context() -> Any:
    """Numba's context for the CPU, with our libraries. The program's own use of Numba is not affected."""
    usual = registry.cpu_target.target_context
    generator = copy.copy(usual.codegen())
    generator._library_class = _Library
    return usual.subtarget(_internal_codegen=generator)


@functools.cache
def _lowered(function: Callable[..., Any], arguments: tuple[Any, ...], style: str = "") -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    # Kernels allocate nothing, so they need no reference counting, and they never divide by zero.
    flags.nrt, flags.error_model, flags.forceinline = False, "numpy", style == "inlined"
    flags.boundscheck = bool(numba.config.BOUNDSCHECK)
    library = _context().codegen().create_library(function.__qualname__)
    library.attributes = ("optsize", "noinline") if style == "compact" else ()
    contexts = _context().typing_context, _context()
    return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library, _Compiler)


def declare_subroutine(function: Callable[..., Any], style: str) -> None:
    parameters = inspect.signature(function)

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            given = templates.fold_arguments(
                parameters,
                arguments,
                keywords,
                lambda index, parameter, kind: kind,
                lambda index, parameter, default: numba.typeof(default),
                lambda index, parameter, kinds: types.StarArgTuple(kinds),
            )
            return _lowered(function, given, style).signature.replace(pysig=parameters)

    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        callee = _lowered(function, signature.args, style)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, values)

    templates.infer_global(function, types.Function(Template))
    numba.extending.lower_builtin(function, types.VarArg(types.Any))(call)


def declare_intrinsic(function: Callable[..., Any], options: dict[str, Any]) -> None:
    template = templates.make_intrinsic_template(function, function, function.__name__, **options)
    templates.infer_global(function, types.Function(template))


def _numba_type(kind: Kind) -> Any:
    if isinstance(kind, TupleKind):
        return types.BaseTuple.from_types(list(map(_numba_type, kind.items)), kind.named)
    if isinstance(kind, ArrayKind):
        return types.Array(_numba_type(kind.dtype), kind.ndim, "C" if kind.is_contiguous else "A")
    return types.none if kind == "none" else numba.from_dtype(np.dtype(kind))


def _keep_only(module: Any, symbol: str, linkage: str) -> None:
    for value in (*module.functions, *module.global_variables):
        if (
            not value.is_declaration
            and value.name != symbol
            and value.linkage.name not in ("internal", "private")
        ):
            value.linkage = linkage


def _optimize(module: Any, machine: Any) -> None:
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = True
    options.slp_vectorization = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


@global_compiler_lock
def catch_up() -> None:
    """Tell Numba of all that has been declared."""
    deferred.catch_up()
    _context().refresh()
    _context().typing_context.refresh()


@global_compiler_lock
def compile_kernel(
    function: Callable[..., Any], signature: TupleKind, symbol: str
) -> machine_code.ObjectCode:
    catch_up()
    lowered = _lowered(function, tuple(map(_numba_type, signature.items)))
    library = _context().codegen().create_library(symbol)
    outside = library.create_ir_module(symbol)
    emit_wrapper(_context(), outside, symbol, lowered.fndesc)
    library.add_ir_module(outside)
    library.add_linking_library(lowered.library)
    module, machine = library.with_callees(), machine_code.target_machine()
    module.verify()
    if any(variable.name.startswith("numba.dynamic.globals") for variable in module.global_variables):
        raise TypeError(
            f"the kernel {function.__qualname__} holds an address, which no other process could use"
        )
    # A function that is internal and has one caller would be written into it, and compete for its registers.
    _keep_only(module, symbol, "linkonce_odr")
    _optimize(module, machine)
    _keep_only(module, symbol, "internal")  # another process may have given the same names to other code
    imports = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    return machine_code.ObjectCode(symbol, imports, machine.emit_object(module))
