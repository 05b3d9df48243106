"""Caffe in Python: read a prototxt, run the net, train it.

`import caffe` gives this same module. Names are imported on first use, so that commands start fast.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "1.0.0"  # of the Caffe interface, which scripts test

TRAIN = 0
TEST = 1

# The module that defines each name. The imports below say the same to type checkers and editors.
_HOMES = {
    name: module
    for module, names in {
        "backends": "join_ranks set_device set_mode_cpu set_mode_gpu set_num_threads set_precision "
        "set_plain_execution set_winograd",
        "classifier": "Classifier",
        "detector": "Detector",
        "errors": "CaffeError",
        "layers.python": "Layer",
        "layers.registry": "layer_type_list register set_fork variant",
        "log": "init_log",
        "net": "Net",
        "net_spec": "NetSpec params to_proto",
        "prediction": "predict",
        "quantization": "quantize",
        "ranks": "NCCL has_nccl set_multiprocess set_solver_count set_solver_rank solver_count solver_rank",
        "seeds": "set_random_seed",
        "solver": "AdaDeltaSolver AdaGradSolver AdamSolver NesterovSolver RMSPropSolver SGDSolver "
        "Solver get_solver",
        "timer": "Timer",
    }.items()
    for name in names.split()
}
_SUBMODULES = ["classifier", "detector", "io", "layers", "log", "net_spec", "proto"]

__all__ = ["TEST", "TRAIN", *_HOMES, *_SUBMODULES]

if TYPE_CHECKING:
    from minicaffe import dnn, io, layers, legacy, log, net_spec, proto
    from minicaffe.backends import (
        join_ranks,
        set_device,
        set_mode_cpu,
        set_mode_gpu,
        set_num_threads,
        set_plain_execution,
        set_precision,
        set_winograd,
    )
    from minicaffe.classifier import Classifier
    from minicaffe.detector import Detector
    from minicaffe.errors import CaffeError
    from minicaffe.layers.python import Layer
    from minicaffe.layers.registry import layer_type_list, register, set_fork, variant
    from minicaffe.log import init_log
    from minicaffe.net import Net
    from minicaffe.net_spec import NetSpec, params, to_proto
    from minicaffe.prediction import predict
    from minicaffe.quantization import quantize
    from minicaffe.ranks import (
        NCCL,
        has_nccl,
        set_multiprocess,
        set_solver_count,
        set_solver_rank,
        solver_count,
        solver_rank,
    )
    from minicaffe.seeds import set_random_seed
    from minicaffe.solver import (
        AdaDeltaSolver,
        AdaGradSolver,
        AdamSolver,
        NesterovSolver,
        RMSPropSolver,
        SGDSolver,
        Solver,
        get_solver,
    )
    from minicaffe.timer import Timer


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
    if name.isidentifier() and not name.startswith("__") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
