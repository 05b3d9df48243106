import sys
import traceback
import types

import caffe
import numpy as np
import pytest
from numpy.testing import assert_allclose

from minicaffe.formats.prototxt import parse_net
from minicaffe.graph import Graph

INPUT = 'force_backward: true input: "x" input_shape { dim: 2 dim: 3 }'


def python(layer, bottom="x", top="y", text="", more="", module="users"):
    bottoms = "".join(f'bottom: "{name}" ' for name in bottom.split())
    tops = "".join(f'top: "{name}" ' for name in top.split())
    settings = f'module: "{module}" layer: "{layer}" param_str: "{text}"'
    head = f'name: "{layer}{top}" type: "Python" {bottoms} {tops} {more}'
    return f"layer {{ {head} python_param {{ {settings} }} }}"


class Times(caffe.Layer):
    def setup(self, bottom, top):
        self.factor = float(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.factor * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = self.factor * top[0].diff


class Learned(Times):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[0] = 2
        self.view = self.blobs[0].data

    @property
    def factor(self):
        return self.view[0]

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[0] += (top[0].diff * bottom[0].data).sum()
        super().backward(top, propagate_down, bottom)


class Counter(caffe.Layer):
    """A data layer whose top grows."""

    def setup(self, bottom, top):
        self.calls = ["setup"]

    def reshape(self, bottom, top):
        self.calls.append("reshape")
        top[0].reshape(len(self.calls), 3)

    def forward(self, bottom, top):
        self.calls.append("forward")
        top[0].data[...] = self.phase


class Positives(caffe.Layer):
    """Sizes its top in `forward`, as Faster R-CNN's layers do."""

    def setup(self, bottom, top):
        top[0].reshape(1, 1)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        found = bottom[0].data[bottom[0].data > 0]
        top[0].reshape(len(found), 1)
        top[0].data[:, 0] = found


class Watcher(caffe.Layer):
    def reshape(self, bottom, top):
        for blob in top:
            blob.reshape()

    def forward(self, bottom, top):
        self.seen = bottom[0].data.copy()

    def backward(self, top, propagate_down, bottom):
        self.flags, self.weight = list(propagate_down), float(top[0].diff)


class Faulty(Times):
    def setup(self, bottom, top):
        setattr(self, self.param_str, self.fail)
        self.factor = 1
        if self.param_str == "setup":
            self.fail()

    def fail(self, *_):
        raise ZeroDivisionError("the user's own")


@pytest.fixture(autouse=True)
def users(monkeypatch):
    module = types.ModuleType("users")
    vars(module).update({cls.__name__: cls for cls in (Times, Learned, Counter, Positives, Watcher, Faulty)})
    monkeypatch.setitem(sys.modules, "users", module)


def test_forward_backward_and_reshape(net_of):
    net = net_of(INPUT + python("Times", text="2") + python("Times", "y", "z", "5"))
    assert (net.backward(z=np.ones((2, 3)))["x"] == 10).all()
    net.blobs["x"].reshape(4, 1, 2)
    net.blobs["x"].data[...] = 3
    assert net.forward()["z"].tolist() == [[[30, 30]]] * 4
    assert net.blobs["y"].data.tolist() == [[[6, 6]]] * 4
    assert isinstance(net.layers[1], Times) and net.layers[1].type == "Python"
    assert net.layers[1].param_str_ == "2"
    net.layers[1].factor = 0
    assert not net.forward()["z"].any()


def test_in_place(net_of):
    net = net_of(INPUT + python("Times", text="2") + python("Times", "y", "y", "5"))
    assert (net.forward(x=np.ones((2, 3)))["y"] == 10).all()
    assert (net.backward(y=np.ones((2, 3)))["x"] == 10).all()


def test_own_parameters(net_of):
    text = INPUT + python("Learned")
    net, other = net_of(text), net_of(text)
    [param] = net.params["Learnedy"]
    assert (net.forward(x=np.ones((2, 3)))["y"] == 2).all()
    for total in 6, 12:
        net.backward(y=np.ones((2, 3)))
        assert param.diff == net.layers[1].blobs[0].diff == total
    param.data[0] = 7
    net.save("w")
    other.copy_from("w")
    assert (other.forward(x=np.ones((2, 3)))["y"] == 7).all()


def test_a_solver_updates_own_parameters(file_of):
    net = file_of(INPUT + python("Learned", more="loss_weight: 1 param { lr_mult: 2 }"))
    solver = caffe.get_solver(file_of(f'net: "{net.name}" base_lr: 0.01 lr_policy: "fixed"'))
    solver.net.blobs["x"].data[...] = 1
    solver.step(3)
    assert_allclose(solver.net.params["Learnedy"][0].data, 2 - 3 * 0.02 * 6, rtol=1e-6)
    assert_allclose(solver.net.blobs["y"].data, 2 - 2 * 0.02 * 6, rtol=1e-6)


@pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST])
def test_hooks_are_called_as_often_as_in_caffe(net_of, phase):
    net = net_of(python("Counter", "") + 'layer { name: "r" type: "ReLU" bottom: "y" top: "z" }', phase)
    assert net.layers[0].calls == ["setup", "reshape"] and net.blobs["z"].num == 2
    assert net.forward()["z"].tolist() == [[phase] * 3] * 3
    net.backward()
    net.reshape()
    assert net.blobs["z"].num == 5
    assert net.forward()["z"].shape == (6, 3)
    assert net.layers[0].calls[2:] == ["reshape", "forward", "reshape", "reshape", "forward"]


def test_forward_may_size_the_tops(net_of):
    net = net_of(INPUT + python("Positives") + 'layer { name: "s" type: "Power" bottom: "y" top: "z" }')
    for row in [1, 2, -3], [-1, -1, 4], [0, 0, 0]:
        assert net.forward(x=np.array([row, row]))["z"].ravel().tolist() == [x for x in row if x > 0] * 2


def test_loss_weight_and_propagate_down(net_of):
    more = "loss_weight: 3 propagate_down: true propagate_down: false"
    text = INPUT.replace("true", "false") + python("Learned") + python("Watcher", "y x", "loss", more=more)
    net = net_of(text)
    net.forward(), net.backward()
    watcher = net.layer_dict["Watcherloss"]
    assert (watcher.flags, watcher.weight) == ([True, False], 3)


def test_a_layer_without_tops(net_of):
    net = net_of(INPUT + python("Watcher", top=""))
    assert net.forward(x=np.ones((2, 3))) == {} and net.layers[1].seen.sum() == 6


@pytest.mark.parametrize("hook", ["setup", "reshape", "forward", "backward"])
def test_exceptions_pass_through(net_of, hook):
    with pytest.raises(ZeroDivisionError, match="the user's own") as caught:
        net = net_of(INPUT + python("Faulty", text=hook))
        net.forward(), net.backward()
    assert traceback.extract_tb(caught.tb)[-1].name == "fail"


def test_absent_module_or_class(net_of):
    with pytest.raises(caffe.CaffeError, match="(?s)nowhere.*PYTHONPATH"):
        net_of(INPUT + python("Times", module="nowhere"))
    with pytest.raises(caffe.CaffeError, match='did you mean "Times"'):
        net_of(INPUT + python("Time"))


def test_inspecting_a_net_never_imports(tmp_path, monkeypatch):
    (tmp_path / "loud.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    graph = Graph(parse_net(INPUT + python("Any", module="loud")), caffe.TEST, static=True)
    assert graph.shapes["y"] is None and not graph.errors and "loud" not in sys.modules


def test_the_proposal_layer_of_faster_rcnn_is_built_in(net_of):
    inputs = """layer { name: "in" type: "Input" top: "scores" top: "deltas" top: "info" input_param {
        shape { dim: [1, 18, 1, 1] } shape { dim: [1, 36, 1, 1] } shape { dim: [1, 3] } } }"""
    layer = python(
        "ProposalLayer", "scores deltas info", text="'feat_stride': 16", module="rpn.proposal_layer"
    )
    net = net_of(inputs + layer)
    net.blobs["info"].data[...] = 1000, 1000, 1
    net.blobs["scores"].data[0, 9 + 3] = 1  # the square anchor of side 128, centred on 8
    assert net.forward()["y"][0].tolist() == [0, 0, 0, 72, 72]
