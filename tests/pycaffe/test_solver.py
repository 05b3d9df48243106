"""pycaffe's solvers, member by member."""

import gc
from pathlib import Path

import caffe
import numpy as np
import pytest
from numpy.testing import assert_allclose

# The loss is (w - 3) ** 2 / 2, so the gradient is w - 3.
NET = """
layer { name: "data" type: "DummyData" top: "x" top: "t" dummy_data_param {
  shape { dim: 1 dim: 1 } data_filler { value: 1 } data_filler { value: 3 } } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param {
  num_output: 1 bias_term: false } }
layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "t" top: "loss" }
"""
BASICS = 'base_lr: 0.1 max_iter: 4 lr_policy: "step" stepsize: 2 gamma: 0.5 snapshot_prefix: "run"'


@pytest.fixture
def solver_file(file_of):
    return lambda more="": file_of(f'net: "{file_of(NET).name}" {BASICS} {more}')


def weight(solver):
    return solver.net.params["fc"][0]


@pytest.mark.parametrize(
    "kind, first_step",
    [("SGD", 0.3), ("Nesterov", 0.3), ("AdaGrad", 0.1), ("RMSProp", 1), ("AdaDelta", 1e-5), ("Adam", 0.1)],
)
def test_each_class_has_its_rule(solver_file, kind, first_step):
    cls = getattr(caffe, f"{kind}Solver")
    for solver in cls(str(solver_file())), caffe.get_solver(solver_file(f'type: "{kind}"')):
        assert isinstance(solver, cls) and isinstance(solver, caffe._caffe.Solver)
        solver.step(1)
        assert_allclose(weight(solver).data, first_step, rtol=1e-4)
        assert_allclose(weight(solver).diff, -first_step, rtol=1e-4)


def test_step_ignores_max_iter_and_solve_obeys_it(solver_file):
    stepped, solved = caffe.get_solver(solver_file()), caffe.get_solver(solver_file())
    stepped.step(5)
    assert (stepped.iter, list(Path().glob("run*"))) == (5, [])
    solved.solve()
    assert solved.iter == 4 and Path("run_iter_4.caffemodel").exists()
    assert_allclose(weight(solved).data, 3 - 3 * 0.9**2 * 0.95**2, rtol=1e-6)


def test_snapshot_restore_and_resume(solver_file):
    path = solver_file("momentum: 0.9")
    first, second, third = (caffe.SGDSolver(path) for _ in range(3))
    first.step(2)
    first.snapshot()
    assert sorted(p.name for p in Path().glob("run*")) == ["run_iter_2.caffemodel", "run_iter_2.solverstate"]
    view = weight(second).data
    second.restore(Path("run_iter_2.solverstate"))
    assert second.iter == 2
    first.step(2), second.step(2), third.solve("run_iter_2.solverstate")
    assert weight(first).data == view == weight(third).data


def test_apply_update_lr_and_param(solver_file):
    solver = caffe.get_solver(solver_file("display: 7"))
    assert (solver.param.max_iter, solver.param.display, solver.param.layer_wise_reduce) == (4, 7, True)
    view = weight(solver).data[...]
    weight(solver).diff[...] = 2
    solver.apply_update()
    assert_allclose(
        [view.item(), weight(solver).diff.item(), solver.iter, solver.lr], [-0.2, 0.2, 1, 0.1], rtol=1e-6
    )
    solver.apply_update()
    solver.param.base_lr = 1
    assert solver.lr == 0.5
    solver.step(1)
    assert_allclose(view, -0.22 + 0.5 * 3.22, rtol=1e-6)


def test_callbacks_see_and_change_the_gradient(solver_file):
    solver, calls = caffe.get_solver(solver_file()), []

    def on_gradients_ready():
        calls.append(weight(solver).diff.item())
        weight(solver).diff[...] = -10

    solver.add_callback(lambda: calls.append("start"), on_gradients_ready)
    solver.step(2)
    assert calls == ["start", -3, "start", -2]


def test_test_nets_share_weights_from_the_start(solver_file, net_of):
    solver = caffe.get_solver(solver_file("test_iter: 1 test_interval: 100 test_initialization: false"))
    other = net_of(NET)
    solver.share_weights(other)
    weight(solver).data[...] = 1
    assert solver.test_nets[0].forward()["loss"] == other.forward()["loss"] == 2
    solver.step(1)
    assert_allclose([net.forward()["loss"] for net in (*solver.test_nets, other)], 1.8**2 / 2, rtol=1e-6)


def test_writes_between_steps_are_seen(solver_file):
    solver = caffe.get_solver(solver_file())
    solver.step(1)
    solver.net.blobs["t"].data[...] = 12
    weight(solver).data[...] = 2
    solver.step(1)
    assert_allclose([weight(solver).data.item(), solver.net.blobs["y"].diff.item()], [3, -10], rtol=1e-6)


def test_nets_outlive_their_solver_and_its_files(solver_file):
    solver = caffe.get_solver(solver_file("test_iter: 1 test_interval: 2 snapshot_after_train: false"))
    for path in Path().glob("*.prototxt"):
        path.unlink()
    solver.solve()
    nets = [solver.net, *solver.test_nets]
    del solver
    gc.collect()
    assert all(np.isfinite(blob.data + blob.diff).all() for net in nets for blob in net.blobs.values())
    assert nets[0].forward()["loss"] == nets[1].forward()["loss"] < 4.5
