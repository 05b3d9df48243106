"""Time minicaffe beside whichever peers are installed, in separate processes that take turns.

python benchmarks/cpu.py train --caffe CAFFE/bin/python
python benchmarks/cpu.py infer alexnet resnet50:4
python benchmarks/cpu.py infer --peers opencv MODEL/deploy.prototxt

A prototxt is run with the .caffemodel beside it, or else with random weights.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from nets import NETS
from worker import untuned_environment

import minicaffe
from minicaffe import backends

PEERS = {  # for each mode, the module that each engine needs
    "train": {"caffe": "caffe", "torch": "torch", "torch-last": "torch", "torch-compile": "torch"},
    "infer": {
        "caffe": "caffe",
        "torch": "torch",
        "torch-last": "torch",
        "ort": "onnxruntime",
        "opencv": "cv2",
    },
}
SOLVER = 'net: "train.prototxt" base_lr: 0.0001 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0005\n'


def write_case(folder, case, train):
    """Write what the workers read, and give the net that they run."""
    if os.path.exists(case):
        shutil.copyfile(case, folder / "deploy.prototxt")
        net = minicaffe.Net(case, minicaffe.TEST)
        if trained := sorted(Path(case).parent.glob("*.caffemodel")):
            net.copy_from(trained[0])
        else:
            for blob in (blob for blobs in net.params.values() for blob in blobs if not blob.data.any()):
                blob.data[...] = np.random.default_rng(0).uniform(0, 2 / blob.data[0].size, blob.shape)
    else:
        name, _, batch = case.partition(":")
        draft, batch = NETS[name][0](), int(batch or (NETS[name][1] if train else 1))
        (folder / "net.json").write_text(draft.to_json(batch))
        (folder / "solver.prototxt").write_text(SOLVER)
        (folder / "train.prototxt").write_text(draft.to_prototxt(batch, True))
        (folder / "deploy.prototxt").write_text(draft.to_prototxt(batch, False))
        net = minicaffe.Net(folder / "train.prototxt", minicaffe.TRAIN)
    data = net.blobs[net.inputs[0]].data
    data[...] = np.random.default_rng(0).standard_normal(data.shape, np.float32)
    np.save(folder / "data.npy", data)
    if not train:
        net.forward()  # in TRAIN, this gives BatchNorm its statistics
        net.save(folder / "weights.caffemodel")
    return net


def export(folder):
    command = [sys.executable, "-m", "minicaffe", "export", "deploy.prototxt", "weights.caffemodel"]
    subprocess.run([*command, "-o", "model.onnx"], cwd=folder, check=True, capture_output=True)


def direct_flops(net, train):
    """Of one pass, by direct convolution."""
    products = [node for node in net.graph.nodes if node.type in ("Convolution", "InnerProduct")]
    forward = [2 * math.prod(node.top_shapes[0]) * math.prod(node.params[0].shape[1:]) for node in products]
    return sum(flops * (1 + train * sum(node.needs[:2])) for flops, node in zip(forward, products))


def measure(pythons, mode, folder, args):
    """Each engine's median seconds and peak megabytes."""
    threads = str(backends.thread_count())
    environment = untuned_environment()
    environment |= {"OMP_NUM_THREADS": threads, "GLOG_minloglevel": "2", "PYTHONWARNINGS": "ignore"}
    times, memory = {engine: [] for engine in pythons}, {}
    with contextlib.ExitStack() as stack:
        workers = {}
        for engine, python in pythons.items():
            command = [python, Path(__file__).with_name("worker.py").resolve(), engine, mode, folder, threads]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            worker = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
            if worker.stdout.readline():
                workers[engine] = worker
        for _ in range(args.rounds):
            for engine, worker in workers.items():
                time.sleep(0.15)  # lets the previous engine's threads stop spinning
                print(args.seconds, file=worker.stdin, flush=True)
                reply = json.loads(worker.stdout.readline())
                times[engine] += reply["times"]
                memory[engine] = reply["memory"]
    return {engine: statistics.median(times[engine]) for engine in workers}, memory


def peak_flops():
    """The best rate of a large matrix product, by NumPy's BLAS or by ours."""
    a, best = np.ones((1536, 1536), np.float32), math.inf
    for multiply in (backends.host(a.dtype).matmul, np.matmul):
        for _ in range(10):
            start = time.perf_counter()
            multiply(a, a)
            best = min(best, time.perf_counter() - start)
    return 2 * len(a) ** 3 / best


def is_installed(python, module):
    return python and not subprocess.run([python, "-c", f"import {module}"], capture_output=True).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=PEERS)
    parser.add_argument(
        "nets", nargs="*", default=list(NETS), help=f"NAME or NAME:BATCH, of {', '.join(NETS)}"
    )
    parser.add_argument("--caffe", metavar="PYTHON", help="a Python that has real Caffe")
    parser.add_argument("--python", default=sys.executable, help="a Python that has the other peers")
    parser.add_argument("--peers", help="only these, separated by commas")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each engine's turn")
    args = parser.parse_intermixed_args()
    minicaffe.init_log(2)
    train, pythons = args.mode == "train", {"minicaffe": sys.executable}
    for engine, module in PEERS[args.mode].items():
        python = args.caffe if engine == "caffe" else args.python
        if (args.peers is None or engine in args.peers.split(",")) and is_installed(python, module):
            pythons[engine] = python
    peak = peak_flops()
    print(f"{backends.thread_count()} threads; peak {peak / 1e9:.0f} GFLOP/s; median ms (peak MB)\n")
    columns = ["net", "batch", *pythons, "speed-up", "share of peak"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case in args.nets:
        with tempfile.TemporaryDirectory() as folder:
            net = write_case(Path(folder), case, train)
            flops, batch = direct_flops(net, train), net.blobs[net.inputs[0]].shape[0]
            del net
            if "ort" in pythons:
                export(folder)
            seconds, memory = measure(pythons, args.mode, folder, args)
        cells = [f"{1000 * seconds[e]:.4g} ({memory[e]:.0f})" if e in seconds else "failed" for e in pythons]
        name = Path(case).stem.partition(":")[0]
        ours = seconds.pop("minicaffe")
        ratio = min(seconds.values(), default=math.nan) / ours
        print(
            f"| {name} | {batch} | {' | '.join(cells)} | {ratio:.2f} | {flops / ours / peak:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
