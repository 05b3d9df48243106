"""ImageNet weights for the bundled models, from timm's files on huggingface.co."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minicaffe.errors import CaffeError, MissingData, quoted
from minicaffe.formats.weights import SavedLayer, StoredLayer, write_weights
from minicaffe.log import HEADLINE, logger
from minicaffe.proto.caffe_pb2 import LayerParameter
from minicaffe.training.models import BUNDLED

FILE = "model.safetensors"
# Of RGB values from 0 to 255. All four models were trained with these.
MEAN = (123.675, 116.28, 103.53)
STD = (58.395, 57.12, 57.375)
# BatchNorm stores decaying sums and their total weight. At this weight they forget as fast as PyTorch's.
_TOTAL = 10


class Pretrained(NamedTuple):
    repository: str
    crop_fraction: float  # of the shorter side, at test time
    first_layer: str
    classifier: str


MODELS = {
    "resnet18": Pretrained("timm/resnet18.a1_in1k", 0.95, "conv1", "fc"),
    "resnet50": Pretrained("timm/resnet50.a1_in1k", 0.95, "conv1", "fc"),
    "mobilenet_v2": Pretrained("timm/mobilenetv2_100.ra_in1k", 0.875, "conv_stem", "classifier"),
    "mobilenet_v3_small": Pretrained(
        "timm/mobilenetv3_small_100.lamb_in1k", 0.875, "conv_stem", "classifier"
    ),
}


def model_named(name: str) -> Pretrained:
    if name not in MODELS:
        cure = f"--pretrained is for {', '.join(MODELS)}; give other nets their weights with --weights"
        raise CaffeError(f"there are no pretrained weights for a net named {quoted(name)}", help=cure)
    return MODELS[name]


def class_names() -> tuple[str, ...]:
    return tuple((BUNDLED / "imagenet_classes.txt").read_text("utf-8").splitlines())


def stored_layers(name: str, file: Path | None = None, bgr: bool = False) -> list[StoredLayer]:
    """The weights of the bundled model `name`, from `file` if it has been downloaded by hand.

    They take RGB, less `MEAN`, over `STD`. With `bgr` they take Caffe's usual input: BGR, less `MEAN[::-1]`.
    """
    model = model_named(name)
    _require("safetensors")
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    file = file or download(model.repository)
    if not file.is_file():
        raise MissingData(f"there is no file {quoted(file)}")
    try:
        tensors = load_file(file)
    except (SafetensorError, TypeError) as fault:
        cure = f"download {_address(model.repository)} again"
        raise CaffeError(f"{quoted(file)} is not a safetensors file of floats: {fault}", help=cure) from None
    first = f"{model.first_layer}.weight"
    if first not in tensors:
        raise CaffeError(f"{quoted(file)} is not for {name}", help=f"download {_address(model.repository)}")
    if bgr:
        tensors[first] = (tensors[first] / np.array(STD, np.float32)[:, None, None])[:, ::-1]
    return _as_layers(tensors)


def save(layers: list[StoredLayer], name: str, path: Path) -> None:
    """Write `layers` as a caffemodel."""
    saved = [
        SavedLayer(LayerParameter(name=x.name, type=x.type), [b for b in x.blobs if b is not None])
        for x in layers
    ]
    write_weights(path, name, saved)


def download(repository: str) -> Path:
    """The weights' file. Once it is in Hugging Face's cache, the network is not touched."""
    _require("huggingface_hub")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, FILE), str):
        return Path(cached)
    logger.info("Downloading %s from huggingface.co", repository, extra=HEADLINE)
    try:
        return Path(hf_hub_download(repository, FILE))
    except Exception as fault:  # the hub's errors, and those of whichever HTTP library it uses
        cause = str(fault).strip().partition("\n")[0].partition(". ")[0]
        cure = f"fetch {_address(repository)} some other way, and add --weights {FILE}"
        raise CaffeError(f"cannot download {repository}: {cause}", help=cure) from None


def _address(repository: str) -> str:
    return f"https://huggingface.co/{repository}/resolve/main/{FILE}"


def _require(module: str) -> None:
    if not importlib.util.find_spec(module):
        cure = 'pip install "minicaffe[pretrained]"'
        raise CaffeError(f"--pretrained needs the package {module}", help=cure)


def _as_layers(tensors: Mapping[str, np.ndarray]) -> list[StoredLayer]:
    layers = []
    for module in (key.removesuffix(".weight") for key in tensors if key.endswith(".weight")):
        weight, bias, mean, variance = (
            tensors.get(f"{module}.{part}") for part in ("weight", "bias", "running_mean", "running_var")
        )
        if mean is None or variance is None:
            kind = "InnerProduct" if np.ndim(weight) == 2 else "Convolution"  # type: ignore[arg-type]
            layers.append(StoredLayer(module, kind, [weight] if bias is None else [weight, bias]))
        else:
            total = np.full(1, _TOTAL, np.float32)
            layers.append(StoredLayer(module, "BatchNorm", [mean * total, variance * total, total]))
            layers.append(StoredLayer(f"{module}.scale", "Scale", [weight, bias]))
    return layers
