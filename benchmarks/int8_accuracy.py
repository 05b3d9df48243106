"""What int8 costs in accuracy, here and in ONNX Runtime: `python benchmarks/int8_accuracy.py DATA RUNS`.

DATA is a folder with Fashion-MNIST's four IDX files. Each net is trained briefly into RUNS, unless its run is
there already; quantized with the defaults; exported; and scored on all the test images.
"""

from __future__ import annotations

import argparse
import logging
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import minicaffe
from minicaffe.data import feed
from minicaffe.prediction import Predictor

TUNED = ("--pretrained", "--size", "64", "--iterations")
TRAINING = {
    "lenet": ("--epochs", "2"),
    "resnet": ("--epochs", "1"),
    "resnet18": (*TUNED, "300"),
    "mobilenet_v2": (*TUNED, "400"),
    "mobilenet_v3_small": (*TUNED, "400"),
}
BATCH = 50
INTEGER_PRODUCTS, FLOAT_PRODUCTS = ("QLinearConv", "QGemm"), ("Conv", "FusedConv", "Gemm", "FusedGemm")


def command(*words: object) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "minicaffe", *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])


def runtime(stem: Path) -> tuple[onnxruntime.InferenceSession, str]:
    """The export, with ONNX Runtime's default options; and how many of its products are of integers."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = minicaffe.backends.thread_count(), 3
    options.optimized_model_filepath = f"{stem}.optimized.onnx"
    session = onnxruntime.InferenceSession(f"{stem}.onnx", options, ["CPUExecutionProvider"])
    kinds = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    integer, real = (sum(kinds[kind] for kind in some) for some in (INTEGER_PRODUCTS, FLOAT_PRODUCTS))
    return session, f"{integer} of {integer + real}"


def row(name: str, data: Path, runs: Path, flags: list[str]) -> str:
    run, stem = runs / name, runs / f"{name}_int8"
    if not run.exists():
        once = "test_interval: 100000"
        command("train", name, "--data", data, "--out", run, "--seed", 1, "--set", once, *TRAINING[name])
    command("quantize", run, "-o", stem, *flags)
    command("export", f"{stem}.prototxt", f"{stem}.caffemodel", "-o", f"{stem}.onnx")
    original, quantized = Predictor(run), Predictor(f"{stem}.prototxt", f"{stem}.caffemodel")
    session, in_runtime = runtime(stem)

    dataset = feed.dataset_of(data, minicaffe.TEST, ("data", "label"))
    pixels, labels = dataset.read(np.arange(len(dataset)), dataset.shapes)
    guesses = []
    for start in range(0, len(pixels), BATCH):
        batch = {"data": original.steps.array(pixels[start : start + BATCH], "the test images")}
        scores = []
        for net in original.net, quantized.net:
            net.blobs["data"].reshape(*batch["data"].shape)
            scores.append(net.forward(**batch)["prob"])
        guesses.append([x.argmax(1).ravel() for x in (*scores, *session.run(["prob"], batch))])
    before, after, exported = np.concatenate(guesses, axis=1)

    specs = [node.spec for node in quantized.net.graph.nodes if node.type in ("Convolution", "InnerProduct")]
    ours = sum(x.convolution_param.int8_weights or x.inner_product_param.int8_weights for x in specs)
    accuracies = [f"{np.mean(each == labels.ravel()):.2%}" for each in (before, after, exported)]
    cells = (
        f"`{name}`",
        *accuracies,
        f"{np.mean(after == exported):.2%}",
        f"{ours} of {len(specs)}",
        in_runtime,
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--nets", nargs="+", choices=TRAINING, default=list(TRAINING))
    parser.add_argument("--tolerance", help="as for minicaffe quantize")
    args = parser.parse_args()
    titles = "Net", "float32", "int8", "ONNX Runtime", "Same class", "Layers in int8", "There"
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with minicaffe.log.only(logging.WARNING):
        for name in args.nets:
            print(
                row(name, args.data, args.runs, ["--tolerance", args.tolerance] if args.tolerance else []),
                flush=True,
            )


if __name__ == "__main__":
    main()
