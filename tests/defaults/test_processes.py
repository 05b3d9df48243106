"""Launchers, forks and glog's settings."""

import multiprocessing
import os
from pathlib import Path

import pytest
import sketch
from runs import TINY, run

import minicaffe
from minicaffe import log, seeds
from minicaffe.backends import devices


@pytest.mark.parametrize(
    "variables",
    [
        {"PMI_RANK": "0", "PMI_SIZE": "4"},
        {"MV2_COMM_WORLD_SIZE": "2"},
        {"RANK": "1", "WORLD_SIZE": "2"},
        {"PMIX_RANK": "3"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
    ],
    ids=lambda variables: list(variables)[-1],
)
def test_ranks_under_a_launcher_do_not_each_train_alone(monkeypatch, variables):
    Path("tiny.prototxt").write_text(TINY)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "each would train alone" in run("minicaffe train tiny.prototxt --iterations 1", status=1)
    assert not Path("runs").exists()
    run("minicaffe train tiny.prototxt --iterations 1 --ranks 1")


def test_a_coordinator_is_all_that_such_a_launcher_needs(monkeypatch):
    asked = []

    def join(*given):
        asked.append(given)
        raise minicaffe.CaffeError("this is a stand-in")

    pytest.importorskip("jax")
    monkeypatch.setattr("minicaffe.backends.jax.hosts.join", join)
    monkeypatch.setenv("PMI_RANK", "2")
    monkeypatch.setenv("PMI_SIZE", "4")
    with pytest.raises(minicaffe.CaffeError, match="stand-in"):
        minicaffe.join_ranks("localhost:1")
    assert asked == [("localhost:1", 2, 4, None, None)]
    monkeypatch.setenv("PMI_SIZE", "1")
    assert devices.launched_place() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seeded", [False, True])
def test_forked_workers_draw_alike_only_after_a_seed(monkeypatch, seeded):
    layers = f"""in Input > x {sketch.shaped((1, 64))}
        drop Dropout x > y
        fc InnerProduct y > z {sketch.dense(1)}"""
    monkeypatch.setattr(seeds, "_is_seeded", seeded)
    inherited = sketch.net(layers, minicaffe.TRAIN)
    sketch.feed(inherited)
    inherited.forward()
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def draw():
        weights = sketch.net(layers, seed=None).params["fc"][0].data
        results.put((weights.tobytes(), inherited.forward(["y"])["y"].tobytes()))

    for worker in (context.Process(target=draw) for _ in range(2)):
        worker.start()
        worker.join()
        assert worker.exitcode == 0
    assert [first == second for first, second in zip(results.get(), results.get())] == [seeded] * 2


@pytest.mark.parametrize(
    "given, variables, in_file, on_stderr",
    [
        ((0, False), {}, True, False),
        ((0, False), {"alsologtostderr": "1"}, True, True),
        ((0, False), {"stderrthreshold": "0"}, True, True),
        ((), {}, True, True),
        ((), {"logtostderr": "true"}, False, True),
        ((0, True), {}, False, True),
    ],
)
def test_init_log_follows_glogs_variables(monkeypatch, capsys, given, variables, in_file, on_stderr):
    for name, value in {"log_dir": "logs", **variables}.items():
        monkeypatch.setenv(f"GLOG_{name}", value)
    monkeypatch.setattr(log.console, "level", log.LEVELS[0])
    minicaffe.init_log(*given)
    minicaffe.log("a line")
    minicaffe.init_log(0, True)
    assert any("a line" in path.read_text() for path in Path().glob("logs/caffe.log.*")) == in_file
    assert ("a line" in capsys.readouterr().err) == on_stderr


def test_commands_take_glogs_flags():
    Path("tiny.prototxt").write_text(TINY)
    line = (
        "caffe time -model tiny.prototxt -iterations 1 -log_dir logs -logbufsecs 0 -vmodule=a=1 -nolog_prefix"
    )
    assert "Total Time" in run(line)
    assert run(f"{line} -alsologtostderr=false -max_log_size 10") == ""
    assert "Total Time" in Path("logs/caffe.INFO").read_text()
