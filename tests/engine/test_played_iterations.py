"""Iterations that are played from the last one's tapes do just what ordinary ones do.

A solver with a callback never plays, so it is the reference.
"""

import logging
import re

import numpy as np
import pytest
import sketch
from sketch import dense, shaped

import minicaffe
from minicaffe.errors import CaffeError
from minicaffe.formats.prototxt import parse_net, parse_solver
from minicaffe.solver.playback import Playback

BODY = f"""
    a InnerProduct x > a param {{ lr_mult: 0 }} {dense(6)}
    b InnerProduct a > b {dense(5)}
    r ReLU b > b
    d Dropout b > b
    f InnerProduct b > f {dense(3)}
    loss SoftmaxWithLoss f,label > loss"""
FED = f"in Input > x,label {shaped((4, 7), (4,))} {BODY}"
STORED = (
    f"in MemoryData > x,label memory_data_param {{ batch_size: 4 channels: 7 height: 1 width: 1 }} {BODY}"
)
NORMED = FED.replace("r ReLU b > b", "n BatchNorm b > b")
BASE = "base_lr: 0.05 momentum: 0.9 weight_decay: 0.01 gamma: 0.9"


class Pair:
    def __init__(self, layers, settings, monkeypatch):
        self.solvers = [sketch.solver(layers, f"{BASE} {settings}") for _ in range(2)]
        self.solvers[1].add_callback(lambda: None, lambda: None)
        self.labels = np.arange(400, dtype=np.float32) % 3
        self.items = np.random.default_rng(0).normal(size=(400, 7, 1, 1)).astype(np.float32)
        for solver in self.solvers:
            if "MemoryData" in layers:
                solver.net.set_input_arrays(self.items, self.labels)
            else:
                sketch.feed(solver.net)
        self.played, run = 0, Playback.run

        def counted(playback, solver, *args):
            before = solver.iter
            try:
                return run(playback, solver, *args)
            finally:
                self.played += solver.iter - before

        monkeypatch.setattr(Playback, "run", counted)

    def agree(self, action):
        """On what it gives, and then on all that a script or a snapshot could see."""
        np.testing.assert_equal(*[(action(solver), visible(solver)) for solver in self.solvers])


def visible(solver):
    params = [blob for own in solver.net.params.values() for blob in own]
    arrays = [*(blob.copy_data() for blob in params), *(blob.copy_diff() for blob in params)]
    history = [array.copy() for array in solver._optimizer.history]
    loss = solver.net.blobs["loss"].copy_data()
    return solver.iter, solver.lr, arrays, history, loss, solver.net.engine.position


@pytest.mark.parametrize(
    "settings",
    [
        'lr_policy: "fixed" display: 7 average_loss: 5',
        'lr_policy: "step" stepsize: 9 clip_gradients: 0.3',
        'lr_policy: "multistep" stepvalue: [11, 11, 30] warmup_iter: 15',
        'lr_policy: "inv" power: 0.5 type: "Nesterov"',
        'lr_policy: "fixed" type: "Adam"',
    ],
)
def test_rates_and_log_lines(settings, monkeypatch, caplog):
    def steps(solver):
        caplog.clear()
        for count in (25, 1, 1, 13):
            solver.step(count)
        return [re.sub(r"\(.*iters\)", "", line) for line in caplog.messages if "ompiling" not in line]

    pair = Pair(STORED, settings, monkeypatch)
    monkeypatch.setattr(logging.getLogger("minicaffe"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "minicaffe"):
        pair.agree(steps)
    assert pair.played > 20 and (caplog.messages or not re.search("display|clip|multistep", settings))


def edit(name):
    def halve(solver):
        solver.net.params[name][0].data[...] *= 0.5

    return halve


def replace_blob(solver):
    other = sketch.net(FED).params["f"][0]
    other.data[...] = 0.1
    solver.net.params["f"][0] = other


def reshape(solver):
    batch = 7 - solver.net.blobs["x"].shape[0]
    solver.net.blobs["x"].reshape(batch, 7)
    solver.net.blobs["label"].reshape(batch)
    sketch.feed(solver.net, 3)


def hold_diff(solver):
    solver.held = solver.net.params["f"][0].diff
    solver.step(2)
    return solver.__dict__.pop("held").copy()


def share(solver):
    """The blob is rebuilt after more steps, from the weights as they were."""
    net = sketch.net(FED)
    solver.share_weights(net)
    sketch.feed(net)
    losses = []
    for _ in range(4):
        solver.step(3)
        losses.append(net.forward()["loss"])
    solver.step(3)
    return losses, net.blobs["b"].copy_data()


INTERLUDES = {
    "new input": lambda solver: sketch.feed(solver.net, solver.iter),
    "learned weights edited": edit("b"),
    "frozen weights edited": edit("a"),
    "blob replaced": replace_blob,
    "reshaped": reshape,
    "diff held": hold_diff,
    "weights shared": share,
    "inner blob read": lambda solver: solver.net.blobs["a"].data.copy(),
    "loss weight edited": lambda solver: solver.net.blobs["loss"].diff.fill(solver.iter / 10),
    "forward": lambda solver: solver.net.forward(),
    "backward": lambda solver: solver.net.backward(["b"]),
    "momentum changed": lambda solver: setattr(solver.param, "momentum", 1 / solver.iter),
    "rate changed": lambda solver: setattr(solver.param, "base_lr", 0.1 / solver.iter),
}


@pytest.mark.parametrize("layers", [FED, NORMED], ids=["plain", "BatchNorm"])
@pytest.mark.parametrize("interlude", INTERLUDES)
def test_what_a_script_does_between_steps_is_seen(interlude, layers, monkeypatch):
    pair = Pair(layers, 'lr_policy: "fixed"', monkeypatch)
    for _ in range(2):
        pair.played = 0
        pair.agree(lambda solver: solver.step(8))
        assert pair.played
        pair.agree(lambda solver: (INTERLUDES[interlude](solver), solver.step(1)))


@pytest.mark.parametrize("fault", ["label", "NaN"])
def test_a_bad_batch_stops_at_its_iteration_and_is_skipped(fault, monkeypatch):
    def fail(solver):
        with pytest.raises(CaffeError, match="out of range" if fault == "label" else "diverged") as caught:
            solver.step(50)
        return str(caught.value)

    pair = Pair(STORED, 'lr_policy: "fixed"', monkeypatch)
    (pair.labels if fault == "label" else pair.items)[4 * 20] = 9 if fault == "label" else np.nan
    pair.agree(fail)
    assert pair.solvers[0].iter == 20 and pair.played > 10
    pair.agree(lambda solver: solver.step(10))


def test_a_subclass_that_overrides_the_update_sees_every_iteration():
    seen = []

    class Watched(minicaffe.Solver):
        def apply_update(self):
            seen.append(self.iter)
            super().apply_update()

    layers = sketch.text(
        f"in Input > x {sketch.shaped((2, 3))}\n y InnerProduct x > y {sketch.dense(1)} loss_weight: 1"
    )
    Watched(parse_solver('net: "-" base_lr: 0.1 lr_policy: "fixed"'), parse_net(layers)).step(12)
    assert seen == list(range(12))
