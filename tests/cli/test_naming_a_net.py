"""Bundled models, folders, solvers and fragments, where a command takes a net."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from runs import HIDDEN, TINY, run, write_project

import minicaffe


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary(words):
    return json.loads(run(f"minicaffe summary {words} --json"))


@pytest.mark.parametrize("name", ["lenet", "models/lenet", "models/lenet/net.prototxt"])
def test_a_bundled_model_is_found_from_any_folder_and_announced(name):
    assert "Using the bundled model" in run(f"minicaffe check {name}")


def test_a_users_own_file_comes_before_a_bundled_one():
    Path("lenet").write_text(TINY)
    assert summary("lenet")["name"] == "tiny"


def test_a_bundled_model_resumes_by_its_name():
    run("minicaffe train lenet --iterations 1")
    assert "already finished" in run("minicaffe train lenet --resume")
    assert [path.name for path in Path("runs").iterdir()] == ["lenet"]


def test_a_solver_or_a_folder_stands_for_its_net():
    write_project(Path("project"))
    assert summary("project/solver.prototxt") == summary("project") == summary("project/net.prototxt")
    assert summary("project/solver.prototxt --phase train")["layers"][0]["tops"]["data"] == [7, 6]


def test_labels_follow_the_data_to_a_new_batch_size():
    Path("tiny").write_text(TINY)
    assert summary("tiny --shape 5,1,28,28")["layers"][0]["tops"] == {"data": [5, 1, 28, 28], "label": [5]}


def test_a_fragment_takes_the_shape_that_is_given():
    Path("part").write_text(HIDDEN)
    assert summary("part --shape 2,5")["totals"]["parameters"] == 5 * 16 + 16
    assert "--shape data=" in run("minicaffe summary part", status=1)
    assert "let minicaffe train feed it" in run("minicaffe check part", status=1)


def test_a_run_on_fewer_classes_than_the_net_has():
    Path("tiny").write_text(TINY)
    for name in "cat", "dog":
        Path("photos", name).mkdir(parents=True)
        Image.fromarray(np.zeros((9, 9, 3), np.uint8)).save(f"photos/{name}/0.png")
    said = run("minicaffe train tiny --data photos --iterations 1")
    assert 'The 2 classes, from 0, are "cat", "dog"' in said
    guesses = minicaffe.predict("runs/tiny", "photos/cat/0.png").top(5)[0]
    assert sorted(guess.label for guess in guesses) == ["cat", "dog"]
    assert "Images are grey" in run("minicaffe predict runs/tiny photos")
    pytest.importorskip("matplotlib")
    for logs in "runs", "runs/tiny/metrics.csv":
        assert "Wrote curves.png" in run(f"minicaffe plot {logs}")
    pytest.importorskip("onnx")
    assert "Wrote tiny.onnx" in run("minicaffe export runs/tiny --no-check")


@pytest.mark.parametrize(
    "words, said",
    [
        ("train lenett", 'did you mean "lenet"'),
        ("train lenet photos", "--data"),
        ("summary net.caffemodel", "holds weights"),
        ("draw .", "has no net.prototxt"),
        ("draw solver", "names no net"),
    ],
)
def test_mistakes(words, said):
    Path("net.caffemodel").write_bytes(b"\0")
    Path("solver").write_text("base_lr: 0.1")
    assert said in run(f"minicaffe {words}", status=1)
