"""Python 3.15 installs minicaffe without h5py."""

import sys
from pathlib import Path

import pytest
from runs import run, write_project


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project()
    monkeypatch.setitem(sys.modules, "h5py", None)


def test_hdf5_data_says_what_to_install():
    assert "pip install h5py" in run("minicaffe train solver.prototxt", status=1)


def test_hdf5_snapshots_are_refused_before_any_training():
    layer = 'layer { name: "x" type: "DummyData" top: "x" dummy_data_param { shape { dim: 1 } } }'
    settings = 'base_lr: 1 lr_policy: "fixed" max_iter: 2 display: 1 snapshot_format: HDF5'
    Path("solver.prototxt").write_text(f"net_param {{ {layer} }} {settings}")
    output = run("caffe train -solver solver.prototxt -logtostderr", status=1)
    assert "pip install h5py" in output and "Iteration 0" not in output
