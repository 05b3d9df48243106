"""Two processes on one snapshot prefix or run folder."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sketch
from runs import TINY, run

from minicaffe import CaffeError

LAYERS = """in Input > x input_param { shape { dim: [1, 2] } }
    fc InnerProduct x > y inner_product_param { num_output: 1 } loss_weight: 1"""
SETTINGS = 'base_lr: 0.1 lr_policy: "fixed" max_iter: 2 snapshot: 1 snapshot_prefix: "{}"'


@contextlib.contextmanager
def other_process(code):
    """One that has run `code` and lives on, until it is killed at the end."""
    command = [sys.executable, "-c", f"{code}\nprint(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        process.kill()


def test_a_prefix_in_use_is_refused_until_its_process_dies():
    with other_process("from minicaffe.formats.snapshots import *; s = Snapshots('out/a'); s.prepare()"):
        solver = sketch.solver(LAYERS, SETTINGS.format("out/../out/a"))
        with pytest.raises(
            CaffeError, match="another run, which is still going, is using the snapshot prefix"
        ):
            solver.solve()
        assert solver.iter == 0
        sketch.solver(LAYERS, SETTINGS.format("out/b")).solve()
    solver.solve()
    assert len(os.listdir("out")) == 8  # two pairs of snapshots for each, and no lock file


def test_solvers_of_one_process_share_a_prefix_and_solve_gives_it_up():
    first, second = (sketch.solver(LAYERS, SETTINGS.format("a")) for _ in range(2))
    first.step(1)
    second.solve()
    assert os.path.exists(".a.lock")
    first.solve()
    assert not os.path.exists(".a.lock")


def test_a_folder_in_use_refuses_a_new_run_and_a_resume_and_is_left_as_it_is():
    Path("tiny.prototxt").write_text(TINY)
    run("minicaffe train tiny.prototxt --iterations 2 --out out")
    before = {path: path.read_bytes() for path in Path("out").glob("[!.]*")}
    with other_process("from minicaffe.training.folder import *; lock = RunFolder(Path('out')).lock()"):
        for flags in "tiny.prototxt --out out", "--resume out --iterations 4":
            assert 'still going, is using the folder "out"' in run(f"minicaffe train {flags}", status=1)
    assert {path: path.read_bytes() for path in Path("out").glob("[!.]*")} == before
    run("minicaffe train --resume out --iterations 4")
    assert not list(Path("out").glob(".*"))
