"""The forks' settings that tune only speed or memory. They are accepted, with a note, and change nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from minicaffe.errors import CaffeError, FieldPath
from minicaffe.formats.document import Document

_PRECISIONS = "forward_type backward_type forward_math backward_math"
HINTS = {
    "NetParameter": "engine richness mem_param global_grad_scale global_grad_scale_adaptive reduce_buckets "
    "eltwise_mem_sharing default_conv_algos_override default_cudnn_math_override "
    + " ".join(f"default_{name}" for name in _PRECISIONS.split()),
    "SolverParameter": "richness group_id device_ids",
    "LayerParameter": f"engine cudnn_math_override {_PRECISIONS}",
    "ConvolutionParameter": "conv_algos_override filter_group",
    "Convolution3DParameter": "filter_group",
    "DataParameter": "threads parser_threads cache precache",
    "ImageDataParameter": "show_data",
    "VideoDataParameter": "show_data",
}


def notes(document: Document) -> Iterator[CaffeError]:
    """One for each hint in a net or a solver."""
    for path in _hints_in(document.message, ()):
        if path[-1] == "device_ids":
            message, cure = "several values of device_id choose no device", "name the devices with --gpu"
            yield document.error(message, "device_id", help=cure)
        else:
            yield document.error(
                f"{path[-1]} is a hint for a fork's own speed or memory, and is ignored", *path
            )


def _hints_in(message: Any, path: FieldPath) -> Iterator[FieldPath]:
    own = HINTS.get(message.DESCRIPTOR.name, "").split()
    for field, value in message.ListFields():
        if field.name in own:
            yield (*path, field.name)
        elif field.name == "layer":
            for index, layer in enumerate(value):
                yield from _hints_in(layer, (*path, "layer", index))
        elif field.message_type and field.message_type.name in HINTS and field.has_presence:
            yield from _hints_in(value, (*path, field.name))
