"""A trained net, with the preprocessing that goes with it."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minicaffe import log
from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError, did_you_mean, quoted, shape_text
from minicaffe.formats.paths import PathLike
from minicaffe.layers.forks.yolo import YoloOutput
from minicaffe.net import Net
from minicaffe.prediction import model as models
from minicaffe.prediction.ensemble import Ensemble, keep_sampling
from minicaffe.prediction.inputs import Batch, Input, batches, expand
from minicaffe.prediction.results import Prediction, join
from minicaffe.proto.caffe_pb2 import TEST
from minicaffe.training import preparation

BATCH_VALUES = 1 << 21  # the default batch has about this many, in at most 64 items


class Predictor:
    """`model` is the folder of a training run, or a net's file with its `weights`, or a `pretrained` model.

    `mc_dropout` is a number of dropout masks to average over. `blobs` are wanted besides the outputs.
    `labels` names the classes. `size`, `crop`, `order`, `mean`, `std` and `scale` say how images are
    prepared, where no training run does.
    """

    def __init__(
        self,
        model: PathLike,
        weights: PathLike | None = None,
        *,
        pretrained: bool = False,
        mc_dropout: int = 0,
        batch_size: int | None = None,
        blobs: Sequence[str] = (),
        labels: PathLike | Sequence[str] | None = None,
        **preprocessing: Any,
    ) -> None:
        if mc_dropout < 0 or (batch_size is not None and batch_size < 1):
            raise CaffeError("mc_dropout and batch_size must be above 0")
        preprocessing = {name: value for name, value in preprocessing.items() if value is not None}
        document, weights, recorded = models.find(
            model, weights, flags=preprocessing.keys(), pretrained=pretrained
        )
        if mc_dropout:
            keep_sampling(document.message)
        with log.only(logging.WARNING):
            self.net = Net(document, TEST, weights=weights)
        self.net.require_weights()
        if len(self.net.inputs) != 1:
            cure = "fill its inputs yourself, and call minicaffe.Net(...).forward()"
            raise CaffeError(f"the net must have one input, but has {len(self.net.inputs)}", help=cure)
        self.input = self.net.blobs[self.net.inputs[0]]
        self.declared: Shape = tuple(self.input.shape)[1:]
        self.is_assumed = not (recorded or preprocessing)  # that images go in by Caffe's convention
        self.steps = preparation.with_flags(recorded or preparation.CAFFE, self.declared, **preprocessing)
        for name in blobs:
            if name not in self.net.blobs:
                raise CaffeError(
                    f"the net has no blob {quoted(name)}", help=did_you_mean(name, self.net.blobs)
                )
        self.wanted = list(dict.fromkeys([*self.net.outputs, *blobs]))
        self.scores, self.detections, self.classes = self._roles()
        if self.detections and (mc_dropout or self.steps.crop):
            raise CaffeError(
                "a detector's boxes cannot be averaged over dropout masks, or placed after a crop"
            )
        self.labels = self.steps.classes if labels is None else models.class_names(labels, self.classes)
        self._lock = threading.Lock()  # the net has one set of blobs, and callers may be many
        self.ensemble = Ensemble(self.net, mc_dropout) if mc_dropout else None
        self.batch_size = batch_size or min(max(BATCH_VALUES // max(math.prod(self.declared), 1), 1), 64)

    def _roles(self) -> tuple[str | None, str | None, int]:
        """The blob of class scores or the blob of boxes, and the number of classes."""
        makers = {top: node for node in self.net.graph.nodes for top in node.tops if top in self.net.outputs}
        for name, node in makers.items():
            if node.type == "DetectionOutput":
                return None, name, node.spec.detection_output_param.num_classes
            if isinstance(node.layer, YoloOutput):
                return None, name, node.layer.classes + 1  # they count from 1
        scores = models.class_scores(self.net)
        return scores, None, self.net.blobs[scores].shape[1] if scores else 0

    def __call__(self, inputs: Input | Sequence[Input]) -> Prediction:
        return join(self.stream(inputs))

    def stream(
        self, inputs: Input | Sequence[Input], skip: Callable[[CaffeError], None] | None = None
    ) -> Iterator[Prediction]:
        """A prediction for each batch. An unreadable image raises, or goes to `skip` if that is given."""
        for batch in batches(expand(inputs), self.steps, self.declared, self.batch_size, skip):
            with self._lock:
                parts = list(self._attempt(batch))
            yield from parts

    def _attempt(self, batch: Batch) -> Iterator[Prediction]:
        """The batch at once if the net keeps its items apart, and if not then one by one."""
        count = len(batch.names)
        if count > 1 and not self._takes(batch.values.shape):
            for index in range(count):
                yield self._run(Batch(batch.names[index : index + 1], batch.values[index : index + 1]))
        else:
            yield self._run(batch)

    def _takes(self, shape: Shape) -> bool:
        if any(isinstance(node.layer, YoloOutput) for node in self.net.graph.nodes):
            return False  # it mixes the boxes of a batch
        try:
            self._reshape(shape)
        except CaffeError:  # the batch size is written into a layer
            return False
        return all(
            tuple(self.net.blobs[name].shape)[:1] == shape[:1]
            for name in self.wanted
            if name != self.detections
        )

    def _reshape(self, shape: Shape) -> None:
        self.input.reshape(*shape)
        try:
            self.net.reshape()
        except CaffeError as error:
            if shape[1:] != self.declared:
                sizes = f"{shape_text(shape[1:])}, and the net declares {shape_text(self.declared)}"
                error.help = f"the input is {sizes}; see --size and --crop"
            raise

    def _run(self, batch: Batch) -> Prediction:
        count = len(batch.names)
        if tuple(self.input.shape) != batch.values.shape:
            self._reshape(batch.values.shape)
        self.input.write(batch.values)
        if self.ensemble:
            outputs, spreads = self.ensemble.run(self.wanted)
        else:
            outputs, spreads = self.net.forward(blobs=self.wanted), {}
        rows: list[dict[str, Any]] = [
            {name: values if values.shape[:1] == (count,) else values[None] for name, values in blobs.items()}
            for blobs in (outputs, spreads)
        ]
        if self.detections:
            found = outputs[self.detections].reshape(-1, 7)
            rows[0][self.detections] = [
                found[(found[:, 0] == item) & (found[:, 1] >= 0), 1:] for item in range(count)
            ]
        # On a larger image, a convolutional classifier gives a map of scores.
        scores = self.scores if self.scores and outputs[self.scores].size == count * self.classes else None
        return Prediction(batch.names, rows[0], rows[1], scores, self.detections, self.labels)
