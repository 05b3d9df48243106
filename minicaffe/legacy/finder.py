"""Making `import caffe` find minicaffe, though a Caffe checkout comes first on the path."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

import minicaffe


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "caffe" or (name == "caffe_pb2" and not _can_be_imported(PathFinder.find_spec(name))):
            return ModuleSpec(name, self)  # type: ignore[arg-type]  # (importlib.abc is slow to import)
        package, _, module = name.rpartition(".")
        # Forks add modules of their own to pycaffe, and users add their own nets to SSD's model_libs.
        if package in ("caffe", "minicaffe") and (module == "model_libs" or not _is_ours(name)):
            return PathFinder.find_spec(name, [os.path.join(folder, "caffe") for folder in sys.path])
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "caffe":
            importlib.import_module("minicaffe.alias").install()
        else:
            sys.modules[module.__name__] = importlib.import_module("minicaffe.proto.caffe_pb2")


def _is_ours(name: str) -> bool:
    return PathFinder.find_spec(name, minicaffe.__path__) is not None


def _can_be_imported(spec: ModuleSpec | None) -> bool:
    """Today's protobuf refuses what protoc wrote before 3.19."""
    if spec is None or spec.origin is None:
        return False
    with open(spec.origin, "rb") as file:
        source = file.read()
    return b"FieldDescriptor(" not in source or b"_internal_create_key" in source


_finder = _Finder()


def install() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if sys.modules.get("caffe") is not minicaffe:  # a checkout's may have failed half-way
        for name in [name for name in sys.modules if name.partition(".")[0] == "caffe"]:
            del sys.modules[name]
