"""Time a training step on one GPU, beside eager and compiled PyTorch at the same precision.

python benchmarks/gpu.py --python TORCH/bin/python
python benchmarks/gpu.py alexnet:128 --precision bfloat16

Every case compiles at once, in processes of its own. Then they take turns, each alone on the GPU.
They share its memory until then, so on a small card name fewer at a time.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CASES = ["head:256", "lenet:64", "alexnet:256", "resnet50:64"]
PRECISIONS = ["float32", "tf32", "bfloat16"]
LAYOUTS = ["channels-first", "channels-last"]


def ours(precision, x):
    """By name, functions that take so many steps and wait for them; and what they run on."""
    import jax

    import minicaffe
    from minicaffe.backends.devices import Hardware, describe_devices

    Hardware("0", precision).select()
    solver = minicaffe.get_solver("solver.prototxt")
    solver.net.blobs["data"].data[...] = x
    solver.net.blobs["label"].data[...] = np.arange(len(x)) % 10
    solver.step(1)
    return [("minicaffe", solver.step)], f"JAX {jax.__version__} on {describe_devices()[0]['Name']}"


def pytorch(precision, x, layout, modes):
    from torch_peer import Trainer

    device = "cpu" if os.environ.get("JAX_PLATFORMS") == "cpu" else "cuda"
    trainer = Trainer(json.loads(Path("net.json").read_text()), x, device, precision, layout == LAYOUTS[1])
    return trainer.ways(modes), trainer.description


def seconds_per_step(steps, seconds):
    def timed(count):
        start = time.perf_counter()
        steps(count)
        return (time.perf_counter() - start) / count

    timed(4)
    count = math.ceil(seconds / timed(4))
    return statistics.median(timed(count) for _ in range(3))


def work(args):
    """In its own process, since JAX and PyTorch each bring a cuDNN. The batch stays on the GPU."""
    x = np.load("data.npy")
    if args.worker == "minicaffe":
        ways, description = ours(args.precision, x)
    else:
        ways, description = pytorch(args.precision, x, args.worker, args.modes.split(","))
    print(description, flush=True)
    if sys.stdin.readline():
        for name, steps in ways:
            print(json.dumps({name: 1000 * seconds_per_step(steps, args.seconds)}), flush=True)
    os._exit(0)  # the next one waits for this, and tidying up takes seconds


def start_workers(stack, args):
    """Each worker's process, by its case, its precision, and "minicaffe" or PyTorch's layout."""
    from cases import write_training
    from cpu import is_installed

    import minicaffe

    minicaffe.init_log(2)
    environment = os.environ | {"GLOG_minloglevel": "2", "PYTHONWARNINGS": "ignore"}
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the workers already fill the cores
    options = {"env": environment, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    layouts, workers = LAYOUTS if is_installed(args.python, "torch") else [], {}
    for case in reversed(args.nets):  # the last are the slowest to compile
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        is_flat = len(write_training(folder, case).blobs["data"].shape) < 4
        for precision in [args.precision] if args.precision else PRECISIONS:
            for name in ["minicaffe", *layouts[: 1 if is_flat else None]]:
                command = [sys.executable if name == "minicaffe" else args.python, Path(__file__).resolve()]
                command += [f"--worker={name}", f"--precision={precision}"]
                command += [f"--modes={args.modes}", f"--seconds={args.seconds}"]
                worker = stack.enter_context(subprocess.Popen(command, cwd=folder, **options))
                stack.callback(worker.kill)
                workers[case, precision, name] = worker
    return workers


def take_turns(workers):
    """For each case and precision, the milliseconds of each way to run it, in its better layout."""
    results = {key[:2]: {} for key in workers}
    # Ours go first, so that PyTorch has the card's memory to itself when it chooses its kernels.
    for key in sorted(workers, key=lambda key: key[2] != "minicaffe"):
        times = {}
        for line in workers[key].communicate("go\n")[0].splitlines():
            times |= json.loads(line)
        notes = [f"{way} {ms:.4g} ms" for way, ms in times.items()] + ["FAILED"] * bool(
            workers[key].returncode
        )
        print(f"{' '.join(key)}: {', '.join(notes)}", file=sys.stderr, flush=True)
        for way, ms in times.items():
            results[key[:2]][way] = min(ms, results[key[:2]].get(way, math.inf))
    return results


def print_table(results, args):
    peers = {"eager": ["eager"], "torch.compile": args.modes.split(","), "as one CUDA graph": ["graph"]}
    columns = ["net", "batch", "precision", "minicaffe, ms"]
    columns += [title for peer in peers for title in (peer, "speed-up")]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for (case, precision), times in sorted(results.items(), key=lambda item: args.nets.index(item[0][0])):
        own = times.get("minicaffe", math.nan)
        cells = [*case.partition(":")[::2], precision, f"{own:.4g}"]
        for ways in peers.values():
            best = min((times[way] for way in ways if way in times), default=math.nan)
            cells += [f"{best:.4g}", f"{best / own:.2f}"]
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("nets", nargs="*", default=CASES, help=f"NAME:BATCH (default: {' '.join(CASES)})")
    parser.add_argument("--precision", choices=PRECISIONS, help="only this one")
    parser.add_argument("--python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--modes", default="default,reduce-overhead", help="of torch.compile, to try")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each of three timed runs")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args)
    with contextlib.ExitStack() as stack:
        workers = start_workers(stack, args)
        descriptions = {worker.stdout.readline().strip() for worker in workers.values()}  # once compiled
        print("; ".join(sorted(filter(None, descriptions))), flush=True)
        print_table(take_turns(workers), args)
        return int(any(worker.returncode for worker in workers.values()))


if __name__ == "__main__":
    sys.exit(main())
