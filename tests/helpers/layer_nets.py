"""Nets of one layer, for tests."""

import numpy as np

import minicaffe
from minicaffe.formats.prototxt import parse_net


def one_layer_text(kind, settings, shapes, tops=1, first="x0"):
    """The layer "layer", from the inputs x0, x1... to the tops y0, y1...

    Another `first` bottom is made as a copy of x0, so with "y0" the layer works in place.
    """
    lines, bottoms = ["force_backward: true"], [f"x{index}" for index in range(len(shapes))]
    kind, _, fork = kind.partition(" of ")
    lines += [f'fork: "{fork}"'] * bool(fork)
    for name, shape in zip(bottoms, shapes):
        declared = f"input_param {{ shape {{ dim: {list(shape)} }} }}"
        lines.append(f'layer {{ name: "{name}" type: "Input" top: "{name}" {declared} }}')
    if first != "x0":
        lines.append(f'layer {{ name: "copy" type: "Power" bottom: "x0" top: "{first}" }}')
        bottoms[0] = first
    wiring = [f'bottom: "{name}"' for name in bottoms] + [f'top: "y{index}"' for index in range(tops)]
    return "\n".join([*lines, f'layer {{ name: "layer" type: "{kind}" {" ".join(wiring)} {settings} }}'])


def run_layer(
    kind, settings, *bottoms, blobs=(), phase=minicaffe.TRAIN, dtype="float32", weights=None, **wiring
):
    """The net after one forward pass."""
    text = one_layer_text(kind, settings, list(map(np.shape, bottoms)), **wiring)
    minicaffe.set_random_seed(1701)
    net = minicaffe.Net(parse_net(text), phase, dtype=dtype, weights=weights)
    for index, values in enumerate(bottoms):
        net.blobs[f"x{index}"].data[...] = values
    for index, values in enumerate(blobs):
        net.params["layer"][index].data[...] = values
    net.forward()
    return net


def top_of(kind, settings, *bottoms, **options):
    return run_layer(kind, settings, *bottoms, **options).blobs["y0"].data
