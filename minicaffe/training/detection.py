"""Making an SSD that can learn out of its deploy net and a folder of images with boxes."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from minicaffe.data import box_folders
from minicaffe.data.databases import backend_of
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.errors import CaffeError, MissingData, quoted
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike
from minicaffe.proto.caffe_pb2 import (
    TEST,
    TRAIN,
    AnnotatedDataParameter,
    LayerParameter,
    MultiBoxLossParameter,
    NetParameter,
    NetState,
)
from minicaffe.training import heads, nets, preparation, pretrained
from minicaffe.training.completion import Completed, add_fillers, exact_batch_size, thaw_batch_norm
from minicaffe.training.options import BACKBONE, Options

AP_VERSION = "MaxIntegral"
SCORE = "mAP"
BATCH_SIZE = 16
NEW_RATE = 0.004  # for a net with no weights
AUGMENTATION = {"flip": 1, "crop": 0.3, "color": 0.2}  # what `--augment` can name, and the usual amounts
LEAST_SCORE = 0.01  # of a detection that counts toward the average precision


def is_open(net: Document, state: NetState) -> bool:
    """Whether this is an SSD with neither data nor a loss."""
    layers = nets.layers_in(net, _in_test(state))
    sources = [layer.type for layer in layers if nets.is_source(layer)]
    is_detector = [layer.type for layer in layers].count("DetectionOutput") == 1
    return is_detector and sources == ["Input"] and not any(map(nets.is_loss, net.message.layer))


def _in_test(state: NetState) -> NetState:
    """A deploy net may have its DetectionOutput only there."""
    return NetState(phase=TEST, level=state.level, stage=state.stage)


def takes_boxes(net: Document, state: NetState) -> bool:
    return any(layer.type == "AnnotatedData" for layer in nets.layers_in(net, state))


def fed_instead(net: Document, options: Options, state: NetState) -> Completed:
    """A net with an AnnotatedData layer, to be tested on the data and in the batches that `options` give."""
    if options.preprocessing:
        cure = "change its transform_param"
        raise CaffeError("AnnotatedData prepares the images, so the flags for that do not apply", help=cure)
    net = net.moved(copy.deepcopy(net.message), {})
    layer = next(layer for layer in nets.layers_in(net, state) if layer.type == "AnnotatedData")
    if options.data and Path(options.data).resolve() != (net.folder / layer.data_param.source).resolve():
        layer.data_param.source = str(Path(options.data).absolute())
        layer.annotated_data_param.holdout = 0
    if options.data or options.batch_size:
        size, items = nets.intake(nets.outline(net, state))
        layer.data_param.batch_size = exact_batch_size(items or 1, options.batch_size or size)
    return Completed(net)


def complete(
    net: Document, options: Options, states: list[NetState], trained: Sequence[PathLike]
) -> Completed:
    """As `completion.complete`, for a net that `is_open`."""
    for error in nets.outline(net, _in_test(states[0])).errors:
        raise error
    message, trains = copy.deepcopy(net.message), states[0].phase == TRAIN
    layers = nets.layers_in(Document(message), _in_test(states[0]))
    declaring = next(layer for layer in layers if layer.type == "Input")
    detector = _Detector(net, layers)
    known = preparation.recorded(trained, net, options.preprocessing) if trained else None
    known = known or preparation.noted([declaring], net.folder, options.preprocessing)
    options = options if trains else dataclasses.replace(options, holdout=0)
    data = _Data(
        options, () if trains or not known or pretrained.applies(net, trained) else known.classes[1:]
    )
    notes = [data.note()] if trains else []
    if trained and not (known or options.preprocessing):
        notes.append(preparation.ASSUMED)
    declared = tuple(declaring.input_param.shape[0].dim[1:])
    steps = _steps(known or (preparation.CAFFE if trained else preparation.NEW_NET), declared, options)
    assert steps.size
    detector.scale_priors(declared[1:], steps.size)
    if trains:
        notes += detector.fit_classes(len(data.names) + 1, message, bool(trained))
        notes += add_fillers(layers, False)
        notes += [] if options.weights else thaw_batch_norm(layers, False)
    elif len(data.names) + 1 != detector.settings.num_classes:
        classes = f"{len(data.names)} classes, but the net has {detector.settings.num_classes - 1}"
        raise CaffeError(f"{quoted(data.folders[TEST])} has {classes} besides the background")

    label, size = nets.unused_name(message, "label"), options.batch_size or BATCH_SIZE
    sources = [
        data.layer(phase, [declaring.top[0], label], size, steps) for phase in (TRAIN, TEST)[not trains :]
    ]
    if trains:
        notes += _augment(sources[0], options.augment)
    judges = detector.judges(label, message)
    origins: list[int | None] = [place for place, layer in enumerate(message.layer) if layer.type != "Input"]
    body = [layer for layer in message.layer if layer.type != "Input"]
    del message.layer[:]
    message.layer.extend([*sources, *body, *judges])
    done = net.edited(message, [*[None] * len(sources), *origins, *[None] * len(judges)])
    return Completed(done, notes, fine_tunes=True, score=judges[-1].top[0], rate=0 if trained else NEW_RATE)


def left_to_recipe(done: Completed, options: Options) -> Options:
    """The options that `complete` has not dealt with. A detector's backbone ends before its first head."""
    if options.freeze == BACKBONE:
        layers = nets.layers_in(done.net, NetState(phase=TEST))
        first = min(map(layers.index, _Detector(done.net, layers).heads()))
        is_bundled = pretrained.applies(done.net, options.weights)
        options = dataclasses.replace(options, freeze="blocks" if is_bundled else layers[first - 1].name)
    return dataclasses.replace(options, augment=[])


def _steps(known: Preprocessing, declared: tuple[int, ...], options: Options) -> Preprocessing:
    if options.crop:
        raise CaffeError("a detector sees whole images, so --crop does not apply", help="use --size")
    if len(declared) != 3 or declared[0] not in (1, 3):
        raise CaffeError("the detector's input must be a batch of grey or colour images")
    known = dataclasses.replace(known, trained_on=None, size=known.size or declared[1:])
    steps = preparation.with_flags(known, declared, **options.preprocessing)
    if not steps.size:
        raise CaffeError("the images of a batch must all have one size", help="give it with --size")
    return steps


class _Data:
    def __init__(self, options: Options, names: Sequence[str]) -> None:
        if not options.data:
            cure = "give --data a folder in the layout of Pascal VOC, COCO or YOLO"
            raise CaffeError("a detector needs images with boxes", help=cure)
        self.folders: dict[int, Path] = {
            TRAIN: Path(options.data).absolute(),
            TEST: Path(options.test_data or options.data).absolute(),
        }
        for folder in self.folders.values():
            if not folder.exists():
                raise MissingData(f"there is no folder {quoted(folder)}")
            if not folder.is_dir() or backend_of(folder):
                cure = "a database goes in the source of an AnnotatedData layer"
                raise CaffeError(f"{quoted(folder)} is not a folder of images with boxes", help=cure)
        share = AnnotatedDataParameter().holdout if options.holdout is None else options.holdout
        self.holdout = 0 if options.test_data else float(np.float32(share))
        first = box_folders.contents(self.folders[TRAIN], self.holdout)
        second = box_folders.contents(self.folders[TEST]) if options.test_data else first
        self.names = list(names or dict.fromkeys([*first.names, *second.names]))
        self.entries = {TRAIN: first.train, TEST: second.test}

    def note(self) -> str:
        train, test = self.entries.values()
        boxes = sum(len(entry.boxes) for entry in train)
        tests = "the same images" if train is test else f"{len(test):,} others"
        shown = f"{boxes:,} boxes of {len(self.names):,} class{'es' * (len(self.names) > 1)}"
        return f"Training on {len(train):,} images with {shown}, and testing on {tests}."

    def layer(self, phase: int, tops: list[str], batch_size: int, steps: Preprocessing) -> LayerParameter:
        layer = LayerParameter(name=tops[0], type="AnnotatedData", top=tops, include=[{"phase": phase}])
        param, transform = layer.data_param, layer.transform_param
        param.source, param.shuffle = str(self.folders[phase]), phase == TRAIN
        param.batch_size = (
            batch_size if phase == TRAIN else exact_batch_size(len(self.entries[TEST]), batch_size)
        )
        layer.annotated_data_param.class_name.extend(self.names)
        layer.annotated_data_param.holdout = self.holdout
        preparation.write_steps(dataclasses.replace(steps, crop=0, crop_fraction=0), layer)
        transform.resize_param.height, transform.resize_param.width = steps.size or ()
        if steps.channels == 1:
            transform.force_gray = True
        elif steps.order == "RGB":
            transform.rgb = True
        return layer


def _augment(layer: LayerParameter, kinds: Sequence[str]) -> list[str]:
    """SSD's own steps. `crop` also shrinks images, and its amount is the least share of the area to keep."""
    amounts = {} if kinds else dict(AUGMENTATION)
    for name, _, text in (kind.partition("=") for kind in kinds if kind != "none"):
        if name not in AUGMENTATION:
            raise CaffeError(
                f"a detector cannot be augmented by {name}", help=f"use {', '.join(AUGMENTATION)}"
            )
        amounts[name] = float(text or AUGMENTATION[name])
    transform = layer.transform_param
    transform.mirror = "flip" in amounts
    if "color" in amounts:
        colour, amount = transform.distort_param, amounts["color"]
        colour.brightness_prob = colour.contrast_prob = colour.saturation_prob = colour.hue_prob = 0.5
        colour.brightness_delta, colour.hue_delta = 128 * amount, 18 * amount
        colour.contrast_lower = colour.saturation_lower = 1 - amount
        colour.contrast_upper = colour.saturation_upper = 1 + amount
    if "crop" in amounts:
        side = round(math.sqrt(amounts["crop"]), 2)
        transform.expand_param.prob, transform.expand_param.max_expand_ratio = 0.5, round(1 / side, 2)
        transform.emit_constraint.emit_type = transform.emit_constraint.CENTER
        samplers = layer.annotated_data_param.batch_sampler
        samplers.add(max_sample=1, max_trials=1)
        shape = {"min_scale": side, "min_aspect_ratio": 0.75, "max_aspect_ratio": 1.33}
        samplers.add(
            sampler=shape, sample_constraint={"min_object_coverage": 0.7}, max_sample=2, max_trials=20
        )
    return [f"Augmenting by {', '.join(amounts)}; --augment changes that."] if amounts else []


class _Detector:
    """The layers from the heads to DetectionOutput."""

    def __init__(self, net: Document, layers: list[LayerParameter]) -> None:
        self.net, self.layers = net, layers
        self.output = next(layer for layer in layers if layer.type == "DetectionOutput")
        self.settings = self.output.detection_output_param
        # Those that turn the scores into probabilities, last first.
        self.tail = [self.output]
        self.scores = self.output.bottom[1]
        while (maker := self.maker(self.scores, self.tail[-1])).type in (
            "Flatten",
            "Softmax",
            "Sigmoid",
            "Reshape",
        ):
            if any(layer.type in ("Softmax", "Sigmoid") for layer in self.tail) and maker.type != "Reshape":
                break
            self.tail.append(maker)
            self.scores = maker.bottom[0]
        if not any(layer.type in ("Softmax", "Sigmoid") for layer in self.tail):
            raise self.unlike_ssd(maker)

    def unlike_ssd(self, layer: LayerParameter) -> CaffeError:
        message = (
            f"the scores come through the {layer.type} layer {quoted(layer.name)}, so this is no plain SSD"
        )
        return CaffeError(message, help="give the net its own AnnotatedData and MultiBoxLoss layers")

    def maker(self, blob: str, reader: LayerParameter) -> LayerParameter:
        return next(x for x in reversed(self.layers[: self.layers.index(reader)]) if blob in x.top)

    def heads(self) -> list[LayerParameter]:
        """The convolutions that give the offsets and the scores."""
        return self.behind(self.output.bottom[0], self.output) + self.behind(self.scores, self.tail[-1])

    def behind(self, blob: str, reader: LayerParameter) -> list[LayerParameter]:
        layer = self.maker(blob, reader)
        if layer.type in ("Concat", "Flatten", "Permute"):
            return [head for bottom in layer.bottom for head in self.behind(bottom, layer)]
        if layer.type != "Convolution":
            raise self.unlike_ssd(layer)
        return [layer]

    def scale_priors(self, old: Sequence[int], new: Sequence[int]) -> None:
        """So that each covers the same share of the image as before."""
        if tuple(old) == tuple(new):
            return
        factor = math.sqrt(math.prod(new) / math.prod(old))
        for param in (layer.prior_box_param for layer in self.layers if layer.HasField("prior_box_param")):
            for name, least in ("min_size", 1), ("max_size", 2), ("width", 1), ("height", 1):
                values = getattr(param, name)
                values[:] = [max(round(value * factor), least) for value in values]
            for name in "img_size", "img_h", "img_w":
                param.ClearField(name)

    def fit_classes(self, classes: int, message: NetParameter, is_trained: bool) -> list[str]:
        before = self.settings.num_classes
        if self.settings.background_label_id or not self.settings.share_location:
            raise CaffeError(
                "only a detector with shared locations, and with class 0 as its background, can be completed"
            )
        if before == classes:
            return []
        for head in self.behind(self.scores, self.tail[-1]):
            name = nets.unused_name(message, f"{head.name}_{classes}") if is_trained else head.name
            heads.replace(head, name, heads.outputs(head) // before * classes)
        for layer in self.tail:
            if layer.type == "Reshape" and layer.reshape_param.shape.dim[-1:] == [before]:
                layer.reshape_param.shape.dim[-1] = classes
        self.settings.num_classes = classes
        return [f"Fitted the scores' layers to {classes:,} classes, the background among them."]

    def judges(self, label: str, message: NetParameter) -> list[LayerParameter]:
        """The loss for TRAIN, and the evaluation for TEST, to which the tail is now confined."""
        settings, (offsets, _, priors) = self.settings, self.output.bottom[:3]
        settings.confidence_threshold = min(settings.confidence_threshold, LEAST_SCORE)
        settings.ClearField("save_output_param")
        for layer in self.tail:
            layer.ClearField("exclude")
            layer.ClearField("include")
            layer.include.add(phase=TEST)

        def judge(name: str, kind: str, bottoms: list[str], phase: int) -> LayerParameter:
            name = nets.unused_name(message, name)
            return LayerParameter(
                name=name, type=kind, bottom=[*bottoms, label], top=[name], include=[{"phase": phase}]
            )

        loss = judge("loss", "MultiBoxLoss", [offsets, self.scores, priors], TRAIN)
        param = loss.multibox_loss_param
        param.num_classes, param.code_type, param.neg_pos_ratio = settings.num_classes, settings.code_type, 3
        if settings.variance_encoded_in_target:
            param.encode_variance_in_target = True
        if any(layer.type == "Sigmoid" for layer in self.tail):
            param.conf_loss_type = MultiBoxLossParameter.LOGISTIC
        score = judge(SCORE, "DetectionEvaluate", [self.output.top[0]], TEST)
        score.detection_evaluate_param.num_classes = settings.num_classes
        score.detection_evaluate_param.evaluate_difficult_gt = False
        return [loss, score]
