"""A solver's iterations in GPU mode, against the CPU back end's."""

import re
from pathlib import Path

import numpy as np
import pytest
from small_runs import DROP, NORM, TWICE, Listener, assert_same, everything, solver, weights

import minicaffe
from minicaffe.solver.accelerated import AHEAD, Accelerated
from minicaffe.solver.divergence import Diverged
from minicaffe.training import watchers


@pytest.mark.parametrize(
    "more, middle",
    [("", ""), ('type: "Adam" iter_size: 3 clip_gradients: 0.5', ""), ("iter_size: 2", TWICE)],
    ids=["sgd", "adam_accumulated_and_clipped", "python_layer"],
)
def test_every_blob_shows_the_last_step(more, middle):
    results = []
    for gpu in None, 0:
        run = solver(more, gpu, middle=middle)
        run.step(AHEAD + 3)
        results.append(everything(run.net))
    assert_same(*results)


def test_logs_and_observers_hear_of_each_iteration_in_order(lines):
    settings = """base_lr: 0.05 lr_policy: "multistep" gamma: 0.5 stepvalue: 3 stepvalue: 4 random_seed: 1
      display: 11 average_loss: 5 test_iter: 2 test_interval: 13 clip_gradients: 1.5 max_iter: 26"""
    heard, logs = [], []
    for gpu in None, 0:
        run = solver(gpu=gpu, settings=settings, middle=NORM)
        run.observers.append(listener := Listener())
        lines.clear()
        run.solve()
        heard.append(listener.steps)
        kept = [
            re.sub(r"\(.*iters\)", "", line) for line in lines if re.search("Iteration|output|clip", line)
        ]
        logs.append("\n".join(kept))
    np.testing.assert_allclose(*heard, rtol=1e-4)
    number = r"\d+\.?\d*(?:e-\d+)?"
    assert "Gradient clipping" in logs[0] and re.sub(number, "N", logs[0]) == re.sub(number, "N", logs[1])
    np.testing.assert_allclose(*(list(map(float, re.findall(number, log))) for log in logs), rtol=1e-4)


def test_a_step_is_one_program_whatever_the_rate_and_iteration(compilations):
    run = solver('type: "Adam" display: 2', gpu=0, middle=DROP)
    run.step(1)
    assert sum("step" in name for name in compilations) == 1
    compilations.clear()
    run.step(3)
    run.param.base_lr = 0.001
    run.net.params["fc"][0].data[...] *= 0.5
    run.step(3)
    assert compilations == []


def test_history_is_updated_where_it_lies():
    run = solver(gpu=0)
    run.step(1)
    history = run._optimizer.history[0].get(run.net.engine.executor().ops)
    run.step(1)
    assert history.is_deleted()


def test_results_are_read_late_unless_they_are_displayed(monkeypatch):
    run, lags, account_for = solver("display: 20", gpu=0), {}, Accelerated._account_for

    def note(self, queued):
        lags[queued.iteration] = len(self._queue)
        account_for(self, queued)

    monkeypatch.setattr(Accelerated, "_account_for", note)
    run.step(22)
    assert [lags[i] for i in range(1, 21 - AHEAD)] == [AHEAD] * (20 - AHEAD)
    assert lags[0] == lags[20] == lags[21] == 0


def test_a_bad_label_stops_the_run_where_it_would_on_the_cpu():
    labels, results = [i % 5 for i in range(50)], []
    labels[13] = 7
    for gpu in None, 0:
        run = solver(gpu=gpu, labels=labels)
        with pytest.raises(minicaffe.CaffeError, match=r'net.prototxt:\d+.*"loss": label 7 is out of range'):
            run.step(30)
        assert run.iter == 3 and 7 in run.net.blobs["label"].data
        run.step(2)
        results.append(weights(run.net))
    assert_same(*results)


def test_divergence_is_explained_and_never_saved():
    outcomes = []
    for gpu in None, 0:
        run = solver("snapshot: 2", gpu, settings='base_lr: 1e15 lr_policy: "fixed" random_seed: 1')
        with pytest.raises(Diverged) as caught:
            run.step(40)
        outcomes.append((run.iter, caught.value.layer, caught.value.message))
        for path in Path().glob("run_iter_*.caffemodel"):
            net = minicaffe.Net("net.prototxt", minicaffe.TEST, weights=path)
            assert all(np.isfinite(values).all() for values in weights(net).values())
    assert outcomes[0] == outcomes[1]


def test_bad_weights_that_the_loss_hides_are_found():
    run = solver(gpu=0)
    run.net.params["conv"][1].data[0] = -np.inf  # the ReLU hides it, and decay makes it NaN
    run.param.weight_decay = 0
    with pytest.raises(Diverged, match='"conv"'):
        run.step(250)
    with pytest.raises(Diverged):
        run.snapshot()
    assert list(Path().glob("run*")) == []


@pytest.mark.parametrize("first, second", [(None, 0), (0, None)])
def test_snapshots_move_between_back_ends(first, second):
    whole = solver('type: "Adam" snapshot: 3', first, middle=TWICE * (first is None))
    whole.step(5)
    resumed = solver('type: "Adam"', second, middle=TWICE * (first is None))
    resumed.restore("run_iter_3.solverstate")
    resumed.step(2)
    assert_same(weights(resumed.net), weights(whole.net))


def test_a_resumed_run_draws_the_same_masks():
    whole = solver("snapshot: 2", 0, middle=DROP)
    whole.step(2)
    whole.step(1)
    wanted = weights(whole.net)
    whole.restore("run_iter_2.solverstate")
    whole.step(1)
    assert_same(weights(whole.net), wanted, 0)


def test_the_mode_may_change_between_steps():
    plain = solver()
    plain.step(6)
    mixed = solver()
    for choose in minicaffe.set_mode_cpu, minicaffe.set_mode_gpu, minicaffe.set_mode_cpu:
        choose()
        mixed.step(2)
    assert_same(everything(mixed.net), everything(plain.net))


def test_views_stay_live_and_callbacks_may_change_gradients():
    results = []
    for gpu in None, 0:
        run = solver(gpu=gpu)
        bias, pool = run.net.params["fc"][1].data, run.net.blobs["pool"].data
        run.step(2)
        bias[0] = 3
        run.step(2)
        seen = {"bias": bias.copy(), "pool": pool.copy()}
        run.add_callback(lambda: None, lambda run=run: run.net.params["conv"][0].diff.fill(0.5))
        run.step(2)
        results.append(seen | weights(run.net))
    assert_same(*results)


def test_an_observer_that_saves_gets_a_snapshot_that_is_what_it_says():
    class Saver(Listener):
        def on_step(self, solver, loss, rate):
            if solver.iter == 2:
                solver.snapshot()

    run = solver(gpu=0)
    run.observers.append(Saver())
    run.step(AHEAD + 5)
    count = int(run.last_snapshot[0].stem.rpartition("_")[2])
    plain = solver()
    plain.step(count)
    saved = minicaffe.Net("net.prototxt", minicaffe.TEST, weights=run.last_snapshot[0])
    assert run.iter == AHEAD + 5
    assert_same(weights(saved), weights(plain.net))


def test_bfloat16_is_near_and_keeps_float32_weights_statistics_and_loss():
    exact = solver(middle=NORM)
    exact.step(1)
    minicaffe.set_precision("bfloat16")
    rough = solver(gpu=0, middle=NORM)
    rough.step(1)
    found, wanted = weights(rough.net), weights(exact.net)
    found["loss"], wanted["loss"] = (run.net.blobs["loss"].data for run in (rough, exact))
    del found["conv/1"], wanted["conv/1"]  # BatchNorm leaves it no gradient but rounding
    assert_same(found, wanted, 0.03)

    def is_short(values):
        return not (np.ravel(values).view(np.uint32) & 0xFFFF).any()

    assert is_short(rough.net.blobs["pool"].data) and not is_short(exact.net.blobs["pool"].data)
    assert not any(is_short(found[name]) for name in ("conv/0", "fc/0", "bn/0", "bn/1", "loss"))


def test_autosave_keeps_its_newest_snapshot_though_it_hears_of_steps_late(monkeypatch):
    monkeypatch.setattr(watchers, "AUTOSAVE_SECONDS", 0)
    run = solver("display: 5", gpu=0)
    run.observers.append(watchers.Autosave())
    run.step(30)
    assert all(path.exists() for path in run.last_snapshot)
    assert len(list(Path().glob("run_iter_*.caffemodel"))) <= 2
