"""Winograd's convolution F(m x m, r x r), for square kernels at stride 1.

An m x m tile of output takes (m + r - 1) ** 2 multiplications for each pair of channels, not (m r) ** 2:
    y = A' [(G w G') * (B' x B)] A
The element-wise product, summed over channels, is one matrix product for each of its positions ("planes").
Images are channels-last. Weights are groups x r x r x inputs x outputs, in any memory order.

Only F(2 x 2, 3 x 3) may multiply in bfloat16: its error is about twice the direct product's, and that of
larger tiles ten times or more. Those read and write bfloat16 images, but multiply in float32.

Bytes take F(4 x 4, 3 x 3) in 16-bit integers, which gives exactly the direct product's sums.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minicaffe import int8
from minicaffe.backends import thread_count
from minicaffe.backends.cpu.convolution.toom_cook import (
    INPUT,
    INPUT_GRAD,
    LARGEST_WHOLE,
    LINE,
    OUTPUT,
    OUTPUT_GRAD,
    WEIGHT_GRAD,
    WEIGHTS,
    WHOLE_TILE,
    whole_matrix_for,
)
from minicaffe.backends.cpu.convolution.winograd_kernels import (
    MOST_CACHED,
    MOST_TILES,
    SUMMED_TILES,
    convolve,
    correlate,
    stage,
    transform_address,
)
from minicaffe.backends.cpu.elementwise import finishing
from minicaffe.backends.cpu.elementwise.finishing import Finish, Scaling, constant, finish_for
from minicaffe.backends.cpu.elementwise.pointwise import add_up
from minicaffe.backends.cpu.products.dot import PAIRS, QUADS
from minicaffe.backends.cpu.products.gemm import UNCUT_DEPTH, Matrices, Panels, even, multiply, pack
from minicaffe.backends.cpu.products.tile import ROWS
from minicaffe.backends.cpu.products.words import as_words
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.recording import cached
from minicaffe.backends.cpu.runtime.strided import contiguous, head, pitch_of, zeros
from minicaffe.backends.epilogue import BFLOAT16, NOTHING, Epilogue, float_type
from minicaffe.backends.ops import Cache, Shape

CHUNK_BYTES = 6 << 20  # of transformed tiles at a time, to stay in the last-level cache
SMALL_WEIGHTS = 8 << 20  # bytes, once transformed, that each thread can read again for every few tiles
BYTES_PER_TILE = 1 << 16  # of those weights, that one of a thread's tiles makes it worth reading
CACHED_BYTES = 1 << 20  # of an image that is likely to be in the cache
NARROW_PIXEL = 128  # bytes; with more, a transform's own fetches come early enough
CACHED_TILE = 4  # the tile size of weight gradients that are summed in the cache
MOST_STAGED = 32 << 20  # bytes of transformed tiles that those may keep, so as to have more tasks
# For weights that are words: the types of transformed tiles, of those tiles' words, and of their products.
_PLANE_TYPES = {PAIRS: (BFLOAT16, PAIRS, np.dtype(np.float32)), QUADS: (np.dtype(np.int16), PAIRS, QUADS)}


class _Tiling(NamedTuple):
    """Images covered by a `grid` of tiles each. A kernel's weights count as an image with one tile."""

    m: int
    r: int
    groups: int
    grid: Shape = (1, 1)
    outside: int = 0  # the value of pixels past the edge

    @staticmethod
    def of(size: Shape, m: int, r: int, groups: int, outside: int = 0) -> _Tiling:
        return _Tiling(m, r, groups, (-(-size[0] // m), -(-size[1] // m)), outside)

    @property
    def planes(self) -> int:
        return (self.m + self.r - 1) ** 2

    def geometry(self, image: np.ndarray, pad: Shape = (0, 0), flip: bool = False) -> Shape:
        """What the transforms need. The last but one is how much of a large image each tile fetches ahead."""
        pitch = pitch_of(image)
        is_fetched = (
            image.nbytes > CACHED_BYTES and self.grid[0] > 1 and pitch * image.itemsize <= NARROW_PIXEL
        )
        share = is_fetched * -(-self.m * image.shape[2] * pitch // self.grid[1])
        return (*image.shape[1:], pitch, *pad, *self.grid, self.outside, share, int(flip))

    def convolve(
        self,
        roles: tuple[int, int],
        x: np.ndarray,
        u: Panels,
        y: np.ndarray,
        pad: Shape,
        each: int,
        finish: Finish,
    ) -> None:
        """From `x` to `y` in one kernel, with `each` tiles to a task."""
        count, pads = len(x) * self.grid[0] * self.grid[1], (pad, (0, 0))[:: 1 if roles[0] == INPUT else -1]
        source, target, weights = head(x), head(y), head(u.view)
        x_is, y_is = map(self.geometry, (x, y), pads)
        factors, words, sums = _PLANE_TYPES.get(u.view.dtype, (u.view.dtype,) * 3)
        kinds = tuple(constant(0, 1, dtype) for dtype in (factors, sums, words))
        to_planes = transform_address(roles[0], self.m, self.r, source, kinds[0], x_is)
        to_image = transform_address(roles[1], self.m, self.r, target, kinds[1], y_is, finish)
        steps = (step // u.view.itemsize for step in u.view.strides[:3])
        sizes = (
            to_planes,
            to_image,
            words.itemsize // factors.itemsize,
            self.planes,
            count,
            each,
            self.groups,
            *steps,
        )
        room = (each * self.planes + 2) * (x.shape[-1] + y.shape[-1] + 2 * LINE)
        threads.run(
            convolve, -(-count // each), source, target, weights, kinds, x_is, y_is, sizes, finish, room=room
        )

    def chunks(self, images: int, channels: int) -> Iterator[range]:
        count = images * self.grid[0] * self.grid[1]
        # Every chunk reads all the weights, so it must not be short.
        each = even(count, max(CHUNK_BYTES // (4 * self.planes * channels), 96), 12)
        return (range(start, min(start + each, count)) for start in range(0, count, each))

    def buffer(self, count: int, channels: int, dtype: np.dtype[Any], gap: int = 0) -> np.ndarray:
        """groups x planes x tiles x channels. Spare lines spread tiles, and planes, over the cache."""
        item = dtype.itemsize
        step, line = channels + gap * max(4 // item, 1), LINE * max(4 // item, 1)
        store = memory.empty((count, self.planes * step + line), dtype)
        shape = (self.groups, self.planes, count, channels // self.groups)
        return np.ndarray(shape, dtype, store.data, 0, (shape[3] * item, step * item, store.strides[0], item))

    def transform(
        self,
        role: int,
        image: np.ndarray,
        tiles: range,
        planes: np.ndarray | None = None,
        pad: Shape = (0, 0),
        flip: bool = False,
        finish: Finish = (),
        dtype: np.dtype[Any] | None = None,
    ) -> np.ndarray:
        """Move `tiles` between the contiguous `image` and `planes`, or new ones of `dtype`. Gives those."""
        count, channels, pixels = len(tiles), image.shape[-1], head(image)
        if planes is None:
            planes = self.buffer(count, channels, dtype or float_type(image.dtype), LINE * (channels >= 256))
        each = threads.rows_to_share(count, self.planes * channels)
        steps = (planes.strides[2] // planes.itemsize, planes.strides[1] // planes.itemsize)
        arguments = pixels, head(planes), self.geometry(image, pad, flip)
        sizes = transform_address(role, self.m, self.r, *arguments, finish), tiles.start, count, each, *steps
        threads.run(stage, -(-count // each), *arguments, sizes, finish, room=channels)
        return planes


def multiplies_in_bfloat16(m: int, inputs: int, outputs: int) -> bool:
    """If the image is stored so. The channels are those of a group, and must make whole words."""
    return m == 2 and inputs % 2 == outputs % 2 == 0


def _factor_type(x: np.ndarray, m: int, inputs: int, outputs: int) -> np.dtype[Any]:
    return x.dtype if multiplies_in_bfloat16(m, inputs, outputs) else float_type(x.dtype)


def _transformed(w: np.ndarray, x: np.ndarray, m: int, flip: bool, cache: Cache | None, name: str) -> Panels:
    """The weights, as they multiply the tiles of `x`."""
    dtype = _factor_type(x, m, *w.shape[-2:])

    def transform() -> Panels:
        words = as_words(w, -2) if dtype == BFLOAT16 else w
        groups, r, _, depth, _ = words.shape
        panels = (
            pack(Matrices(words, 1, 3), meets_zeros=False).view.reshape(-1, r, r, depth * LANES).view(dtype)
        )
        u = _Tiling(m, r, 1).transform(WEIGHTS, panels, range(len(panels)), flip=flip, dtype=dtype)[0]
        return Panels(u.view(words.dtype).reshape(len(u), groups, -1, depth, LANES).swapaxes(0, 1))

    return cached(cache, (name, m, dtype), transform)


def is_exact_for(whole: np.ndarray) -> bool:
    """Whether no image of bytes can overflow the sums. `whole` has each output's signed bytes in a row."""
    sizes, totals = np.abs(whole).sum(axis=1, dtype=np.int64), whole.sum(axis=1, dtype=np.int64)
    return bool(((sizes + np.abs(totals)) // 2).max() * int8.LARGEST_BYTE <= LARGEST_WHOLE)


def transformed_bytes(w: np.ndarray) -> Panels:
    """Weights of signed bytes, as they multiply the tiles of an image of bytes. No tape can repeat this."""
    (groups, _, _, inputs, outputs), g = w.shape, whole_matrix_for(WEIGHTS).astype(np.float32)
    u = np.empty((groups, len(g) ** 2, inputs, outputs), np.int16)
    taps = np.ascontiguousarray(w).reshape(groups, -1, inputs * outputs).astype(np.float32)
    for plane, factors in enumerate(np.kron(g, g)):
        u[:, plane] = (factors @ taps).reshape(groups, inputs, outputs)
    return pack(Matrices(as_words(u.view(BFLOAT16), -2).view(QUADS), 2))


def _fits_one_kernel(u: Panels) -> bool:
    return bool(u.view.nbytes <= SMALL_WEIGHTS and u.view.shape[-2] <= UNCUT_DEPTH)


def _balanced(count: int, most: int, unit: int) -> int:
    """Tiles to a task, in whole units, so that many threads finish together."""

    def finish(each: int) -> int:  # each task reads all the weights, which is like one tile more
        return -(-count // (each * thread_count())) * (-(-each // ROWS) * ROWS + 1)

    return min(range(most, 0, -unit), key=finish) if thread_count() > 2 else most


def forward(
    x: np.ndarray,
    w: np.ndarray,
    pad: Shape,
    size: Shape,
    m: int,
    cache: Cache | None,
    bias: np.ndarray | None = None,
    epilogue: Epilogue = NOTHING,
    flip: bool = False,
) -> np.ndarray:
    """With `flip` the kernel is turned half round, as the gradient for the input needs."""
    u = _transformed(w, x, m, flip, cache, "flipped" if flip else "forward")
    y = finishing.result((len(x), *size, len(w) * w.shape[-1]), x.dtype, epilogue)
    return _apply(
        _Tiling.of(size, m, w.shape[1], len(w)), x, u, y, pad, finish_for(epilogue, y, y.shape[-1], bias)
    )


def forward_in_integers(
    x: np.ndarray,
    u: Panels,
    outputs: int,
    pad: Shape,
    size: Shape,
    bias: np.ndarray | None,
    epilogue: Epilogue,
    scaling: Scaling,
) -> np.ndarray:
    assert epilogue.input_grid
    tiling = _Tiling.of(size, WHOLE_TILE, 3, len(u.view), epilogue.input_grid.zero_point)
    y = finishing.result((len(x), *size, outputs), x.dtype, epilogue)
    return _apply(tiling, x, u, y, pad, finish_for(epilogue, y, outputs, bias, scaling))


def _apply(
    tiling: _Tiling, x: np.ndarray, u: Panels, y: np.ndarray, pad: Shape, finish: Finish
) -> np.ndarray:
    x, outputs, count = contiguous(x), y.shape[-1], len(x) * math.prod(tiling.grid)
    factors, words, sums = _PLANE_TYPES.get(u.view.dtype, (u.view.dtype,) * 3)
    # Both ways give the same bits, so the thread count may choose between them.
    if _fits_one_kernel(u) and count >= max(2 * ROWS, u.view.nbytes // BYTES_PER_TILE) * thread_count():
        each = even(count, min(MOST_TILES, count // (2 * thread_count())), ROWS)
        each = _balanced(count, each, ROWS)
        tiling.convolve((INPUT, OUTPUT), x, u, y, pad, each, finish)
        return y
    for tiles in tiling.chunks(len(x), x.shape[-1] + outputs):
        left = tiling.transform(INPUT, x, tiles, pad=pad, dtype=factors).view(words)
        products = tiling.buffer(len(tiles), outputs, sums)
        whole = (
            finish_for(NOTHING, products, 0) if sums == QUADS else None
        )  # which keeps each sum in one task
        multiply(Matrices(left, 2), u, Matrices(products, 2), whole, has_zeros=False)
        tiling.transform(OUTPUT, y, tiles, products, finish=finish)
    return y


def overlaps(top: Shape, size: Shape, m: int) -> bool:
    """Whether the gradient of an input of `size` is best summed over the tiles of its `top`, N x H x W."""
    tiles, own = (math.prod(-(-n // m) for n in sides) for sides in (top[1:], size))
    return tiles <= MOST_TILES <= top[0] * tiles // 4 and 1.5 * tiles <= own


def input_grad(
    dy: np.ndarray,
    w: np.ndarray,
    pad: Shape,
    size: Shape,
    m: int,
    cache: Cache | None,
    bias: np.ndarray | None,
    epilogue: Epilogue,
) -> np.ndarray:
    """A convolution of `dy` with the kernel turned round; or, if that takes far more tiles, the sum of
    B [(G w G') * (A dy A')] B' over the tiles of `dy`, for which a task must have whole images.

    Where tiles overlap, there can be no bias and no epilogue."""
    r, w, dy = w.shape[1], w.swapaxes(-1, -2), contiguous(dy)
    tiling = _Tiling.of(dy.shape[1:3], m, r, len(w))
    tiles = math.prod(tiling.grid)
    if overlaps(dy.shape[:3], size, m):
        u = _transformed(w, dy, m, False, cache, "transposed")
        if _fits_one_kernel(u):
            dx = zeros((len(dy), *size, len(w) * w.shape[-1]), w.dtype)
            each = _balanced(len(dy) * tiles, MOST_TILES // tiles * tiles, tiles)
            tiling.convolve((OUTPUT_GRAD, INPUT_GRAD), dy, u, dx, pad, each, ())
            return dx
    return forward(dy, w, tuple(r - 1 - p for p in pad), size, m, cache, bias, epilogue, flip=True)


def sums_in_cache(inputs: int, outputs: int) -> bool:
    """Whether a core can keep a group's transformed weight gradient while the tiles go by."""
    return min(inputs, outputs) >= LINE and inputs * outputs <= MOST_CACHED


def _small_weight_grad(x: np.ndarray, dy: np.ndarray, pad: Shape, tiling: _Tiling) -> np.ndarray:
    m, r, groups, grid, _ = tiling
    inputs, outputs, count = x.shape[-1] // groups, dy.shape[-1] // groups, len(x) * math.prod(grid)
    runs = -(-count // (4 * MOST_TILES))  # shorter ones would cost too much to add up
    each = -(-count // min(-(-16 // groups), runs + runs % 2 if runs > 1 else 1))
    parts = memory.empty(
        (-(-count // each), groups * inputs, tiling.planes * outputs + LINE), float_type(x.dtype)
    )
    tasks, span, staged = len(parts) * groups, tiling.planes, (head(parts),) * 2
    # Where whole parts would leave threads idle, the planes are shared out too. That changes no bit.
    is_small = 4 * count * tiling.planes * (x.shape[-1] + dy.shape[-1]) <= MOST_STAGED
    if is_small and 4 * tasks < 3 * -(-tasks // thread_count()) * thread_count() and thread_count() > 2:
        left, right = (tiling.buffer(count, image.shape[-1], parts.dtype) for image in (x, dy))
        tiling.transform(INPUT, x, range(count), left, pad)
        tiling.transform(OUTPUT_GRAD, dy, range(count), right)
        tasks, span, staged = tasks * tiling.planes, 1, (head(left), head(right))
    x_is, dy_is = tiling.geometry(x, pad), tiling.geometry(dy)
    of_x = transform_address(INPUT, m, r, head(x), head(parts), x_is)
    of_dy = transform_address(OUTPUT_GRAD, m, r, head(dy), head(parts), dy_is)
    sizes = of_x, of_dy, tiling.planes, span, count, each, groups
    room = (SUMMED_TILES * tiling.planes + 1) * (inputs + outputs + 2 * LINE)
    threads.run(correlate, tasks, head(x), head(dy), head(parts), x_is, dy_is, staged, sizes, room=room)
    du = add_up(parts)[:, :-LINE].reshape(1, groups * inputs, tiling.planes, outputs).swapaxes(1, 2)
    dw = memory.empty((groups * inputs, r, r, outputs), du.dtype)
    _Tiling(m, r, 1).transform(WEIGHT_GRAD, dw, range(len(dw)), du)
    return dw.reshape(groups, inputs, r, r, outputs).transpose(0, 2, 3, 1, 4)


def weight_grad(x: np.ndarray, dy: np.ndarray, r: int, pad: Shape, m: int, groups: int) -> np.ndarray:
    """dw = G' [sum over tiles of (B' x B) * (A dy A')] G."""
    x, dy = contiguous(x), contiguous(dy)
    inputs, outputs = x.shape[-1] // groups, dy.shape[-1]
    tiling, kernels = _Tiling.of(dy.shape[1:3], m, r, groups), _Tiling(m, r, groups)
    if m == CACHED_TILE and sums_in_cache(inputs, outputs // groups):
        return _small_weight_grad(x, dy, pad, tiling)
    du, dtype = (
        kernels.buffer(inputs, outputs, float_type(x.dtype)),
        _factor_type(x, m, inputs, outputs // groups),
    )
    for tiles in tiling.chunks(len(x), x.shape[-1] + outputs):
        left = tiling.transform(INPUT, x, tiles, pad=pad, dtype=dtype)
        right = tiling.transform(OUTPUT_GRAD, dy, tiles, dtype=dtype)
        multiply(
            Matrices(left.swapaxes(2, 3), 2),
            Matrices(right, 2),
            Matrices(du, 2),
            add=tiles.start > 0,
            has_zeros=False,
        )
    dw = memory.empty((inputs, r, r, outputs), du.dtype)
    kernels.transform(WEIGHT_GRAD, dw, range(inputs), du)
    return dw.reshape(inputs, r, r, groups, -1).transpose(3, 1, 2, 0, 4)
