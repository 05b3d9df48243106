"""Random nets of the blocks that the CPU's passes look for, at each precision.

Their results must be near those of plain execution, and must keep every bit whatever the thread count, the
size of bands, and the blobs that are kept. MINICAFFE_TEST_NETS asks for more nets than the usual few.
"""

import itertools
import math
import os

import numpy as np
import pytest
import sketch
from naive import assert_close
from sketch import SCALE, conv, dense, shaped

import minicaffe
from minicaffe import backends
from minicaffe.program import bands
from minicaffe.quantization import quantize_net

ACTIVATIONS = ("ReLU", "ReLU", "ReLU", "PReLU", "ReLU6", "HardSwish", None)
SIXTH = "power_param { scale: 0.16667 }"
WIDTHS = (3, 8, 16, 21, 32, 50, 64, 130, 160, 580)


def random_net(rng):
    names, channels = (f"b{i}" for i in itertools.count()), int(rng.choice([1, 3, 20]))
    lines = [f"in Input > x {shaped((int(rng.integers(1, 5)), channels, *rng.integers(9, 30, 2).tolist()))}"]

    def add(kind, bottoms, settings="", top=None):
        name = next(names)
        lines.append(f"{name} {kind} {bottoms} > {top or name} {settings}")
        return top or name

    def activate(x):
        kind = rng.choice(ACTIVATIONS)
        return add(kind, x, top=x) if kind else x

    def convolve(x, outputs, kernel, stride=1, group=1):
        x = add(
            "Convolution", x, conv(outputs, kernel, f"pad: {kernel // 2} stride: {stride} group: {group}")
        )
        return add("Scale", add("BatchNorm", x, top=x), SCALE, top=x) if rng.random() < 0.3 else x

    x = "x"
    for _ in range(4):
        width, stride, kernel = (
            int(rng.choice(WIDTHS)),
            int(rng.choice([1, 1, 2])),
            int(rng.choice([1, 3, 3, 5])),
        )
        kernel, block = (1 if max(width, channels) > 200 else kernel), rng.integers(8)
        if block == 0:
            x, channels = activate(convolve(x, width, kernel, stride)), width
        elif block == 1:
            y = activate(convolve(activate(convolve(x, width, 1)), width, int(rng.choice([3, 5])), 1, width))
            x = activate(add("Eltwise", f"{x},{convolve(y, channels, 1)}"))
        elif block == 2:
            parts = [activate(convolve(x, width, size)) for size in (1, kernel)]
            x, channels = add("Concat", ",".join([*parts, x])), channels + 2 * width
        elif block == 3:
            y = convolve(activate(convolve(x, 32, 1, stride)), 32, 3, 1, int(rng.choice([1, 8])))
            x, channels = activate(add("Eltwise", f"{y},{convolve(x, 32, 1, stride)}")), 32
        elif block == 4:
            mean = add("Pooling", x, "pooling_param { pool: AVE global_pooling: true }")
            gate = add("Sigmoid", add("InnerProduct", mean, dense(channels)))
            x = activate(add("Scale", f"{x},{gate}", "scale_param { axis: 0 }"))
        elif block == 5:
            width = min(width, 50)
            x, channels = activate(add("Deconvolution", x, conv(width, kernel, f"stride: {stride}"))), width
        elif block == 6:
            x, channels = convolve(x, width, kernel), width
            gate = add("ReLU6", add("Power", x, "power_param { shift: 3 }"))
            x = add("Eltwise", f"{x},{add('Power', gate, SIXTH)}", "eltwise_param { operation: PROD }")
        else:
            method = rng.choice(["MAX", "MAX", "AVE"])
            x = add(
                "Pooling", x, f"pooling_param {{ pool: {method} kernel_size: 3 stride: {stride} pad: 1 }}"
            )
    add("InnerProduct", convolve(x, 7, 1), dense(5), "y")
    return "\n".join(lines)


def make(layers, precision, phase):
    net, rng = sketch.net(layers, phase), np.random.default_rng(0)
    for layer in net.layers:
        for blob in layer.blobs if layer.type == "BatchNorm" else ():
            blob.write(rng.uniform(0.5, 2, blob.shape))
    x = rng.standard_normal(net.blobs["x"].shape, np.float32)
    if precision != "int8":
        return net, x
    floats = [node.name for node in net.graph.nodes if node.type == "Convolution" and rng.random() < 0.25]
    return quantize_net(net, [{"x": x}], math.inf, floats).model.load(), x


def results(net, x, reads=()):
    """Of the pass that is played from a tape."""
    for _ in range(3):
        found = [net.forward(blobs=reads, x=x)["y"]]
    if net.graph.phase == minicaffe.TRAIN:
        net.backward(y=np.ones_like(found[0]))
        learnt = (blob for layer in net.layers if layer.type == "Convolution" for blob in layer.blobs)
        found.append(np.concatenate([blob.copy_diff().ravel() for blob in learnt]))
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("MINICAFFE_TEST_NETS", 4))))
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_random_net(seed, precision, monkeypatch):
    rng = np.random.default_rng(seed)
    layers, phase = (
        random_net(rng),
        minicaffe.TRAIN if seed % 3 == 2 and precision != "int8" else minicaffe.TEST,
    )
    with sketch.plainly():
        wanted = results(*make(layers, precision, phase))
    monkeypatch.setattr("minicaffe.executors.cpu_can_use_bfloat16", lambda: True)
    monkeypatch.setattr(backends.devices.choice, "precision", precision.replace("int8", "float32"))
    first = results(*make(layers, precision, phase))
    assert_close(first[0], wanted[0], 1e-4 if precision == "float32" else 0.1)

    monkeypatch.setattr(backends, "_threads", 5)
    for name, value in ("LARGE", int(rng.choice([3000, 30000]))), ("BAND", 1), ("FEWEST_ROWS", 3):
        monkeypatch.setattr(bands, name, value)
    net, x = make(layers, precision, phase)
    reads = [name for name in net.blobs if rng.random() < 0.1]
    for found, values in zip(results(net, x, reads), first, strict=True):
        np.testing.assert_array_equal(found, values)
