"""The items to calibrate on and to test on, from whatever `predict` or `test` takes."""

from __future__ import annotations

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.convert.comparing import Arrays
from minicaffe.data import feed, images
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.data.tables import read_npy
from minicaffe.errors import CaffeError, MissingData, quoted, shape_text
from minicaffe.formats.document import Document
from minicaffe.graph import Graph
from minicaffe.layers.base import Context
from minicaffe.layers.data import Stored
from minicaffe.layers.registry import known_class
from minicaffe.log import logger
from minicaffe.net import Net
from minicaffe.prediction.inputs import Input, expand
from minicaffe.prediction.model import class_scores
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetState
from minicaffe.training import nets
from minicaffe.training.preparation import Feeding

_BATCH_VALUES = 1 << 23  # in all the blobs, nearly every one of which calibration holds
_LARGEST_BATCH = 32
_RANDOMIZING: tuple[str, ...] = ("shuffle", "balanced", "rand_skip", "mirror", "augment_param")
_RANDOMIZING += ("distort_param", "expand_param", "batch_sampler")  # SSD's


class Item(NamedTuple):
    """One or more, along the first axis."""

    inputs: Arrays
    labels: np.ndarray | None = None
    boxes: np.ndarray | None = None  # AnnotatedData's labels
    length: int = 1  # those after so many are repeats, which fill a batch


class Pool(NamedTuple):
    size: int
    read: Callable[[int], Item | None]  # None for a picture that cannot be decoded
    source: str = ""

    def take(self, numbers: np.ndarray) -> Iterator[Item]:
        """In rising order, which a database reads the fastest."""
        return filter(None, map(self.read, np.sort(numbers).tolist()))

    def shuffled(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(self.size)


class Pools(NamedTuple):
    train: Pool
    test: Pool | None = None

    def split(self, samples: int, test_samples: int) -> tuple[list[Item], Iterable[Item] | None]:
        """Random items to calibrate on; and others to test on, if there are any."""
        numbers = self.train.shuffled()
        items = list(self.train.take(numbers[:samples]))
        items = [items[index] for index in np.random.default_rng(0).permutation(len(items))]
        if self.test:
            return items, self.test.take(self.test.shuffled()[:test_samples])
        rest = numbers[samples:][:test_samples]
        return items, self.train.take(rest) if len(rest) else None


def given(
    data: Input | Sequence[Input], net: Net, known: Preprocessing, steps: Preprocessing, flags: dict[str, Any]
) -> Pools:
    """`known` is the weights' preprocessing, and `steps` the same with the `flags`."""
    parts = list(data) if isinstance(data, Sequence) and not isinstance(data, str | bytes) else [data]
    if len(parts) == 1 and not isinstance(parts[0], np.ndarray):
        path = Path(os.fsdecode(parts[0]))
        if not path.exists():
            raise MissingData(f"cannot find the data {quoted(path)}")
        if path.is_dir():
            is_loose = bool(images.images_under(path)) and not _has_class_folders(path, net, known)
        else:
            is_loose = path.suffix.lower() in (".npy", *images.FORMATS)
        if not is_loose:
            phases = (TRAIN, TEST) if feed.has_test_split(path) else (TRAIN,)
            return Pools(*(_fed(path, phase, net, known, flags) for phase in phases))
    if len(net.inputs) != 1:
        cure = "give an npz or HDF5 file with an array named for each"
        raise CaffeError(f"the net has {len(net.inputs)} inputs, and images or an array fill one", help=cure)
    return Pools(_loose(expand(parts), net, steps))


def own(documents: Sequence[Document], net: Net) -> Pools:
    """From the data layers of the nets that `net` was trained and tested in."""
    pools, missing = [], None
    for phase in TRAIN, TEST:
        found = (
            (layer, document.folder)
            for document in documents
            for layer in nets.layers_in(document, NetState(phase=phase))
            if issubclass(known_class(layer.type), Stored) and set(net.inputs) <= set(layer.top)
        )
        for layer, folder in itertools.islice(found, 1):
            try:
                pools.append(_stored(layer, phase, folder, net))
            except MissingData as error:
                missing = error
    if missing and not pools:
        raise MissingData(missing.message, help="put the data back, or give some with --data")
    if not pools:
        cure = "give --data: a few hundred inputs like those that it will see"
        raise CaffeError("the net has no data to calibrate on", help=cure)
    is_one_set = len({(pool.source, pool.size) for pool in pools}) == 1
    return Pools(pools[-1]) if is_one_set else Pools(*pools)


def _has_class_folders(path: Path, net: Net, known: Preprocessing) -> bool:
    """Whether the folder's pictures are sorted into this net's classes."""
    if scores := class_scores(net):
        with suppress(CaffeError):
            names = feed.dataset_of(path, TRAIN, ("data", "label"), known.classes).names
            return len(names) == net.blobs[scores].shape[1]
    return False


def _loose(inputs: list[Path | np.ndarray], net: Net, steps: Preprocessing) -> Pool:
    [blob] = net.inputs
    declared = tuple(net.blobs[blob].shape)[1:]
    entries: list[tuple[str, Path | np.ndarray]] = []
    for each in inputs:
        if isinstance(each, Path) and each.suffix != ".npy":
            steps.refuse_unknown_images()
            entries.append((str(each), each))
        else:
            name, array = (str(each), read_npy(each)) if isinstance(each, Path) else ("array", each)
            entries += [(name, item) for item in steps.items(array, declared, name)[:, None]]

    def read(number: int) -> Item | None:
        name, entry = entries[number]
        if not isinstance(entry, Path):
            return Item({blob: steps.array(entry, name)})
        try:
            return Item({blob: steps.image(entry)})
        except CaffeError as error:
            logger.warning("Left out: %s", error.message)
            return None

    return Pool(len(entries), read)


def _fed(path: Path, phase: int, net: Net, known: Preprocessing, flags: dict[str, Any]) -> Pool:
    tops = [*net.inputs, nets.unused_name(net.graph.document.message, "label")]
    try:
        dataset = feed.dataset_of(path, phase, tops, known.classes)
    except CaffeError:  # arrays need no labels
        tops.pop()
        dataset = feed.dataset_of(path, phase, tops, known.classes)
    declared, *others = (tuple(net.blobs[name].shape)[1:] for name in net.inputs)
    feeding = Feeding(known, declared, dataset, **flags)
    shapes: list[Shape | None] = [feeding.shape, *others, None]
    layer = feed.source_layer(path, tops, 1, phase, shapes[: len(tops)], names=known.classes)
    feeding.write_into(layer)
    return _stored(layer, phase, Path(), net)


def _stored(spec: LayerParameter, phase: int, folder: Path, net: Net) -> Pool:
    """A data layer's items, in order and not augmented, one in each batch."""
    spec, kind = copy.deepcopy(spec), known_class(spec.type)
    assert issubclass(kind, Stored)
    for message in getattr(spec, kind.param_name), spec.transform_param, spec.annotated_data_param:
        for field, _ in message.ListFields():
            if field.name in _RANDOMIZING:
                message.ClearField(field.name)
    getattr(spec, kind.param_name).batch_size = 1
    layer = kind(spec, Context(phase, folder))
    count = layer.item_count() or 0
    others = [top for top in spec.top if top not in net.inputs]

    def read(number: int) -> Item:
        tops = dict(zip(spec.top, map(np.asarray, layer.batch(number))))
        labels = tops[others[0]].ravel() if others and tops[others[0]].size == 1 else None
        boxes = tops[others[0]] if others and spec.type == "AnnotatedData" else None
        return Item({name: tops[name] for name in net.inputs}, labels, boxes)

    return Pool(count, read, layer.param.source)


def batches(items: Iterable[Item], net: Net) -> Iterator[Item]:
    """Items of one shape, joined into batches that the net can take."""
    graph, sizes = Graph(net.graph.document, TEST, static=True), dict[tuple[Shape, ...], range]()
    for shapes, alike in itertools.groupby(
        items, lambda item: tuple(x.shape[1:] for x in item.inputs.values())
    ):
        if shapes not in sizes:
            sizes[shapes] = _batch_sizes(graph, net, dict(zip(net.inputs, shapes)))
        allowed = sizes[shapes]
        while group := list(itertools.islice(alike, allowed[-1])):  # noqa: B031 (each goes on from the last)
            labels = [item.labels for item in group if item.labels is not None]
            if (count := len(group)) not in allowed:  # the net's batch size is fixed, so some go in twice
                group = list(itertools.islice(itertools.cycle(group), allowed[0]))
            inputs = {name: np.concatenate([item.inputs[name] for item in group]) for name in net.inputs}
            boxes = group[0].boxes if len(group) == 1 else None  # a run's detector takes one image at a time
            yield Item(inputs, np.concatenate(labels) if labels else None, boxes, count)


def _batch_sizes(graph: Graph, net: Net, shapes: dict[str, Shape]) -> range:
    def leading_sizes(size: int) -> list[Shape]:
        graph.infer({name: (size, *shape) for name, shape in shapes.items()})
        return [(graph.shapes[name] or ())[:1] for name in net.outputs]

    declared = net.blobs[net.inputs[0]].shape[0]
    try:
        leading_sizes(declared)
    except CaffeError as error:
        given = ", ".join(map(shape_text, shapes.values()))
        error.help = f"the samples are {given}; see --size and --crop"
        raise
    with suppress(CaffeError):  # the batch size may be written into a layer
        if set(leading_sizes(7)) == {(7,)} and set(leading_sizes(1)) == {(1,)}:
            values = max(sum(math.prod(shape or ()) for shape in graph.shapes.values()), 1)
            return range(1, min(max(_BATCH_VALUES // values, 1), _LARGEST_BATCH) + 1)
    return range(declared, declared + 1)
