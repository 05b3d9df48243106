"""Curves out of a training log, minicaffe's or Caffe's."""

from __future__ import annotations

import re
from pathlib import Path

from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.paths import read_text

# (phase, name) -> iteration -> value. The phases are "train", "test", and "test 1" and up for further nets.
Curves = dict[tuple[str, str], dict[int, float]]

RATE = ("train", "learning rate")

_NUMBER = r"([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_ITERATION = re.compile(r"(?:^|\] )Iteration (\d+)")
_TEST_NET = re.compile(r"Testing net \(#(\d+)\)")
_OUTPUT = re.compile(rf"(Train|Test) net output #\d+: (.+?) = {_NUMBER}")
_SOLVER_VALUES = {
    ("train", "loss"): re.compile(rf", loss = {_NUMBER}"),
    RATE: re.compile(rf", lr = {_NUMBER}"),
}


def phase_of_test(index: int) -> str:
    return f"test {index}" if index else "test"


def read_curves(path: Path) -> Curves:
    """The training loss is the solver's smoothed total. An output with several values gives their mean."""
    values: dict[tuple[str, str], dict[int, list[float]]] = {}
    iteration, testing = 0, "test"
    for line in read_text(path).splitlines():
        if match := _OUTPUT.search(line):
            key = ("train" if match[1] == "Train" else testing, match[2])
            if key not in _SOLVER_VALUES:
                values.setdefault(key, {}).setdefault(iteration, []).append(float(match[3]))
        elif match := _ITERATION.search(line):
            iteration = int(match[1])
            if match := _TEST_NET.search(line):
                testing = phase_of_test(int(match[1]))
            for key, pattern in _SOLVER_VALUES.items():
                if match := pattern.search(line):
                    values.setdefault(key, {})[iteration] = [float(match[1])]
        elif match := re.search(r"Resuming from .*_iter_(\d+)\.solverstate", line):
            # What a killed run logged after its last snapshot is about to be done again.
            kept = int(match[1])
            values = {key: {i: v for i, v in points.items() if i <= kept} for key, points in values.items()}
    curves = {key: {i: sum(v) / len(v) for i, v in sorted(points.items())} for key, points in values.items()}
    if not any(curves.values()):
        cure = "Caffe logs to stderr, so keep it with 2> train.log; the solver's display must be above 0"
        raise CaffeError(f"{quoted(path)} has no training or test results in it", help=cure)
    return {key: points for key, points in curves.items() if points}
