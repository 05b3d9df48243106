"""Nets written in a line a layer: `name Type bottoms > tops settings`, with commas between blobs."""

import numpy as np

import minicaffe
from minicaffe.formats.prototxt import parse_net, parse_solver

FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.1 }'


def text(sketch):
    lines = []
    for line in sketch.strip().splitlines():
        left, right = line.split(">", 1)
        (name, kind, *bottoms), (tops, *settings) = left.split(), right.split(None, 1)
        wiring = [f'bottom: "{b}"' for b in "".join(bottoms).split(",") if b]
        wiring += [f'top: "{top}"' for top in tops.split(",")]
        lines.append(f'layer {{ name: "{name}" type: "{kind}" {" ".join(wiring + settings)} }}')
    return "\n".join(lines)


def shaped(*shapes):
    return "input_param { " + " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes) + " }"


def conv(outputs, kernel, more=""):
    return f"convolution_param {{ num_output: {outputs} kernel_size: {kernel} {more} {FILLERS} }}"


def dense(outputs):
    return f"inner_product_param {{ num_output: {outputs} {FILLERS} }}"


def net(sketch, phase=minicaffe.TEST, **options):
    return minicaffe.Net(parse_net(text(sketch), "net.prototxt"), phase, **{"seed": 1} | options)


def solver(sketch, settings='base_lr: 0.01 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.01'):
    return minicaffe.Solver(parse_solver(f'net: "-" random_seed: 1 {settings}'), parse_net(text(sketch)))


def feed(net, seed=0):
    """Random inputs, with labels 0 and 1."""
    rng = np.random.default_rng(seed)
    for name in net.inputs:
        shape = net.blobs[name].shape
        net.blobs[name].data[...] = rng.integers(2, size=shape) if name == "label" else rng.normal(size=shape)
