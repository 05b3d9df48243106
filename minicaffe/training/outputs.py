"""Writing down what a run is about to do, so that it can be resumed, repeated and put to use."""

from __future__ import annotations

import copy
import os
from contextlib import suppress

from minicaffe.errors import MissingData
from minicaffe.formats import prototxt
from minicaffe.formats.document import Document
from minicaffe.formats.paths import resolve
from minicaffe.layers.data import preprocessing_of
from minicaffe.layers.registry import chosen_fork
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import TEST, NetParameter, NetState
from minicaffe.solver import Solver, settings
from minicaffe.training import nets
from minicaffe.training.deploy import deploy_net
from minicaffe.training.folder import RunFolder
from minicaffe.training.plan import Plan
from minicaffe.training.terminal import say


def write_files(folder: RunFolder, plan: Plan, solver: Solver) -> None:
    prototxt.write(_with_fork(nets.anchored(plan.net)), folder.file("net.prototxt"))
    _write_solver(folder, plan)
    _write_deploy(folder, (solver.test_nets or [solver.net])[-1])


def _with_fork(net: NetParameter) -> NetParameter:
    """So that the run is read as it was trained, with no flag."""
    if fork := net.fork or chosen_fork():
        net.fork = fork
    return net


def _write_solver(folder: RunFolder, plan: Plan) -> None:
    """With absolute paths, and with any separate test nets written into it."""
    param = copy.deepcopy(plan.solver.message)
    own = len(param.test_net) + len(param.test_net_param)
    test_nets = [
        _with_fork(nets.anchored(choice.document))
        for choice in settings.nets(plan.solver, plan.net)[1 : 1 + own]
    ]
    for field in (*settings.TRAIN_NET_FIELDS, "test_net", "test_net_param"):
        param.ClearField(field)
    param.test_net_param.extend(test_nets)
    param.net = os.path.abspath(folder.file("net.prototxt"))
    param.snapshot_prefix = os.path.abspath(param.snapshot_prefix)
    with suppress(MissingData):  # a resumed run no longer needs them
        listed = (part.strip() for parts in param.weights for part in parts.split(",") if part.strip())
        param.weights[:] = [os.path.abspath(resolve(path, plan.solver.folder)) for path in listed]
    prototxt.write(param, folder.file("solver.prototxt"))


def _write_deploy(folder: RunFolder, net: Net) -> None:
    graph = net.graph
    written = nets.anchored(graph.document).layer
    layers = [written[node.origin] for node in graph.nodes if node.origin is not None]
    tested = nets.layers_in(Document(NetParameter(layer=written)), NetState(phase=TEST))
    if any(layer.type == "DetectionOutput" for layer in tested) and graph.phase != TEST:
        layers = tested  # a run with no tests
    deploy = Document(deploy_net(graph.name, layers, {name: tuple(b.shape) for name, b in net.blobs.items()}))
    if graph.document.message.fork:
        deploy.message.fork = graph.document.message.fork
    inputs = [top for layer in deploy.message.layer if layer.type == "Input" for top in layer.top]
    if inputs:
        state = NetState(phase=TEST)
        single = nets.with_batch_size(deploy, state, 1)
        deploy = deploy if nets.outline(single, state).errors else single
    prototxt.write(_with_fork(deploy.message), folder.file("deploy.prototxt"))
    steps = preprocessing_of([node.layer for node in graph.nodes], next(iter(inputs), ""))
    steps.save(folder.path)
    if steps.trained_on == "pixels":
        say(f"Images are {steps}.")
