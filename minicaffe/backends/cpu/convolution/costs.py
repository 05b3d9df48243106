"""Whether Winograd's algorithm pays for a convolution, and with which size of tile."""

from __future__ import annotations

import functools
import math

from minicaffe.backends.cpu.convolution import winograd
from minicaffe.backends.cpu.convolution.toom_cook import LINE, WHOLE_TILE
from minicaffe.backends.cpu.products.dot import HAS_SHORT_DOT
from minicaffe.backends.cpu.products.tile import ROWS, SHORT
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.ops import Shape, Window

# Costs, in the time of one multiply-add in a matrix product.
PER_VALUE = 11  # that is transformed or copied
PER_GRADIENT_VALUE = 28  # that is transformed for the weights' gradient, if it goes through memory
PER_WEIGHT = 24
PER_CACHED_WEIGHT = 10  # of a layer that has FEW_WEIGHTS
FEW_WEIGHTS = 1 << 16
PER_WINOGRAD_CALL = 1e5
IN_BFLOAT16 = 0.5  # a multiply-add, or a weight
NARROW = 1.2  # a multiply-add with one register of outputs, which waits for its factors
IN_BYTES = 0.25  # the same; 16-bit integers cost what bfloat16 does
PER_WHOLE_VALUE = 7  # that is transformed as an integer
TILES = {2: (4,), 3: (2, 4, 5, 6), 4: (4,), 5: (4,)}  # output tile sizes for each kernel size


def is_square(window: Window) -> bool:
    kernel, stride = window.kernel, window.stride
    return (
        len(kernel) == 2 and kernel[0] == kernel[1] and stride[0] == stride[1] and max(window.dilation) == 1
    )


def _tiles(images: int, size: Shape, m: int, unit: int) -> int:
    """Rounded up to the rows that a product takes at a time."""
    return math.ceil(images * math.prod(math.ceil(n / m) for n in size) / unit) * unit


@functools.lru_cache(maxsize=4096)
def choose_tile(
    images: int,
    size: Shape,
    window: Window,
    inputs: int,
    outputs: int,
    groups: int,
    for_weights: bool = False,
    in_bfloat16: bool = False,
) -> int:
    """The cheapest Winograd tile for an output of `size`, or 0 if the direct product is cheaper.

    At a stride s above 1 the tiles cover the image folded into s x s times as many channels.
    """
    if not is_square(window):
        return 0
    k, s, places = window.kernel[0], window.stride[0], images * math.prod(size)
    r, folded = -(-k // s), inputs * s * s
    if min(folded, outputs) * groups < LINE or (s > 1 and (groups > 1 or r < 3)):
        return 0
    weights = groups * inputs * outputs * k * k
    per_weight = PER_CACHED_WEIGHT if weights <= FEW_WEIGHTS else PER_WEIGHT
    direct = weights * (places + per_weight) * (NARROW if outputs <= LINE else 1)
    costs: dict[int, float] = {0: direct * (IN_BFLOAT16 if in_bfloat16 else 1)}
    if in_bfloat16 and for_weights:  # the patches are copied, to pair their terms
        costs[0] += groups * places * inputs * k * k * PER_VALUE
    sizes, is_cached = TILES.get(r, ()), for_weights and winograd.sums_in_cache(folded, outputs)
    if sizes and is_cached:
        sizes = (winograd.CACHED_TILE, *[2] * (in_bfloat16 and 2 in sizes))
    for m in sizes:
        is_narrow = in_bfloat16 and winograd.multiplies_in_bfloat16(m, folded, outputs)
        tiles = _tiles(images, size, m, SHORT if is_narrow else ROWS)
        stays = not for_weights or (is_cached and m == winograd.CACHED_TILE)
        plane = (tiles + per_weight) * folded * outputs * (IN_BFLOAT16 if is_narrow else 1)
        plane += tiles * (PER_VALUE if stays else PER_GRADIENT_VALUE) * (folded + outputs)
        costs[m] = (
            groups * (m + r - 1) ** 2 * plane + PER_WINOGRAD_CALL + (s > 1) * PER_VALUE * places * folded
        )
    return min(costs, key=costs.__getitem__)


@functools.lru_cache(maxsize=4096)
def pays_in_integers(
    images: int, size: Shape, window: Window, inputs: int, outputs: int, groups: int
) -> bool:
    """Four times fewer multiplications, at half the rate, with eight times the bytes of weights."""
    is_plain = is_square(window) and window.kernel[0] == 3 and window.stride[0] == 1
    if not (HAS_SHORT_DOT and is_plain and inputs % 2 == 0 and min(inputs, outputs) >= LANES):
        return False
    pairs, places = inputs * outputs, images * math.prod(size)
    tiles = _tiles(images, size, WHOLE_TILE, SHORT)
    per_weight = PER_CACHED_WEIGHT if 9 * groups * pairs <= FEW_WEIGHTS else PER_WEIGHT
    plane = (tiles + per_weight) * pairs * IN_BFLOAT16 + tiles * PER_WHOLE_VALUE * (inputs + outputs)
    return 36 * plane + PER_WINOGRAD_CALL < 9 * pairs * (places + per_weight) * IN_BYTES
