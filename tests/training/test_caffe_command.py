import re
from pathlib import Path

import pytest
from runs import SOLVER, messages, run, weights, write_project


def shapes_of(log):
    """The messages, with each number as N."""
    return [re.sub(r"(?<![\w#])\d[\d.]*(e-\d+)?", "N", line) for line in messages(log)]


def test_train_logs_caffes_lines_and_writes_only_where_the_solver_says():
    write_project()
    Path("solver.prototxt").write_text(SOLVER.replace("max_iter: 20", "max_iter: 10"))
    log = run("caffe --solver=solver.prototxt -iterations 3 train")
    test = [
        "Iteration N, Testing net (#0)",
        "    Test net output #0: accuracy = N",
        "    Test net output #1: loss = N (* N = N loss)",
    ]
    lines = [line for line in shapes_of(log) if not line.startswith("Compiling")]
    assert lines[lines.index("Solver scaffolding done.") + 1 :] == [
        "Starting Optimization",
        "Solving Own Net",
        "Learning Rate Policy: step",
        *test,
        "Iteration N (N iter/s, Ns/N iters), loss = N",
        "    Train net output #0: loss = N (* N = N loss)",
        "Iteration N, lr = N",
        "Snapshotting to binary proto file snapshots/own_iter_10.caffemodel",
        "Snapshotting solver state to binary proto file snapshots/own_iter_10.solverstate",
        "Iteration N, loss = N",
        *test,
        "Optimization Done.",
        "Optimization Done.",
    ]
    assert not Path("runs").exists()
    assert messages(Path("caffe.INFO").read_text()) == messages(log)


def test_both_commands_train_to_the_same_weights_and_give_the_same_score():
    write_project()
    trained = run("caffe train -solver solver.prototxt")
    run("minicaffe train solver.prototxt --out out")
    assert weights("snapshots/own_iter_20.caffemodel") == weights("out/own_iter_20.caffemodel")
    loss = re.findall(r"Test net output #1: (.*)", trained)[-1]
    for program in "caffe", "minicaffe":
        log = run(f"{program} test -model net.prototxt -weights out/own_iter_20.caffemodel -iterations 3")
        assert messages(log)[-1] == loss
        batch = ["Batch N, accuracy = N", "Batch N, loss = N"]
        means = ["Loss: N", "accuracy = N", "loss = N (* N = N loss)"]
        assert shapes_of(log)[-10:] == ["Running for N iterations.", *batch * 3, *means]


@pytest.mark.parametrize("program", ["caffe", "minicaffe"])
def test_time(program):
    lines = shapes_of(run(f"{program} time -model tiny.prototxt -iterations 2 -phase TEST -weights ignored"))
    assert lines.count("Iteration: N forward-backward time: N ms.") == 2
    assert {"       fc1\tforward: N ms.", "  accuracy\tbackward: N ms.", "Initial loss: N"} <= set(lines)
    assert lines[-3:] == ["Average Forward-Backward: N ms.", "Total Time: N ms.", "*** Benchmark ends ***"]


def test_stage_and_level_reach_only_the_train_net():
    write_project()
    with open("net.prototxt", "a") as net:
        net.write('layer { name: "extra" type: "Silence" bottom: "fc1" include { stage: "b" min_level: 2 } }')
    assert run("caffe train -solver solver.prototxt -stage a,b -level 2").count("Creating Layer extra") == 1
    assert "Creating Layer extra" not in run("caffe train -solver solver.prototxt -stage a,b")


def test_flag_files_and_glogs_flags():
    Path("flags").write_text("# timing\r\n--model=tiny.prototxt\r\n\r\n-iterations=1\r\n-minloglevel=2\r\n")
    assert run("caffe time -flagfile flags -log_dir logs") == ""
    assert "Testing for 1 iterations." in Path("logs/caffe.INFO").read_text()


@pytest.mark.parametrize(
    "words, status, said",
    [
        ("-version", 0, "caffe version 1.0.0\n"),
        ("-help", 0, "device_query"),
        ("", 1, "usage: caffe COMMAND"),
        ("device_query", 0, "Querying GPUs"),
        ("device_query -gpu 99", 1, 'no GPU "99"'),
        ("trian", 1, 'did you mean "train"'),
        ("train", 1, "] caffe train needs -solver"),
        ("test -model tiny.prototxt", 1, "needs -weights"),
        ("train -solver tiny.prototxt", 1, "this is a net file"),
        ("train -solve x", 1, "unknown command line flag 'solve'"),
    ],
)
def test_exit_status(words, status, said):
    assert said in run(f"caffe {words}", status)
