"""Time minicaffe beside the installed peers at one precision, in separate processes that take turns.

python benchmarks/cpu.py train --caffe CAFFE/bin/python
python benchmarks/cpu.py infer --precision int8 alexnet resnet50:4
python benchmarks/cpu.py infer --peers opencv MODEL/deploy.prototxt:1

Inference runs at batch 1 and 16, unless a batch is named. A prototxt is run with the .caffemodel beside it,
or else with random weights. Converted models are kept in --cache: delete it to have them made again.
"""

import argparse
import collections
import contextlib
import functools
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
import numpy as np
from nets import NETS
from worker import Job, untuned_environment

import minicaffe
from minicaffe import backends

MODULES = {"caffe": "caffe", "torch": "torch", "ort": "onnxruntime", "openvino": "openvino", "opencv": "cv2"}
WEIGHTS = "weights.caffemodel"
ENGINES = {  # for each mode and precision, the engines, and the model that each loads
    ("train", "float32"): dict.fromkeys(["minicaffe", "caffe", "torch", "torch-last", "torch-compile"]),
    ("train", "bfloat16"): dict.fromkeys(["minicaffe", "torch-last", "torch-compile"]),
    ("infer", "float32"): {
        "minicaffe": WEIGHTS,
        "caffe": WEIGHTS,
        "torch": None,
        "torch-last": None,
        "ort": "model.onnx",
        "openvino": "model.onnx",
        "opencv": WEIGHTS,
    },
    ("infer", "bfloat16"): {"minicaffe": WEIGHTS, "torch-last": None, "openvino": "model.onnx"},
    ("infer", "int8"): {
        "minicaffe": cases.INT8,
        "ort-qdq": "qdq.onnx",
        "ort-qoperator": "qoperator.onnx",
        "openvino": "qdq.onnx",
    },
}
BATCHES = (1, 16)
OUT_OF_THE_RACE = 2  # a peer that takes this many times as long as the fastest peer gets no more turns


def python_of(engine, args):
    return {"minicaffe": sys.executable, "caffe": args.caffe}.get(engine, args.python)


@functools.cache
def is_installed(python, module):
    test = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return python and not subprocess.run([python, "-c", test], capture_output=True).returncode


def chosen_engines(args):
    def is_chosen(peer):
        family = peer.partition("-")[0]
        is_named = args.peers is None or peer in args.peers.split(",")
        return is_named and is_installed(python_of(peer, args), MODULES[family])

    engines = ENGINES[args.mode, args.precision]
    return {name: model for name, model in engines.items() if name == "minicaffe" or is_chosen(name)}


def rows_of(case, engines, args):
    """For each batch of a case: its folder, the batch, the operations in a pass, and the engines."""
    if args.mode == "train":
        with tempfile.TemporaryDirectory() as folder:
            net = cases.write_training(Path(folder), case)
            batch, flops = net.blobs["data"].shape[0], cases.direct_flops(net, True)
            del net
            yield folder, batch, flops, engines
        return
    name, _, batch = case.rpartition(":")
    name, batches = (name, [int(batch)]) if batch.isdigit() else (case, BATCHES)
    folder, ready = cases.inference_folder(args.cache.resolve(), name), {}
    for engine, model in engines.items():
        with contextlib.suppress(subprocess.CalledProcessError):  # which has printed why
            if model:
                cases.make_model(folder, model, args.python)
            if model or name in NETS:  # PyTorch builds its model from a built-in net's description
                ready[engine] = model
    for batch in batches:
        yield str(folder), batch, batch * json.loads((folder / "flops.json").read_text()), ready


def measure(folder, batch, engines, args):
    """The median seconds and the peak megabytes of each engine that ran."""
    threads = backends.thread_count()
    environment = untuned_environment()
    environment |= {"OMP_NUM_THREADS": str(threads), "GLOG_minloglevel": "2", "PYTHONWARNINGS": "ignore"}
    options = {"env": environment, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    times, memory, workers = collections.defaultdict(list), {}, {}
    with contextlib.ExitStack() as stack:
        for engine, model in engines.items():
            job = Job(engine, args.mode == "train", args.precision, folder, model, batch, threads)
            command = [python_of(engine, args), Path(__file__).resolve().with_name("worker.py")]
            worker = subprocess.Popen([*command, json.dumps(job._asdict())], **options)
            workers[engine] = stack.enter_context(worker)
        workers = {engine: worker for engine, worker in workers.items() if worker.stdout.readline()}
        medians = {}
        for _ in range(args.rounds):
            for engine, worker in workers.items():
                time.sleep(0.15)  # lets the previous engine's threads stop spinning
                print(args.seconds, file=worker.stdin, flush=True)
                reply = json.loads(worker.stdout.readline())
                times[engine] += reply["times"]
                medians[engine], memory[engine] = statistics.median(times[engine]), reply["memory"]
            limit = OUT_OF_THE_RACE * fastest_peer(medians)
            workers = {e: worker for e, worker in workers.items() if e == "minicaffe" or medians[e] < limit}
    return medians, memory


def fastest_peer(seconds):
    return min((value for engine, value in seconds.items() if engine != "minicaffe"), default=math.nan)


def peak_flops():
    """The best rate of a large float32 matrix product, by NumPy's BLAS or by ours."""
    a, best = np.ones((1536, 1536), np.float32), math.inf
    for multiply in (backends.host(a.dtype).matmul, np.matmul):
        for _ in range(10):
            start = time.perf_counter()
            multiply(a, a)
            best = min(best, time.perf_counter() - start)
    return 2 * len(a) ** 3 / best


def print_means(ratios, mode):
    groups = {"all": [ratio for _, ratio in ratios]}
    if mode == "infer":
        groups |= {f"batch {batch}": [ratio for b, ratio in ratios if b == batch] for batch in BATCHES}
    print()
    for title, group in groups.items():
        if group:
            mean = statistics.geometric_mean(group)
            print(f"{title}: geometric mean {mean:.2f} of {len(group)} speed-ups; least {min(group):.2f}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("mode", choices=["train", "infer"])
    add("nets", nargs="*", default=list(NETS), help=f"NAME or NAME:BATCH, of {', '.join(NETS)}")
    add("--precision", choices=["float32", "bfloat16", "int8"], default="float32")
    add("--caffe", metavar="PYTHON", help="a Python that has real Caffe")
    add("--python", default=sys.executable, help="a Python that has the other peers")
    add("--peers", help="only these, separated by commas")
    add("--rounds", type=int, default=5, help="0 only fills the cache")
    add("--seconds", type=float, default=0.5, help="for each engine's turn")
    add("--cache", type=Path, default=Path(__file__).parents[1] / "build" / "benchmarks", metavar="FOLDER")
    args = parser.parse_intermixed_args()
    if (args.mode, args.precision) not in ENGINES:
        parser.error(f"{args.precision} is for inference only")
    return args


def main():
    args = parse_arguments()
    minicaffe.init_log(2)
    engines, ratios = chosen_engines(args), []
    rows = ((case, *row) for case in args.nets for row in rows_of(case, engines, args))
    if not args.rounds:
        collections.deque(rows, 0)
        return
    peak, threads = peak_flops(), backends.thread_count()
    print(f"{args.precision}; {threads} threads; peak {peak / 1e9:.0f} GFLOP/s; median ms (peak MB)\n")
    columns = ["net", "batch", *engines, "speed-up", "share of float32's peak"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case, folder, batch, flops, ready in rows:
        seconds, memory = measure(folder, batch, ready, args)
        cells = [f"{1000 * seconds[e]:.4g} ({memory[e]:.0f})" if e in seconds else "not run" for e in engines]
        ours = seconds.get("minicaffe", math.nan)
        ratio, name = fastest_peer(seconds) / ours, Path(case).stem.partition(":")[0]
        cells = [name, str(batch), *cells, f"{ratio:.2f}", f"{flops / ours / peak:.0%}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        if not math.isnan(ratio):
            ratios.append((batch, ratio))
    print_means(ratios, args.mode)


if __name__ == "__main__":
    main()
