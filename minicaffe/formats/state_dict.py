"""PyTorch's weights in a `.safetensors` file, as the layers of a net whose names are those of the modules."""

from __future__ import annotations

import importlib.util
import os

import numpy as np

from minicaffe.errors import CaffeError, MissingData, printable, quoted
from minicaffe.formats.paths import PathLike, reporting

SUFFIX = ".safetensors"
# BatchNorm stores decaying sums and their total weight. At this weight they forget as fast as PyTorch's.
_TOTAL = 10


def is_state_dict(path: PathLike) -> bool:
    return os.fsdecode(path).lower().endswith(SUFFIX)


def read_modules(path: PathLike) -> list[tuple[str, str, list[np.ndarray]]]:
    """Each layer's name, type and blobs. The normalisation NAME is BatchNorm NAME and Scale NAME.scale."""
    tensors, layers = _tensors(path), []
    for module in (key.removesuffix(".weight") for key in tensors if key.endswith(".weight")):
        own = [tensors[key] for key in (f"{module}.weight", f"{module}.bias") if key in tensors]
        sums = [tensors[key] for key in (f"{module}.running_mean", f"{module}.running_var") if key in tensors]
        if sums:
            total = np.full(1, _TOTAL, np.float32)
            layers.append((module, "BatchNorm", [*(values * total for values in sums), total]))
        kind = {1: "Scale", 2: "InnerProduct"}.get(own[0].ndim, "Convolution")
        layers.append((f"{module}.scale" if sums else module, kind, own))
    return layers


def _tensors(path: PathLike) -> dict[str, np.ndarray]:
    if not importlib.util.find_spec("safetensors"):
        cure = 'pip install "minicaffe[pretrained]"'
        raise CaffeError(f"reading {quoted(path)} needs the package safetensors", help=cure)
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if not os.path.isfile(path):
        raise MissingData(f"cannot find the weights {quoted(path)}")
    try:
        with reporting("read", path):
            return {key: x.astype(np.float32, copy=False) for key, x in load_file(os.fsdecode(path)).items()}
    except (SafetensorError, TypeError) as fault:
        message = f"{quoted(path)} is not a whole safetensors file of floats: {printable(str(fault))}"
        raise CaffeError(message, help="download it again") from None
