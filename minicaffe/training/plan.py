"""From a net or solver file and the user's options to the solver and nets that will run."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
import random
import re
from dataclasses import dataclass
from pathlib import Path

from minicaffe.errors import CaffeError, quoted
from minicaffe.formats import prototxt
from minicaffe.formats.document import Document
from minicaffe.formats.snapshots import weights_beside
from minicaffe.graph import Graph
from minicaffe.layers.base import Family
from minicaffe.proto.caffe_pb2 import TEST, NetParameter, NetState, SolverParameter
from minicaffe.solver import settings
from minicaffe.training import defaults, detection, nets, pretrained, recipe
from minicaffe.training.completion import Completed, complete
from minicaffe.training.folder import RunFolder
from minicaffe.training.options import Options


@dataclass
class Plan:
    solver: Document
    net: Document  # for training, and for the tests that have no net of their own
    name: str  # fit for a file name
    notes: list[str]  # what was added, for the user


def make_plan(file: Path, options: Options, earlier: RunFolder | None = None) -> Plan:
    """`earlier` is the run that this one goes on with."""
    document = prototxt.read(file)
    is_bare = isinstance(document.message, NetParameter)
    solver = Document(SolverParameter(net=str(file.absolute())), file) if is_bare else document
    home = RunFolder(file.parent)
    if home.is_run and file == home.file("solver.prototxt"):  # the folder may have moved since
        solver.message.net = str(home.file("net.prototxt").absolute())
        solver.message.ClearField("snapshot_prefix")
    solver = with_options(solver, options)
    param: SolverParameter = solver.message
    if sum(param.HasField(field) for field in settings.TRAIN_NET_FIELDS) != 1:
        raise next(settings.problems(solver))

    net, phase, level, stages = settings.nets(solver, document if is_bare else None)[0]
    if not net.message.layer:
        raise CaffeError(f"{quoted(net.path or file)} has no layers")
    train_state, test_state = NetState(phase=phase, level=level, stage=stages), NetState(phase=TEST)  # type: ignore[arg-type]
    for state in param.test_state[-1:]:
        test_state.MergeFrom(state)
    has_test_nets = bool(param.test_net or param.test_net_param)
    if not is_bare and not param.test_iter and options.holdout is None:
        options = copy.copy(options)
        options.holdout = 0  # a solver that asks for no tests gives up no training data for them
    states = [train_state] if has_test_nets else [train_state, test_state]
    if options.pretrained and not param.weights:
        param.weights.append(str(pretrained.weights_for(net.message.name)))
    options = dataclasses.replace(options, weights=_starting_weights(solver))
    trained = _trained(options, earlier)
    if options.freeze and not (trained or earlier):
        raise CaffeError("--freeze would keep layers at random values", help="add --pretrained or --weights")
    if detection.is_open(net, train_state):
        done = detection.complete(net, options, states, trained)
        options = detection.left_to_recipe(done, options)
        if not param.HasField("ap_version"):
            param.ap_version = detection.AP_VERSION
    else:
        former = earlier.file("net.prototxt") if earlier else None
        done = complete(
            net, options, states, trained, prototxt.read_net(former) if former and former.is_file() else None
        )
    recipe.apply(done, options, train_state)
    if options.epochs:
        param.max_iter = math.ceil(options.epochs * _epoch(param, nets.outline(done.net, train_state)))
    if is_bare or done.supply:
        _fill_gaps(param, done, train_state, None if has_test_nets else test_state, is_bare)
    if param.random_seed < 0:  # drawn here, so that the solver that is written out repeats the run
        param.random_seed = random.SystemRandom().randrange(1 << 31)
    title = done.net.message.name or (file.resolve().parent.name if file.stem == "net" else file.stem)
    return Plan(
        solver, done.net, re.sub(r"[^\w-]+", "_", title).strip("_-")[:60].lower() or "net", done.notes
    )


def _starting_weights(solver: Document) -> list[str]:
    names = (part.strip() for listed in solver.message.weights for part in listed.split(","))
    return [name if os.path.exists(name) else str(solver.folder / name) for name in names if name]


def _trained(options: Options, earlier: RunFolder | None) -> list[Path]:
    """The weights that the run starts from. Once it has begun, its own record says how it prepares images."""
    paths = [weights_beside(Path(options.snapshot))] if options.snapshot else list(map(Path, options.weights))
    return [earlier.path] if earlier and paths else paths


def with_options(solver: Document, options: Options) -> Document:
    """The solver with the fields that the options set. A repeated field is replaced, not added to."""
    param = copy.deepcopy(solver.message)
    changed = []
    for text in options.as_settings():
        setting = prototxt.parse_solver(text, "--set").message
        for field, _ in setting.ListFields():
            param.ClearField(field.name)
            changed.append((field.name,))
        param.MergeFrom(setting)
    if options.weights:
        param.weights[:] = options.weights
        changed.append(("weights",))
    if options.level is not None:
        param.train_state.level = options.level
    if stages := [stage for stage in options.stages if stage not in param.train_state.stage]:
        param.train_state.stage.extend(stages)
    return solver.moved(param, dict.fromkeys(changed))


def _epoch(param: SolverParameter, graph: Graph) -> int:
    """The iterations that cover the data once."""
    for error in graph.errors:
        raise error
    batch_size, items = nets.intake(graph)
    if not items:
        raise CaffeError("this net's data cannot be counted, so it has no epochs", help="give --iterations")
    return math.ceil(items / (batch_size * max(param.iter_size, 1)))


def _fill_gaps(
    param: SolverParameter, done: Completed, train: NetState, test: NetState | None, is_bare: bool
) -> None:
    """Give a bare net its solver, and any net that has been given test data its tests."""
    graph = nets.outline(done.net, train)
    for error in graph.errors:
        if done.supply and error.layer and not error.position:
            error.help = (
                "this layer was added to make a classifier; for another task, give the net its own loss"
            )
        raise error
    batch_size, items = nets.intake(graph)
    if is_bare:
        if not graph.has_loss:
            cure = "end it with a loss layer, such as SoftmaxWithLoss, or give a layer a loss_weight"
            raise CaffeError("the net has no loss, so it has nothing to learn from", help=cure)
        if done.fine_tunes:
            is_normalised = any(
                node.layer.family == Family.NORMALIZATION and node.params for node in graph.nodes
            )
            if done.rate and not (param.HasField("base_lr") or param.HasField("type")):
                param.base_lr = done.rate
            defaults.fill_fine_tuning(param, _epoch(param, graph), is_normalised)
        if not param.HasField("max_iter"):
            is_sample = any(node.type == "Feed" and not node.spec.feed_param.source for node in graph.nodes)
            flops = nets.step_flops(graph) * param.iter_size if is_sample else 0
            param.max_iter = defaults.iterations(items, batch_size * max(param.iter_size, 1), flops)
        defaults.fill_training(param, batch_size)
    if test is None:
        return
    layers = nets.layers_in(done.net, test)
    if any(map(nets.is_source, layers)) and layers != nets.layers_in(done.net, train):
        test_batch_size, test_items = nets.intake(nets.outline(done.net, test))
        if is_bare and items and (done.fine_tunes or param.patience or param.keep_best):
            defaults.fill_choosing(param, _epoch(param, graph), done.score if done.fine_tunes else "")
        defaults.fill_testing(param, test_items, test_batch_size, batch_size)
        if field := next((f for f in ("train_net", "train_net_param") if param.HasField(f)), None):
            param.ClearField(field)
            param.net = str(done.net.path)  # only this field lets a net serve for tests too
    elif done.supply:
        param.ClearField("test_iter")
        param.ClearField("test_state")
