"""AdamW, warm-up, the cosine policy, label smoothing and the newer activations, against their definitions."""

import math

import numpy as np
import pytest
import small_runs
from layer_nets import top_of
from numpy.testing import assert_allclose

from minicaffe.backends import devices


@pytest.fixture(autouse=True)
def back_to_the_cpu():
    yield
    vars(devices.choice).update(vars(devices.Choice()))


def test_the_rate_warms_up_and_then_follows_half_a_cosine():
    solver = small_runs.solver(
        settings='base_lr: 0.5 min_lr: 0.1 lr_policy: "cosine" warmup_iter: 2 max_iter: 6'
    )
    rates = []
    for _ in range(8):
        rates.append(solver.lr)
        solver.step(1)
    assert_allclose(rates, [0.25, 0.5, 0.5, 0.3 + 0.02**0.5, 0.3, 0.3 - 0.02**0.5, 0.1, 0.1], rtol=1e-6)


@pytest.mark.parametrize("gpu", [None, 0])
def test_adamw_decays_the_weights_apart_from_the_gradient(gpu, monkeypatch):
    if gpu is not None:
        pytest.importorskip("jax")
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    settings = 'type: "AdamW" base_lr: 0.01 momentum: 0.9 weight_decay: 0.5 lr_policy: "fixed" warmup_iter: 9'
    solver = small_runs.solver(settings=settings + " random_seed: 1", gpu=gpu)
    blob, gradients = solver.net.params["fc"][0], []
    solver.add_callback(lambda: None, lambda: gradients.append(blob.diff.astype(float)))
    wanted, mean, square = blob.data.astype(float), 0, 0
    solver.step(5)
    for t, gradient in enumerate(gradients, 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        adam = mean / (1 - 0.9**t) * math.sqrt(1 - 0.999**t) / (np.sqrt(square) + 1e-8)
        wanted -= 0.01 * t / 9 * (adam + 0.5 * wanted)
    assert_allclose(blob.data, wanted, atol=1e-6)


def test_label_smoothing_mixes_the_target_with_a_uniform_one():
    loss = top_of("SoftmaxWithLoss", "loss_param { label_smoothing: 0.3 }", np.log([[0.5, 0.25, 0.25]]), [0])
    assert loss == pytest.approx(0.8 * math.log(2) + 0.2 * math.log(4))


def test_the_newer_activations():
    x = np.array([-1e30, -4, -1.5, 0, 1.5, 4, 1e30])
    assert_allclose(top_of("HardSigmoid", "", x), [0, 0, 0.25, 0.5, 0.75, 1, 1], atol=1e-7)
    assert_allclose(top_of("HardSwish", "", x), [0, 0, -0.375, 0, 1.125, 4, 1e30], rtol=1e-6)
    assert_allclose(top_of("GELU", "", x), [v * math.erfc(-v / 2**0.5) / 2 for v in x], rtol=1e-6, atol=3e-7)
