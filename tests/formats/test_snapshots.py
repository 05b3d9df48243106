import errno
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import minicaffe
from minicaffe.errors import CaffeError, MissingData
from minicaffe.formats import paths, prototxt
from minicaffe.formats.snapshots import Snapshots, newest, prefix_of, weights_of
from minicaffe.formats.state import VERSION, State, read_state
from minicaffe.formats.weights import SavedLayer, read_weights
from minicaffe.log import logger
from minicaffe.proto import caffe_pb2 as pb


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(value, iterations, prefix="out/net", hdf5=False, resumed_from=None):
    """Save, at each of `iterations`, a net whose one weight is `value`."""
    snapshots = Snapshots(prefix, hdf5)
    snapshots.prepare(resumed_from)
    array = np.float32([value])
    for at in iterations:
        pair = snapshots.save(
            at, "n", [SavedLayer(pb.LayerParameter(name="fc"), [array])], State(at, "", 0, [array])
        )
    return pair


def contents(state_path):
    state = read_state(state_path)
    (layer,) = read_weights(weights_of(state_path, state))
    assert layer.blobs[0] == state.history[0], "the weights are another run's"
    return state.history[0].item(), state.iter


@pytest.mark.parametrize("hdf5, suffix, kind", [(False, "", "binary proto"), (True, ".h5", "HDF5")])
def test_names_and_log_lines_are_caffes(hdf5, suffix, kind, monkeypatch):
    monkeypatch.setattr(logger, "info", (lines := []).append)
    weights, state = (path.as_posix() for path in run(1, [5], hdf5=hdf5))
    assert (weights, state) == (f"out/net_iter_5.caffemodel{suffix}", f"out/net_iter_5.solverstate{suffix}")
    assert len(os.listdir("out")) == 2
    assert read_state(state).learned_net == weights
    assert lines == [
        f"Snapshotting to {kind} file {weights}",
        f"Snapshotting solver state to {kind} file {state}",
    ]


def test_another_runs_files_move_to_a_numbered_folder(monkeypatch):
    monkeypatch.setattr(logger, "warning", (lines := []).append)
    run(1, [5, 10, 15])
    run(2, [5, 10])
    run(3, [5])
    assert os.path.join("out", "net_previous_1") in lines[0]
    assert contents("out/net_previous_1/net_iter_10.solverstate") == (1, 10)
    assert contents("out/net_previous_2/net_iter_5.solverstate") == (2, 5)
    assert contents("out/net_iter_15.solverstate") == (1, 15)
    assert contents("out/net_iter_5.solverstate") == (3, 5)


def test_a_run_replaces_its_own_files():
    _, state = run(1, [5, 5])
    run(1, [5], resumed_from=state)
    assert len(os.listdir("out")) == 2


def test_a_linked_snapshot_keeps_its_target(tmp_path):
    (tmp_path / "kept").write_text("precious")
    os.symlink("kept", "net_iter_5.caffemodel")
    run(1, [5], prefix="net")
    assert (tmp_path / "kept").read_text() == "precious"


@pytest.mark.parametrize("hdf5", [False, True])
def test_newest_is_the_last_saved_whatever_the_iterations_and_file_times(hdf5):
    run(1, [9, 100], hdf5=hdf5)
    assert contents(newest("out/net")) == (1, 100)
    run(2, [20], hdf5=hdf5)
    run(2, [30], hdf5=hdf5, resumed_from=newest("out"))
    shutil.copytree("out", "moved")
    shutil.rmtree("out")
    os.utime(next(name for name in os.scandir("moved") if "100.solverstate" in name.name), (2e9, 2e9))
    assert contents(newest("moved")) == contents(newest("moved/net")) == (2, 30)
    assert newest("moved/other") is newest("out") is None


def test_newest_passes_over_a_state_without_weights_and_other_prefixes():
    weights, _ = run(1, [5, 10])
    run(2, [50], prefix="out/net_2")
    weights.unlink()
    assert contents(newest("out/net")) == (1, 5)
    with pytest.raises(CaffeError, match="cannot find .*net_iter_10.caffemodel"):
        contents("out/net_iter_10.solverstate")


@pytest.mark.parametrize("failing_sync", [0, 1], ids=["state", "weights"])
def test_a_full_disk_leaves_the_folder_as_it_was(monkeypatch, failing_sync):
    run(1, [5])
    before, calls = sorted(os.listdir("out")), iter(range(9))

    def fsync(_):
        if next(calls) == failing_sync:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(CaffeError, match="cannot write .*net_iter_5.*No space left"):
        run(2, [5])
    assert sorted(set(os.listdir("out")) - {".net.lock"}) == before  # Windows keeps a held lock in a file
    assert contents(newest("out")) == (1, 5)


@pytest.mark.parametrize("prefix", ["file/net", "n" * 250])
def test_an_unusable_prefix_is_found_before_training(tmp_path, prefix):
    (tmp_path / "file").touch()
    with pytest.raises(CaffeError, match="cannot write snapshots"):
        Snapshots(prefix).prepare()


def test_a_killed_runs_partial_files_are_cleared(tmp_path):
    old, fresh = tmp_path / ".net_iter_5.caffemodel.00.part", tmp_path / ".net_iter_6.caffemodel.00.part"
    old.touch(), fresh.touch(), os.utime(old, (0, 0))
    Snapshots("net").prepare()
    assert list(tmp_path.iterdir()) == [fresh]


@pytest.mark.parametrize(
    "given, prefix", [("", "a/sgd"), ("a", "a/sgd"), ("new/", "new/sgd"), ("a/x", "a/x")]
)
def test_prefix_falls_back_on_the_solvers_name(given, prefix):
    os.mkdir("a")
    prototxt.write(pb.SolverParameter(snapshot_prefix=given), "a/sgd.prototxt")
    assert prefix_of(prototxt.read_solver("a/sgd.prototxt")).replace(os.sep, "/") == prefix


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (tmp_path / "f").write_text("old")
    with pytest.raises(KeyboardInterrupt), paths.atomic_write("f") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("f", "old")]


@pytest.mark.skipif(os.name == "nt", reason="needs links, modes and named pipes")
def test_a_write_keeps_links_permissions_and_pipes(tmp_path):
    (tmp_path / "f").touch(0o640)
    os.symlink("f", "link")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link", "pipe"):
        with paths.atomic_write(name) as file:
            file.write(b"new")
    assert os.read(reader, 9) == (tmp_path / "f").read_bytes() == b"new"
    os.close(reader)
    assert stat.S_IMODE(os.stat("f").st_mode) == 0o640


def test_paths_are_tried_in_the_working_directory_and_then_beside_the_file(tmp_path):
    os.mkdir("model")
    for name in ("both", "model/both", "model/only"):
        (tmp_path / name).touch()
    assert [paths.resolve(name, "model").as_posix() for name in ("both", "only")] == ["both", "model/only"]
    for name in ("neither", ""):
        with pytest.raises(MissingData, match="looked for"):
            paths.resolve(name, "model")


KEPT = Path(__file__).with_name("snapshots")


@pytest.mark.parametrize(
    "path", sorted(KEPT.glob("*/*.solverstate*")), ids=lambda p: f"{p.parent.name}{p.suffix}"
)
def test_a_snapshot_of_every_format_version_still_resumes(path):
    unbroken, resumed = (minicaffe.get_solver(KEPT / "solver.prototxt") for _ in range(2))
    for solver in (unbroken, resumed):
        for name in solver.net.inputs:
            solver.net.blobs[name].data[...] = 1
    unbroken.step(5)
    resumed.restore(path)
    assert resumed.iter == 3
    resumed.step(2)
    for expected, found in zip(unbroken.net.params["lstm"], resumed.net.params["lstm"], strict=True):
        np.testing.assert_allclose(found.data, expected.data, rtol=1e-5)  # they were saved on another CPU


def test_the_current_format_version_has_kept_snapshots():
    assert len(list(KEPT.glob(f"version_{VERSION}/*.solverstate*"))) == 2
