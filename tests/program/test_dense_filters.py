"""Convolutions with many filters and few places train as plain products, with the same results."""

import numpy as np
import pytest
import sketch
from sketch import conv, shaped

from minicaffe.backends.cpu.products import update
from minicaffe.program import dense_filters

CASES = {
    "whole image": ((1, 3, 5, 5), 5, ""),
    "pointwise": ((2, 9, 2, 3), 1, ""),
    "padded and strided": ((2, 3, 6, 4), 3, "pad: 1 stride: 2"),
    "dilated, with rows left over": ((1, 4, 10, 8), 3, "dilation: 2 stride: 3"),
    "volume": ((1, 2, 3, 4, 3), 2, ""),
}


@pytest.mark.parametrize("iter_size", [1, 2])
@pytest.mark.parametrize(("shape", "kernel", "more"), CASES.values(), ids=CASES)
def test_training_agrees_with_plain_execution(shape, kernel, more, iter_size, monkeypatch):
    def train():
        solver = sketch.solver(
            layers, f'base_lr: 0.001 lr_policy: "fixed" momentum: 0.9 iter_size: {iter_size}'
        )
        for seed in range(4):
            sketch.feed(solver.net, seed)
            solver.step(1)
        return solver.net.program_text(), sketch.everything(solver.net)

    monkeypatch.setattr(dense_filters, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(update, "BLOCK_FLOATS", 0)  # so that the gradient is left for the update
    layers = f"""
        in Input > x {shaped(shape)}
        s Scale x > s
        c Convolution s > c {conv(100, kernel, more)}
        t TanH c > t loss_weight: 1"""
    text, found = train()
    with sketch.plainly():
        _, wanted = train()
    assert "patches_grad" in text and "weight_grad" in text and "convolve" not in text
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)
