"""The solver for a net that comes without one."""

from __future__ import annotations

import math

from minicaffe.proto.caffe_pb2 import SolverParameter

EPOCHS = 10
UNCOUNTED = 1000  # iterations, where the number of items is not known
FEWEST = 200
FIRST_TRY = 2e12  # FLOPs to spend on the bundled sample
TESTS = 10  # in a run, unless they would cost more than a twentieth of the training

_BY_TYPE: dict[str, dict[str, float]] = {
    "SGD": {"base_lr": 0.02, "momentum": 0.9},
    "Nesterov": {"base_lr": 0.02, "momentum": 0.9},
    "AdaGrad": {"base_lr": 0.01},
    "RMSProp": {"base_lr": 0.001},
    "AdaDelta": {"base_lr": 1.0, "momentum": 0.95, "delta": 1e-6},
    "Adam": {"base_lr": 0.001, "momentum": 0.9},
    "AdamW": {"base_lr": 0.001, "momentum": 0.9, "weight_decay": 0.01},
}
WARM_UP = 0.2  # the share of a fine-tuning run
GENTLE = 0.1  # of the rate, for weights that have no BatchNorm to absorb a large step


def iterations(items: int | None, batch_size: int, sample_step_flops: int = 0) -> int:
    """Ten epochs. The sample is for a first try, so there a large net gets fewer."""
    count = EPOCHS * items / batch_size if items else UNCOUNTED
    if sample_step_flops:
        count = min(count, FIRST_TRY / sample_step_flops)
    return max(FEWEST, round(count / 50) * 50)


def fill_fine_tuning(solver: SolverParameter, epoch: float, is_normalised: bool) -> None:
    """Before `fill_training`, for a net that starts from weights. An `epoch` is so many iterations."""
    _fill(
        solver,
        {"type": "AdamW", "lr_policy": "cosine", "max_iter": max(math.ceil(EPOCHS * epoch), FEWEST // 2)},
    )
    rate = 0.005 if solver.type in ("SGD", "Nesterov") else _BY_TYPE.get(solver.type, {}).get("base_lr", 0)
    _fill(
        solver,
        {"base_lr": rate * (1 if is_normalised else GENTLE), "warmup_iter": round(WARM_UP * solver.max_iter)},
    )


def fill_training(solver: SolverParameter, batch_size: int) -> None:
    """Set the fields that `solver` lacks, to suit those that it has. It must have `max_iter`."""
    values: dict[str, object] = {"lr_policy": "poly", "weight_decay": 0.0005, "random_seed": 1}
    values |= _BY_TYPE.get(solver.type, {})
    if solver.type in ("SGD", "Nesterov"):  # a smaller batch gives a noisier gradient
        values["base_lr"] = _BY_TYPE["SGD"]["base_lr"] * min(1, batch_size * solver.iter_size / 64)
    if solver.lr_policy in ("", "poly"):
        values["power"] = 0.5
    elif solver.lr_policy in ("step", "multistep"):
        values |= {"gamma": 0.1, "stepsize": max(1, math.ceil(solver.max_iter / 3))}
    values["display"] = _round_down(solver.max_iter / 20)
    values["average_loss"] = min(_round_down(solver.max_iter / 20), 100)
    _fill(solver, values)


def fill_choosing(solver: SolverParameter, epoch: int, score: str) -> None:
    """Test after each epoch, so that there is a best test to keep."""
    _fill(
        solver,
        {"test_interval": epoch, "test_initialization": False} | ({"keep_best": score} if score else {}),
    )


def fill_testing(solver: SolverParameter, items: int | None, batch_size: int, train_batch_size: int) -> None:
    """Test on all the items, at even intervals, the last of which ends with the run."""
    if not solver.test_iter:
        solver.test_iter.append(math.ceil(items / batch_size) if items else UNCOUNTED // 10)
    cost = solver.test_iter[-1] * batch_size / train_batch_size / 3  # in training steps
    counts = (n for n in range(TESTS, 1, -1) if solver.max_iter % n == 0 and n * cost <= solver.max_iter / 20)
    if not solver.HasField("test_interval"):
        _fill(
            solver,
            {"test_interval": max(1, solver.max_iter // next(counts, 1)), "test_initialization": False},
        )


def _fill(solver: SolverParameter, values: dict[str, object]) -> None:
    written = {field.name for field, _ in solver.ListFields()}
    for name in values.keys() - written:
        setattr(solver, name, values[name])


def _round_down(number: float) -> int:
    """To 1, 2 or 5 times a power of ten."""
    power = 10 ** int(math.log10(max(number, 1)))
    return power * max(digit for digit in (1, 2, 5) if digit * power <= max(number, 1))
