"""The forks' regression losses."""

from __future__ import annotations

from minicaffe.backends.ops import Array, Shape, square
from minicaffe.layers.base import Run
from minicaffe.layers.checks import need_axes
from minicaffe.layers.losses import EuclideanLoss, Loss, item_count
from minicaffe.layers.registry import register, variant
from minicaffe.layers.softmax import SMALLEST_FLOAT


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


@register("L1Loss")
class L1Loss(Loss):
    """sum(|a - b|) / N, for the bottoms a and b. From NVIDIA's and Xilinx's forks."""

    def forward(self, run: Run, a: Array, b: Array) -> tuple[Array, tuple[Array, Shape]]:
        error = a - run.ops.reshape(b, a.shape)
        return run.xp.abs(error).sum() / item_count(a), (run.xp.sign(error), b.shape)

    backward = EuclideanLoss.backward


@variant(
    "L1Loss",
    "lmb-freiburg/flownet2",
    "twhui/LiteFlowNet",
    "NVlabs/PWC-Net",
    "liruoteng/FlowNet",
    certain=lambda spec: spec.HasField("l1_loss_param") or len(spec.bottom) == 1,
)
class EndPointLoss(Loss):
    """With `l1_loss_param`, or one bottom, which is then the error. Errors that are NaN do not count.

    With `l2_per_location`, each position costs (the sum of its squared errors + `epsilon`) ^ `power`.
    """

    bottom_count = (1, 2)

    def shapes(self, *bottoms: Shape) -> Shape | list[Shape]:
        need_axes(self, 0, bottoms[0], 2)
        return super().shapes(*bottoms)

    def forward(self, run: Run, a: Array, b: Array | None = None) -> tuple[Array, tuple[Array, Shape | None]]:
        xp, settings = run.xp, self.spec.l1_loss_param
        error = a if b is None else a - run.ops.reshape(b, a.shape)
        known, channels = ~xp.isnan(error), max(a.shape[1], 1)
        error = xp.where(known, error, 0)
        if settings.l2_per_location:
            share = 1 / channels if settings.l2_prescale_by_channels else 1
            squares = run.ops.total(square, (1,), error) * share
            counts = squares >= settings.plateau**2
            base = squares * counts + settings.epsilon
            costs = base**settings.power
            slope = error * (counts * costs / xp.maximum(base, SMALLEST_FLOAT) * (2 * share * settings.power))
        else:
            costs = xp.abs(error)
            counts = known & (costs >= settings.plateau)
            costs, slope = costs * counts, ((error > 0).astype(a.dtype) * 2 - 1) * counts
        divisor = item_count(a)
        if settings.normalize_by_num_entries:
            divisor = xp.maximum(known.astype(a.dtype).sum(), 1) / channels
        return costs.sum() / divisor, (slope / divisor, None if b is None else b.shape)

    def backward(self, run: Run, saved: tuple[Array, Shape | None], dy: Array) -> list[Array]:
        da = saved[0] * dy
        return [da] if saved[1] is None else [da, run.ops.reshape(-da, saved[1])]
