"""Random pycaffe calls on one net three times over: as it runs, with other blobs read, and plainly.

Reading blobs changes what programs keep, and repeating calls changes how they run. Neither may change a bit.
Plain execution does the arithmetic as the layers wrote it, and keeps everything, so it agrees to rounding.
"""

import contextlib
import random

import numpy as np
import pytest
import sketch
from sketch import SCALE, conv, dense, shaped

import minicaffe


class Gain(minicaffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 1.5 * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 1.5 * top[0].diff


def random_layers(draw):
    """Blocks of every kind that is folded, fused, shared or cut, in place or not."""
    lines, x = [f"in Input > x,label {shaped((3, 4, 6, 6), (3,))}"], "x"

    def add(kind, settings="", *others, may_be_in_place=True):
        nonlocal x
        name, bottom = f"{kind.lower()}{len(lines)}", x
        x = x if may_be_in_place and draw.random() < 0.6 else name
        lines.append(f"{name} {kind} {','.join([bottom, *others])} > {x} {settings}")

    def convolve(more=""):
        kernel = draw.choice([1, 3])
        add(
            "Convolution",
            more + conv(16, 3 if more else kernel, f"pad: {1 if more else kernel // 2}"),
            may_be_in_place=False,
        )
        if draw.random() < 0.6:
            add(
                "BatchNorm",
                f"batch_norm_param {{ eps: 0.1 {draw.choice(['', '', 'use_global_stats: true'])} }}",
            )
        if draw.random() < 0.6:
            add("Scale", SCALE)
        add(draw.choice(["ReLU", "ReLU", "TanH", "PReLU", "Sigmoid", "Dropout", "Bias"]))

    convolve()
    for _ in range(draw.randint(1, 3)):
        skip = x
        match draw.choice(["residual", "residual", "tied", "pool", "python", "plain"]):
            case "residual":
                convolve()
                add("Eltwise", "", skip, may_be_in_place=False)
                add("ReLU")
            case "tied":
                for _ in range(2):
                    convolve(f'param {{ name: "w{skip}" }} ')
            case "pool":
                method = draw.choice(["MAX", "AVE"])
                add(
                    "Pooling",
                    f"pooling_param {{ pool: {method} kernel_size: 3 pad: 1 }}",
                    may_be_in_place=False,
                )
            case "python":
                add("Python", f'python_param {{ module: "{__name__}" layer: "Gain" }}')
            case _:
                convolve()
    add("Pooling", "pooling_param { pool: AVE global_pooling: true }", may_be_in_place=False)
    if draw.random() < 0.5:
        add("Flatten", may_be_in_place=False)
    add("InnerProduct", dense(draw.choice([8, 300])), may_be_in_place=False)
    add(draw.choice(["ReLU", "Dropout"]))
    add("InnerProduct", dense(2), may_be_in_place=False)
    return "\n".join([*lines, f"loss SoftmaxWithLoss {x},label > loss"])


class Player:
    """A solver's train net and a TEST net that shares its weights."""

    def __init__(self, layers, settings, is_plain=False):
        self.solver = minicaffe.Solver(
            sketch.parse_solver(f'net: "-" random_seed: 1 lr_policy: "fixed" {settings}'),
            sketch.parse_net("force_backward: true\n" + sketch.text(layers)),
        )
        self.nets = self.solver.net, sketch.net(layers)
        self.nets[1].share_with(self.nets[0])
        self.mode = sketch.plainly if is_plain else contextlib.nullcontext
        self.views = []
        for name, blobs in self.nets[0].params.items():
            if name.startswith("batchnorm"):
                blobs[1].data[...] = blobs[2].data[...] = 1
        for net in self.nets:
            sketch.feed(net)

    def play(self, call, which, seed):
        """Gives what the call showed."""
        net, draw, values = self.nets[which], random.Random(seed), np.random.default_rng(seed)
        names, params = net._layer_names, [blob for own in net.params.values() for blob in own]
        inner = [blob for name, blob in net.blobs.items() if "label" not in name and name != "loss"]
        with self.mode():
            match call:
                case "feed":
                    sketch.feed(net, seed)
                case "forward":
                    return list(net.forward().values())
                case "backward":
                    return list(net.backward().values())
                case "step":
                    self.solver.step(draw.choice([1, 1, 3]))
                case "update":
                    self.solver.apply_update()
                case "clear":
                    net.clear_param_diffs()
                case "part forward":
                    first = draw.randrange(1, len(names))
                    return list(net.forward(start=names[first], end=draw.choice(names[first:])).values())
                case "part backward":
                    first = draw.randrange(1, len(names))
                    return list(
                        net.backward(start=names[first], end=draw.choice(names[: first + 1])).values()
                    )
                case "reshape":
                    batch, size = draw.choice([2, 3]), draw.choice([5, 6])
                    net.blobs["x"].reshape(batch, 4, size, size)
                    net.blobs["label"].reshape(batch)
                    if draw.random() < 0.5:
                        net.reshape()
                    sketch.feed(net, seed)
                    self.views.clear()
                    return [*net.forward().values(), *net.backward().values()]
                case "edit":
                    blob = draw.choice(inner)
                    blob.data[...] += 0.1 * values.normal(size=blob.shape)
                case "edit weights":
                    draw.choice(params).data[...] *= 1.1
                case "hold":
                    self.views.append(
                        getattr(draw.choice(inner + params), draw.choice(["data", "data", "diff"]))
                    )
                case "edit held" if self.views:
                    draw.choice(self.views)[...] *= 0.9
                case "drop" if self.views:
                    self.views.pop(draw.randrange(len(self.views)))
                case "read":
                    blob = draw.choice(inner + params)
                    return [blob.data.copy(), blob.diff.copy()]
                case "read all":
                    return sketch.everything(net)
        return [view.copy() for view in self.views]

    def pry(self, draw):
        """Look at some blobs and parameters, in one way or another."""
        net = draw.choice(self.nets)
        blobs = [*net.blobs.values(), *(blob for own in net.params.values() for blob in own)]
        for blob in draw.sample(blobs, draw.choice([1, 3, len(blobs)])):
            draw.choice(
                [blob.peek, blob.copy_diff, lambda blob=blob: blob.data, lambda blob=blob: blob.diff]
            )()


LOOPS = [
    ["feed", "forward"],
    ["feed", "step"],
    ["forward", "backward"],
    ["feed", "clear", "forward", "backward", "update"],
    ["step", "forward"],
    ["reshape", "step"],
]
RARE = [
    *("edit", "edit weights", "hold", "edit held", "drop", "read", "read all"),
    *("part forward", "part backward", "reshape", "backward", "clear"),
]
SOLVERS = [
    "momentum: 0.9 weight_decay: 0.01",
    'type: "Nesterov" momentum: 0.5 iter_size: 2',
    "clip_gradients: 0.5",
]


def random_calls(draw):
    yield from [("forward", 0, 0), ("forward", 1, 0)]
    for _ in range(4):
        which = draw.choice([0, 0, 1])
        body = [(call, which) for call in draw.choice(LOOPS)]
        for _ in range(draw.choice([0, 1, 2])):
            body.insert(
                draw.randint(0, len(body)), (draw.choice(RARE), draw.choice([which, which, 1 - which]))
            )
        rare = [(draw.choice(RARE), draw.randrange(2)) for _ in range(3)]
        seeds = [draw.randrange(1 << 30) for _ in body]
        for _ in range(draw.choice([2, 7])):
            for (call, which), seed in zip(body, seeds):
                yield call, which, draw.randrange(1 << 30) if call == "feed" else seed
        yield from ((call, which, draw.randrange(1 << 30)) for call, which in rare)
    yield from [("read all", 0, 0), ("read all", 1, 0)]


def check(seed):
    draw = random.Random(seed)
    layers, settings = random_layers(draw), f"base_lr: 0.003 {draw.choice(SOLVERS)}"
    usual, pried, plain = (Player(layers, settings, is_plain) for is_plain in (False, False, True))
    for number, call in enumerate(random_calls(draw)):
        found, other, wanted = (player.play(*call) for player in (usual, pried, plain))
        for index, (one, two, three) in enumerate(zip(found, other, wanted, strict=True)):
            where = f"call {number}, {call}, array {index}, of\n{layers}"
            np.testing.assert_array_equal(one, two, err_msg=where, strict=True)
            assert np.linalg.norm(one - three) <= 1e-3 * np.linalg.norm(three) + 1e-5, where
        if draw.random() < 0.15:
            pried.pry(draw)


@pytest.mark.parametrize("seed", range(40))
def test_random_calls(seed):
    check(seed)
