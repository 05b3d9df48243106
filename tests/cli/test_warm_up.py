"""After `minicaffe warm-up`, a net's first run compiles nothing."""

import subprocess
import sys
from pathlib import Path

import pytest

from minicaffe import cli
from minicaffe.backends.cpu.runtime import compiler, kernel_cache

NET = """
input: "data" input_shape { dim: [1, 16, 3, 3] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 32 kernel_size: 3 } }
"""
RUN = """
import sys, minicaffe, numpy as np
minicaffe.set_num_threads(3)
net = minicaffe.Net("net.prototxt", minicaffe.TEST)
net.params["conv"][0].data[...] = np.random.default_rng(0).random((32, 16, 3, 3))
for shape in (1, 16, 30, 45), (5, 16, 3, 3), (1, 16, 100, 77):
    net.blobs["data"].reshape(*shape)
    for _ in range(3):
        net.forward()
print("numba" in sys.modules)
"""


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """A folder with only the kernels that are asked for here. Most are copied from the usual one."""

    def link(variant, code, real=compiler._link):
        with monkeypatch.context() as patch:
            patch.setattr(kernel_cache, "folders", lambda: [tmp_path / "minicaffe" / kernel_cache.VERSION])
            kernel_cache.write(code)
        real(variant, code)

    def call(kernel, *arguments, real=compiler.Kernel.__call__):
        if compiler.current.noted is None:
            kernel.load(*arguments)
        return real(kernel, *arguments)

    monkeypatch.setattr(compiler, "_addresses", {})
    monkeypatch.setattr(compiler, "_link", link)
    monkeypatch.setattr(compiler.Kernel, "__call__", call)
    return tmp_path


def test_other_shapes_and_thread_counts_need_no_compiler(own_cache, monkeypatch, capsys):
    assert cli.main(["warm-up", "net.prototxt"]) == 0
    assert f"The kernels are in {kernel_cache.folders()[0]}" in capsys.readouterr().out
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(own_cache))
    done = subprocess.run([sys.executable, "-c", RUN], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr


def test_training_needs_the_solvers_kernel(own_cache):
    assert cli.main(["warm-up", "lenet", "--train"]) == 0
    assert {"update", "correlate"} <= {
        file.name.rpartition("_")[0].rstrip("_0") for file in own_cache.rglob("*.kernel")
    }


def test_a_cache_that_cannot_be_written_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(kernel_cache, "folders", lambda: [Path("net.prototxt", "cache")])
    assert cli.main(["warm-up", "net.prototxt"]) == 1
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_a_faulty_net_is_reported(capsys):
    Path("net.prototxt").write_text(NET.replace("kernel_size: 3", "kernel_size: 5"))
    assert cli.main(["warm-up", "net.prototxt"]) == 1
    assert 'layer "conv"' in capsys.readouterr().err
