"""`import caffe`, and its small functions."""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

import caffe
import pytest

import minicaffe

PACKAGE = Path(minicaffe.__file__).parent
SUBMODULES = [
    "_caffe",
    "classifier",
    "coord_map",
    "detector",
    "dnn",
    "draw",
    "io",
    "net_spec",
    "proto",
    "proto.caffe_pb2",
    "pycaffe",
]


def python(code, **variables):
    path = os.pathsep.join(map(str, [PACKAGE.parent, PACKAGE / "alias"]))
    environment = {**os.environ, "PYTHONPATH": path, "GLOG_minloglevel": "0", **variables}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )


@pytest.mark.parametrize("name", SUBMODULES)
def test_both_names_give_one_module(name):
    module = importlib.import_module(f"caffe.{name}")
    assert caffe is minicaffe and module is importlib.import_module(f"minicaffe.{name}")
    assert module.__spec__.name == f"minicaffe.{name}"


def test_names():
    assert (caffe.TRAIN, caffe.TEST, caffe.__version__) == (0, 1, "1.0.0")
    assert all(getattr(caffe, name) is getattr(caffe._caffe, name) for name in caffe.__all__)
    assert set(caffe.__all__) <= set(dir(caffe))
    assert caffe.pycaffe.Net is caffe.Net and issubclass(caffe.Detector, caffe.Net)
    assert caffe.proto.caffe_pb2.SolverParameter.GPU == caffe.params.Solver.GPU == 1
    assert not hasattr(caffe, "absent") and (PACKAGE / "py.typed").exists()
    with pytest.raises(ModuleNotFoundError, match="caffe.absent"):
        importlib.import_module("caffe.absent")


def test_importing_is_silent_and_loads_nothing_heavy():
    heavy = "{'numba', 'h5py', 'jax', 'onnx', 'cv2'}"
    done = python(
        f"import caffe.io, caffe.dnn, sys; from caffe import layers; assert not {heavy} & set(sys.modules)"
    )
    assert done.stdout + done.stderr == ""


def test_log_obeys_glog_minloglevel_and_init_log():
    code = (
        "import caffe; caffe.init_log(); caffe.log('50% quiet'); caffe.init_log(0, True); caffe.log('loud')"
    )
    [line] = python(code, GLOG_minloglevel="2").stderr.splitlines()
    assert line.startswith("I") and line.endswith("] loud")


def test_layer_type_list():
    types = caffe.layer_type_list()
    assert types == sorted(types) and {"Convolution", "Data", "InnerProduct", "Python"} <= set(types)


def test_random_seed_decides_fillers_and_masks(net_of):
    def sample(seed):
        caffe.set_mode_cpu()
        caffe.set_random_seed(seed)
        text = """input: "x" input_shape { dim: 1 dim: 1 }
            layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"
                    inner_product_param { num_output: 40 bias_filler { type: "gaussian" } } }
            layer { name: "drop" type: "Dropout" bottom: "y" top: "y" }"""
        return net_of(text, caffe.TRAIN).forward()["y"].tolist()

    assert sample(1) == sample(1) != sample(2)


def test_ranks():
    assert (caffe.solver_count(), caffe.solver_rank(), caffe.has_nccl()) == (1, 0, False)
    try:
        caffe.set_solver_count(3), caffe.set_solver_rank(2), caffe.set_multiprocess(True)
        assert (caffe.solver_count(), caffe.solver_rank()) == (3, 2)
    finally:
        caffe.set_solver_count(1), caffe.set_solver_rank(0)
    with pytest.raises(caffe.CaffeError, match="--gpu"):
        caffe.NCCL(None, "")


def test_timer():
    timer = caffe.Timer()
    assert timer.ms == 0
    timer.start()
    time.sleep(0.01)
    timer.stop()
    assert timer.ms == timer.ms >= 10
