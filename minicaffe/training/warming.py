"""Compiling the kernels that nets will need, before they are first used.

Which kernels a net needs depends on its inputs' shapes. So passes on many shapes are rehearsed, which costs
no arithmetic. Real passes then find any kernels that a rehearsal cannot reach.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from minicaffe.backends.cpu.runtime import compiler, threads
from minicaffe.backends.cpu.runtime.rehearsal import rehearse
from minicaffe.backends.ops import Shape
from minicaffe.data import images
from minicaffe.data.transform import Transform
from minicaffe.formats import prototxt
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, NetState, TransformationParameter
from minicaffe.solver import Solver
from minicaffe.training.completion import complete
from minicaffe.training.measuring import net_to_time
from minicaffe.training.models import NET, file_meant
from minicaffe.training.options import Options

USUAL = ("lenet", "cifar", "resnet", "nin", "alexnet", "mobilenet_v2", "mobilenet_v3_small", "resnet18")
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
SIDES = (12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 192, 256, 384, 512)
MOST_VALUES = 1 << 22  # of an input that is tried
PASSES = 3  # the last plays a tape


def warm_up_common() -> None:
    """What any net may need: the thread pool, and resizing and cropping images."""
    threads.load_kernels()
    pixels = images.resize(np.zeros((3, 4, 4), np.uint8), 3, 3)
    Transform(TransformationParameter(crop_size=2), False, Path())([pixels])


def warm_up_inference(file: Path, state: NetState) -> None:
    state = NetState(phase=TEST, level=state.level, stage=state.stage)
    net = _with_weights(net_to_time(file, None, state))

    def forward(shapes: dict[str, Shape]) -> None:
        for name, shape in shapes.items():
            net.blobs[name].reshape(*shape)
        net.reshape()
        net.forward()

    declared = {name: tuple(net.blobs[name].shape) for name in net.inputs}
    _compile_rehearsed([functools.partial(forward, shapes) for shapes in _other_shapes(declared)])
    net = _with_weights(net_to_time(file, None, state))  # a rehearsal leaves its net with packed rubbish
    for _ in range(PASSES):
        net.forward()


def warm_up_training(file: Path, state: NetState, solver_types: Sequence[str]) -> None:
    document = prototxt.read_net(file_meant(file, (NET,)))
    state = NetState(phase=TRAIN, level=state.level, stage=state.stage)

    def solver(batch_size: int | None, kind: str) -> Solver:
        settings = prototxt.parse_solver('net: "-" base_lr: 1e-9 lr_policy: "fixed" weight_decay: 1e-9')
        settings.message.type = kind
        settings.message.train_state.CopyFrom(state)
        made = Solver(settings, complete(document, Options(batch_size=batch_size), [state]).net)
        _with_weights(made.net)
        return made

    def step(batch_size: int | None) -> None:
        solver(batch_size, solver_types[0]).step(1)

    _compile_rehearsed([functools.partial(step, size) for size in (2, None, 16, 64)])
    for kind in solver_types:
        solver(2, kind).step(PASSES)


def _with_weights(net: Net) -> Net:
    """Equal weights, as a net without fillers has them, would keep it from Winograd's kernels."""
    random = np.random.default_rng(0)
    for blob in itertools.chain.from_iterable(net.params.values()):
        if len(blob.shape) > 2:
            blob.data[...] = (random.random(blob.data.shape, np.float32) - 0.5) / math.sqrt(blob.count or 1)
    return net


def _other_shapes(declared: dict[str, Shape]) -> Iterator[dict[str, Shape]]:
    yield declared
    for batch, side in [*((n, 0) for n in BATCHES), *((1, n) for n in SIDES)]:
        shapes = {
            name: (batch, shape[1], side, side)
            if side and len(shape) == 4
            else (batch, *shape[1:])[: len(shape)]
            for name, shape in declared.items()
        }
        if shapes and all(math.prod(shape) <= MOST_VALUES for shape in shapes.values()):
            yield shapes


def _compile_rehearsed(runs: Sequence[Callable[[], object]]) -> None:
    compiler.load_all([variant for run in runs for variant in rehearse(run)])
