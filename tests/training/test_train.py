import csv
import sys
from pathlib import Path

import numpy as np
import pytest
from runs import (
    HEAD,
    HIDDEN,
    INPUT,
    SOLVER,
    TINY,
    clusters,
    final_accuracy,
    messages,
    run,
    weights,
    write_project,
)

import minicaffe
from minicaffe.formats.prototxt import read_net, read_solver
from minicaffe.training import defaults

MODELS = [
    Path(__file__).parents[2] / "models" / name / "net.prototxt"
    for name in ["fc6_fc7", "lenet", "alexnet", "nin", "resnet", "cifar"]
]


def test_a_bare_net_learns_the_sample_and_leaves_all_that_is_needed_to_use_it():
    log = run("minicaffe train tiny.prototxt --iterations 300 --lr 0.05")
    assert "bundled sample" in messages(log)[0]
    assert final_accuracy(log) > 0.7
    folder = Path("runs/tiny")
    assert messages((folder / "train.log").read_text()) == messages(log)

    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [int(row["iteration"]) for row in rows if row["loss"]] == list(range(300))
    assert float(rows[0]["lr"]) == 0.05
    assert float(rows[-1]["test accuracy"]) == final_accuracy(log)

    trained = folder / "tiny_iter_300.caffemodel"
    whole = minicaffe.Net(folder / "net.prototxt", minicaffe.TEST, weights=trained)
    deploy = minicaffe.Net(folder / "deploy.prototxt", minicaffe.TEST, weights=trained)
    assert (deploy.inputs, deploy.outputs, deploy.blobs["data"].shape[0]) == (["data"], ["prob"], 1)
    blobs = whole.forward(["data", "fc2"])
    odds = np.exp(blobs["fc2"][0])
    np.testing.assert_allclose(
        deploy.forward(data=blobs["data"][:1])["prob"][0], odds / odds.sum(), rtol=1e-4
    )

    assert f"accuracy = {final_accuracy(log):g}" in messages(run("minicaffe test runs/tiny"))


def test_the_solver_that_ran_repeats_the_run_in_a_new_folder():
    write_project(Path("project"))
    Path("project/solver.prototxt").write_text(SOLVER.replace("random_seed: 5", ""))
    run("minicaffe train project/solver.prototxt --out first --batch-size 5")
    Path("first").rename("moved")
    run("minicaffe train moved/solver.prototxt")
    assert weights("runs/own_net/own_net_iter_20.caffemodel") == weights("moved/own_iter_20.caffemodel")


def test_the_seed_decides_the_weights_and_each_run_has_its_own_folder():
    for seed in 3, 3, 4:
        run(f"minicaffe train tiny.prototxt --iterations 2 --seed {seed}")
    first, second, third = (weights(f"runs/tiny{n}/tiny_iter_2.caffemodel") for n in ("", "-2", "-3"))
    assert first == second != third


def test_a_solver_keeps_its_snapshot_prefix_and_flags_change_its_fields():
    write_project()
    log = run("""minicaffe train -solver=solver.prototxt -iterations 13 --lr 0.2 --batch-size 4
        --set 'type: "Nesterov" test_iter: 2' --set 'display: 1'""")
    assert Path("snapshots/own_iter_13.solverstate").exists()
    ran = read_solver("runs/own_net/solver.prototxt").message
    assert (ran.type, list(ran.test_iter), ran.display, ran.stepsize) == ("Nesterov", [2], 1, 15)
    assert {"Iteration 12, lr = 0.2", "Top shape: 4 6 (24)", "Top shape: 10 6 (60)"} <= set(messages(log))
    assert "Iteration 13, Testing net (#0)" in log  # though 13 is not a multiple of the interval
    assert "Running for 3 iterations." in run("minicaffe test runs/own_net")


def test_separate_train_and_test_nets_are_recorded():
    write_project()
    Path("solver.prototxt").write_text(SOLVER.replace("net:", 'test_net: "net.prototxt" train_net:'))
    accuracy = final_accuracy(run("minicaffe train solver.prototxt --out out"))
    Path("net.prototxt").unlink()
    assert final_accuracy(run("minicaffe train out/solver.prototxt")) == accuracy == 1


def test_a_bare_net_with_data_layers_is_tested_on_all_its_test_data():
    write_project()
    assert final_accuracy(run("minicaffe train net.prototxt")) == 1
    assert list(read_solver("runs/own_net/solver.prototxt").message.test_iter) == [3]


@pytest.mark.parametrize(
    "kind, rate", [("Adam", 0.001), ("RMSProp", 0.001), ("AdaGrad", 0.01), ("SGD", 0.015)]
)
def test_defaults_suit_the_solver_type(kind, rate):
    log = run(f"""minicaffe train tiny.prototxt --iterations 1 --set 'type: "{kind}"'""")
    assert f"Iteration 0, lr = {rate}" in messages(log)


def test_the_length_of_a_run_follows_the_data_and_the_cost():
    assert defaults.iterations(64_000, 64) == 10_000
    assert defaults.iterations(4000, 64, sample_step_flops=10**9) == 600
    assert defaults.iterations(4000, 64, sample_step_flops=8 * 10**9) == 250
    assert defaults.iterations(4000, 16, sample_step_flops=10**12) == 200


@pytest.mark.parametrize(
    "flags, said",
    [
        ("", "into 89 to train on and 11 to test on"),
        ("--test-data test.npz", "100 to train on and 37 to test on"),
    ],
)
def test_arrays_as_data(flags, said):
    np.savez("train.npz", **clusters(100))
    np.savez("test.npz", **clusters(37, seed=1))
    Path("part.prototxt").write_text(HIDDEN)
    log = run(f"minicaffe train part.prototxt --data train.npz --iterations 60 {flags}")
    assert said in messages(log)[0]
    assert final_accuracy(log) == 1

    wrong = clusters(37)
    wrong["label"][:10] = (wrong["label"][:10] + 1) % 3
    np.savez("wrong.npz", **wrong)
    for net in "runs/part", "runs/part/deploy.prototxt --weights runs/part/part_iter_60.caffemodel":
        assert f"accuracy = {27 / 37:g}" in messages(run(f"minicaffe test {net} --data wrong.npz"))


def test_no_holdout_means_no_test():
    np.savez("train.npz", **clusters(30))
    Path("part.prototxt").write_text(HIDDEN)
    log = run("minicaffe train part.prototxt --data train.npz --iterations 2 --holdout 0")
    assert "30 to train on, and none to test on" in log
    assert "Testing net" not in log
    assert "had no test data" in run("minicaffe test runs/part", status=1)
    assert "accuracy = " in run("minicaffe test runs/part --data train.npz")


def test_fine_tuning_says_what_starts_fresh():
    run("minicaffe train tiny.prototxt --iterations 2 --out base")
    Path("other.prototxt").write_text(TINY.replace("fc2", "new"))
    log = run("minicaffe train other.prototxt --weights base/tiny_iter_2.caffemodel --iterations 1 --lr 0")
    assert 'left as they are: "new"' in log
    assert weights("runs/tiny/tiny_iter_1.caffemodel")[:2] == weights("base/tiny_iter_2.caffemodel")[:2]


def test_out_never_replaces_the_users_files_or_an_earlier_run():
    write_project()
    before = Path("net.prototxt").read_text(), Path("solver.prototxt").read_text()
    run("minicaffe train solver.prototxt --out .")
    first = weights("own_iter_20.caffemodel"), Path("train.log").read_text()
    assert "previous_1" in run("minicaffe train solver.prototxt --out . --iterations 10 --seed 9")
    assert (weights("previous_1/own_iter_20.caffemodel"), Path("previous_1/train.log").read_text()) == first
    assert (Path("net.prototxt").read_text(), Path("solver.prototxt").read_text()) == before
    assert "own_iter_10.solverstate" in run("minicaffe train --resume .")


def test_tensorboard_events():
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    log = run("minicaffe train tiny.prototxt --iterations 3 --tensorboard")
    stream, found = next(Path("runs/tiny").glob("events.out.*")).read_bytes(), {}
    while stream:  # a record is its length, a checksum, an event and a checksum
        end = 12 + int.from_bytes(stream[:8], "little")
        event, stream = events.Event.FromString(stream[12:end]), stream[end + 4 :]
        found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert found["test/accuracy", 3] == pytest.approx(final_accuracy(log))
    assert [step for tag, step in found if tag == "train/loss"] == [0, 1, 2]


MISTAKES = {
    "": "give a net or solver file",
    "absent.prototxt": 'cannot open "absent.prototxt"',
    "tiny.prototxt --data absent": "cannot find the data",
    "tiny.prototxt --set 'max_itr: 3'": 'did you mean "max_iter"',
    """tiny.prototxt --set 'lr_policy: "stepp"'""": 'did you mean "step"',
    "tiny.prototxt --set 'iter_size: 0'": "iter_size must be at least 1",
    "tiny.prototxt --weights absent.caffemodel": "cannot find",
    "tiny.prototxt --weights a --snapshot b": "not both",
    "tiny.prototxt --solver solver.prototxt": "not both",
    "tiny.prototxt --resume": "no earlier run",
    "--resume": "no run to resume",
    "tiny.prototxt --out tiny.prototxt/below": "cannot write snapshots",
    "tiny.prototxt --lr nan": "--lr",
    "tiny.prototxt --tensorboard": "minicaffe[tensorboard]",
    "net.prototxt --data train.h5": 'net.prototxt:2:1: error: layer "data": this layer already feeds',
    "staged.prototxt": "its rules leave it out",
    "lost.prototxt": 'cannot find "lost.txt"',
    "typo.prototxt": 'typo.prototxt:12:36: error: layer "fc2": bottom "fcl" is not the top',
}


@pytest.mark.parametrize("words, message", MISTAKES.items())
def test_a_mistake_is_named_and_leaves_nothing_behind(words, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    write_project()
    Path("lost.prototxt").write_text(Path("net.prototxt").read_text().replace("train.txt", "lost.txt"))
    Path("staged.prototxt").write_text(Path("net.prototxt").read_text().replace("phase: TRAIN", 'stage: "a"'))
    Path("typo.prototxt").write_text(INPUT + HIDDEN + HEAD.replace('bottom: "fc1"', 'bottom: "fcl"'))
    before = set(Path().iterdir())
    assert message in run(f"minicaffe train {words}", status=1)
    assert set(Path().iterdir()) == before


def test_a_python_layers_exception_keeps_its_traceback(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("failing_layer.py").write_text(
        "import minicaffe\nclass Fails(minicaffe.Layer):\n    def setup(self, bottom, top): open('absent')"
    )
    layer = (
        'layer { name: "p" type: "Python" top: "p" python_param { module: "failing_layer" layer: "Fails" } }'
    )
    Path("python.prototxt").write_text(layer)
    with pytest.raises(FileNotFoundError):
        run("minicaffe time python.prototxt")


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.parent.name)
def test_each_model_is_whole_and_plans_a_short_run(path):
    from minicaffe.training.options import Options
    from minicaffe.training.plan import make_plan

    plan = make_plan(path, Options())
    assert (plan.name, len(plan.notes)) == (path.parent.name, 1)
    assert len(plan.net.message.layer) == len(read_net(path).message.layer) + 1  # two Feeds for one Input
    assert 200 <= plan.solver.message.max_iter <= 600
