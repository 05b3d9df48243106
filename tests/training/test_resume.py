"""Signals, kills and full disks lose nothing, and a resumed run ends as an unbroken one."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from runs import SOLVER, TINY, messages, run, weights, write_project

from minicaffe.executors.cpu import CpuTransaction
from minicaffe.solver import Solver
from minicaffe.training import watchers
from minicaffe.training.logs import read_curves

resource = pytest.importorskip("resource", reason="these signals and limits are POSIX's")

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "100"}
# 83 steps of 48 are one epoch, so a break at 90 is inside the second shuffle.
TRAIN = "minicaffe train tiny.prototxt --iterations 100 --lr 0.03"


@pytest.fixture
def signal_at(monkeypatch):
    """Arrange for a signal to arrive, once, in the middle of an iteration."""

    def arrange(iteration, number):
        start, commit, solvers, pending = Solver.__init__, CpuTransaction.commit, [], [number]

        def noted(solver, *arguments, **options):
            solvers.append(solver)
            start(solver, *arguments, **options)

        def interrupted(update):
            if pending and solvers[-1].iter == iteration - 1:
                signal.raise_signal(pending.pop())
            commit(update)

        monkeypatch.setattr(Solver, "__init__", noted)
        monkeypatch.setattr(CpuTransaction, "commit", interrupted)

    return arrange


def printed_command(log):
    return re.search(r"To go on: (.*)", log)[1]


def metrics(folder):
    return [
        re.sub(r",[^,]*", "", line, count=1) for line in Path(folder, "metrics.csv").read_text().split("\n")
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_printed_command_resumes_exactly(number, signal_at):
    run(f"{TRAIN} --out unbroken")
    handler = signal.getsignal(number)
    signal_at(90, number)
    log = run(f"{TRAIN} --out 'my run'")
    assert Path("my run/tiny_iter_90.solverstate").exists()
    assert signal.getsignal(number) == handler
    run(printed_command(log))
    assert weights("my run/tiny_iter_100.caffemodel") == weights("unbroken/tiny_iter_100.caffemodel")
    assert metrics("my run") == metrics("unbroken")


def test_sighup_saves_and_goes_on(signal_at):
    signal_at(40, signal.SIGHUP)
    run(TRAIN)
    assert {path.stem for path in Path("runs/tiny").glob("*.solverstate")} == {
        "tiny_iter_40",
        "tiny_iter_100",
    }


@pytest.mark.parametrize(
    "flags, number, saved",
    [
        ("-sigint_effect none", signal.SIGINT, {20}),
        ("-sigint-effect=snapshot", signal.SIGINT, {7, 20}),
        ("--sighup_effect stop", signal.SIGHUP, {7}),
    ],
)
def test_caffes_signal_flags(flags, number, saved, signal_at):
    write_project()
    signal_at(7, number)
    run(f"caffe train -solver solver.prototxt {flags}")
    assert {path.stem for path in Path("snapshots").iterdir()} == {f"own_iter_{n}" for n in saved}


def test_caffe_saves_on_sigterm_even_without_snapshot_after_train(signal_at):
    write_project()
    Path("solver.prototxt").write_text(SOLVER + "snapshot: 20 snapshot_after_train: false")
    run("caffe train -solver solver.prototxt")
    expected = weights("snapshots/own_iter_20.caffemodel")
    shutil.rmtree("snapshots")
    signal_at(13, signal.SIGTERM)
    run(printed_command(run("caffe train -solver solver.prototxt")))
    assert weights("snapshots/own_iter_20.caffemodel") == expected


@pytest.mark.parametrize(
    "words",
    [
        "--resume",
        "--resume tiny.prototxt",
        "runs/tiny-2/solver.prototxt --resume",
        "--resume --out runs/tiny-2",
        "tiny.prototxt --snapshot runs/tiny-2/tiny_iter_30.solverstate",
    ],
)
def test_every_way_to_resume_remembers_the_options(words, signal_at):
    run(TRAIN)
    signal_at(30, signal.SIGINT)
    run(TRAIN)
    assert "Resuming from runs/tiny-2/tiny_iter_30" in run(f"minicaffe train {words}")
    assert weights("runs/tiny-2/tiny_iter_100.caffemodel") == weights("runs/tiny/tiny_iter_100.caffemodel")


def test_resuming_after_the_folder_has_moved_and_the_net_file_is_gone(signal_at):
    run(f"{TRAIN} --out unbroken")
    signal_at(30, signal.SIGINT)
    run(TRAIN)
    shutil.move("runs/tiny", "elsewhere", copy_function=shutil.copy)
    Path("tiny.prototxt").unlink()
    run("minicaffe train --resume elsewhere")
    assert weights("elsewhere/tiny_iter_100.caffemodel") == weights("unbroken/tiny_iter_100.caffemodel")


def test_resuming_a_solver_follows_its_edits_and_can_take_over_from_caffe():
    write_project()
    run("minicaffe train solver.prototxt --iterations 40 --out unbroken")
    run("caffe train -solver solver.prototxt")
    for last in 30, 40:
        Path("solver.prototxt").write_text(SOLVER.replace("max_iter: 20", f"max_iter: {last}"))
        assert f"snapshots/own_iter_{last - 10}.solverstate" in run(
            "minicaffe train solver.prototxt --resume"
        )
    assert weights("snapshots/own_iter_40.caffemodel") == weights("unbroken/own_iter_40.caffemodel")


def test_going_back_to_an_older_snapshot_rewinds_the_curves():
    run(f"{TRAIN} --set 'snapshot: 50'")
    rows, curves = metrics("runs/tiny"), read_curves(Path("runs/tiny/train.log"))
    run("minicaffe train --snapshot runs/tiny/tiny_iter_50.solverstate")
    assert metrics("runs/tiny") == rows
    assert read_curves(Path("runs/tiny/train.log"))["test", "accuracy"] == curves["test", "accuracy"]


def test_a_run_never_resumes_from_another_runs_snapshot():
    write_project()
    run("minicaffe train solver.prototxt")
    run("minicaffe train solver.prototxt --lr 0.01 --set 'snapshot_after_train: false'")
    assert "had saved nothing yet" in run("minicaffe train solver.prototxt --resume")
    assert "is not of" in run("minicaffe train tiny.prototxt --resume --out runs/own_net", status=1)


def test_a_failed_resume_leaves_the_run_as_it_was():
    run(TRAIN)
    before = {path: path.read_bytes() for path in Path("runs/tiny").iterdir()}
    Path("tiny.prototxt").write_text(TINY.replace("num_output: 16", "num_output: 17"))
    run(f"{TRAIN} --resume", status=1)
    assert {path: path.read_bytes() for path in Path("runs/tiny").iterdir()} == before


def test_a_long_run_saves_by_the_clock_and_keeps_only_the_latest(monkeypatch):
    monkeypatch.setattr(watchers, "AUTOSAVE_SECONDS", 0)
    run("minicaffe train tiny.prototxt --iterations 8")
    assert {path.stem for path in Path("runs/tiny").glob("*_iter_*")} == {"tiny_iter_7", "tiny_iter_8"}


def test_divergence_names_the_layer_and_saves_nothing():
    log = run("minicaffe train tiny.prototxt --lr 1e30", status=1)
    assert re.search(r'layer "\w+": training has diverged', log)
    assert "diverged" in Path("runs/tiny/train.log").read_text()
    assert not list(Path("runs/tiny").glob("*.caffemodel"))


def test_a_full_disk_loses_nothing_that_was_saved(signal_at):
    run(f"{TRAIN} --out unbroken")
    signal_at(30, signal.SIGINT)
    run(TRAIN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2500, limits[1]))  # too little for log, metrics or weights
    try:
        log = run("minicaffe train --resume", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Training goes on without" in log
    assert "cannot write" in log and "Traceback" not in log
    assert "tiny_iter_30" in run("minicaffe train --resume")
    assert weights("runs/tiny/tiny_iter_100.caffemodel") == weights("unbroken/tiny_iter_100.caffemodel")


def test_sigkill_at_random_moments():
    command = [sys.executable, ROOT / "tests" / "helpers" / "killing.py", "--kills", "5"]
    assert "5 kills resumed exactly" in subprocess.check_output(command, env=ENVIRONMENT, text=True)


def test_a_terminal_shows_a_bar_and_closing_it_does_not_stop_the_run_from_saving():
    terminal, line = os.openpty()
    command = [sys.executable, "-m", "minicaffe", "train", "tiny.prototxt", "--iterations", "100000"]
    with subprocess.Popen([*command, "--set", "test_interval: 50"], stderr=line, env=ENVIRONMENT) as process:
        os.close(line)
        shown = b""
        try:
            while not re.search(rb"/100000.*loss \d.*accuracy 0\.\d.*it/s.*\d\d:\d\d", shown):
                shown += os.read(terminal, 4096)
        finally:
            os.close(terminal)
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert shown.startswith(b"No --data was given") and b"Creating Layer" not in shown
    assert "To go on" in messages(Path("runs/tiny/train.log").read_text())[-1]
    assert list(Path("runs/tiny").glob("*.solverstate"))


def test_a_run_in_bfloat16_resumes_in_it_bit_for_bit(monkeypatch):
    monkeypatch.setattr("minicaffe.executors.cpu_can_use_bfloat16", lambda: True)
    train = "minicaffe train lenet --seed 1 --iterations 6 --set 'snapshot: 3' --set 'test_iter: 1'"
    run(f"{train} --out exact")
    run(f"{train} --out rounded --precision bfloat16")
    last = Path("rounded/lenet_iter_6.caffemodel")
    wanted = last.read_bytes()
    assert wanted != Path("exact", last.name).read_bytes()
    for path in last, last.with_suffix(".solverstate"):
        path.unlink()
    run("minicaffe train --resume rounded")
    assert last.read_bytes() == wanted
