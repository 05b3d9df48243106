"""The thread pool, the memory pool and the kernel cache."""

import gc
import hashlib
import multiprocessing
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sketch
from sketch import conv, dense, shaped

import minicaffe
from minicaffe import backends
from minicaffe.backends.cpu.convolution import winograd
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.tasks import claim

LAYERS = f"""
    in Input > x,label {shaped((16, 3, 24, 24), (16,))}
    c1 Convolution x > c1 {conv(48, 3)}
    n1 BatchNorm c1 > c1
    r1 ReLU c1 > c1
    c2 Convolution c1 > c2 {conv(64, 3)}
    d2 Dropout c2 > c2
    c3 Convolution c2 > c3 {conv(64, 3, "group: 64")}
    pool Pooling c3 > pool pooling_param {{ kernel_size: 2 stride: 2 }}
    fc InnerProduct pool > fc {dense(30)}
    loss SoftmaxWithLoss fc,label > loss"""


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(backends, "_threads", 2)


def train(solver=None):
    solver = solver or sketch.solver(LAYERS)
    sketch.feed(solver.net)
    solver.step(3)
    return hashlib.sha256(
        b"".join(b.data.tobytes() for p in solver.net.params.values() for b in p)
    ).hexdigest()


@pytest.mark.parametrize("count", [1, 3, 7, 16])
def test_a_seed_gives_the_same_bits_on_any_number_of_threads(count):
    wanted = train()
    minicaffe.set_num_threads(count)
    assert train() == wanted


def test_several_threads_may_train_at_once():
    wanted, solvers = train(), [sketch.solver(LAYERS) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, solvers)) == [wanted] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_train():
    wanted, context = train(), multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(train()), daemon=True)
    child.start()
    assert ours.poll(120) and ours.recv() == wanted
    assert train() == wanted


def test_kernels_leave_the_callers_floating_point_mode_alone():
    train()
    assert np.float32(1e-38) / np.float32(100) > 0


def test_memory_stays_flat_in_training():
    solver = sketch.solver(LAYERS, 'base_lr: 1e-4 lr_policy: "fixed" momentum: 0.9')
    train(solver)

    def in_use():
        """Python's and NumPy's own, the pool's, and the arena's."""
        gc.collect()
        scratch = solver.net.engine.executor().scratch.buffer
        return tracemalloc.get_traced_memory()[0], memory.pool.requests, memory.pool.held, scratch.ctypes.data

    tracemalloc.start()
    try:
        solver.step(3)
        before = in_use()
        solver.step(100)
        after = in_use()
    finally:
        tracemalloc.stop()
    assert solver.net.engine.executor().scratch.buffer.nbytes > 16 * 48 * 22 * 22 * 4  # it holds c1, at least
    assert after[0] - before[0] < 100 * 50  # less than any object a step
    assert after[1:] == before[1:]


def test_the_pool_stays_bounded_when_shapes_keep_changing():
    pool = memory.MemoryPool()
    for size in (int(1.6**power) << 10 for power in range(8, 26)):
        pool.returned.append(pool.take(size))
    assert pool.held <= memory.SLACK * size + (32 << 20)


def test_a_second_process_compiles_nothing():
    script = f"import sys; sys.path[:0] = {sys.path}; import sketch; sketch.solver({LAYERS!r}).step(1)"
    environment = {name: value for name, value in os.environ.items() if name != "GLOG_minloglevel"}
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert "Network initialization done" in done.stderr and done.returncode == 0
    assert "Compiling" not in done.stderr


def test_a_weight_gradient_shared_by_planes_has_the_same_bits(monkeypatch):
    def gradient(count):
        minicaffe.set_num_threads(count)
        return winograd.weight_grad(x, dy, 3, (1, 1), winograd.CACHED_TILE, 2).copy()

    def run(function, tasks, *arguments, real=threads.run, **options):
        counts.extend([tasks] * (function is winograd.correlate))
        real(function, tasks, *arguments, **options)

    random, counts = np.random.default_rng(0), []
    x, dy = (random.standard_normal((15, 13, 11, channels), np.float32) for channels in (40, 64))
    monkeypatch.setattr(threads, "run", run)
    np.testing.assert_array_equal(gradient(16), gradient(1))
    assert counts[0] >= 16 > counts[1]


@kernel
def count_tasks(queue, counts):
    for task in claim(queue):
        counts[task] += 1


@pytest.mark.parametrize("tasks", [2, 3, 4, 9])
def test_each_task_is_done_once_whether_or_not_every_worker_is_wanted(tasks):
    minicaffe.set_num_threads(4)
    counts = np.zeros(tasks, np.int64)
    for _ in range(50):
        threads.run(count_tasks, tasks, counts)
    assert counts.tolist() == [50] * tasks
