"""A kernel is compiled again when anything that went into it changes."""

import ast
import functools
import importlib
import pkgutil
from pathlib import Path

from minicaffe.backends import cpu
from minicaffe.backends.cpu.runtime import sources


def names(module):
    importlib.import_module(module)
    return {
        ".".join(Path(file).relative_to(sources.PACKAGE).with_suffix("").parts)
        for file in sources.sources(module)
    }


@functools.cache
def imported(file):
    return list(imports_in(file))


def imports_in(file):
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_import_that_the_parser_sees_is_followed():
    modules = {
        info.name for info in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}.") if not info.ispkg
    }
    modules |= {"minicaffe.backends.rules", "minicaffe.backends.epilogue", "minicaffe.int8"}
    for module in modules:
        found = {f"minicaffe.{name}" for name in names(module)}
        assert {name for file in sources.sources(module) for name in imported(file)} & modules <= found


def test_a_kernel_depends_on_what_it_imports_and_not_on_its_importers():
    found = names("minicaffe.backends.cpu.elementwise.lrn")
    assert {
        "backends.cpu.elementwise.lrn",
        "backends.cpu.runtime.compiler",
        "backends.cpu.runtime.simd",
        "backends.rules",
    } <= found
    assert not {"backends.cpu.ops", "backends.cpu.products.gemm", "backends.cpu.convolution.direct"} & found
