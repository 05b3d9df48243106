"""The forks' regression losses."""

from __future__ import annotations

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Run
from minicaffe.layers.losses import EuclideanLoss, Loss, item_count
from minicaffe.layers.registry import register


@register("SmoothL1Loss")
class SmoothL1Loss(Loss):
    """sum(outside f(inside (a - b))) / N, for the bottoms a, b and, optionally, inside and outside.

    f(d) is (`sigma` d)^2 / 2 where |d| < 1 / `sigma`^2, and |d| - 1 / (2 `sigma`^2) elsewhere.
    From Fast R-CNN.
    """

    bottom_count = (2, 4)
    fixed_bottoms = (2, 3)

    def setup(self) -> None:
        self.steepness = self.spec.smooth_l1_loss_param.sigma**2
        if not self.steepness > 0:
            raise self.error("smooth_l1_loss_param.sigma", "sigma cannot be 0")

    def forward(self, run: Run, a: Array, b: Array, *weights: Array) -> tuple[Array, tuple[Array, Shape]]:
        inside, outside, *_ = *(run.ops.reshape(w, a.shape) for w in weights), 1, 1
        error = (a - run.ops.reshape(b, a.shape)) * inside
        slope = run.xp.clip(error * self.steepness, -1, 1)
        weighted = slope * outside
        loss = (weighted * (error - slope / (2 * self.steepness))).sum() / item_count(a)
        return loss, (weighted * inside, b.shape)

    backward = EuclideanLoss.backward
