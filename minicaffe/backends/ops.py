"""What a layer may ask of a back end: an array namespace and the primitives that decide speed.

Arrays are values. Nothing writes into one that it was given, and a result may be a view of an argument.
They are logically N x C x spatial..., in whatever memory order the back end likes.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minicaffe import int8
from minicaffe.backends.rules import Update

Array = Any  # a NumPy or a JAX array
Key = Any  # names one stream of random numbers
Shape = tuple[int, ...]
Slope = Any  # of a ReLU below zero: a number, an array with one for each channel, or None for no ReLU
Cache = dict[Any, Any]  # what a back end has derived from weights that are standing still


class Window(NamedTuple):
    """A sliding window, with one entry for each spatial axis."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    @functools.lru_cache(maxsize=1024)  # noqa: B019 (a Window is a plain value)
    def extent(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def positions(self, size: Shape) -> Shape:
        """Caffe's output size for a convolution, whose division truncates towards zero."""
        spans = zip(size, self.pad, self.extent, self.stride)
        return tuple(int((n + 2 * p - e) / s) + 1 for n, p, e, s in spans)


@dataclass
class Packed:
    """A batch of images that is still bytes, and how to transform it. An accelerator does that itself."""

    pixels: np.ndarray
    places: np.ndarray  # for each item: its crop's first row and column, and whether it is mirrored
    size: Shape  # of a cropped item
    mirrors: bool
    mean: np.ndarray  # shaped like an item, or else to broadcast over its crop
    scale: np.float32
    means: dict[Any, Array]  # the copies of `mean` on devices, kept from batch to batch
    unpack: Callable[[], np.ndarray]  # the same on the host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.unpack()


# Formulas that many layers give to `elementwise` and `total`


def _shifted_exp(xp: Any, x: Array, largest: Array) -> Array:
    return xp.exp(x - largest)


def _quotient(xp: Any, a: Array, b: Array) -> Array:
    return a / b


def identity(xp: Any, x: Array) -> Array:
    return x


def square(xp: Any, x: Array) -> Array:
    return x * x


def plus(xp: Any, a: Array, b: Array) -> Array:
    return a + b


def product(xp: Any, a: Array, b: Array) -> Array:
    return a * b


def product_plus(xp: Any, a: Array, b: Array, c: Array) -> Array:
    return a * b + c


class Ops(ABC):
    """One back end at one precision."""

    xp: Any  # numpy, or a module that mirrors it
    dtype: np.dtype[Any]
    compiles = False  # whether it compiles whole programs, and its arrays never change

    # Moving and making arrays

    @abstractmethod
    def asarray(self, host: np.ndarray) -> Array:
        """`host` as a float array of this back end. It may share memory with `host`."""

    @abstractmethod
    def copy_to_host(self, x: Array, host: np.ndarray) -> None:
        """Write `x` into the C-ordered `host`, which has its shape."""

    def copy(self, x: Array) -> Array:
        """`x`, in memory that nothing else will write to."""
        return x

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What a function of `xp` gives."""
        return function(*arguments)

    @abstractmethod
    def tick(self, callback: Callable[[], None]) -> None:
        """Call `callback` once all that was asked for has been computed."""

    def zeros(self, shape: Shape) -> Array:
        return self.xp.zeros(shape, self.dtype)

    def reshape(self, x: Array, shape: Shape) -> Array:
        """Like `x.reshape(shape)`, but quick when the values have to move."""
        return x.reshape(shape)

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        return self.xp.concatenate(parts, axis)

    @abstractmethod
    def pad_into(self, x: Array, shape: Shape, region: tuple[slice, ...]) -> Array:
        """Zeros of `shape`, with `x` at `region`: the gradient of slicing."""

    def take(self, rows: Array, index: Array) -> Array:
        """`rows[index]`, for an index that is in range."""
        return self.xp.take(rows, index, axis=0)

    def pick(self, rows: Array, classes: Array) -> Array:
        """Each row's value for its class. Classes are whole numbers in range, of the rows' type."""
        return self.xp.take_along_axis(rows, classes.astype(np.int32)[:, None], 1)[:, 0]

    def pick_grad(self, dy: Array, classes: Array, count: int) -> Array:
        """Rows of `count` zeros, with `dy` in each one's class. It has a value for each, or one for all."""
        return self.xp.where(classes[:, None] == self.xp.arange(count), dy.reshape(-1, 1), 0)

    def top_places(self, rows: Array, count: int) -> Array:
        """Where each row's `count` largest are, largest first, as floats. Of equal values, the later wins."""
        xp, size = self.xp, rows.shape[1]
        if count == 1:  # argmax takes the first of equals
            return (size - 1 - rows[:, ::-1].argmax(axis=1, keepdims=True)).astype(self.dtype)
        # With the losers all made equal, there is little left to sort.
        least = xp.partition(rows, size - count, axis=1)[:, size - count, None]
        order = xp.argsort(xp.where(rows < least, -np.inf, rows), axis=1, stable=True)
        return order[:, : -count - 1 : -1].astype(self.dtype)

    @abstractmethod
    def scatter_add(self, rows: Array, index: Array, count: int) -> Array:
        """`count` rows, of which row i sums the `rows[j]` with `index[j] == i`: the gradient of indexing."""

    @abstractmethod
    def check(self, bad: Array, values: Array, error: Callable[[float], Exception]) -> None:
        """If any of `bad` is not zero, raise `error` of the first such value, at once or after the pass."""

    def scan(
        self,
        step: Callable[..., tuple[Any, Sequence[Array]]],
        carry: Any,
        xs: Sequence[Array],
        reverse: bool = False,
    ) -> tuple[Any, list[Array]]:
        """Run `carry, ys = step(carry, *x)` along axis 0 of `xs`; give the last carry and each y stacked."""
        order = -1 if reverse else 1
        rows = []
        for x in list(zip(*xs))[::order]:
            carry, ys = step(carry, *x)
            rows.append(ys)
        return carry, [self.concatenate([y[None] for y in column[::order]], 0) for column in zip(*rows)]

    # Random numbers

    @abstractmethod
    def key(self, seed: int, layer: int, count: int) -> Key:
        """The stream for forward pass number `count` of one layer."""

    @abstractmethod
    def uniform(self, key: Key, shape: Shape) -> Array:
        """Values in [0, 1)."""

    @abstractmethod
    def dropout(self, x: Array, key: Key, ratio: float, scale: float) -> Array:
        """Zero each value with probability `ratio` and scale the rest. Key and shape decide the mask."""

    # Products

    @abstractmethod
    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        """`a @ b + bias`, for matrices. Pass a transposed one as `w.T`."""

    def squared_norm(self, x: Array) -> Array:
        return self.total(square, tuple(range(x.ndim)), x).reshape(())

    def weight_grad(self, a: Array, b: Array) -> Array:
        """`a @ b`, for returning as a parameter's diff. The back end may put it off until `update`."""
        return self.matmul(a, b)

    def materialize(self, x: Array) -> Array:
        """A stored result as one plain array on this device."""
        return x

    def assign(self, target: Array, values: Array) -> Array:
        """`values`, perhaps written where `target` lies."""
        return values

    def accumulate(self, total: Array, gradient: Array) -> Array:
        """`total + gradient`, likewise."""
        return total + gradient

    @abstractmethod
    def convolve(
        self,
        x: Array,
        weights: Array,
        window: Window,
        groups: int,
        bias: Array | None = None,
        exact: bool = False,
    ) -> Array:
        """Cross-correlate over one or more spatial axes, giving `window.positions` of them.

        If it must be `exact`, sums of zeros or of small whole numbers must have no error.
        """

    @abstractmethod
    def convolve_input_grad(
        self,
        dy: Array,
        weights: Array,
        size: Shape,
        window: Window,
        groups: int,
        bias: Array | None = None,
        exact: bool = False,
    ) -> Array:
        """The gradient of `convolve` for an `x` of spatial `size`, plus `bias`: a deconvolution of `dy`."""

    @abstractmethod
    def convolve_weight_grad(self, x: Array, dy: Array, window: Window, groups: int) -> Array:
        """The gradient of `convolve` for its weights."""

    # Eight-bit numbers. A product of these, which is right as it stands, may be computed in integers.

    def quantize(self, x: Array, scale: float, zero_point: int) -> Array:
        """The unsigned bytes clip(rint(x * (1 / scale)) + zero_point, 0, 255)."""
        return self.derive(int8.quantize, self.xp, x, scale, zero_point)

    def dequantize(self, q: Array, scale: float, zero_point: int) -> Array:
        """The floats (q - zero_point) * scale."""
        return self.derive(int8.dequantize, q, self.dtype.type(scale), zero_point)

    def round_weights(self, w: Array, axis: int) -> Array:
        """Each channel along `axis` rounded to whole multiples, -127 to 127, of its own max |w| / 127."""
        return self.derive(int8.round_weights, self.xp, w, axis)

    # Windows over images. `size` is the result's height and width; windows are clipped to the image.

    @abstractmethod
    def max_pool(self, x: Array, window: Window, size: Shape) -> tuple[Array, Array]:
        """Each window's maximum, and the row-major place in the window of its first one (-1 if empty)."""

    def max_pool_values(self, x: Array, window: Window, size: Shape) -> Array:
        return self.max_pool(x, window, size)[0]

    @abstractmethod
    def max_pool_grad(self, dy: Array, winners: Array, window: Window, size: Shape) -> Array: ...

    @abstractmethod
    def sum_pool(self, x: Array, window: Window, factors: np.ndarray) -> Array:
        """Each window's sum, times its entry in `factors`, which has the result's height and width."""

    @abstractmethod
    def sum_pool_grad(self, dy: Array, window: Window, factors: np.ndarray, size: Shape) -> Array: ...

    @abstractmethod
    def lrn(self, x: Array, size: int, alpha: float, beta: float, k: float) -> Array:
        """x (k + alpha S) ** -beta, where S sums x ** 2 over `size` channels."""

    @abstractmethod
    def lrn_grad(self, dy: Array, x: Array, size: int, alpha: float, beta: float, k: float) -> Array: ...

    # Arithmetic with one coefficient for each channel (axis 1)

    @abstractmethod
    def affine(self, x: Array, scale: Array, shift: Array, centre: Array | None = None) -> Array:
        """scale x + shift. If that is scale (x - `centre`), saying so lets its gradient be simplified.

        For images, `scale` may also have a row for each item.
        """

    @abstractmethod
    def moments(self, x: Array) -> tuple[Array, Array]:
        """Each channel's mean and biased variance."""

    @abstractmethod
    def channel_sum(self, x: Array) -> Array: ...

    @abstractmethod
    def affine_grad_sums(self, dy: Array, x: Array, centre: Array, gate: Gate | None) -> tuple[Array, Array]:
        """Each channel's sum of dz and of dz (x - centre), where dz is `dy` passed back through `gate`."""

    @abstractmethod
    def affine_grad(self, dy: Array, x: Array, a: Array, b: Array, c: Array, gate: Gate | None) -> Array:
        """a dz + b x + c, with dz as in `affine_grad_sums`."""

    # Element-wise arithmetic

    def elementwise(self, formula: Callable[..., Array], *arrays: Array) -> Array:
        """`formula(xp, *arrays)`, for up to three arrays, which broadcast. It must always mean the same."""
        return formula(self.xp, *arrays)

    def total(self, formula: Callable[..., Array], axes: Shape, *arrays: Array) -> Array:
        """The sums of such a formula along `axes`, which are not negative, and stay with length 1."""
        return formula(self.xp, *arrays).sum(axis=axes, keepdims=True)

    def largest(self, x: Array, axis: int) -> Array:
        """The maxima along `axis`, likewise."""
        return x.max(axis=axis, keepdims=True, initial=-np.inf)

    def softmax(self, x: Array, axis: int) -> Array:
        powers = self.elementwise(_shifted_exp, x, self.largest(x, axis))
        return self.elementwise(_quotient, powers, self.total(identity, (axis,), powers))

    @abstractmethod
    def add(self, a: Array, b: Array) -> Array:
        """a + b, for equal shapes."""

    @abstractmethod
    def rectify(self, x: Array, slope: Slope) -> Array: ...

    @abstractmethod
    def rectify_grad(self, dy: Array, x: Array, slope: float) -> Array:
        """`dy` where `x` is positive, and `slope` times it elsewhere."""

    @abstractmethod
    def update(
        self,
        settings: Update,
        rates: Array,
        scale: Array,
        weights: Array,
        gradient: Array,
        history: Sequence[Array],
    ) -> list[Array]:
        """One solver step: the new weights, what was subtracted, and the new histories.

        It may write where `weights` and `history` lie. See `rules.scheduled` for `rates` and `scale`.
        """


class Gate(NamedTuple):
    """The ReLU of an earlier `affine(x, scale, shift)`."""

    scale: Array
    shift: Array
    slope: float
