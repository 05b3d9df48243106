"""What common ways of calling a net cost, each beside the plain call that does the same arithmetic.

python benchmarks/habits.py
"""

import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
from overheads import MODELS, SOLVER, medians

import minicaffe
from minicaffe.formats.prototxt import parse_net, parse_solver
from minicaffe.layers.base import Layer
from minicaffe.prediction import Predictor

RANDOM = np.random.default_rng(0)


@minicaffe.register("Softsign")
class Softsign(Layer):
    """The manual's example."""

    def forward(self, run, x):
        gain = 1 / (1 + run.xp.abs(x))
        return x * gain, gain

    def backward(self, run, gain, dy):
        return dy * gain * gain


def small(in_place=True, activation="ReLU", batch=1, loss=False):
    """Eight blocks of convolution, BatchNorm, Scale and an activation, on 32 x 28 x 28."""
    filled = 'num_output: 32 kernel_size: 3 pad: 1 weight_filler { type: "xavier" }'
    block = (
        ("Convolution", f"convolution_param {{ {filled} }}"),
        ("BatchNorm", ""),
        ("Scale", ""),
        (activation, ""),
    )
    lines, top = [f'input: "data" input_shape {{ dim: [{batch}, 32, 28, 28] }}'], "data"
    for number, (kind, settings) in enumerate(block * 8):
        bottom, top = top, top if in_place and number % 4 else f"x{number}"
        lines.append(
            f'layer {{ name: "l{number}" type: "{kind}" bottom: "{bottom}" top: "{top}" {settings} }}'
        )
    pooling = "pooling_param { pool: AVE global_pooling: true }" + " loss_weight: 0.01" * loss
    return "\n".join(
        [*lines, f'layer {{ name: "pool" type: "Pooling" bottom: "{top}" top: "pool" {pooling} }}']
    )


def deployed(**options):
    net = minicaffe.Net(parse_net(small(**options)), minicaffe.TEST)
    for name, blobs in net.params.items():
        if net.layer_dict[name].type == "BatchNorm":
            blobs[1].data[...] = blobs[2].data[...] = 1
    return net


def images(batch=1, size=28):
    return RANDOM.standard_normal((batch, 32, size, size), np.float32)


def forward(x=None, end=None, reshapes=False, **options):
    x = images() if x is None else x
    net = deployed(batch=len(x), **options)
    net.blobs["data"].reshape(*x.shape)
    if not reshapes:
        return lambda: net.forward(data=x, end=end)
    return lambda: (net.blobs["data"].reshape(*x.shape), net.reshape(), net.forward(data=x))


def in_turn(*xs):
    net = deployed()

    def call():
        for x in xs:
            net.blobs["data"].reshape(*x.shape)
            net.reshape()
            net.forward(data=x)

    return call


def step(text):
    solver = minicaffe.Solver(parse_solver(SOLVER), parse_net(text))
    for name in solver.net.inputs:
        blob = solver.net.blobs[name]
        blob.data[...] = (
            RANDOM.integers(10, size=blob.shape) if name == "label" else RANDOM.normal(size=blob.shape)
        )
    return lambda: solver.step(1)


def model_step(name, activation):
    text = (MODELS / name / "net.prototxt").read_text().replace('"ReLU"', f'"{activation}"')
    message = parse_net(text).message
    layers = [layer for layer in message.layer if layer.bottom and layer.type != "Accuracy"]
    inputs = 'input: "data" input_shape { dim: [64, 1, 28, 28] } input: "label" input_shape { dim: 64 }'
    return step("\n".join([inputs, *(f"layer {{ {layer} }}" for layer in layers)]))


def predictor(batch):
    Path("small.prototxt").write_text(small())
    deployed().save("small.caffemodel")
    predict, x = Predictor("small.prototxt", "small.caffemodel"), images(batch)
    return lambda: predict(x)


def cases():
    """Each case's name, its call, and the plain call."""
    yield "a `reshape()` that changes nothing", forward(reshapes=True), forward()
    a, b = images(), images(size=24)
    plain_a, plain_b = forward(a), forward(b)
    yield "two shapes in turn", in_turn(a, b), lambda: (plain_a(), plain_b())
    yield "`end=`, at the last block", forward(end="l31"), forward()
    yield "layers out of place", forward(in_place=False), forward()
    training = {"batch": 8, "loss": True}
    yield "the same, in a training step", step(small(False, **training)), step(small(**training))
    yield "the manual's Softsign, against TanH", forward(activation="Softsign"), forward(activation="TanH")
    for name in ("lenet", "resnet"):
        yield f"the same, in a step of `{name}`", model_step(name, "Softsign"), model_step(name, "TanH")
    for batch in (1, 2, 7, 64):
        yield f"`Predictor` at batch {batch}", predictor(batch), forward(images(batch))


def main():
    minicaffe.init_log(2)
    print("| Habit | ms | The plain call | Ratio |\n|---|---|---|---|")
    for name, habit, plain in cases():
        for call in itertools.islice(itertools.cycle([habit, plain]), 8):
            call()
        calls = max(1, int(0.02 / medians(plain, rounds=1)[0]))
        ours, theirs = medians(habit, plain, rounds=25, calls=calls)
        print(f"| {name} | {1e3 * ours:.3g} | {1e3 * theirs:.3g} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
