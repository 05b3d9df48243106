"""A trained net made ready for deployment: the same outputs from fewer layers."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minicaffe.convert import comparing, stock
from minicaffe.convert.builder import Builder, Learned
from minicaffe.convert.draft import Converted, Step, Value
from minicaffe.convert.rewriting import Rewriting
from minicaffe.errors import CaffeError
from minicaffe.net import Net

_CONVOLUTIONS = ("Convolution", "Deconvolution", "DepthwiseConvolution", "ConvolutionDepthwise")
Affine = tuple[np.ndarray, np.ndarray]  # the gain and the shift of each channel


class Optimized(NamedTuple):
    model: Converted
    before: Counter[str]  # how many layers of each type there were
    error: float | None


def optimize(
    net: Net,
    outputs: Sequence[str] = (),
    as_stock: bool = False,
    check: bool = True,
) -> Optimized:
    """`net` is in TEST, with its weights."""
    rewriting, names = opened(net, outputs)
    before = Counter(node.type for node in net.graph.nodes if node.origin is not None or node.type != "Split")
    smooth = _smooth_ends(rewriting.outputs)
    fold(rewriting)
    if as_stock:
        stock.rewrite(rewriting)
    model = rewriting.finish(names)
    if not check or any(node.layer.is_random for node in net.graph.nodes):
        return Optimized(model, before, None)
    result = model.load()
    inputs = comparing.sample(net.graph, {name: net.blobs[name].shape for name in net.inputs})
    blobs = [name for name in smooth if name in result.blobs and name not in net.inputs]
    source = functools.partial(comparing.forward, net, blobs=blobs)
    error = comparing.compare(comparing.forward(result, inputs, blobs), source, inputs, "the original's")
    return Optimized(model, before, error)


def opened(net: Net, outputs: Sequence[str] = ()) -> tuple[Rewriting, list[str]]:
    """The layers that `outputs`, or else the net's own, depend on; and the names to `finish` them with."""
    net.require_weights()
    rewriting = Rewriting(net.graph, [[blob.copy_data() for blob in layer.blobs] for layer in net.layers])
    if outputs:
        rewriting.end_at(outputs)
    if not net.inputs or not rewriting.outputs:
        raise CaffeError(
            "the net needs an input and an output", help="give its deploy prototxt, or --outputs"
        )
    rewriting.prune()
    return rewriting, [f"{x.name}_out" if x.name in net.inputs else x.name for x in rewriting.outputs]


def fold(rewriting: Rewriting) -> None:
    """Drop the layers that do nothing in TEST, and put each channel's scaling into the weights before it."""
    rewriting.apply(_drop_identities)
    rewriting.apply(functools.partial(_fold, rewriting.readers()))


def _smooth_ends(outputs: Sequence[Value]) -> list[str]:
    """The outputs; but for one that picks winners, what it picks from, since rounding can change those."""
    names = []
    for value in outputs:
        step = value.maker
        picks = step and (step.spec.type in ("ArgMax", "Threshold") or stock.layer_of(step).sized_by_values)
        names += _smooth_ends(step.bottoms) if step and picks else [value.name]
    return names


def _drop_identities(b: Builder, step: Step) -> Sequence[Value] | None:
    if step.spec.type == "Dropout" and not stock.layer_of(step).is_random:
        settings = step.spec.dropout_param
        return (
            step.bottoms
            if settings.scale_train
            else [b.power(step.bottoms[0], scale=1 - settings.dropout_ratio)]
        )
    return [step.bottoms[0]] * len(step.tops) if step.spec.type == "Split" else None


def _fold(readers: Counter[Value], b: Builder, step: Step) -> Sequence[Value] | None:
    """A scaling of each channel goes into the weights of the layer before it, or else becomes one Scale."""
    if (terms := _affine(step)) is None:
        return None
    (x,), (y,), (gain, shift) = step.bottoms, step.tops, terms
    maker, sole = x.maker, readers[x] == 1
    if maker and sole and _fold_into(maker, gain, shift):
        x.name = y.name
    elif step.spec.type in ("BatchNorm", "BN"):
        x = b.layer("Scale", x, blobs=[Learned(gain), Learned(shift)], scale_param={"bias_term": True})
    else:
        return None
    readers[x] = readers[y]
    return [x]


def _affine(step: Step) -> Affine | None:
    spec = step.spec
    if len(step.bottoms) != 1 or len(step.tops) != 1 or len(shape := step.bottoms[0].shape) < 2:
        return None
    ones = np.ones(shape[1])
    if spec.type in ("BatchNorm", "BN"):
        return stock.normalisation(step)
    if spec.type == "Power" and spec.power_param.power == 1:
        return ones * spec.power_param.scale, ones * spec.power_param.shift
    if spec.type not in ("Scale", "Bias"):
        return None
    axis = (spec.scale_param if spec.type == "Scale" else spec.bias_param).axis % len(shape)
    if step.arrays[0].size != 1 and (axis, step.arrays[0].size) != (1, shape[1]):
        return None
    blobs = [array.ravel() * ones for array in step.arrays]
    return (blobs[0], blobs[1] if blobs[1:] else 0 * ones) if spec.type == "Scale" else (ones, blobs[0])


def _fold_into(step: Step, gain: np.ndarray, shift: np.ndarray) -> bool:
    spec, rank = step.spec, len(step.tops[0].shape)
    if (
        len(step.tops) != 1
        or len(step.bottoms) != 1
        or any(stock.foreign_fields(spec))
        or stock.is_variant(spec)
    ):
        return False
    weights = step.arrays[0] if step.arrays else np.empty(0)
    if spec.type in _CONVOLUTIONS and spec.convolution_param.axis % rank == 1:
        spec.convolution_param.ClearField("bias_term")
        if spec.type == "Deconvolution":
            group = spec.convolution_param.group
            factors = gain.reshape(group, -1).repeat(len(weights) // group, 0)
        else:
            factors = gain[:, None]
        scaled = weights * factors.reshape(factors.shape + (1,) * (rank - 2))
    elif spec.type == "InnerProduct" and rank == 2:
        spec.inner_product_param.ClearField("bias_term")
        scaled = weights * (gain if spec.inner_product_param.transpose else gain[:, None])
    elif spec.type == "Scale" and weights.shape == gain.shape and _affine(step):
        spec.scale_param.bias_term = True
        scaled = weights * gain
    else:
        return False
    bias = shift + (step.arrays[1].ravel() * gain if step.arrays[1:] else 0)
    step.arrays = [scaled.astype(np.float32), bias.astype(np.float32)]
    for param in spec.param:  # the weights are its own now
        param.ClearField("name")
    return True
