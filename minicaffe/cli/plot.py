"""Draw loss, accuracy and learning rate from training logs, minicaffe's or Caffe's.

example:
  minicaffe plot runs/lenet runs/cifar caffe.log -o curves.png
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from minicaffe.errors import printable
from minicaffe.training.folder import RECORD, RunFolder
from minicaffe.training.logs import read_curves
from minicaffe.training.plot import save_plot


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="a log, a run, or a folder of runs")
    what = "a .png, .svg or .pdf file (default: %(default)s)"
    parser.add_argument("-o", "--output", "--out", type=Path, default="curves.png", metavar="FILE", help=what)


def run(args: argparse.Namespace) -> None:
    paths = list(dict.fromkeys(run for path in args.logs for run in _runs_meant(path.absolute())))
    logs = [RunFolder(path).file("train.log") if path.is_dir() else path for path in paths]
    save_plot(dict(zip(_labels(paths), map(read_curves, logs))), args.output)
    print(f"Wrote {printable(str(args.output))}")


def _runs_meant(path: Path) -> list[Path]:
    """A folder of runs stands for them all, and a run's metrics for that run."""
    if RunFolder(path.parent).is_run and path == RunFolder(path.parent).file("metrics.csv"):
        return [path.parent]
    if not path.is_dir() or RunFolder(path).file("train.log").exists():
        return [path]
    return sorted(record.parent for record in path.glob(f"*/{RECORD}")) or [path]


def _labels(paths: list[Path]) -> list[str]:
    """What tells the paths apart."""
    if len(paths) > 1 and len({path.name for path in paths}) == 1:
        paths = [path.parent for path in paths]
    if len({path.drive for path in paths}) > 1:
        return [str(path) for path in paths]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]
