"""Time each kind of layer, forward plus backward, and each solver, beside real Caffe.

    python benchmarks/layers.py CAFFE/bin/python [PATTERN]

It runs itself under each engine's Python, which for Caffe is 3.6.
"""

import contextlib
import importlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from worker import untuned_environment

IMAGE, SMALL, ROWS = (16, 67, 57, 57), (1, 19, 13, 13), (256, 1000)
FILLER = 'weight_filler { type: "gaussian" std: 0.1 }'


def conv(settings):
    return f"convolution_param {{ {settings} {FILLER} }}"


ELEMENTWISE = (
    "ReLU PReLU ELU Sigmoid TanH BNLL AbsVal Exp Log Dropout BatchNorm Scale Bias MVN LRN Softmax Flatten"
)
CASES = [  # type, settings, and the bottoms' shapes; a list holds the shape of labels or indices
    *((kind, "", shape) for kind in ELEMENTWISE.split() for shape in (IMAGE, SMALL)),
    ("Power", "power_param { power: 1.5 shift: 1 }", IMAGE),
    ("LRN", "lrn_param { norm_region: WITHIN_CHANNEL }", IMAGE),
    ("LRN", "lrn_param { beta: 0.6 }", IMAGE),
    ("Convolution", conv("num_output: 37 kernel_size: 3"), IMAGE),
    ("Convolution", conv("num_output: 37 kernel_size: 3"), SMALL),
    ("Convolution", conv("num_output: 3 kernel_size: 3"), IMAGE),
    ("Convolution", conv("num_output: 1 kernel_size: 5"), (4, 1, 300, 300)),
    ("Convolution", conv("num_output: 45 kernel_size: 1"), IMAGE),
    ("Convolution", conv("num_output: 45 kernel_size: 3 stride: 2"), IMAGE),
    ("Convolution", conv("num_output: 45 kernel_size: 3 dilation: 4 pad: 4"), IMAGE),
    ("Convolution", conv("num_output: 45 kernel_h: 1 kernel_w: 7 pad_w: 3"), IMAGE),
    ("Convolution", conv("num_output: 64 kernel_size: 7 stride: 2"), (4, 3, 224, 224)),
    ("Convolution", conv("num_output: 134 kernel_size: 3 group: 67"), IMAGE),
    ("Convolution", conv("num_output: 128 kernel_size: 3 group: 32"), (8, 128, 56, 56)),
    ("Convolution", conv("num_output: 32 kernel_size: 3"), (2, 16, 16, 32, 32)),
    ("Convolution", conv("num_output: 64 kernel_size: 9"), (256, 20, 100)),
    ("Convolution", conv("num_output: 1024 kernel_size: 7"), (1, 512, 12, 12)),
    ("Deconvolution", conv("num_output: 33 kernel_size: 4 stride: 2"), IMAGE),
    ("Deconvolution", conv("num_output: 3 kernel_size: 4 stride: 2"), (1, 256, 64, 64)),
    ("Deconvolution", conv("num_output: 21 kernel_size: 64 stride: 32"), (1, 21, 12, 12)),
    ("Deconvolution", conv("num_output: 21 kernel_size: 16 stride: 8 group: 21"), (1, 21, 50, 50)),
    ("Deconvolution", conv("num_output: 1 kernel_size: 16 stride: 8"), (1, 1, 60, 60)),
    ("Im2col", conv("kernel_size: 3"), IMAGE),
    *(("InnerProduct", f"inner_product_param {{ num_output: {n} {FILLER} }}", shape)
      for n in (7, 999) for shape in (ROWS, SMALL)),
    ("InnerProduct", f"inner_product_param {{ num_output: 999 transpose: true {FILLER} }}", ROWS),
    *(
        ("Pooling", f"pooling_param {{ pool: {method} {size} }}", IMAGE)
        for method in ("MAX", "AVE")
        for size in ("kernel_size: 3 stride: 2", "kernel_size: 5 pad: 2", "global_pooling: true")
    ),
    ("SPP", "spp_param { pyramid_height: 3 }", IMAGE),
    *(("Eltwise", f"eltwise_param {{ operation: {op} }}", IMAGE, IMAGE) for op in ("SUM", "PROD", "MAX")),
    ("Scale", "scale_param { axis: 0 }", IMAGE, IMAGE[:2]),
    ("Concat", "", IMAGE, IMAGE),
    ("Slice", 'top: "other" slice_param { slice_point: 30 }', IMAGE),
    ("Crop", "", IMAGE, (16, 67, 40, 40)),
    ("Tile", "tile_param { tiles: 3 }", IMAGE),
    ("Reduction", "reduction_param { axis: 1 operation: SUMSQ }", IMAGE),
    ("SoftmaxWithLoss", "", ROWS, [256]),
    ("SoftmaxWithLoss", "", (2, 21, 200, 200), [2, 200, 200]),
    ("HingeLoss", "", ROWS, [256]),
    ("MultinomialLogisticLoss", "", ROWS, [256]),
    ("SigmoidCrossEntropyLoss", "", ROWS, list(ROWS)),
    ("EuclideanLoss", "", IMAGE, IMAGE),
    ("ContrastiveLoss", "", ROWS, ROWS, [256]),
    *((kind, f"recurrent_param {{ num_output: {n} {FILLER} }}", (30, batch, n), [30, batch])
      for kind in ("LSTM", "RNN") for n, batch in ((256, 32), (50, 1))),
]  # fmt: skip
FORWARD_ONLY = [
    ("Accuracy", "", ROWS, [256]),
    ("ArgMax", "argmax_param { top_k: 5 }", ROWS),
    ("Threshold", "", IMAGE),
    ("Embed", "embed_param { num_output: 300 input_dim: 9000 }", [30, 64]),
]
SOLVERS = ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"]


def dense(index, outputs, more=""):
    wiring = f'name: "x{index + 1}" type: "InnerProduct" bottom: "x{index}" top: "x{index + 1}" {more}'
    return f"layer {{ {wiring} inner_product_param {{ num_output: {outputs} {FILLER} }} }}\n"


def inputs(shapes):
    return "".join(f'input: "x{i}" input_shape {{ dim: {list(shape)} }}\n' for i, shape in enumerate(shapes))


def write(name, text):
    with open(name, "w") as file:
        file.write(text)
    return name


def pass_of(caffe, text, shapes, backward):
    net = caffe.Net(write("net", f"force_backward: {backward}\n" + inputs(shapes) + text), caffe.TRAIN)
    for i, shape in enumerate(shapes):
        values = np.random.RandomState(i).randn(*shape)
        if "Log" in text or "Power" in text:
            values = np.abs(values)
        net.blobs[f"x{i}"].data[...] = values > 0.5 if isinstance(shape, list) else values
    for name in net.outputs:
        net.blobs[name].diff[...] = 1
    last = len(net.layers) - 1
    return lambda: (net._forward(0, last), backward and net._backward(last, 0))


def cases(caffe):
    for case in CASES + FORWARD_ONLY:
        kind, settings, *shapes = case
        bottoms = " ".join(f'bottom: "x{i}"' for i in range(len(shapes)))
        text = f'layer {{ name: "it" type: "{kind}" {bottoms} top: "y" {settings} }}'
        label = " ".join(
            [kind, settings.partition("_param")[2].replace(FILLER, "").strip("{ }"), str(shapes[0])]
        )
        yield label, lambda t=text, s=shapes, b=case in CASES: pass_of(caffe, t, s, b)
    deep = "".join(dense(i, 64) for i in range(1000))
    yield "1,000 InnerProduct layers (32, 64)", lambda: pass_of(caffe, deep, [(32, 64)], True)
    for kind in SOLVERS:
        write("train", inputs([ROWS]) + dense(0, 3000, "loss_weight: 1"))
        settings = f'net: "train" type: "{kind}" base_lr: 0.001 lr_policy: "fixed" weight_decay: 0.001'
        yield (
            f"{kind} solver, 3 million weights",
            lambda s=settings: stepper(caffe.get_solver(write("solver", s))),
        )
    for source in ("Input", "MemoryData"):
        yield f"logistic regression from {source}, 1,000 steps", lambda s=source: regression(caffe, s, 1000)
    yield "logistic regression from Input, step(1)", lambda: regression(caffe, "Input", 1)
    for size in (1, 16):
        yield f"FCN's fc6 and fc7 to {size} x {size}, iter_size 4", lambda s=size: fcn_head(caffe, s)


def stepper(solver, count=1):
    return lambda: solver.step(count)


def sgd(caffe, net, more=""):
    settings = 'base_lr: 1e-9 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0005'
    return caffe.get_solver(write("solver", f'net: "{write("train", net)}" {settings} {more}'))


def regression(caffe, source, count):
    """Batches of 10 items, with 4 features and 2 classes."""
    shapes = {
        "Input": "input_param { shape { dim: [10, 4] } shape { dim: 10 } }",
        "MemoryData": "memory_data_param { batch_size: 10 channels: 4 height: 1 width: 1 }",
    }
    head = f'layer {{ name: "in" type: "{source}" top: "x0" top: "label" {shapes[source]} }}\n'
    loss = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "x1" bottom: "label" top: "loss" }'
    solver = sgd(caffe, head + dense(0, 2) + loss)
    items = np.random.RandomState(0).randn(1000, 4, 1, 1).astype(np.float32)
    labels = (items[:, :1] > 0).astype(np.float32)
    if source == "Input":
        solver.net.blobs["x0"].data[...] = items[:10, :, 0, 0]
        solver.net.blobs["label"].data[...] = labels[:10].ravel()
    else:
        solver.net.set_input_arrays(items, labels)
        solver.arrays = items, labels  # Caffe keeps only their addresses
    return stepper(solver, count)


def fcn_head(caffe, size):
    text, bottom = "force_backward: true\n" + inputs([(1, 512, size + 6, size + 6)]), "x0"
    for top, outputs, kernel in (("fc6", 4096, 7), ("fc7", 4096, 1), ("score", 21, 1)):
        settings = conv(f"num_output: {outputs} kernel_size: {kernel}") + " loss_weight: 1" * (top == "score")
        text += f'layer {{ name: "{top}" type: "Convolution" bottom: "{bottom}" top: "{top}" {settings} }}\n'
        for kind in ("ReLU", "Dropout") * (top != "score"):
            text += f'layer {{ name: "{kind}{top}" type: "{kind}" bottom: "{top}" top: "{top}" }}\n'
        bottom = top
    solver = sgd(caffe, text, "iter_size: 4")
    solver.net.blobs["x0"].data[...] = np.random.RandomState(0).randn(1, 512, size + 6, size + 6)
    return stepper(solver)


def work(engine, word):
    """Print each case's name and median time, waiting for a line of input before each."""
    for label, build in cases(importlib.import_module(engine)):
        if re.search(word, label):
            if not sys.stdin.readline():
                return
            run, times = build(), []
            for _ in range(3):
                run()
            while len(times) < 3 or sum(times) < 0.1:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            print(f"{label}|{statistics.median(times)}", flush=True)
            del run


def main(caffe_python, word=""):
    environment = untuned_environment()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder:
        options.update(cwd=folder, env=dict(environment, GLOG_minloglevel="2"))
        workers = [
            subprocess.Popen([python, os.path.abspath(__file__), "--work", engine, word], **options)
            for python, engine in ((sys.executable, "minicaffe"), (caffe_python, "caffe"))
        ]
        print("| case | minicaffe, ms | Caffe, ms | speed-up |\n|---|---|---|---|")
        while True:
            replies = []
            for worker in workers:
                time.sleep(0.1)  # lets the other's threads stop spinning
                with contextlib.suppress(BrokenPipeError):
                    print(file=worker.stdin, flush=True)
                replies.append(worker.stdout.readline().split("|"))
                if len(replies[-1]) < 2:
                    sys.exit(worker.wait() and f"{worker.args[3]} ended with status {worker.returncode}")
            ours, theirs = (1000 * float(seconds) for _, seconds in replies)
            print(f"| {replies[0][0]} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main(*sys.argv[1:])
