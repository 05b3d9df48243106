"""Making a net that can learn out of one that lacks data, a loss, or both."""

from __future__ import annotations

import copy
import dataclasses
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minicaffe import log
from minicaffe.backends.ops import Shape
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike
from minicaffe.graph import Graph
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetState
from minicaffe.training import heads, nets, preparation, pretrained
from minicaffe.training.options import Options
from minicaffe.training.supply import Supply

BATCH_SIZES = (64, 32, 16, 8)  # a net without a training batch size gets the first that is cheap enough
CHEAP_STEP = 100e9  # FLOPs
BY_CLASS = ("SoftmaxWithLoss", "HingeLoss", "MultinomialLogisticLoss", "InfogainLoss")


@dataclass
class Completed:
    net: Document
    notes: list[str] = field(default_factory=list)  # what was done, for the user
    supply: Supply | None = None  # None if the net brings its own data
    fine_tunes: bool = False  # it starts from weights for another task, which calls for other defaults
    added_loss: bool = False
    score: str = ""  # the test output that says which weights are the best
    rate: float = 0  # the learning rate that suits AdamW, if it is not the usual one


class _Input(NamedTuple):
    shape: Shape | None  # with the batch axis; None if the net does not declare it
    layer: LayerParameter | None = None


def complete(
    net: Document,
    options: Options,
    states: list[NetState],
    trained: Sequence[PathLike] | None = None,
    former: Document | None = None,
) -> Completed:
    """`net` with whatever it lacks to run in the first of `states`, and in the second, given test data.

    `trained` has the weights that it starts from, or their run's folder, if those are not `options.weights`.
    `former` is the net that ran, if this run goes on with an earlier one.
    """
    inputs = open_inputs(net, states[0])
    if inputs:
        return _Completion(net, inputs, options, states).run(
            options.weights if trained is None else trained, former
        )
    if options.data or options.test_data or options.preprocessing:
        layers = list(net.message.layer)
        for layer in filter(nets.is_source, nets.layers_in(net, states[0])):
            cure = "change this layer's source, or put an Input layer in its place"
            message = "this layer already feeds the net, so there is no input for the given data"
            if not (options.data or options.test_data):
                message = "this layer feeds the net and prepares its data, so the flags for that do not apply"
                cure = "change this layer's transform_param"
            raise net.error(message, "layer", layers.index(layer), help=cure)
    if options.batch_size:
        net = nets.with_batch_size(net, states[0], options.batch_size)
    return Completed(net)


def exact_batch_size(items: int, most: int) -> int:
    """Whole batches must add up to a test set, or some of its items would count twice."""
    return max(size for size in range(1, max(most, 1) + 1) if items % size == 0)


def open_inputs(net: Document, state: NetState) -> dict[str, _Input]:
    """The blobs that must be fed from outside, labels last. There are none if the net has a data layer."""
    layers = nets.layers_in(net, state)
    kinds = {layer.type for layer in layers if nets.is_source(layer)}
    # A data layer that this state leaves out is a mistake to report, not a gap to fill with the sample.
    is_fragment = not any(map(nets.is_source, net.message.layer))
    if not is_fragment and kinds not in ({"Input"}, {"Input", "DummyData"}):
        return {}
    inputs: dict[str, _Input] = {}
    for layer in layers:
        if layer.type == "Input":
            shapes = [tuple(shape.dim) or None for shape in layer.input_param.shape] or [None]
            inputs |= {top: _Input(shapes[i % len(shapes)], layer) for i, top in enumerate(layer.top)}
    if is_fragment and (first := nets.fragment_input(layers)) is not None:
        inputs = {first: _Input(None)}
    # Besides the very first bottom, only a label may dangle. Any other is a mistake, which the graph names.
    made = {top for layer in layers for top in layer.top}
    labels = [bottom for layer in layers if nets.is_judge(layer) for bottom in layer.bottom[1:2]]
    if len(inputs) == 1:
        inputs |= {name: _Input(None) for name in labels[:1] if name not in made}
    return dict(sorted(inputs.items(), key=lambda item: item[0] in (*labels, "label")))


class _Completion:
    def __init__(
        self, net: Document, inputs: dict[str, _Input], options: Options, states: list[NetState]
    ) -> None:
        self.original, self.inputs, self.options, self.states = net, inputs, options, states
        self.notes: list[str] = []
        self.known: Preprocessing | None = None  # the record of the weights
        # The net without its Input layers, and where each of the others stood.
        self.body = copy.deepcopy(net.message)
        self.origins: list[int | None] = [
            i for i, layer in enumerate(self.body.layer) if layer.type != "Input"
        ]
        del self.body.layer[:]
        self.body.layer.extend(layer for layer in net.message.layer if layer.type != "Input")

    @property
    def layers(self) -> list[LayerParameter]:
        return nets.layers_in(Document(self.body), self.states[0])

    def run(self, trained: Sequence[PathLike], former: Document | None) -> Completed:
        has_loss = any(map(nets.is_loss, self.layers))
        if not has_loss and len(self.inputs) == 1:
            self.inputs[nets.unused_name(self.original.message, "label")] = _Input(None)
        supply = Supply(self.options, list(self.inputs), [state.phase for state in self.states])
        name, first = next(iter(self.inputs.items()))
        declared = first.shape[0] if first.shape else BATCH_SIZES[0]
        if first.shape is None:
            self.inputs[name] = first._replace(shape=(declared, *supply.whole.shape))
            self.notes.append(
                f"Fed {quoted(name)} from the data, as items of {shape_text(supply.whole.shape)}."
            )
        feedings = self._feedings(supply, trained)
        trains, classes = self.states[0].phase == TRAIN, supply.whole.classes
        fine_tunes = trains and pretrained.applies(self.original, self.options.weights)
        if trains and (self.options.data or fine_tunes) and self._fit_head(supply, has_loss, former):
            fine_tunes = bool(self.options.weights)
        if not has_loss:
            self._add_loss(self._probe(declared), classes)
        if trains or not has_loss:
            self.notes += add_fillers(self.layers, has_loss)
            if not self.options.weights:
                self.notes += thaw_batch_norm(self.layers, has_loss)
        graph = self._probe(declared)
        supply.cut_to(self._add_accuracy(graph))

        def fits(size: int) -> bool:  # a Reshape layer, for one, may have the declared size written into it
            return len(self._probe(size).errors) <= len(graph.errors)

        size = self.options.batch_size or declared
        if not self.options.batch_size and not (has_loss and first.shape and (declared > 1 or not trains)):
            cost = nets.step_flops(graph) / max(declared, 1)
            size = next(
                (size for size in BATCH_SIZES[fine_tunes:] if size * cost <= CHEAP_STEP), BATCH_SIZES[-1]
            )
            size = size if fits(size) else declared
            if first.shape and size != declared and self.states[0].phase == TRAIN:
                self.notes.append(f"Set the batch size to {size}, where the file has {declared}.")
        sizes = dict.fromkeys(supply.paths, size)
        if TEST in sizes:
            exact = exact_batch_size(supply.items[TEST], size)
            sizes[TEST] = exact if fits(exact) else size
        net = self._with_sources(
            [self._source(supply, phase, size, feedings[phase]) for phase, size in sizes.items()]
        )
        scores = [x.top[0] for x in self.body.layer if x.type == "Accuracy" and x.accuracy_param.top_k == 1]
        done = Completed(
            net, [supply.note(), *self.notes], supply, fine_tunes, not has_loss, [*scores, ""][0]
        )
        if pretrained.applies(self.original, self.options.weights):
            done.rate = pretrained.model_named(self.body.name).rate
        return done

    def _fit_head(self, supply: Supply, has_loss: bool, former: Document | None) -> bool:
        """Give the classifier one output for each of the data's classes. Gives whether that was needed."""
        layers, classes, is_trained = self.layers, supply.whole.classes, bool(self.options.weights)
        head = heads.classifier(layers, ends_anyhow=is_trained)
        if head is None or classes < 2 or (outputs := heads.outputs(head)) == classes:
            return False
        if former and (then := heads.classifier(nets.layers_in(former, self.states[0]), False)):
            if heads.outputs(then) != classes:  # the snapshot has the head that the run began with
                return False
        # With a loss of its own, a net may mean to have spare classes.
        elif has_loss and classes < outputs and not (is_trained and self._has_other_classes(supply)):
            return False
        old = head.name
        heads.replace(head, nets.unused_name(self.body, f"{old}_{classes}") if is_trained else old, classes)
        for layer in self.body.layer:
            if layer.accuracy_param.top_k > classes:
                layer.accuracy_param.top_k = classes
        new = f"the new layer {quoted(head.name)}" if is_trained else "one"
        self.notes.append(
            f"Replaced the classifier {quoted(old)}, of {outputs:,} classes, by {new}, of {classes:,}."
        )
        return True

    def _has_other_classes(self, supply: Supply) -> bool:
        """Whether the data names classes that the weights were not trained on."""
        known = self.known.classes if self.known else ()
        return bool(supply.whole.names) and tuple(supply.whole.names) != known

    def _feedings(self, supply: Supply, trained: Sequence[PathLike]) -> dict[int, preparation.Feeding]:
        """How each phase's items are prepared. The first input takes the shape that results."""
        net, flags = self.original, self.options.preprocessing
        name, first = next(iter(self.inputs.items()))
        assert first.shape
        phase, declared = self.states[0].phase, first.shape[1:]
        known = self.known = preparation.recorded(trained, net, flags) if trained else None
        if known and phase == TRAIN:
            known = preparation.for_input(known, declared)
            if pretrained.applies(net, self.options.weights) and supply.dataset(phase).holds_pixels:
                known = dataclasses.replace(known, trained_on=None)  # so another --size is no departure
        known = known or preparation.noted(filter(None, [first.layer]), net.folder, flags)
        known = known or (preparation.CAFFE if trained else None)
        feeding = preparation.Feeding(known, declared, supply.dataset(phase), **flags)
        feedings: dict[int, preparation.Feeding] = {phase: feeding}
        with log.only(logging.ERROR):  # its warnings would be the same
            for other in supply.paths.keys() - {phase}:
                feedings[other] = preparation.Feeding(known, declared, supply.dataset(other), **flags)
        if known is preparation.CAFFE and feeding.dataset.holds_pixels and not flags:
            self.notes.append(preparation.ASSUMED)
        self.inputs[name] = first._replace(shape=(first.shape[0], *feeding.input_shape))
        return feedings

    def _with_sources(self, sources: list[LayerParameter]) -> Document:
        message = copy.deepcopy(self.body)
        del message.layer[:]
        message.layer.extend([*sources, *self.body.layer])
        return self.original.edited(message, [*[None] * len(sources), *self.origins])

    def _probe(self, batch_size: int) -> Graph:
        """The graph so far, on inputs that need no data."""
        source = LayerParameter(name="input", type="Input", top=list(self.inputs))
        for each in self.inputs.values():
            source.input_param.shape.add(dim=(batch_size, *(each.shape or ())[1:]))
        return nets.outline(self._with_sources([source]), self.states[0])

    def _source(
        self, supply: Supply, phase: int, batch_size: int, feeding: preparation.Feeding
    ) -> LayerParameter:
        shapes = [None if each.shape is None else each.shape[1:] for each in self.inputs.values()]
        source = supply.layer(phase, batch_size, [feeding.shape, *shapes[1:]])
        declaring = next(iter(self.inputs.values())).layer
        if declaring and declaring.HasField("transform_param"):
            source.transform_param.CopyFrom(declaring.transform_param)
            if phase == TEST:  # it is augmentation
                source.transform_param.ClearField("mirror")
                source.transform_param.ClearField("augment_param")
        feeding.write_into(source)
        return source

    def _append(self, kind: str, name: str, *bottoms: str) -> LayerParameter:
        name = nets.unused_name(self.body, name)
        self.origins.append(None)
        layer: LayerParameter = self.body.layer.add(name=name, type=kind, bottom=bottoms, top=[name])
        return layer

    def _add_loss(self, graph: Graph, classes: int) -> None:
        """Make the net's last blob the scores of a classifier, or give it one."""
        for error in graph.errors:
            raise error
        ends = [layer for layer in self.layers if layer.top and not nets.is_judge(layer)]
        read = {name for layer in ends for name in layer.bottom if name not in layer.top}
        outputs = {name for layer in ends for name in layer.top} - read
        if len(outputs) != 1:
            message = f"the net has no loss, and with {len(outputs)} outputs it is not a plain classifier"
            raise CaffeError(message, help="add a loss layer for each output that is to be trained")
        last, label = ends[-1], list(self.inputs)[-1]
        scores, shape = last.top[0], graph.shapes.get(last.top[0]) or ()
        if last.type == "Softmax":
            loss = self._append("SoftmaxWithLoss", "loss", last.bottom[0], label)
            if last.HasField("softmax_param"):
                loss.softmax_param.CopyFrom(last.softmax_param)
            self.notes.append(f"Put a SoftmaxWithLoss layer in the place of the Softmax {quoted(last.name)}.")
            for layer in self.body.layer:  # an Accuracy layer may read it
                layer.bottom[:] = [last.bottom[0] if name == scores else name for name in layer.bottom]
            index = list(self.body.layer).index(last)
            del self.body.layer[index], self.origins[index]
            return
        if classes < 2:
            message = "the net has no loss, and the data's labels are not class numbers"
            raise CaffeError(message, help="end the net with a loss layer, such as EuclideanLoss")
        if last.type not in ("InnerProduct", "Pooling") or math.prod(shape[1:]) != classes:
            classifier = self._append("InnerProduct", "classifier", scores)
            classifier.inner_product_param.num_output = classes
            classifier.inner_product_param.weight_filler.type = "xavier"
            self.notes.append(
                f"Added a classifier after {quoted(scores)}: "
                f"the InnerProduct layer {quoted(classifier.name)}, with {classes} outputs."
            )
            scores = classifier.name
        loss = self._append("SoftmaxWithLoss", "loss", scores, label)
        self.notes.append(f"Added the SoftmaxWithLoss layer {quoted(loss.name)}.")

    def _add_accuracy(self, graph: Graph) -> int | None:
        """Measure a classifier's accuracy, if the net does not. Gives its number of classes."""
        losses = [layer for layer in self.layers if layer.type in BY_CLASS and len(layer.bottom) > 1]
        if not losses:
            return None
        loss = losses[-1]
        axis, shape = loss.softmax_param.axis, graph.shapes.get(loss.bottom[0]) or ()
        if all(layer.type != "Accuracy" for layer in self.body.layer):
            accuracy = self._append("Accuracy", "accuracy", *loss.bottom[:2])
            accuracy.include.add(phase=TEST)
            if loss.softmax_param.HasField("axis"):
                accuracy.accuracy_param.axis = axis
            if loss.loss_param.HasField("ignore_label"):
                accuracy.accuracy_param.ignore_label = loss.loss_param.ignore_label
            self.notes.append(f"Added the Accuracy layer {quoted(accuracy.name)}.")
        return shape[axis] if -len(shape) <= axis < len(shape) else None


def add_fillers(layers: list[LayerParameter], has_loss: bool) -> list[str]:
    """A deploy net expects trained weights, so it may lack them. Gives the notes."""
    weighted = [
        (layer, getattr(layer, name))
        for layer in layers
        for name in ("convolution_param", "inner_product_param", "embed_param", "recurrent_param")
        if layer.HasField(name) and layer.type != "Im2col"
    ]
    bare = [
        (layer, param) for layer, param in weighted if not (param.HasField("weight_filler") or layer.blobs)
    ]
    if has_loss and len(bare) < len(weighted):  # its author chose which layers start at zero
        return []
    for layer, param in bare:
        param.weight_filler.type = "xavier" if layer is weighted[-1][0] else "msra"
    return [f"Gave a weight filler to {_listed([layer for layer, _ in bare])}."] if bare else []


def thaw_batch_norm(layers: list[LayerParameter], has_loss: bool) -> list[str]:
    norms = [layer for layer in layers if layer.type == "BatchNorm" and not layer.blobs]
    if has_loss:  # it was written to be trained, so what it does say stands
        norms = [layer for layer in norms if not layer.batch_norm_param.ListFields()]
    for layer in norms:
        layer.batch_norm_param.ClearField("use_global_stats")
        if not layer.batch_norm_param.HasField("moving_average_fraction"):
            layer.batch_norm_param.moving_average_fraction = 0.9  # the default lags far behind a short run
    return [f"Set BatchNorm to gather its statistics in {_listed(norms)}."] if norms else []


def _listed(layers: list[LayerParameter]) -> str:
    names = ", ".join(quoted(layer.name) for layer in layers[:5])
    return f"{names} and {len(layers) - 5} more layers" if len(layers) > 5 else names
