"""Nets written in a line a layer: `name Type bottoms > tops settings`, with commas between blobs."""

import collections
import contextlib

import numpy as np
import pytest

import minicaffe
from minicaffe.backends.cpu.runtime import threads
from minicaffe.engine import plan
from minicaffe.executors.cpu import CpuExecutable
from minicaffe.formats.prototxt import parse_net, parse_solver
from minicaffe.program import interpreter, lower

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


def everything(net):
    """Copies of every blob's and parameter's data and diff, taken without making a view."""
    blobs = [*net.blobs.values(), *(blob for own in net.params.values() for blob in own)]
    return [array for blob in blobs for array in (blob.copy_data(), blob.copy_diff())]


@contextlib.contextmanager
def counting_work():
    """Gives a count of what programs do on the CPU meanwhile: traces, plans, runs op by op, and plays."""
    counts = collections.Counter()

    def counted(name, function):
        return lambda *args, **options: (counts.update([name]), function(*args, **options))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name, owner, method in [
            ("traces", lower.Lowering, "__init__"),
            ("plans", plan.Plan, "__init__"),
            ("runs", interpreter.Interpreter, "run"),
            ("plays", threads, "play"),
        ]:
            patch.setattr(owner, method, counted(name, getattr(owner, method)))
        yield counts


def only_plays(call):
    """Whether `call` does all its work by playing tapes."""
    with counting_work() as counts:
        call()
    return set(counts) == {"plays"}


def forbid_tapes(monkeypatch):
    monkeypatch.setattr(CpuExecutable, "_planned_arena", lambda _: None)


@contextlib.contextmanager
def plainly():
    minicaffe.set_plain_execution(True)
    try:
        yield
    finally:
        minicaffe.set_plain_execution(False)


SCALE = 'scale_param { bias_term: true filler { type: "gaussian" } bias_filler { type: "gaussian" } }'
# Every kind of fused chain, and most of the kernels.
MIXED = f"""
    in Input > x,label {shaped((3, 4, 14, 14), (3,))}
    c1 Convolution x > c1 {conv(32, 3, "pad: 1")}
    n1 BatchNorm c1 > c1
    s1 Scale c1 > c1 {SCALE}
    r1 ReLU c1 > c1
    c2 Convolution c1 > c2 {conv(32, 3, "pad: 1 group: 32")}
    n2 BatchNorm c2 > n2
    s2 Scale n2 > n2 {SCALE}
    r2 ReLU n2 > n2 relu_param {{ negative_slope: 0.1 }}
    c3 Convolution n2 > c3 {conv(32, 5, "pad: 2")}
    t3 TanH c3 > c3
    p3 PReLU c3 > c3
    sum Eltwise c1,c3 > sum
    r3 ReLU sum > sum
    s4 Scale sum > s4 {SCALE}
    r4 ReLU s4 > s4
    lrn LRN s4 > lrn
    up Deconvolution lrn > up {conv(8, 1, "stride: 2")}
    max Pooling up > max pooling_param {{ kernel_size: 3 stride: 2 pad: 1 }}
    ave Pooling up > ave pooling_param {{ pool: AVE kernel_size: 3 stride: 2 pad: 1 }}
    both Concat max,ave > both
    flat Flatten both > flat
    fc6 InnerProduct flat > fc6 {dense(40)}
    r6 ReLU fc6 > fc6
    d6 Dropout fc6 > fc6
    fc7 InnerProduct fc6 > fc7 {dense(2)}
    loss SoftmaxWithLoss fc7,label > loss"""
