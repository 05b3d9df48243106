"""What training in bfloat16 costs in accuracy: `python benchmarks/bfloat16_accuracy.py DATA RUNS`.

DATA is a folder with Fashion-MNIST's four IDX files. Each net is trained into RUNS with three seeds at each
precision, and scored on all the test images. Then a bfloat16 run is resumed from its middle.
"""

from __future__ import annotations

import argparse
import re
import shutil
from pathlib import Path

import numpy as np
from int8_accuracy import command

EPOCHS = {"lenet": 4, "resnet": 2}
SEEDS = (1, 2, 3)


def accuracy(name: str, precision: str, seed: int, data: Path, runs: Path) -> float:
    run = runs / f"{name}_{precision}_{seed}"
    if not run.exists():
        settings = "--set", "test_interval: 100000", "--set", "snapshot: 1000"
        flags = "--epochs", EPOCHS[name], "--seed", seed, "--precision", precision, *settings
        command("train", name, "--data", data, "--out", run, *flags)
    return float(re.findall(r"accuracy = ([\d.]+)", (run / "train.log").read_text())[-1])


def resumes_exactly(run: Path) -> bool:
    again = Path(shutil.copytree(run, run.with_name(f"{run.name}_again"), dirs_exist_ok=True))
    last = max(again.rglob("*_iter_*.caffemodel"), key=lambda path: int(path.stem.rpartition("_")[2]))
    wanted = last.read_bytes()
    for path in last, last.with_suffix(".solverstate"):
        path.unlink()
    command("train", "--resume", again)
    return last.read_bytes() == wanted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    args = parser.parse_args()
    print("| Net | Epochs | float32 | bfloat16 | Change in the mean, points | Resumes bit for bit |")
    print(f"{'|---' * 6}|")
    for name, epochs in EPOCHS.items():
        exact, rounded = (
            [100 * accuracy(name, precision, seed, args.data, args.runs) for seed in SEEDS]
            for precision in ("float32", "bfloat16")
        )
        cells = [", ".join(f"{score:.2f}" for score in scores) for scores in (exact, rounded)]
        cells.append(f"{np.mean(rounded) - np.mean(exact):+.2f}")
        cells.append("yes" if resumes_exactly(args.runs / f"{name}_bfloat16_1") else "no")
        print(f"| `{name}` | {epochs} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
