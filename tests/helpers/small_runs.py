"""Small nets and solvers, for comparing one way of running them with another."""

from pathlib import Path

import numpy as np
from stores import pixels, raw_records, write_database

import minicaffe

FILLER = 'weight_filler { type: "xavier" } bias_filler { value: 0.1 }'
CONV = f"""
layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param {{ num_output: 4 kernel_size: 3 {FILLER} }} }}
"""
NORM = """
layer { name: "bn" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "scale" type: "Scale" bottom: "conv" top: "conv" scale_param { bias_term: true } }
"""
DROP = 'layer { name: "drop" type: "Dropout" bottom: "conv" top: "conv" }'
TWICE = """
layer { name: "twice" type: "Python" bottom: "conv" top: "conv"
  python_param { module: "small_runs" layer: "Twice" } }
"""
HEAD = f"""
layer {{ name: "relu" type: "ReLU" bottom: "conv" top: "conv" }}
layer {{ name: "pool" type: "Pooling" bottom: "conv" top: "pool"
  pooling_param {{ kernel_size: 3 stride: 2 }} }}
layer {{ name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
  inner_product_param {{ num_output: 5 {FILLER} }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }}
"""
SETTINGS = (
    'base_lr: 0.05 lr_policy: "inv" gamma: 0.1 power: 1 momentum: 0.9 weight_decay: 0.01 random_seed: 3'
)


class Twice(minicaffe.Layer):
    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 2 * top[0].diff


def net_file(batch=4, middle="", labels=None, transform="scale: 0.01 mean_value: 120"):
    """In the current folder. Its database has 50 images."""
    if not Path("db").exists():
        write_database("db", raw_records(pixels(50, 2, 8, 8), labels or [i % 5 for i in range(50)]))
    source = f"""layer {{ name: "data" type: "Data" top: "data" top: "label" transform_param {{ {transform} }}
      data_param {{ source: "db" backend: LMDB batch_size: {batch} }} }}"""
    Path("net.prototxt").write_text(source + CONV + middle + HEAD)
    return "net.prototxt"


def solver_file(more="", settings=SETTINGS, **net):
    Path("solver.prototxt").write_text(f'net: "{net_file(**net)}" snapshot_prefix: "run" {settings} {more}')
    return "solver.prototxt"


def solver(more="", gpu=None, **options):
    """On the CPU back end, or on one or several GPUs. The mode stays so."""
    minicaffe.set_mode_cpu()
    if gpu is not None:
        minicaffe.set_device(gpu)
        minicaffe.set_mode_gpu()
    return minicaffe.get_solver(solver_file(more, **options))


def weights(net):
    return {
        f"{name}/{i}": blob.data.copy() for name, blobs in net.params.items() for i, blob in enumerate(blobs)
    }


def everything(net):
    blobs = {**net.blobs, **{f"{name}/{i}": b for name, bs in net.params.items() for i, b in enumerate(bs)}}
    return {
        f"{name} {side}": getattr(b, side).copy() for name, b in blobs.items() for side in ("data", "diff")
    }


def assert_same(found, wanted, tolerance=1e-4):
    """Each array's error, relative to its norm, as the conformance cases measure it."""
    assert list(found) == list(wanted)
    for name, values in wanted.items():
        assert np.shape(found[name]) == np.shape(values), name
        error = np.linalg.norm(np.ravel(found[name] - values)) / max(np.linalg.norm(np.ravel(values)), 1e-3)
        assert error <= tolerance, f"{name}: {error:.3g}"


class Listener:
    def __init__(self):
        self.steps = []

    def on_step(self, solver, loss, rate):
        self.steps.append((solver.iter, loss, rate))

    def on_test(self, solver, index, scores):
        pass
