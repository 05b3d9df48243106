"""Kill training at random moments, and check that each run resumes to the weights of an unbroken one.

python tests/helpers/killing.py --kills 100
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from runs import TINY, run, weights

TRAIN = "minicaffe train tiny.prototxt --iterations 120 --set 'snapshot: 7' --out"
LAST = "tiny_iter_120.caffemodel"


def kill_and_resume(folder, delay):
    """Gives the stage at which the kill came."""
    child = os.fork()  # a new interpreter would spend nearly all of its life importing
    if child == 0:
        try:
            run(f"{TRAIN} {folder}")
        finally:
            os._exit(0)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    if not (folder / "minicaffe.json").exists():
        assert not list(folder.glob("*.solverstate"))
        run(f"{TRAIN} {folder}")
        return "before the run began"
    stage = "while writing" if list(folder.glob(".*.part")) else "between writes"
    stage = "after the last snapshot" if (folder / LAST).with_suffix(".solverstate").exists() else stage
    saved = list(folder.glob("*.solverstate"))
    log = run(f"minicaffe train --resume {folder}")
    assert ("Resuming from" in log) == bool(saved)
    return stage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=4)
    kills, chance, stages = parser.parse_args().kills, random.Random(8), collections.Counter()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("tiny.prototxt").write_text(TINY)
        for _ in range(2):  # the first loads the kernels
            began = time.monotonic()
            run(f"{TRAIN} unbroken")
        seconds, expected = time.monotonic() - began, weights(f"unbroken/{LAST}")
        for number in range(kills):
            folder = Path(f"killed{number}")
            stages[kill_and_resume(folder, chance.uniform(0, seconds))] += 1
            assert weights(folder / LAST) == expected, f"kill {number} resumed to other weights"
    print(f"{kills} kills resumed exactly: {dict(stages)}")


if __name__ == "__main__":
    main()
