"""Ctrl-C, errors, other threads and refused memory never leave a call half done."""

import gc
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sketch
from sketch import SCALE, conv, dense, shaped

from minicaffe.backends.cpu.runtime import arena
from minicaffe.executors.cpu import Scratch
from minicaffe.solver import playback

BODY = f"""
    c Convolution x > c {conv(4, 3)}
    n BatchNorm c > c
    s Scale c > c {SCALE}
    r ReLU c > c
    d Dropout c > c
    f InnerProduct c > f {dense(2)}
    loss EuclideanLoss f,y > loss"""
NOISE = 'shape { dim: [4, 2, 6, 6] } shape { dim: [4, 2] } data_filler { type: "gaussian" }'
TRAINED = f"in DummyData > x,y dummy_data_param {{ {NOISE} }} {BODY}"
WITHOUT_STATISTICS = TRAINED.replace("n BatchNorm", "n TanH")
SERVED = f"""
    in Input > x {shaped((2, 3, 16, 16))}
    c Convolution x > c {conv(16, 3)}
    r ReLU c > c
    e Convolution c > e {conv(16, 3)}
    y InnerProduct e > y {dense(5)}"""
SGD = 'base_lr: 0.01 momentum: 0.9 weight_decay: 0.01 lr_policy: "multistep" stepvalue: [1, 4] gamma: 0.5'
ADAM = f'{SGD} type: "Adam" iter_size: 2 clip_gradients: 1'


def state(solver):
    arrays = [blob.copy_data() for blobs in solver.net.params.values() for blob in blobs]
    arrays += [history.copy() for history in solver._optimizer.history]
    return solver.iter, solver.lr, [array.tobytes() for array in arrays]


def unbroken(settings, iterations, layers=TRAINED):
    """The state after each count of iterations."""
    solver = sketch.solver(layers, settings)
    return [state(solver), *((solver.step(1), state(solver))[1] for _ in range(iterations))]


def step_until(solver, moment, error, iterations=1):
    """One `step`, with `error` raised at that moment. Gives the count of moments, and what was caught.

    The moments are where Python handles signals: a function starts, or a built-in one returns. Those in
    `logging` are left out, since it can then keep a lock for good, which other threads would wait for.
    """
    count = 0

    def watch(frame, event, _):
        nonlocal count
        if event in ("call", "c_return") and frame.f_globals.get("__name__") != "logging":
            count += 1
            if count == moment:
                raise error

    gc.disable()  # or other tests' finalizers would be counted, and cut short
    try:
        sys.setprofile(watch)
        solver.step(iterations)
        sys.setprofile(None)
    except error as caught:
        return count, caught
    finally:
        sys.setprofile(None)
        gc.enable()
    return count, None


# Python swallows what is raised in a weak reference's callback.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("before", [0, 1, 2, 5], ids=["traced", "second", "third", "played"])
@pytest.mark.parametrize(
    ("settings", "error"), [(SGD, KeyboardInterrupt), (ADAM, OSError)], ids=["SGD", "Adam"]
)
def test_a_step_that_is_cut_short_leaves_a_whole_iteration(settings, error, before):
    def warmed():
        solver = sketch.solver(TRAINED, settings)
        solver.step(before)
        return solver

    wanted, reached = unbroken(settings, before + 3), set()
    moments, _ = step_until(warmed(), None, error)
    for moment in np.linspace(1, moments, 25, dtype=int):
        solver = warmed()
        _, caught = step_until(solver, moment, error)  # a notebook keeps the traceback, and so do we
        assert state(solver) == wanted[solver.iter], moment
        reached.update([solver.iter] if caught else [])
        solver.step(before + 3 - solver.iter)
        assert state(solver) == wanted[-1], moment
        del caught
    assert before in reached


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("layers", [TRAINED, WITHOUT_STATISTICS], ids=["BatchNorm", "no statistics"])
def test_played_iterations_that_are_cut_short_leave_a_whole_one(layers, monkeypatch):
    monkeypatch.setattr(playback, "LONGEST_RUN", 60)
    solver = sketch.solver(layers, SGD)
    solver.step(6)
    moments, _ = step_until(solver, None, KeyboardInterrupt, 2)
    found, done = [], set()
    for moment in range(1, moments):
        start = solver.iter
        assert solver._playback.is_valid(solver)
        step_until(solver, moment, KeyboardInterrupt, 2)
        done.add(solver.iter - start)
        found.append(state(solver))
        solver.step(3)
    wanted = unbroken(SGD, solver.iter, layers)
    assert [*found, state(solver)] == [*(wanted[iteration] for iteration, *_ in found), wanted[-1]]
    assert done == {0, 1, 2}


def restless_threads():
    """Four, which let the others run every few calls."""
    calls = itertools.count()

    def give_way(frame, event, _):
        if event == "call" and not next(calls) % 23:
            time.sleep(0)

    return ThreadPoolExecutor(4, initializer=sys.setprofile, initargs=[give_way])


def test_threads_that_share_a_net_each_get_their_own_answer():
    inputs = np.random.default_rng(0).normal(size=(40, 2, 3, 16, 16))
    alone, shared = sketch.net(SERVED), sketch.net(SERVED)
    wanted = [alone.forward(["c"], x=x) for x in inputs]
    with restless_threads() as pool:
        np.testing.assert_equal(list(pool.map(lambda x: shared.forward(["c"], x=x), inputs)), wanted)


def test_steps_from_several_threads_add_up():
    solver = sketch.solver(TRAINED, SGD)
    with restless_threads() as pool:
        list(pool.map(solver.step, [1, 2, 3] * 8))
    assert state(solver) == unbroken(SGD, 48)[-1]


def test_a_net_that_shares_the_weights_sees_only_whole_iterations():
    def pair():
        solver, net = (
            sketch.solver(TRAINED, SGD),
            sketch.net(f"in Input > x,y {shaped((4, 2, 6, 6), (4, 2))} {BODY}"),
        )
        solver.step(1)
        solver.share_weights(net)
        sketch.feed(net)
        return solver, lambda _: net.forward(["f"])["f"].tobytes()

    solver, answer = pair()
    whole = {answer(None), *(answer(solver.step(1)) for _ in range(30))}
    solver, answer = pair()
    with restless_threads() as pool:
        training = pool.submit(solver.step, 30)
        assert set(pool.map(answer, range(60))) <= whole
        training.result()
    assert answer(None) in whole


@pytest.mark.parametrize("refuser", ["arena", "pool, once"])
def test_a_pass_runs_though_memory_is_refused(refuser, monkeypatch):
    inputs, refusals = np.random.default_rng(0).normal(size=(4, 2, 3, 16, 16)), []
    wanted = [sketch.net(SERVED).forward(x=x) for x in inputs]
    owner, name = (Scratch, "reserve") if refuser == "arena" else (arena.Meter, "empty")
    allocate = getattr(owner, name)

    def refuse(*args):
        if refusals and refuser != "arena":
            return allocate(*args)
        refusals.append(args)
        raise MemoryError

    monkeypatch.setattr(owner, name, refuse)
    net = sketch.net(SERVED)
    np.testing.assert_equal([net.forward(x=x) for x in inputs], wanted)
    assert refusals


def test_training_goes_on_without_an_arena(monkeypatch):
    wanted, refusals = unbroken(SGD, 5)[-1], []

    def refuse(_, size):
        refusals.append(size)
        raise MemoryError

    monkeypatch.setattr(Scratch, "reserve", refuse)
    assert unbroken(SGD, 5)[-1] == wanted and refusals
