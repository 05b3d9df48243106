"""Running steps on samples, to look at any of their values."""

from __future__ import annotations

import copy
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from minicaffe import log
from minicaffe.convert import comparing
from minicaffe.convert.comparing import Arrays
from minicaffe.convert.draft import Converted, Draft, Step, Value, needed
from minicaffe.formats.weights import SavedLayer
from minicaffe.proto.caffe_pb2 import NetParameter

Seen = dict[Value, np.ndarray]


def observe(
    steps: Sequence[Step], wanted: Collection[Value], batches: Iterable[Arrays], fork: str | None
) -> Iterator[Seen]:
    """The `wanted` values for each batch, which has an array for each input by its name."""
    names: dict[Value, str] = {}
    layers, layer_names, blob_names = [], Draft(set()), Draft(set())
    for step in sorted(needed(steps, wanted), key=lambda step: step.spec.type != "Input"):
        spec = copy.deepcopy(step.spec)
        for top in step.tops:  # nothing is in place, so that every value has a blob
            names[top] = blob_names.unique(top.name)
        spec.name = layer_names.unique(spec.name)
        spec.bottom[:], spec.top[:] = ([names[x] for x in side] for side in (step.bottoms, step.tops))
        for field in "convolution_param", "inner_product_param":
            if step.arrays and spec.HasField(field):  # drawing weights would take longer than the passes
                getattr(spec, field).ClearField("weight_filler")
        layers.append(SavedLayer(spec, step.arrays))
    with log.only(logging.ERROR):
        net = Converted(NetParameter(layer=[x.spec for x in layers], fork=fork), layers, []).load()
    net.is_reviewed = True  # the original has said what there is to say
    for batch in batches:
        comparing.fill(net, batch)
        found = net.forward([names[value] for value in wanted])
        yield {value: found[names[value]] for value in wanted}
