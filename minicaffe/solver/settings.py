"""What a solver file says: whether it makes sense, which nets it names, and the rate at each iteration."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from minicaffe.backends import rules
from minicaffe.errors import CaffeError, FieldPath, MissingData, did_you_mean, quoted
from minicaffe.formats import hints
from minicaffe.formats.document import Document
from minicaffe.formats.paths import resolve
from minicaffe.formats.prototxt import read_net
from minicaffe.layers.forks.detection_evaluate import AP_VERSIONS
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, NetState, SolverParameter

RULES = {
    "SGD": rules.SGD,
    "Nesterov": rules.NESTEROV,
    "AdaGrad": rules.ADAGRAD,
    "RMSProp": rules.RMSPROP,
    "AdaDelta": rules.ADADELTA,
    "Adam": rules.ADAM,
    "AdamW": rules.ADAMW,
}
POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid", "cosine")
TRAIN_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")


def _not_among(document: Document, field: str, options: tuple[str, ...]) -> Iterator[CaffeError]:
    value = getattr(document.message, field)
    if value not in options:
        message = f"unknown {field} {quoted(value)}" if value else f"{field} is missing"
        yield document.error(
            message, field, help=did_you_mean(value, options) or f"use one of {', '.join(options)}"
        )


def problems(document: Document) -> Iterator[CaffeError]:
    """All that is wrong in a solver, apart from its nets and its `policy_problems`."""
    s: SolverParameter = document.message
    yield from _not_among(document, "type", tuple(RULES))
    yield from _not_among(document, "regularization_type", ("L2", "L1"))
    yield from _not_among(document, "eval_type", ("classification", "detection"))
    yield from _not_among(document, "ap_version", AP_VERSIONS)
    named = [field for field in TRAIN_NET_FIELDS if s.HasField(field)]
    if len(named) != 1:
        given = " and ".join(named) or "none"
        message = f"give exactly one of {', '.join(TRAIN_NET_FIELDS)}; this solver has {given}"
        yield document.error(message, *named[1:2])
    least = {"iter_size": 1, "average_loss": 1, "max_iter": 0, "display": 0, "snapshot": 0, "base_lr": 0}
    least |= {"warmup_iter": 0, "min_lr": 0, "patience": 0}
    for field, bound in least.items():
        if not getattr(s, field) >= bound:
            yield document.error(f"{field} must be at least {bound}, got {getattr(s, field):g}", field)
    if s.momentum and s.type in ("AdaGrad", "RMSProp"):
        yield document.error(f"{s.type} cannot use momentum", "momentum", help="remove momentum")
    moments = ["momentum", "momentum2"]
    for field in {"RMSProp": ["rms_decay"], "Adam": moments, "AdamW": moments}.get(s.type, []):
        if not 0 <= getattr(s, field) < 1:
            yield document.error(f"{field} must be in [0, 1), got {getattr(s, field):g}", field)
    listed, tests = len(s.test_net) + len(s.test_net_param), len(s.test_iter)
    if tests < listed or (tests > listed and not {"net", "net_param"} & set(named)):
        message = f"test_iter is given {tests} times, for {listed} test nets"
        yield document.error(message, "test_iter", help="give one test_iter for each test net")
    if len(s.test_state) not in (0, tests):
        yield document.error(
            f"test_state is given {len(s.test_state)} times, for {tests} test nets", "test_state"
        )
    if tests and s.test_interval < 1:
        yield document.error("test_iter needs a test_interval of at least 1", "test_interval")
    if min(s.test_iter, default=0) < 0:
        yield document.error("test_iter cannot be negative", "test_iter")


def policy_problems(document: Document) -> Iterator[CaffeError]:
    """These matter only at the first update: scripts load solvers without a policy, for their nets."""
    s: SolverParameter = document.message
    yield from _not_among(document, "lr_policy", POLICIES)
    if s.lr_policy in ("step", "sigmoid") and s.stepsize < 1:
        yield document.error(f"the {s.lr_policy} policy needs a stepsize of at least 1", "stepsize")
    if s.lr_policy in ("poly", "cosine") and s.max_iter < 1:
        yield document.error(f"the {s.lr_policy} policy needs a max_iter of at least 1", "max_iter")
    if s.lr_policy in ("step", "exp", "inv", "multistep") and s.gamma < 0:
        yield document.error(f"gamma cannot be negative, got {s.gamma:g}", "gamma")


def warnings(document: Document) -> Iterator[CaffeError]:
    s: SolverParameter = document.message
    if s.lr_policy in ("step", "exp", "multistep") and not s.gamma:
        yield document.error(
            "gamma is 0, so learning will stop when the rate first falls", "lr_policy", help="set gamma"
        )
    for name in "plateau_winsize", "stagelr", "stageiter":
        if any(field.name == name for field, _ in s.ListFields()):
            yield document.error(f"{name} is from a fork, and has no effect", name)
    yield from hints.notes(document)
    if not s.base_lr:
        yield document.error("base_lr is 0, so nothing will be learned", "base_lr")


def rate_step(s: SolverParameter, iteration: int, current: int) -> int:
    """How often the rate has stepped down at `iteration`, given the count at the iteration before."""
    if s.lr_policy == "step":
        return iteration // s.stepsize
    return current + (
        s.lr_policy == "multistep" and current < len(s.stepvalue) and iteration >= s.stepvalue[current]
    )


def next_step_down(s: SolverParameter, iteration: int, current: int) -> float:
    """The first iteration from that one on at which `rate_step` is not `current`."""
    match s.lr_policy:
        case "step":
            return (current + 1) * s.stepsize if iteration // s.stepsize == current else iteration
        case "multistep" if current < len(s.stepvalue):
            return max(s.stepvalue[current], iteration)
    return math.inf


def is_stepwise(s: SolverParameter, iteration: int) -> bool:
    """Whether from there on the rate changes only when it steps down."""
    return s.lr_policy in ("fixed", "step", "multistep") and iteration >= s.warmup_iter


def rate(s: SolverParameter, iteration: int, step: int) -> float:
    warmed = (iteration + 1) / s.warmup_iter if iteration < s.warmup_iter else 1
    return _policy_rate(s, iteration, step) * warmed


def _policy_rate(s: SolverParameter, iteration: int, step: int) -> float:
    match s.lr_policy:
        case "cosine":  # it begins to fall when the warm-up ends
            done = min(max(iteration - s.warmup_iter, 0) / max(s.max_iter - s.warmup_iter, 1), 1)
            return s.min_lr + (s.base_lr - s.min_lr) * (1 + math.cos(math.pi * done)) / 2
        case "step" | "multistep":
            return s.base_lr * math.pow(s.gamma, step)
        case "exp":
            return s.base_lr * math.pow(s.gamma, iteration)
        case "inv":
            return s.base_lr * math.pow(1 + s.gamma * iteration, -s.power)
        case "poly":
            return s.base_lr * math.pow(max(1 - iteration / s.max_iter, 0), s.power)
        case "sigmoid":
            return s.base_lr * (1 + math.tanh(s.gamma * (iteration - s.stepsize) / 2)) / 2
    return s.base_lr


class NetChoice(NamedTuple):
    """The first arguments of `Net` or `Graph`."""

    document: Document
    phase: int
    level: int
    stages: list[str]


def named_net(document: Document, path: FieldPath) -> Document:
    child = document.child(*path)
    if not isinstance(child.message, str):
        return child
    try:
        return read_net(resolve(child.message, document.folder))
    except MissingData as error:
        error.position = error.position or document.locate(*path)
        raise


def _choice(net: Document, phase: int, extra: NetState) -> NetChoice:
    state = NetState(phase=phase)  # type: ignore[arg-type]
    state.MergeFrom(net.message.state)
    state.MergeFrom(extra)
    return NetChoice(net, state.phase, state.level, list(extra.stage))


def nets(
    document: Document,
    stand_in: Document | None = None,
    read: Callable[[Document, FieldPath], Document] = named_net,
) -> list[NetChoice]:
    """The train net, and then the test nets."""
    s: SolverParameter = document.message
    train = stand_in or read(document, (next(f for f in TRAIN_NET_FIELDS if s.HasField(f)),))
    tests = [
        read(document, (f, i)) for f in ("test_net_param", "test_net") for i in range(len(getattr(s, f)))
    ]
    tests += [train] * (len(s.test_iter) - len(tests))
    states = s.test_state or [NetState()] * len(tests)
    return [
        _choice(train, TRAIN, s.train_state),
        *(_choice(n, TEST, state) for n, state in zip(tests, states)),
    ]
