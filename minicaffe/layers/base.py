"""What a layer is: shape inference, and two pure functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minicaffe.backends.ops import Array, Key, Ops, Shape
from minicaffe.errors import CaffeError, FieldPath
from minicaffe.formats.plugins import converted, extended
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.geometry import POINTWISE, Footprint
from minicaffe.layers.purity import computes_from_arguments
from minicaffe.proto.caffe_pb2 import FillerParameter, LayerParameter

MANY = 1 << 30


class Family(Enum):
    """The broad kind of a layer. The value is its colour in drawings."""

    DATA = "#E8E8E8"
    CONVOLUTION = "#FFC9B9"
    POOLING = "#FFE3A3"  # and other changes of resolution
    DENSE = "#DCC9F5"
    NORMALIZATION = "#BFE8E4"
    ACTIVATION = "#CDEBC0"
    DROPOUT = "#FFF7AE"
    OUTPUT = "#F7C5DF"  # losses, scores and predictions
    OTHER = "#CFE0F7"


class Param(NamedTuple):
    """One blob that a layer owns."""

    shape: Shape
    filler: FillerParameter | None = None  # None: zeros, by design and not for want of a filler
    learned: bool = True  # false for statistics, which no solver may touch


@dataclass(frozen=True)
class Context:
    """What a layer is told about the net that it is built into."""

    phase: int  # the layer's own, if it sets one
    folder: Path = Path()  # of the net's file, where relative paths are tried second
    seed: int = 0  # different for each layer
    static: bool = False  # only shapes are wanted: import no user code, write no file


@dataclass(slots=True)
class Run:
    """One forward call of one layer, and the backward calls that follow it."""

    ops: Ops
    key: Key  # this call's random numbers
    count: int  # how many forward calls came before; a pure layer may not depend on it
    state: Any = None  # None or a list of arrays; what forward leaves here, the next call receives
    needs: Sequence[bool] = ()  # in backward: which inputs want a diff
    updates: dict[int, Array] = field(default_factory=dict)  # forward's new values for parameters

    @property
    def xp(self) -> Any:
        return self.ops.xp


def as_list(results: Any) -> list[Any]:
    """A layer's results, of which a lone one may stand bare."""
    return list(results) if isinstance(results, list | tuple) else [results]


class Layer:
    """A layer type. Its *inputs* are its bottoms followed by its parameters.

    Where a method gives one result for each top or input, that is a list; a lone result may stand bare.
    A layer keeps nothing from its arrays or their shapes: it may be called with others at any time.
    """

    bottom_count: ClassVar[tuple[int, int]] = (1, 1)  # least and most
    top_count: ClassVar[tuple[int, int]] = (1, 1)
    is_loss: ClassVar[bool] = False  # top 0 has loss weight 1 by default, and need not be named
    # Its results follow from its arrays, its key and its settings, so it is traced once for each shape.
    # In a user's class this is false, unless it is set or is plain from the code.
    is_pure: ClassVar[bool] = True
    is_built_in: ClassVar[bool]
    on_host: bool = False  # takes and gives NumPy arrays, and cannot be traced
    fixed_bottoms: tuple[int, ...] = ()  # labels and indices, which `force_backward` passes over
    keeps_tops: ClassVar[bool] = False  # where forward gives None, the blob keeps what it holds
    top_fills: Sequence[float] = ()  # what each top holds at first, if not zero
    seeded: ClassVar[bool] = False  # uses `context.seed`, so it is built again when a snapshot is restored
    shows_bottom: ClassVar[bool] = False  # its tops are its bottom's own data, so edits show in both
    is_discontinuous: ClassVar[bool] = False  # the least rounding in a bottom can change a top by a step
    assigns_weights: bool = False  # its `run.updates` are not only for statistics
    saves_top: bool = False  # backward needs only the top, and gets it as the blob then holds it
    script: Any = None  # a user's `caffe.Layer`, which makes its own parameter blobs and sizes its own tops

    schema: ClassVar[str] = ""  # a plug-in's messages and fields, as they stand in its fork's caffe.proto
    family: ClassVar[Family] = Family.OTHER
    keeps_positions: ClassVar[bool] = False  # each output lies where its input does; see `footprint`
    allows_bfloat16: ClassVar[bool] = False  # may take and give it, under mixed precision
    sized_by_values: ClassVar[bool] = False  # the tops may be smaller than `shapes` says
    exports_any_size: ClassVar[bool] = True  # if not, `to_onnx` holds only for other batch sizes
    takes_sequences: ClassVar[bool] = False  # axis 0 is time, and axis 1 the batch

    def __init__(self, spec: LayerParameter, context: Context) -> None:
        self.spec: LayerParameter = converted(spec, extended(LayerParameter)) if self.schema else spec
        self.context = context
        self.phase = context.phase
        self.warnings: list[CaffeError] = []
        self.setup()

    def __init_subclass__(cls) -> None:
        cls.is_built_in = cls.__module__.startswith(f"{__package__}.")
        if not cls.is_built_in and "is_pure" not in vars(cls):
            cls.is_pure = computes_from_arguments(cls, Layer)

    def setup(self) -> None:
        """Read and check `self.spec`."""

    # Each type names its own arguments, so the next four signatures are left open.

    def params(self, *bottoms: Any, **_: Any) -> list[Param]:
        """The blobs that bottoms of these shapes call for. Called after `shapes` has accepted them."""
        return []

    def shapes(self, *bottoms: Any, **_: Any) -> Shape | list[Shape]:
        """Check the bottoms' shapes and give the tops'. Where values decide, give the largest possible."""
        return bottoms[0]

    def forward(self, run: Run, *inputs: Any, **_: Any) -> tuple[Any, Any]:
        """Give the tops, and whatever backward will need."""
        raise NotImplementedError

    def backward(self, run: Run, saved: Any, *top_diffs: Any, **_: Any) -> Any:
        """Give the inputs' diffs. None, or a list that ends early, stands for zeros.

        Work for an input whose `run.needs` is false may be skipped.
        """
        return None

    def from_stored(self, arrays: list[Any]) -> list[Any]:
        """The layer's blobs in a weights file, put in the order of `params`."""
        return arrays

    def review(self, *params: Any, **_: Any) -> None:
        """Before the first pass, `warn` of what is suspect in the parameters, each given as a function."""

    # For the commands that look at a net or convert it. Class methods must accept unchecked settings.

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint | None:
        """The inputs that one output sees, or None if outputs have no place on the image."""
        return POINTWISE if cls.keeps_positions else None

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        """The words that follow the type in a drawing."""
        return []

    @property
    def weight_filler(self) -> FillerParameter | None:
        """The filler of the weight matrix, if there is one. It is asked for when shapes are unknown."""
        return None

    @property
    def is_random(self) -> bool:
        """Whether forward draws random numbers, so that an exported model cannot give the same."""
        return False

    def multiply_adds(self, *bottoms: Any, **_: Any) -> int:
        """In the products of one forward pass over bottoms of these shapes. Each counts as two FLOPs."""
        return 0

    def to_onnx(self, b: Builder, *inputs: Any, **_: Any) -> Value | Sequence[Value]:
        """The tops as ONNX values, given the bottoms as values and then the parameters as arrays."""
        raise self.onnx_refusal()

    def onnx_refusal(self) -> CaffeError:
        cure = "remove it, and do its work outside the model"
        message = f"a layer of type {self.spec.type} cannot be exported to ONNX"
        return self.error("type", message, cure if self.spec.bottom else "replace it with an Input layer")

    def sample(
        self, random: np.random.Generator, bottom: int, shape: Shape, image: Shape
    ) -> np.ndarray | None:
        """Test values for a bottom that cannot be noise. `image` is the shape of the net's first input."""
        return None

    def error(self, field: str, message: str, help: str | None = None) -> CaffeError:
        """A fault at `field`, a dotted path in the layer such as "pooling_param.pad" or "bottom.1"."""
        path: FieldPath = tuple(int(p) if p.isdigit() else p for p in field.split(".") if p)
        return CaffeError(message, help=help, field=path)

    def warn(self, field: str, message: str, help: str | None = None) -> None:
        """Note something legal but suspect, for `check` and the log."""
        if all(known.message != message for known in self.warnings):
            self.warnings.append(self.error(field, message, help))

    def axis(self, axis: int, shape: Shape, field: str) -> int:
        """`axis` counted from the front."""
        if not -len(shape) <= axis < len(shape):
            raise self.error(field, f"axis {axis} is out of range for a bottom with {len(shape)} axes")
        return axis % len(shape)

    def indices(self, run: Run, values: Array, limit: int, what: str, ignore: int | None = None) -> Array:
        """Float labels or indices as integers in [0, limit). Any that equal `ignore` become 0."""
        return self.whole_numbers(run, values, limit, what, ignore).astype(run.xp.int32)

    def whole_numbers(
        self, run: Run, values: Array, limit: int, what: str, ignore: int | None = None
    ) -> Array:
        """The same, still as floats."""
        xp = run.xp
        whole = xp.trunc(values)
        last = float(np.floor(np.nextafter(run.ops.dtype.type(limit), 0))) if limit else np.nan
        nearest = xp.minimum(xp.maximum(whole, 0), last)
        # A scaled label would be cut to class 0, and score as right.
        bad = (nearest != (values if what == "label" else whole)).astype(nearest.dtype)
        if ignore is not None:
            bad, nearest = bad * (whole != ignore), nearest * (whole != ignore)

        def error(value: float) -> CaffeError:
            if what == "label" and value % 1 > 0:
                cure = "labels are class numbers: do not scale them, take a mean from them or blend them"
                return CaffeError(f"label {value:.7g} is not a whole number", help=cure, layer=self.spec.name)
            classes = f"there are {limit} classes, so it" if what == "label" else "it"
            message = f"{what} {value:g} is out of range: {classes} must be from 0 to {limit - 1}"
            return CaffeError(message, layer=self.spec.name)

        run.ops.check(bad, values, error)
        return nearest


class Source(Layer):
    """A layer that brings data in. Batch number `run.count` depends on nothing but the seed and the data,
    which is what makes a resumed run exact. `shapes` raises MissingData if the data is absent."""

    bottom_count = (0, 0)
    top_count = (1, MANY)
    on_host = True

    def item_count(self) -> int | None:
        """How many items it goes through before it starts again, if that can be known."""
        return None

    @property
    def has_random_order(self) -> bool:
        return False

    family = Family.DATA
