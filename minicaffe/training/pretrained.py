"""ImageNet weights for the bundled models, from timm's files on huggingface.co."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minicaffe.data.preprocessing import Preprocessing
from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike
from minicaffe.formats.state_dict import is_state_dict
from minicaffe.formats.weights import SavedLayer, StoredLayer, read_weights, write_weights
from minicaffe.log import HEADLINE, logger
from minicaffe.proto.caffe_pb2 import LayerParameter
from minicaffe.training.models import BUNDLED

FILE = "model.safetensors"
# Of RGB values from 0 to 255. All four models were trained with these.
MEAN = (123.675, 116.28, 103.53)
STD = (58.395, 57.12, 57.375)


class Pretrained(NamedTuple):
    repository: str
    crop_fraction: float  # of the shorter side, at test time
    first_layer: str
    rate: float = 0.001  # of AdamW, in fine-tuning


MODELS = {
    "resnet18": Pretrained("timm/resnet18.a1_in1k", 0.95, "conv1", 0.002),
    "resnet50": Pretrained("timm/resnet50.a1_in1k", 0.95, "conv1"),
    "mobilenet_v2": Pretrained("timm/mobilenetv2_100.ra_in1k", 0.875, "conv_stem"),
    "mobilenet_v3_small": Pretrained("timm/mobilenetv3_small_100.lamb_in1k", 0.875, "conv_stem"),
}
BACKBONES = {"ssd": "mobilenet_v2"}  # of the models that have only their first layers pretrained


def model_named(name: str) -> Pretrained:
    name = BACKBONES.get(name, name)
    if name not in MODELS:
        names = ", ".join([*MODELS, *BACKBONES])
        cure = f"--pretrained is for {names}; give other nets their weights with --weights"
        raise CaffeError(f"there are no pretrained weights for a net named {quoted(name)}", help=cure)
    return MODELS[name]


def preprocessing(name: str) -> Preprocessing:
    """What the weights of the bundled model `name` were tested with."""
    return Preprocessing(
        order="RGB",
        shape=(3, 224, 224),
        crop_fraction=model_named(name).crop_fraction,
        mean=np.array(MEAN, np.float32),
        std=np.array(STD, np.float32),
        trained_on="pixels",
        classes=tuple((BUNDLED / "imagenet_classes.txt").read_text("utf-8").splitlines()),
    )


def applies(net: Document, weights: Iterable[PathLike]) -> bool:
    """Whether these are timm's weights for a bundled model, however they were fetched."""
    return net.message.name in (*MODELS, *BACKBONES) and any(map(is_state_dict, weights))


def weights_for(name: str) -> Path:
    return download(model_named(name).repository)


def stored_layers(name: str, file: Path | None = None, bgr: bool = False) -> list[StoredLayer]:
    """The weights of the bundled model `name`, from `file` if it has been downloaded by hand.

    They take RGB, less `MEAN`, over `STD`. With `bgr` they take Caffe's usual input: BGR, less `MEAN[::-1]`.
    """
    model, file = model_named(name), file or weights_for(name)
    layers = read_weights(file)
    first = next((layer.blobs for layer in layers if layer.name == model.first_layer), None)
    if not first or first[0] is None:
        raise CaffeError(f"{quoted(file)} is not for {name}", help=f"download {_address(model.repository)}")
    if bgr:
        first[0] = (first[0] / np.array(STD, np.float32)[:, None, None])[:, ::-1]
    return layers


def save(layers: list[StoredLayer], name: str, path: Path) -> None:
    """Write `layers` as a caffemodel."""
    saved = [
        SavedLayer(LayerParameter(name=x.name, type=x.type), [b for b in x.blobs if b is not None])
        for x in layers
    ]
    write_weights(path, name, saved)


def download(repository: str) -> Path:
    """The weights' file. Once it is in Hugging Face's cache, the network is not touched."""
    if not importlib.util.find_spec("huggingface_hub"):
        raise CaffeError(
            "--pretrained needs the package huggingface_hub", help='pip install "minicaffe[pretrained]"'
        )
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, FILE), str):
        return Path(cached)
    logger.info("Downloading %s from huggingface.co", repository, extra=HEADLINE)
    try:
        return Path(hf_hub_download(repository, FILE))
    except Exception as fault:  # the hub's errors, and those of whichever HTTP library it uses
        cause = str(fault).strip().partition("\n")[0].partition(". ")[0]
        cure = f"fetch {_address(repository)} some other way; "
        cure += f"give train or test --weights {FILE}, and other commands that file after the model"
        raise CaffeError(f"cannot download {repository}: {cause}", help=cure) from None


def _address(repository: str) -> str:
    return f"https://huggingface.co/{repository}/resolve/main/{FILE}"
