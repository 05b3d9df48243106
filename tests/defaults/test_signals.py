"""A signal that ends a script in `solver.solve()` loses no training."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sketch

import minicaffe

LAYERS = """in Input > x input_param { shape { dim: [1, 2] } }
    fc InnerProduct x > y inner_product_param { num_output: 1 } loss_weight: 1"""


def write_solver(more=""):
    settings = f'base_lr: 0.1 lr_policy: "fixed" max_iter: 9 snapshot_prefix: "s" {more}'
    Path("solver.prototxt").write_text(f"{settings} net_param {{ {sketch.text(LAYERS)} }}")


@pytest.fixture
def handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupted_in_step_3():
    solver = minicaffe.get_solver("solver.prototxt")
    solver.add_callback(lambda: solver.iter == 2 and signal.raise_signal(signal.SIGINT), lambda: None)
    return solver


@pytest.mark.parametrize(
    "settings, saves",
    [("", True), ("snapshot_after_train: false snapshot: 100", True), ("snapshot_after_train: false", False)],
)
def test_ctrl_c_saves_the_step_in_hand_and_then_interrupts(handler, settings, saves):
    write_solver(settings)
    with pytest.raises(KeyboardInterrupt):
        interrupted_in_step_3().solve()
    assert os.path.exists("s_iter_3.solverstate") == saves
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_scripts_own_handler_stays(handler):
    write_solver()
    signal.signal(signal.SIGINT, lambda *_: None)
    (solver := interrupted_in_step_3()).solve()
    assert solver.iter == 9


@pytest.mark.skipif(os.name == "nt", reason="there, nothing sends SIGTERM")
def test_sigterm_saves_and_then_ends_the_process():
    write_solver()
    script = """import minicaffe, signal
solver = minicaffe.get_solver("solver.prototxt")
solver.add_callback(lambda: solver.iter == 2 and signal.raise_signal(signal.SIGTERM), lambda: None)
solver.solve()"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -signal.SIGTERM
    assert os.path.exists("s_iter_3.solverstate")
