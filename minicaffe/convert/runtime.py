"""Running a model in ONNX Runtime."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from minicaffe.backends import thread_count
from minicaffe.convert.comparing import Arrays
from minicaffe.errors import CaffeError, printable

if TYPE_CHECKING:
    import onnx


def require(command: str, *modules: str) -> None:
    for module in modules:
        if not importlib.util.find_spec(module):
            raise CaffeError(f"{command} needs the package {module}", help='pip install "minicaffe[onnx]"')


def run(
    model: onnx.ModelProto | Path,
    samples: list[Arrays],
    external: Arrays | None = None,
    threads: int = 0,
    optimize: bool = True,
) -> Iterator[Arrays]:
    """Every output, for each of `samples`. `external` has the constants that the model only refers to.

    Unless it may `optimize`, it runs each operator as it stands, and so no quantized model in integers.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or thread_count()
    options.enable_cpu_mem_arena = False  # it would keep a second copy of every blob
    options.log_severity_level = 4  # its errors come as exceptions too
    options.add_session_config_entry("session.x64quantprecision", "1")  # without VNNI, int8 sums saturate
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    held = {name: np.ascontiguousarray(array) for name, array in (external or {}).items()}
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, held.values()))
    try:
        if held:
            options.add_external_initializers(list(held), values)
        source = str(model) if isinstance(model, Path) else model.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        for inputs in samples:
            yield dict(zip(names, session.run(names, inputs)))
    except Exception as error:  # its exceptions have no common base; their text names the layer
        raise CaffeError(f"ONNX Runtime cannot run the model: {printable(str(error))}") from None
