"""pycaffe's `Net`."""

from __future__ import annotations

import copy
import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from minicaffe import seeds
from minicaffe.blob import BlobVec
from minicaffe.engine import borrowing, report
from minicaffe.engine.batching import Arrays, batches, joined
from minicaffe.engine.contents import Contents, contents_of, put_contents
from minicaffe.engine.engine import Engine
from minicaffe.engine.parameters import Parameters
from minicaffe.engine.reshaping import Reshaper
from minicaffe.engine.timing import Profiler
from minicaffe.errors import CaffeError, did_you_mean, quoted, shape_text
from minicaffe.formats.document import Document
from minicaffe.formats.paths import AnyPath
from minicaffe.formats.prototxt import read_net
from minicaffe.formats.weights import read_weights, write_weights
from minicaffe.graph import Graph
from minicaffe.proto.caffe_pb2 import TEST, TRAIN

Callback = Callable[[int], object]
_INPUT_WORDS, _DIFF_WORDS = ("Input blob", "inputs", "Input"), ("Top diff", "outputs", "Diff")


class NetLayer:
    """A layer as scripts see it."""

    def __init__(self, type: str, blobs: BlobVec) -> None:
        self.type, self.blobs = type, blobs

    def __repr__(self) -> str:
        return f"<{self.type} layer with {len(self.blobs)} blobs>"


class Net:
    """A net in one phase: `Net(prototxt, phase, weights=...)`, or `Net(prototxt, weights, phase)`.

    The phase is TEST unless it is given.
    """

    def __init__(
        self,
        network_file: AnyPath | Document,
        phase: Any = TEST,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: AnyPath | None = None,
        *,
        dtype: Any = "float32",
        seed: int | None = None,
    ) -> None:
        given = set(vars(self))
        phase, level, weights = _sorted_arguments(phase, level, weights)
        document = network_file if isinstance(network_file, Document) else read_net(os.fsdecode(network_file))
        stages = [stages] if isinstance(stages, str) else list(stages or ())
        graph = self.graph = Graph(
            document, phase, level, stages, seed=seeds.next_seed() if seed is None else seed
        )
        report.check_memory(graph, np.dtype(dtype).itemsize)
        self.parameters = Parameters(graph, np.dtype(dtype))
        self.engine = Engine(graph, list(self.parameters.blobs), np.dtype(dtype))
        self._reshaper, self._profiler = Reshaper(self.engine.state), Profiler(self.engine)
        self.debug_info: bool = document.message.debug_info
        self._callbacks: tuple[list[Callback], ...] = ([], [], [], [])
        self.is_reviewed = False  # whether what is suspect in its weights has been said

        self._blobs, self._blob_names = self.engine.state.blobs, graph.blob_names
        self._layer_names = [node.name for node in graph.nodes]
        self._layer_indices = {node.name: node.index for node in reversed(graph.nodes)}
        self._blob_loss_weights = [0.0] * len(self._blobs)
        for node in graph.nodes:
            for blob, weight in zip(node.top_ids, node.loss_weights):
                self._blob_loss_weights[blob] = weight
        self.layers: list[Any] = [
            NetLayer(node.type, blobs) if node.layer.script is None else node.layer.script
            for node, blobs in zip(graph.nodes, self.parameters.blobs)
        ]
        self.blobs = OrderedDict(zip(self._blob_names, self._blobs))
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers))
        self.params = OrderedDict(
            (name, x.blobs) for name, x in zip(self._layer_names, self.layers) if x.blobs
        )
        self.blob_loss_weights = OrderedDict(zip(self._blob_names, self._blob_loss_weights))
        self.top_names = OrderedDict((node.name, list(node.tops)) for node in graph.nodes)
        self.bottom_names = OrderedDict((node.name, list(node.bottoms)) for node in graph.nodes)
        self.inputs, self.outputs = list(graph.inputs), list(graph.outputs)

        self._recipe = phase, level, stages, np.dtype(dtype)
        self._own_attributes = {*vars(self), "_own_attributes"} - given  # a subclass's are copied as they are

        report.log_structure(graph)
        for warning in graph.warnings:
            report.log_warning(warning)
        if weights is not None:
            self.copy_from(weights)

    def __repr__(self) -> str:
        count = sum(blob.count for _, _, blob in self.parameters.learnable)
        inputs = ", ".join(f"{name} {shape_text(self.blobs[name].shape)}" for name in self.inputs) or "none"
        return (
            f"<Net {self.graph.name!r} in {('TRAIN', 'TEST')[self.graph.phase]}: {len(self.layers)} layers, "
            f"{count:,} parameters; inputs: {inputs}; outputs: {', '.join(self.outputs) or 'none'}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has this net's weights, inputs and place in its data, and shares nothing with it."""
        contents = contents_of(self.engine)
        self.require_weights()
        attributes = {name: value for name, value in vars(self).items() if name not in self._own_attributes}
        graph, definition = self.graph, copy.copy(self.graph.document.message)
        if graph.fork:
            definition.fork = graph.fork
        recipe = definition, graph.document.path, *self._recipe, graph.seed
        return _rebuilt, (type(self), recipe, contents), attributes

    # Passes

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: Any,
    ) -> Arrays:
        """Run layers `start` to `end`. Gives copies of the outputs, or of `end`'s tops, and of `blobs`."""
        first = 0 if start is None else self._index(start)
        last = len(self.layers) - 1 if end is None else self._index(end)
        names = self.outputs if end is None else self.graph.nodes[last].tops
        names = [*names, *blobs] if blobs else names
        return self.engine.lock.run(self._forward_given, first, last, inputs, names)

    def _forward_given(self, first: int, last: int, inputs: Mapping[str, Any], names: list[str]) -> Arrays:
        blobs, results = self.blobs, {}
        size = self._check_given(inputs, self.inputs, _INPUT_WORDS) if inputs else 0
        if size >= borrowing.LARGE and not self.is_observed:
            self.check_ready(first, last)
            borrowing.forward_with(self.engine, first, last, {blobs[name]: x for name, x in inputs.items()})
        else:
            for name in inputs:
                blobs[name].data_slot.write(inputs[name])
            self._forward_range(first, last, False)
        for name in names:
            results[name] = blobs[name].copy_data()
        return results

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **tops: Any,
    ) -> Arrays:
        """Run back from `start` to `end`. Gives copies of the diffs of the inputs, or of `end`'s bottoms.

        It gives those of `diffs` too, and computes them even where learning has no need of them.
        """
        first = len(self.layers) - 1 if start is None else self._index(start)
        last = 0 if end is None else self._index(end)
        names = self.inputs if end is None else self.graph.nodes[last].bottoms
        return self.engine.lock.run(self._backward_given, first, last, tops, names, list(diffs or ()))

    def _backward_given(
        self, start: int, end: int, tops: Mapping[str, Any], names: list[str], wanted: list[str]
    ) -> Arrays:
        if tops:
            self._check_given(tops, self.outputs, _DIFF_WORDS)
        for name, values in tops.items():
            self.blobs[name].diff[...] = values
        self.backward_range(start, end, wanted=[self._blobs.index(self.blobs[name]) for name in wanted])
        return {name: self.blobs[name].copy_diff() for name in [*names, *wanted]}

    def _index(self, name: str) -> int:
        if name not in self._layer_indices:
            cure = did_you_mean(name, self._layer_indices) or "see net.layer_dict"
            raise ValueError(f"the net has no layer {quoted(name)}; {cure}")
        return self._layer_indices[name]

    def _check_given(self, arrays: Mapping[str, Any], names: list[str], words: tuple[str, str, str]) -> int:
        """Gives the count of values in these keyword arrays. The messages begin as pycaffe's do."""
        size, (kind, side, short) = 0, words
        if arrays.keys() != {*names}:
            raise CaffeError(
                f"{kind} arguments do not match net {side}.",
                help=f"the {side} are {', '.join(names) or 'none'}",
            )
        for name, values in arrays.items():
            wanted = self.blobs[name].shape
            if type(values) is np.ndarray and values.shape == wanted:
                size += values.size
                continue
            given = np.shape(values)
            spreads = len(given) <= len(wanted) and all(
                a in (1, b) for a, b in zip(given[::-1], wanted[::-1])
            )
            if given[:1] != wanted[:1] and wanted or not spreads:
                fault = "is not batch sized" if given[:1] != wanted[:1] else "has the wrong shape"
                sizes = f"{quoted(name)} is {shape_text(wanted)}, and the array is {shape_text(given)}"
                message = f"{short} {fault}: {sizes}"
                raise CaffeError(message, help=f"first call net.blobs[{name!r}].reshape(*array.shape)")
        return size

    def forward_range(self, first: int, last: int, training: bool = False) -> float:
        """Run those layers, by their indices, and give their loss. In `training`, an update will follow."""
        return self.engine.lock.run(self._forward_range, first, last, training)

    def _forward_range(self, first: int, last: int, training: bool) -> float:
        self.check_ready(first, last)
        before, after, _, _ = self._callbacks
        if not (before or after or self.debug_info):
            return self.engine.forward(first, last, training)
        loss = 0.0
        for index in _around(range(first, last + 1), before, after):
            loss += self.engine.forward(index, index, training)
            if self.debug_info:
                report.log_forward(self.engine.state, self.graph.nodes[index])
        return loss

    def backward_range(
        self, start: int, end: int, training: bool = False, wanted: Collection[int] = ()
    ) -> None:
        self.engine.lock.run(self._backward_range, start, end, training, wanted)

    def _backward_range(self, start: int, end: int, training: bool, wanted: Collection[int]) -> None:
        self.check_ready(end, start)
        _, _, before, after = self._callbacks
        if not (before or after or self.debug_info):
            self.engine.backward(start, end, training, wanted)
            return
        for index in _around(range(start, end - 1, -1), before, after):
            self.engine.backward(index, index, training, wanted)
            if self.debug_info:
                report.log_backward(self.engine.state, self.graph.nodes[index])

    @property
    def is_observed(self) -> bool:
        """Whether something must happen between one layer and the next."""
        return self.debug_info or any(self._callbacks)

    def check_ready(self, first: int, last: int) -> None:
        """Raise if those layers cannot run."""
        if first < 0 or last >= len(self.layers):
            raise IndexError(f"layers {first} to {last} are out of range: the net has {len(self.layers)}")
        self.parameters.require_loaded(first, last, allow_new_head=True)
        if not self.is_reviewed:
            self.is_reviewed = True
            report.review(self.engine.state)

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: Any) -> Arrays:
        """`forward` for any number of items, a batch at a time."""
        blobs, size = list(blobs or ()), self._blobs[0].shape[0]
        return joined([self.forward(blobs, **batch) for batch in batches(inputs, size)], inputs, size)

    def forward_backward_all(
        self, blobs: Iterable[str] | None = None, diffs: Iterable[str] | None = None, **arrays: Any
    ) -> tuple[Arrays, Arrays]:
        """`forward` and `backward` for any number of items, given the inputs and the outputs' diffs."""
        blobs, diffs, outputs, gradients = list(blobs or ()), list(diffs or ()), [], []
        size = self._blobs[0].shape[0]
        for batch in batches(arrays, size):
            outputs.append(self.forward(blobs, **{k: v for k, v in batch.items() if k in self.inputs}))
            gradients.append(self.backward(diffs, **{k: v for k, v in batch.items() if k in self.outputs}))
        return joined(outputs, arrays, size), joined(gradients, arrays, size)

    def reshape(self) -> None:
        """Give every blob the shape that follows from the inputs', without computing."""
        self.engine.lock.run(self._reshaper.reshape)

    def time_layers(self, iterations: int, backward: bool = True) -> list[tuple[str, float, float]]:
        """Each layer's mean seconds forward and backward. Layers that are fused share one entry."""
        self.check_ready(0, len(self.layers) - 1)
        seconds = self.engine.lock.run(self._profiler.time_layers, iterations, backward)
        return [(name, ahead, back) for name, (ahead, back) in zip(self._layer_names, seconds.tolist())]

    def program_text(self) -> str:
        """The programs that a pass runs, one op a line. In TRAIN, that is forward and backward."""
        self.check_ready(0, len(self.layers) - 1)
        return self.engine.lock.run(self._profiler.program_text)

    def before_forward(self, callback: Callback) -> None:
        """Call `callback(index)` before each layer's forward pass."""
        self._callbacks[0].append(callback)

    def after_forward(self, callback: Callback) -> None:
        """Call `callback(index)` after each layer's forward pass."""
        self._callbacks[1].append(callback)

    def before_backward(self, callback: Callback) -> None:
        """Call `callback(index)` before each layer's backward pass."""
        self._callbacks[2].append(callback)

    def after_backward(self, callback: Callback) -> None:
        """Call `callback(index)` after each layer's backward pass."""
        self._callbacks[3].append(callback)

    # Weights

    def copy_from(self, path: AnyPath) -> None:
        """Load the layers of a weights file, binary or HDF5, that match this net's by name."""
        path = os.fsdecode(path)
        self.engine.lock.run_with_sharers(self.parameters.load, read_weights(path), quoted(path))

    load_hdf5 = copy_from

    def require_weights(self) -> None:
        """Raise if this TEST net has layers that its weights file lacked, and that nobody has set since."""
        self.parameters.require_loaded()

    def save(self, path: AnyPath) -> None:
        """Write the weights as a .caffemodel."""
        write_weights(os.fsdecode(path), self.graph.name, self.parameters.saved())

    def save_hdf5(self, path: AnyPath) -> None:
        """Write the weights in Caffe's HDF5 form."""
        write_weights(os.fsdecode(path), self.graph.name, self.parameters.saved(), hdf5=True)

    def share_with(self, other: Net) -> None:
        """From now on, use the weights of `other`'s layers of the same names."""
        self.engine.lock.share_with(other.engine.lock)
        self.engine.lock.run(self.parameters.share, other.parameters)

    def clear_param_diffs(self) -> None:
        """Zero the parameters' diffs, to which `backward` adds."""
        self.engine.lock.run(self.engine.state.clear_param_diffs)

    def set_input_arrays(self, data: np.ndarray, labels: np.ndarray) -> None:
        """Give a first layer of type MemoryData its items."""
        layer: Any = self.graph.nodes[0].layer
        if self.graph.nodes[0].type != "MemoryData":
            raise CaffeError("set_input_arrays needs a net whose first layer is MemoryData")
        layer.set_arrays(data, labels)

    # The private members of pycaffe that scripts use

    _forward, _backward, _set_input_arrays = forward_range, backward_range, set_input_arrays

    @property
    def _inputs(self) -> list[int]:
        return [self._blob_names.index(name) for name in self.inputs]

    @property
    def _outputs(self) -> list[int]:
        return [self._blob_names.index(name) for name in self.outputs]

    def _top_ids(self, index: int) -> list[int]:
        return list(self.graph.nodes[index].top_ids)

    def _bottom_ids(self, index: int) -> list[int]:
        return list(self.graph.nodes[index].bottom_ids)


def _rebuilt(cls: type[Net], recipe: Any, contents: Contents) -> Net:
    net = cls.__new__(cls)
    definition, path, phase, level, stages, dtype, seed = recipe
    Net.__init__(net, Document(definition, path), phase, level, stages, dtype=dtype, seed=seed)
    put_contents(contents, net.engine, net.parameters)
    net.reshape()
    return net


def _sorted_arguments(phase: Any, level: Any, weights: AnyPath | None) -> tuple[int, int, AnyPath | None]:
    """The phase, level and weights, from either of pycaffe's orders."""
    cure = "call Net(prototxt, weights, caffe.TEST) or Net(prototxt, caffe.TEST, weights=...)"
    if isinstance(phase, str | bytes | os.PathLike) and phase not in ("TRAIN", "TEST", "train", "test"):
        weights, phase, level = phase, TEST if level is None else level, 0
    if phase not in (TRAIN, TEST):
        raise CaffeError(f"the phase must be TRAIN or TEST, the constants, got {phase!r}", help=cure)
    if isinstance(level, str | bytes | os.PathLike):
        raise CaffeError("the weights and the phase are swapped", help=cure)
    return phase, level or 0, weights


def _around(indices: range, before: list[Callback], after: list[Callback]) -> Iterator[int]:
    for index in indices:
        for callback in before:
            callback(index)
        yield index
        for callback in after:
            callback(index)
