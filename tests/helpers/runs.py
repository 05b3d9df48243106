"""Small nets and data for tests of training, and the commands run in this process."""

import contextlib
import io
import re
import shlex
from pathlib import Path

import numpy as np

from minicaffe import cli
from minicaffe.cli import caffe
from minicaffe.formats.weights import read_weights

INPUT = """layer {
  name: "input" type: "Input" top: "data" top: "label"
  input_param { shape { dim: 48 dim: 1 dim: 28 dim: 28 } shape { dim: 48 } }
}
"""
HIDDEN = """layer {
  name: "fc1" type: "InnerProduct" bottom: "data" top: "fc1"
  inner_product_param { num_output: 16 weight_filler { type: "xavier" } }
}
layer { name: "relu1" type: "ReLU" bottom: "fc1" top: "fc1" }
layer { name: "drop1" type: "Dropout" bottom: "fc1" top: "fc1" dropout_param { dropout_ratio: 0.1 } }
"""
HEAD = """layer {
  name: "fc2" type: "InnerProduct" bottom: "fc1" top: "fc2"
  inner_product_param { num_output: 10 weight_filler { type: "xavier" } }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc2" bottom: "label" top: "loss" }
layer { name: "accuracy" type: "Accuracy" bottom: "fc2" bottom: "label" top: "accuracy"
        include { phase: TEST } }
"""
TINY = f'name: "tiny"\n{INPUT}{HIDDEN}{HEAD}'

STORED = """layer {
  name: "data" type: "HDF5Data" top: "data" top: "label" include { phase: TRAIN }
  hdf5_data_param { source: "train.txt" batch_size: 7 shuffle: true }
}
layer {
  name: "data" type: "HDF5Data" top: "data" top: "label" include { phase: TEST }
  hdf5_data_param { source: "test.txt" batch_size: 10 }
}
"""
SOLVER = """net: "net.prototxt"
base_lr: 0.1 momentum: 0.9 lr_policy: "step" stepsize: 15 gamma: 0.5
max_iter: 20 display: 10 test_iter: 3 test_interval: 10 random_seed: 5
snapshot_prefix: "snapshots/own"
"""


def clusters(count, seed=0, classes=3):
    """Points that any net can tell apart."""
    labels = np.arange(count) % classes
    points = 2 * np.eye(6)[labels] + np.random.default_rng(seed).normal(0, 0.2, (count, 6))
    return {"data": points.astype(np.float32), "label": labels.astype(np.float32)}


def write_project(folder=Path()):
    """A Caffe project: a solver, a net with data layers, and their data."""
    import h5py

    folder.mkdir(exist_ok=True)
    for name, count in ("train", 60), ("test", 30):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.update(clusters(count, seed=count))
        (folder / f"{name}.txt").write_text(f"{name}.h5\n")
    (folder / "net.prototxt").write_text(f'name: "Own Net"\n{STORED}{HIDDEN}{HEAD}')
    (folder / "solver.prototxt").write_text(SOLVER)


def run(line, status=0):
    """Run a command line that starts with "minicaffe" or "caffe", and give what it printed."""
    program, *words = shlex.split(line, comments=True)
    output = io.StringIO()
    with contextlib.redirect_stderr(output), contextlib.redirect_stdout(output):
        result = {"minicaffe": cli.main, "caffe": caffe.main}[program](words)
    assert result == status, output.getvalue()
    return output.getvalue()


def messages(log):
    return re.findall(r"^[IWEF]\d{4} \S+ +\d+ \S+:\d+\] (.*)", log, re.MULTILINE)


def final_accuracy(log):
    return float(messages(log)[-1].removeprefix("Final test accuracy: "))


def weights(path):
    return [blob.tobytes() for layer in read_weights(path) for blob in layer.blobs]
