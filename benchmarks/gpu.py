"""Time a training step on one GPU, beside eager and compiled PyTorch at the same precision.

python benchmarks/gpu.py --python TORCH/bin/python
python benchmarks/gpu.py alexnet:128 --precision bfloat16
"""

import argparse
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
PEERS = {  # PyTorch gets the best of each row
    "eager": ["eager", "eager-last"],
    "compiled": ["default-last", "reduce-overhead-last", "reduce-overhead"],
}


def ours(precision, x):
    """A function that takes so many steps and waits for them, and the device's name."""
    import minicaffe
    from minicaffe.backends.devices import Hardware, describe_devices

    Hardware("0", precision).select()
    solver = minicaffe.get_solver("solver.prototxt")
    solver.net.blobs["data"].data[...] = x
    solver.net.blobs["label"].data[...] = np.arange(len(x)) % 10
    return solver.step, describe_devices()[0]["Name"]


def pytorch(engine, precision, x):
    import torch
    from torch_peer import Model

    device = "cpu" if os.environ.get("JAX_PLATFORMS") == "cpu" else "cuda"
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    model, x = Model(json.loads(Path("net.json").read_text())).to(device), torch.from_numpy(x).to(device)
    mode = engine.removesuffix("-last")
    if mode != engine and x.ndim == 4:
        model, x = (item.to(memory_format=torch.channels_last) for item in (model, x))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4, fused=True)
    labels = torch.arange(len(x), device=device) % 10

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            return torch.nn.functional.cross_entropy(model(x), labels)

    run = loss if mode == "eager" else torch.compile(loss, mode=mode)

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            run().backward()
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return steps, torch.cuda.get_device_name() if device == "cuda" else device


def work(engine, precision, seconds):
    """In its own process, since JAX and PyTorch each bring a cuDNN. The batch stays on the GPU."""
    x = np.load("data.npy")
    steps, device = ours(precision, x) if engine == "minicaffe" else pytorch(engine, precision, x)

    def timed(count):
        start = time.perf_counter()
        steps(count)
        return (time.perf_counter() - start) / count

    timed(5)
    count = math.ceil(seconds / timed(5))
    print(json.dumps({"seconds": statistics.median(timed(count) for _ in range(5)), "device": device}))


def measure(python, engine, precision, folder, seconds):
    command = [python, Path(__file__).resolve(), "--worker", engine, "--precision", precision]
    environment = os.environ | {"GLOG_minloglevel": "2", "PYTHONWARNINGS": "ignore"}
    result = subprocess.run(
        [*command, f"--seconds={seconds}"], cwd=folder, env=environment, stdout=subprocess.PIPE
    )
    if result.returncode:
        print(f"{engine} failed in {precision}", file=sys.stderr)
        return None
    return json.loads(result.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("nets", nargs="*", default=CASES, help=f"NAME:BATCH (default: {' '.join(CASES)})")
    parser.add_argument("--precision", choices=PRECISIONS, help="only this one")
    parser.add_argument("--python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--peers", default="eager,compiled", help="only these, separated by commas")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each of five timed runs")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args.worker, args.precision, args.seconds)

    from cpu import is_installed, write_case
    from nets import NETS

    import minicaffe

    minicaffe.init_log(2)
    peers = [peer for peer in PEERS if peer in args.peers.split(",") and is_installed(args.python, "torch")]
    columns = ["net", "batch", "precision", "device", "minicaffe, ms"]
    columns += [title for peer in peers for title in (f"{peer} PyTorch, ms", "speed-up")]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case in args.nets:
        name, _, batch = case.partition(":")
        usual = NETS[name][1]
        with tempfile.TemporaryDirectory() as folder:
            write_case(Path(folder), f"{name}:{batch or usual}", True)
            for precision in [args.precision] if args.precision else PRECISIONS:
                own = measure(sys.executable, "minicaffe", precision, folder, args.seconds)
                if own is None:
                    return 1
                cells = [name, batch or str(usual), precision, own["device"], f"{1000 * own['seconds']:.4g}"]
                for peer in peers:
                    runs = (measure(args.python, e, precision, folder, args.seconds) for e in PEERS[peer])
                    best = min((run["seconds"] for run in runs if run), default=math.nan)
                    cells += [f"{1000 * best:.4g}", f"{best / own['seconds']:.2f}"]
                print(f"| {' | '.join(cells)} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
