"""Inference on video frames, beside OpenCV 4: a deep net's memory, and nets whose shapes keep changing.

python benchmarks/frames.py

The face detector has MTCNN's three nets, with random weights. Each frame goes through the first at every
scale of a pyramid, and then another number of candidates goes through each of the others.
"""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from worker import peak_megabytes, untuned_environment


class Writer:
    def __init__(self, *shape):
        dims = " ".join(f"dim: {size}" for size in shape)
        self.lines, self.top = [f'input: "data" input_shape {{ {dims} }}'], "data"

    def add(self, kind, settings="", bottom=None, in_place=False):
        name, bottom = f"{kind}{len(self.lines)}", bottom or self.top
        self.top = bottom if in_place else name
        self.lines.append(
            f'layer {{ name: "{name}" type: "{kind}" bottom: "{bottom}" top: "{self.top}" {settings} }}'
        )
        return self

    def product(self, outputs, kernel=0, pad=0, bottom=None):
        filled = f'num_output: {outputs} weight_filler {{ type: "xavier" }}'
        if kernel:
            return self.add(
                "Convolution", f"convolution_param {{ {filled} kernel_size: {kernel} pad: {pad} }}", bottom
            )
        return self.add("InnerProduct", f"inner_product_param {{ {filled} }}", bottom)

    def stage(self, outputs, kernel=0, pool=0):
        self.product(outputs, kernel).add("PReLU", in_place=True)
        return self.add("Pooling", f"pooling_param {{ kernel_size: {pool} stride: 2 }}") if pool else self

    def heads(self, kernel, *sizes):
        trunk = self.top
        for size in sizes:
            self.product(size, kernel, bottom=trunk)
        return self.product(2, kernel, bottom=trunk).add("Softmax")


def write_nets():
    import minicaffe

    deep = Writer(1, 1, 720, 1280)
    for _ in range(19):
        deep.product(64, 3, 1).add("ReLU", in_place=True)
    nets = {
        "deep": deep.product(1, 3, 1),
        "p": Writer(1, 3, 12, 12).stage(10, 3, 2).stage(16, 3).stage(32, 3).heads(1, 4),
        "r": Writer(1, 3, 24, 24).stage(28, 3, 3).stage(48, 3, 3).stage(64, 2).stage(128).heads(0, 4),
        "o": Writer(1, 3, 48, 48)
        .stage(32, 3, 3)
        .stage(64, 3, 3)
        .stage(64, 3, 2)
        .stage(128, 2)
        .stage(256)
        .heads(0, 4, 10),
    }
    minicaffe.init_log(2)
    for name, net in nets.items():
        Path(f"{name}.prototxt").write_text("\n".join(net.lines))
        minicaffe.Net(f"{name}.prototxt", minicaffe.TEST).save(f"{name}.caffemodel")


def load(engine, name):
    """A function that gives all the net's outputs, for an input of any shape."""
    files = f"{name}.prototxt", f"{name}.caffemodel"
    if engine == "opencv":
        import cv2

        net = cv2.dnn.readNetFromCaffe(*files)
        outputs = net.getUnconnectedOutLayersNames()
        return lambda x: (net.setInput(x), net.forward(outputs))
    import minicaffe

    net = minicaffe.Net(*files, minicaffe.TEST)
    return lambda x: (net.blobs["data"].reshape(*x.shape), net.reshape(), net.forward(data=x))


def noise(random, *shape):
    return random.standard_normal(shape, np.float32)


def deep_frames(engine, random):
    net, frame = load(engine, "deep"), noise(random, 1, 1, 720, 1280)
    while True:
        yield lambda: net(frame)


def face_frames(engine, random):
    first, second, third = (load(engine, name) for name in "pro")
    scales = itertools.takewhile(lambda scale: 480 * scale >= 12, (0.6 * 0.709**n for n in itertools.count()))
    pyramid = [noise(random, 1, 3, int(np.ceil(480 * s)), int(np.ceil(640 * s))) for s in scales]
    small, large = noise(random, 300, 3, 24, 24), noise(random, 40, 3, 48, 48)
    while True:
        many, few = small[: random.integers(20, 300)], large[: random.integers(2, 40)]
        yield lambda many=many, few=few: ([first(x) for x in pyramid], second(many), third(few))


def new_shapes(engine, random):
    net, pixels = load(engine, "p"), noise(random, 3 * 200 * 200)
    for height, width in random.permutation(list(itertools.product(range(40, 200), repeat=2))).tolist():
        yield functools.partial(net, pixels[: 3 * height * width].reshape(1, 3, height, width))


CASES = {  # each with its calls in a turn
    "20 layers of 64 channels, on 720 x 1280": (deep_frames, 1),
    "a face detector's pyramid and candidates, on 640 x 480": (face_frames, 20),
    "its first net, on sizes from 40 to 200 that never repeat": (new_shapes, 200),
}


def work(engine, case):
    calls, count = CASES[case][0](engine, np.random.default_rng(0)), CASES[case][1]
    for _ in sys.stdin:
        start = time.perf_counter()
        for call in itertools.islice(calls, count):
            call()
        print(json.dumps([(time.perf_counter() - start) / count, peak_megabytes()]), flush=True)


def measure(case, engines, rounds=5):
    """Each engine's median seconds for a call, after a turn to warm up, and its peak memory."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment, replies = untuned_environment() | {"GLOG_minloglevel": "2"}, [[] for _ in engines]
    workers = [
        subprocess.Popen([sys.executable, __file__, engine, case], env=environment | more, **pipes)
        for engine, more in engines
    ]
    for _, (worker, own) in itertools.product(range(rounds + 1), zip(workers, replies)):
        time.sleep(0.1)  # lets the previous engine's threads stop spinning
        print(file=worker.stdin, flush=True)
        own.append(json.loads(worker.stdout.readline()))
    for worker in workers:
        worker.communicate()
    return [(statistics.median(seconds for seconds, _ in own[1:]), own[-1][1]) for own in replies]


def main():
    write_nets()
    print("| Case | minicaffe, ms (peak MB) | OpenCV | Speed-up |\n|---|---|---|---|")
    for case in CASES:
        results = measure(case, [("minicaffe", {}), ("opencv", {})])
        cells = " | ".join(f"{1e3 * seconds:.4g} ({memory:.0f})" for seconds, memory in results)
        print(f"| {case} | {cells} | {results[1][0] / results[0][0]:.2f} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        work(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            main()
