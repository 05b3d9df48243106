"""Quantizing a net that is in memory, on batches of arrays."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minicaffe.convert import optimize
from minicaffe.convert.comparing import Arrays
from minicaffe.convert.draft import Converted, Step
from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.layers.quantize import refuse_quantized
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import TEST
from minicaffe.quantization.calibration import Calibration
from minicaffe.quantization.placing import onnx_roundings, place
from minicaffe.quantization.selection import Judge, worst
from minicaffe.quantization.wiring import Wiring, multiply_adds

TOLERANCE = 0.05
_EXPORT_ALLOWANCE = 1.5  # an export has up to twice the roundings, whose errors add as squares
# Each trial takes as many items as these allow.
_TRIAL_COST = 3e11  # multiply-adds, for one form of the whole net, or for all the layers one by one
_MOST_TO_JUDGE_ON, _MOST_TO_RANK_ON = 256, 64


class Quantized(NamedTuple):
    model: Converted
    layers: list[str]  # those in int8
    kept: dict[str, float]  # those that suffered too much, each with the error that it causes alone
    share: float  # of the net's multiply-adds that are in int8
    judged: list[str]  # the blobs whose error counted


def quantize_net(
    net: Net,
    batches: Iterable[Mapping[str, ArrayLike]],
    tolerance: float = TOLERANCE,
    keep: Collection[str] = (),
) -> Quantized:
    """`net` is in TEST, with its weights, and is left as it is. A batch has an array for each of its inputs.

    The layers named in `keep` stay in float32, and so do the fewest others that bring the outputs' relative
    error down to `tolerance`.
    """
    check(net, tolerance, keep)
    rewriting, names = optimize.opened(net)
    optimize.fold(rewriting)
    wiring, fork = Wiring(rewriting.steps, rewriting.outputs), net.graph.fork
    products = [step for step in wiring.products if step.spec.name not in keep]
    if not products:
        besides = ", but those kept" if keep else ""
        raise CaffeError(f"the net has no Convolution or InnerProduct to quantize{besides}")
    for param in (param for step in wiring.products for param in step.spec.param):
        param.ClearField("name")  # layers that share weights each get their own
    samples = _checked(net, batches)
    calibration = Calibration(wiring, products, samples, fork)
    total = sum(map(multiply_adds, wiring.steps))

    kept: dict[Step, float] = {}
    chosen, for_onnx = products, onnx_roundings(calibration, products)
    if tolerance < math.inf:
        judge = Judge(wiring, samples[: _batches_for(net, samples, total, _MOST_TO_JUDGE_ON)], fork)
        few = _batches_for(net, samples, total * len(products), _MOST_TO_RANK_ON)
        kept = worst(
            products,
            lambda steps: judge.error(place(calibration, steps)),
            lambda step: judge.error(place(calibration, [step]), few),
            tolerance,
        )
        if not (chosen := [step for step in products if step not in kept]):
            message = f"in int8, every layer by itself moves the outputs by more than {tolerance:g}"
            raise CaffeError(message, help=f"the least is about {min(kept.values()):.2g}; see --tolerance")
        grids = onnx_roundings(calibration, chosen)
        dropped = worst(
            list(grids),
            lambda steps: judge.error(place(calibration, chosen, {x: grids[x] for x in steps}, True)),
            lambda step: judge.error(place(calibration, [], {step: grids[step]}, True), few),
            tolerance * _EXPORT_ALLOWANCE,
        )
        for_onnx = {step: grid for step, grid in grids.items() if step not in dropped}

    rewriting.steps = place(calibration, chosen, for_onnx)
    judged = [end.name for end in wiring.ends]
    model = rewriting.finish(names)
    if fork:
        model.net.fork = fork
    return Quantized(
        model,
        [step.spec.name for step in chosen],
        {step.spec.name: error for step, error in kept.items()},
        sum(map(multiply_adds, chosen)) / total,
        judged,
    )


def quantize_all(net: Net, batches: Iterable[Mapping[str, ArrayLike]]) -> Converted:
    """The net with every Convolution and InnerProduct in int8, whatever that does to its outputs."""
    return quantize_net(net, batches, math.inf).model


def check(net: Net, tolerance: float, keep: Collection[str]) -> None:
    """Raise for the faults that need no data to be found."""
    if net.graph.phase != TEST:
        raise CaffeError("only a net in TEST can be quantized")
    if not net.inputs:
        raise CaffeError("the net needs an input to be quantized", help="give its deploy prototxt")
    net.require_weights()
    if not tolerance > 0:
        raise CaffeError(f"the tolerance must be above 0, got {tolerance:g}")
    refuse_quantized((node.spec for node in net.graph.nodes), "quantized again")
    for name in keep:
        if name not in net.layer_dict:
            raise CaffeError(f"the net has no layer {quoted(name)}", help=did_you_mean(name, net.layer_dict))
        if name not in net.params:
            cure = "name the Convolution or InnerProduct whose bottom should not be rounded"
            raise CaffeError(f"the layer {quoted(name)} has no weights to keep in float32", help=cure)


def _checked(net: Net, batches: Iterable[Mapping[str, ArrayLike]]) -> list[Arrays]:
    samples = []
    for batch in batches:
        if not isinstance(batch, Mapping) or batch.keys() != set(net.inputs):
            inputs = ", ".join(map(quoted, net.inputs))
            raise CaffeError(
                f"each batch must be a dict with an array for each of the net's inputs: {inputs}"
            )
        samples.append({name: np.asarray(values, np.float32) for name, values in batch.items()})
    if not any(x.size for batch in samples for x in batch.values()):
        raise CaffeError("there are no samples to calibrate on")
    return samples


def _batches_for(net: Net, batches: list[Arrays], cost: int, most_items: int) -> int:
    """How many a trial can afford, if it takes `cost` multiply-adds on an input of the net's own shape."""
    name = net.inputs[0]
    first = batches[0][name]
    affordable = _TRIAL_COST / (cost * max(first.size, 1) / max(net.blobs[name].count, 1))
    return max(int(min(affordable, math.ceil(most_items / max(len(first), 1)))), 1)
