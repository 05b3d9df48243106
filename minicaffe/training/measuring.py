"""Scoring and timing a net, with the log lines of `caffe test` and `caffe time`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from minicaffe.data import feed
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.data.transform import crop_of
from minicaffe.errors import CaffeError, quoted
from minicaffe.formats import prototxt
from minicaffe.formats.document import Document
from minicaffe.formats.paths import resolve
from minicaffe.layers.data import preprocessing_of
from minicaffe.log import logger
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import TEST, NetState
from minicaffe.solver.scores import Scores
from minicaffe.training import detection, nets, preparation, pretrained
from minicaffe.training.completion import complete, exact_batch_size, open_inputs
from minicaffe.training.folder import RunFolder
from minicaffe.training.models import NET, file_meant
from minicaffe.training.options import Options
from minicaffe.training.terminal import say

BATCHES = 50  # of data that cannot be counted


def net_to_score(file: Path, options: Options, state: NetState) -> tuple[Net, int]:
    """The net of a file or a run's folder, with its data and weights, and the batches that cover the data."""
    run, weights = RunFolder(file), options.weights
    if run.is_run:
        weights = weights or [str(run.weights())]
        solver = prototxt.read_solver(run.file("solver.prototxt"))
        if not (solver.message.test_iter or options.data):
            raise CaffeError(f"the run in {quoted(file)} had no test data", help="give some with --data")
        own = len(solver.message.test_net_param)
        net = solver.child("test_net_param", 0) if own else prototxt.read_net(run.file("net.prototxt"))
        for recorded in solver.message.test_state[:1]:
            state.MergeFrom(recorded)
    else:
        net = prototxt.read_net(file_meant(file, (NET,)))
    if options.pretrained and not weights:
        weights = [str(pretrained.weights_for(net.message.name))]
    if not weights:
        raise CaffeError("there are no weights to test", help="give --weights, or a training run's folder")
    if (options.data or options.preprocessing) and _feed_instead(net, state, options, run):
        options = Options()
    options = dataclasses.replace(options, weights=weights)
    if detection.is_open(net, state):
        done = detection.complete(net, options, [state], weights)
    elif detection.takes_boxes(net, state):
        done = detection.fed_instead(net, options, state)
    else:
        done = complete(net, options, [state])
    if done.supply:
        say(done.supply.note())
    if preparation.ASSUMED in done.notes:
        say(preparation.ASSUMED)
    built = Net(done.net, state.phase, state.level, state.stage)
    for path in weights:
        built.copy_from(path)
    built.require_weights()
    steps = preprocessing_of((node.layer for node in built.graph.nodes), next(iter(built.blobs), ""))
    if steps.trained_on == "pixels":
        say(f"Images are {steps}.")
    batch_size, items = nets.intake(built.graph)
    return built, math.ceil(items / batch_size) if items else BATCHES


def _feed_instead(net: Document, state: NetState, options: Options, run: RunFolder) -> bool:
    """Give a net's Feed layer other data or flags, keeping the rest of what it trained with."""
    feeds = [layer for layer in net.message.layer if layer.type == "Feed"]
    if not feeds:
        return False
    layer = next((each for each in nets.layers_in(net, state) if each.type == "Feed"), feeds[0])
    tops, param, flags = list(layer.top), layer.feed_param, options.preprocessing
    names = list(param.class_name) if param.source else []
    source = options.data or (resolve(param.source, net.folder) if param.source else None)
    dataset = feed.dataset_of(source, TEST, tops, names)
    shapes = [tuple(shape.dim) for shape in param.shape] or feed.column_shapes(dataset, [None] * len(tops))
    known = Preprocessing.load(run.path) if run.is_run else preparation.of_feed(layer, net.folder, flags)
    crop = crop_of(layer.transform_param)
    feeding = preparation.Feeding(known, (shapes[0][0], *crop) if crop else shapes[0], dataset, **flags)
    shapes[0] = feeding.shape
    if options.data:
        size = exact_batch_size(feed.describe(options.data, TEST, tops).items, param.batch_size)
        other = feed.source_layer(options.data, tops, size, TEST, shapes, names=names)
        other.transform_param.CopyFrom(layer.transform_param)
        layer.CopyFrom(other)
    del layer.feed_param.shape[:]
    for shape in shapes:
        layer.feed_param.shape.add(dim=shape)
    layer.feed_param.batch_size = options.batch_size or layer.feed_param.batch_size
    layer.feed_param.ClearField("balanced")
    layer.transform_param.ClearField("mirror")
    layer.transform_param.ClearField("augment_param")
    feeding.write_into(layer)
    return True


def net_to_time(file: Path, batch_size: int | None, state: NetState) -> Net:
    """A net runs on whatever its inputs hold, so only a fragment needs completing."""
    net = prototxt.read_net(file_meant(file, (NET,)))
    if any(each.shape is None for each in open_inputs(net, state).values()):
        done = complete(net, Options(batch_size=batch_size), [state])
        net = done.net
        for note in done.notes:
            say(note)
    elif batch_size:
        net = nets.with_batch_size(net, state, batch_size)
    return Net(net, state.phase, state.level, state.stage)


def score(
    net: Net, batches: int, watch: Callable[[], None] = lambda: None, ap_version: str = detection.AP_VERSION
) -> dict[str, np.ndarray]:
    """The mean of each output. `watch` is called after each batch."""
    say(f"Running for {batches} iterations.")
    loss, scores = 0.0, Scores(net, ap_version)
    for batch in range(batches):
        loss += net.forward_range(0, len(net.layers) - 1)
        watch()
        outputs = {name: net.blobs[name].data for name in net.outputs}
        scores.add(outputs)
        for name in (name for name in outputs if name not in scores.detections):
            for value in outputs[name].ravel():
                logger.info("Batch %d, %s = %g", batch, name, value)
    logger.info("Loss: %g", loss / batches)
    means = {name: mean.ravel() for name, mean in scores.means().items()}
    for name, mean in means.items():
        weight = net.blob_loss_weights[name]
        for value in mean:
            say(f"{name} = {value:g}" + (f" (* {weight:g} = {weight * value:g} loss)" if weight else ""))
    return means


def ap_version_of(file: Path) -> str:
    """The kind of average precision: a run's own, or else that of VOC from 2010."""
    run = RunFolder(file)
    return (
        str(prototxt.read_solver(run.file("solver.prototxt")).message.ap_version)
        if run.is_run
        else detection.AP_VERSION
    )


def time_passes(net: Net, iterations: int) -> None:
    logger.info("Performing Forward")
    logger.info("Initial loss: %g", net.forward_range(0, len(net.layers) - 1))
    logger.info("Performing Backward")
    net.time_layers(1)  # kernels are compiled and memory is claimed
    logger.info("*** Benchmark begins ***")
    say(f"Testing for {iterations} iterations.")
    totals = np.zeros((len(net.layers), 2))
    for iteration in range(1, iterations + 1):
        rows = net.time_layers(1)
        milliseconds = 1000 * np.array([row[1:] for row in rows]).reshape(totals.shape)
        totals += milliseconds
        logger.info("Iteration: %d forward-backward time: %g ms.", iteration, milliseconds.sum())
    means = totals / iterations
    say("Average time per layer: ")
    for (name, *_), (forward, backward) in zip(rows, means):
        say(f"{name:>10}\tforward: {forward:g} ms.")
        say(f"{name:>10}\tbackward: {backward:g} ms.")
    say(f"Average Forward pass: {means[:, 0].sum():g} ms.")
    say(f"Average Backward pass: {means[:, 1].sum():g} ms.")
    say(f"Average Forward-Backward: {means.sum():g} ms.")
    say(f"Total Time: {totals.sum():g} ms.")
    logger.info("*** Benchmark ends ***")
