"""Several devices, in one process and in two."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import small_runs
from small_runs import DROP, NORM, TWICE, Listener, assert_same, solver, solver_file, weights
from stores import batch, pixels, source, write_image

import minicaffe
from minicaffe.backends import devices


@pytest.fixture
def four():
    if len(devices.available()) < 4:
        pytest.skip("needs four devices")
    return range(4)


@pytest.mark.parametrize(
    "more, middle",
    [("", ""), ("iter_size: 2 clip_gradients: 0.5", ""), ("", TWICE)],
    ids=["one_program", "accumulated_and_clipped", "python_layer"],
)
def test_four_devices_match_one_at_the_summed_batch(four, more, middle):
    results = []
    for gpu, size in (0, 12), (four[::-1], 3):
        run = solver(f"{more} test_iter: 1 test_interval: 7", gpu, batch=size, middle=middle)
        run.observers.append(listener := Listener())
        run.step(12)
        results.append(weights(run.net) | {"steps": np.array(listener.steps)[:, 1]})
    assert_same(*results)
    assert run.net.blobs["pool"].data.shape[0] == 3


def test_each_device_has_its_own_masks_and_statistics_are_averaged(four):
    run = solver(gpu=four, middle=NORM + DROP)
    before = weights(run.net)
    run.step(1)
    masks = [np.asarray(ops.uniform(ops.key(1, 2, 3), (64,))) for ops in run._accelerated.replicas.ops]
    assert len({mask.tobytes() for mask in masks}) == 4
    whole = solver(batch=16, middle=NORM + DROP)
    assert_same(weights(whole.net), before, 0)
    whole.step(1)
    assert_same({"mean": run.net.params["bn"][0].data}, {"mean": whole.net.params["bn"][0].data})


def test_a_bad_label_on_any_device_is_refused(four):
    run = solver(gpu=four, labels=[9 if i == 19 else 0 for i in range(50)])
    with pytest.raises(minicaffe.CaffeError, match="label 9 is out of range"):
        run.step(5)
    assert run.iter == 1


def test_ranks_take_shares_of_a_shuffled_list(four):
    for number in range(8):
        write_image(Path(f"{number}.png"), pixels(3, 2, 2))
    Path("list").write_text("".join(f"{number}.png {number}\n" for number in range(8)))
    minicaffe.set_device(four)
    minicaffe.set_mode_gpu()
    text, seen = 'type: "ImageData" image_data_param { source: "list" batch_size: 2 shuffle: true }', []
    for place in four:
        with devices.as_replica(place):
            seen += batch(source(text, minicaffe.TRAIN), 0)[1].tolist()
    assert sorted(seen) == list(range(8)) != seen
    assert minicaffe.solver_count() == 1


def test_devices_must_be_chosen_before_the_solver_is_made(four):
    run = solver(gpu=0)
    minicaffe.set_device(four)
    with pytest.raises(minicaffe.CaffeError, match="before making the solver"):
        run.step(1)


def test_an_input_layer_cannot_feed_several(four):
    run = solver(gpu=four)
    inputs = 'input: "data" input_shape { dim: 1 dim: 2 dim: 8 dim: 8 } input: "label" input_shape { dim: 1 }'
    Path("net.prototxt").write_text(inputs + small_runs.CONV + small_runs.HEAD)
    run = minicaffe.get_solver("solver.prototxt")
    with pytest.raises(minicaffe.CaffeError, match="cannot feed several GPUs"):
        run.step(1)


@contextmanager
def two_ranks(*words):
    """`minicaffe train` twice on loopback, with all that joining needs given outright."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    path = os.pathsep.join(
        str(Path(module.__file__).parents[up]) for module, up in ((minicaffe, 1), (small_runs, 0))
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": path}
    environment.pop("GLOG_minloglevel", None)
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            flags = ["--gpu", "0", "--coordinator", address, "--ranks", "2", "--rank", rank]
            log = stack.enter_context(open(f"rank{rank}.log", "w"))
            command = [sys.executable, "-m", "minicaffe", "train", *words, *flags]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, stderr=log)))
            stack.callback(ranks[-1].kill)
        yield ranks


def wait_for(pattern, ranks):
    deadline = time.monotonic() + 600
    while not list(Path().glob(pattern)):
        assert time.monotonic() < deadline and all(rank.poll() is None for rank in ranks), logs()
        time.sleep(0.02)


def logs():
    return [Path(f"rank{rank}.log").read_text() for rank in "01"]


def saved(path):
    return weights(minicaffe.Net("net.prototxt", minicaffe.TEST, weights=path))


def test_two_processes_match_one_device_survive_a_loss_and_stop_together():
    settings = small_runs.SETTINGS.replace("0.05", "0.005")
    one = solver(gpu=0, batch=8, settings=settings)
    one.step(20)
    file = solver_file(
        "snapshot: 20 max_iter: 1000000 display: 10 test_iter: 1 test_interval: 15", settings, batch=4
    )
    with two_ranks(file, "--out", "out") as ranks:
        wait_for("out/run_iter_20.solverstate", ranks)
        ranks[1].kill()
        assert ranks[0].wait(300) != 0
    assert_same(saved("out/run_iter_20.caffemodel"), weights(one.net))
    assert "Iteration 10 " in logs()[0] and "Iteration" not in logs()[1]
    assert "another rank was lost" in logs()[0] and "Traceback" not in logs()[0]

    last = max(int(path.stem.rpartition("_")[2]) for path in Path("out").glob("*.solverstate"))
    with two_ranks("--resume", "out") as ranks:
        wait_for(f"out/run_iter_{last + 20}.solverstate", ranks)
        ranks[1].send_signal(signal.SIGTERM)
        assert [rank.wait(300) for rank in ranks] == [0, 0], logs()
    assert "Stopped at iteration" in logs()[0] and not Path("runs").exists()
    one.restore(f"out/run_iter_{last}.solverstate")
    one.step(20)
    assert_same(saved(f"out/run_iter_{last + 20}.caffemodel"), weights(one.net))
