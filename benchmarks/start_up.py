"""From the start of a process to a face detector's first frame, beside OpenCV 4.

python benchmarks/start_up.py [ROUNDS]

The detector is that of frames.py: MTCNN's three nets, on a pyramid of 640 x 480 and then on candidates.
"Cold" has no kernel on disk. Python's own bytecode is there in both cases, as pip leaves it.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from frames import write_nets
from worker import untuned_environment

FIRST_FRAME = """
import importlib, sys
import numpy as np
dnn = importlib.import_module(sys.argv[1]).dnn
nets = [dnn.readNetFromCaffe(f"{name}.prototxt", f"{name}.caffemodel") for name in "pro"]
pyramid = [(1, 3, int(288 * 0.709**n) + 1, int(384 * 0.709**n) + 1) for n in range(10)]
for net, shapes in zip(nets, (pyramid, [(150, 3, 24, 24)], [(20, 3, 48, 48)])):
    for shape in shapes:
        net.setInput(np.ones(shape, np.float32))
        net.forward(net.getUnconnectedOutLayersNames())
"""


def seconds(package, cache):
    variables = {
        "NUMBA_CACHE_DIR": os.path.abspath(cache),
        "PYTHONPYCACHEPREFIX": os.path.abspath("bytecode"),
    }
    environment = untuned_environment() | variables | {"PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", FIRST_FRAME, package], env=environment, check=True, capture_output=True
    )
    return time.perf_counter() - start


def main(rounds):
    write_nets()
    cases = {"OpenCV": "cv2", "minicaffe, cold": "minicaffe", "minicaffe, warm": "minicaffe"}
    turns = [[seconds(package, f"cache-{turn}") for package in cases.values()] for turn in range(rounds + 1)]
    medians = [statistics.median(times) for times in zip(*turns[1:])]  # the first turn writes the bytecode
    print("| To the first frame | s | Times OpenCV's |\n|---|---|---|")
    for case, median in zip(cases, medians):
        print(f"| {case} | {median:.3g} | {median / medians[0]:.1f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
