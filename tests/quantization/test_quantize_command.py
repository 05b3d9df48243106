"""`minicaffe quantize`, and the other commands on what it writes."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from int8_nets import MIXED, build, conv, dense, error, layer, noise, source
from numpy.testing import assert_allclose
from runs import run, write_project
from stores import pixels, raw_records, write_database, write_image

import minicaffe
from minicaffe.formats.blobs import write_blob

SMALL = (
    source(3, 8, 8) + conv("c", "data", then="ReLU") + dense("fc", "c", 3) + layer("Softmax", "prob", "fc")
)
NET, INT8 = "net.prototxt net.caffemodel", "int8.prototxt int8.caffemodel"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(text):
    Path("net.prototxt").write_text(text)
    build(text).save("net.caffemodel")


def write_photos():
    """Twenty in each class, whose own channel is the brightest."""
    for channel, name in enumerate(["blue", "green", "red"]):
        for number, image in enumerate(pixels(20, 3, 8, 8, seed=channel) // 2):
            image[channel] += 120
            write_image(Path("photos", name, f"{number}.png"), image)


def report(words):
    printed = run(f"minicaffe quantize {words} -o int8 --json")
    return json.loads(printed[printed.index("{\n") :])


def test_a_run_gives_files_that_stand_alone():
    write_photos()
    Path("net.prototxt").write_text(SMALL)
    flags = "--holdout 0.25 --rgb --mean 90,100,110 --iterations 60 --seed 1"
    log = run(f"minicaffe train net.prototxt --data photos {flags} --out run")
    assert "44 to train on and 16 to test on" in log
    found = report("run")
    assert (found["calibrated_on"], found["tested_on"], found["layers"]) == (44, 16, ["c", "fc"])
    assert found["accuracy_before"] == found["accuracy_after"] == found["agreement"] == 1
    wanted = minicaffe.predict("run", "photos/red")
    shutil.rmtree("run")
    after = minicaffe.predict("int8.prototxt", "photos/red", "int8.caffemodel")
    assert after.labels == ("blue", "green", "red")
    assert_allclose(after.outputs["prob"], wanted.outputs["prob"], atol=0.01)
    assert "accuracy = 1" in run("minicaffe test int8.prototxt --weights int8.caffemodel --data photos")


def test_a_run_on_arrays_with_data_layers_of_its_own():
    pytest.importorskip("h5py")
    write_project()
    run("minicaffe train solver.prototxt --out run")
    found = report("run --samples 40")
    assert (found["calibrated_on"], found["tested_on"], found["accuracy_after"]) == (40, 30, 1)
    os.remove("train.h5")  # the test data will do
    assert report("run --samples 20")["tested_on"] == 10


def test_a_training_net_passes_on_its_mean_image():
    write_database("db", raw_records(pixels(40, 3, 8, 8), [0, 1] * 20))
    write_blob("mean.binaryproto", pixels(1, 3, 8, 8, seed=1).astype(np.float32))
    data = """layer { name: "data" type: "Data" top: "data" top: "label"
      transform_param { mean_file: "mean.binaryproto" scale: 0.01 }
      data_param { source: "db" batch_size: 8 } }"""
    save(data + conv("c", "data") + dense("fc", "c") + layer("SoftmaxWithLoss", "loss", "fc label"))
    found = report(f"{NET} --samples 30")  # one database serves both phases
    assert found["tested_on"] == 10 and found["accuracy_before"] is not None
    image = pixels(3, 8, 8, seed=2)
    before, after = (
        minicaffe.predict(f"{x}.prototxt", image, f"{x}.caffemodel", blobs=["fc"]) for x in ("net", "int8")
    )
    assert error(after.outputs["fc"], before.outputs["fc"]) < 0.03


@pytest.mark.parametrize(
    "data, is_labelled",
    [
        ("photos", True),
        ("list.txt", True),
        ("db", True),
        ("both.npz", True),
        ("bare.npz", False),
        ("x.npy", False),
        ("photos/red photos/blue photos/green", False),
    ],
)
def test_every_form_of_data_is_prepared_by_the_flags(data, is_labelled):
    write_photos()
    save(SMALL)
    Path("list.txt").write_text("".join(f"{path} 1\n" for path in Path("photos").glob("*/*.png")))
    items = pixels(60, 3, 8, 8)
    write_database("db", raw_records(items, [1] * 60))
    np.savez("both.npz", data=items, label=np.ones(60))
    np.savez("bare.npz", data=items)
    np.save("x.npy", items)
    found = report(f"{NET} --data {data} --mean 128 --scale 1/64 --samples 45")
    assert (found["calibrated_on"], found["tested_on"]) == (45, 15)
    assert (found["accuracy_after"] is not None) == is_labelled
    grid = minicaffe.Net("int8.prototxt").graph.nodes[1].spec.quantize_param
    assert grid.scale == pytest.approx(1 / 64, rel=0.06) and abs(grid.zero_point - 128) < 8


def test_a_picture_that_cannot_be_read_is_left_out():
    write_photos()
    save(SMALL)
    Path("photos/red/0.png").write_text("not a picture")
    printed = run(f"minicaffe quantize {NET} --data photos/red -o int8")
    assert (
        "Left out" in printed
        and "Calibrated on 19 items, and compared with the original on the same" in printed
    )


def test_a_net_whose_batch_size_is_fixed_and_one_with_two_inputs():
    fixed = layer("Reshape", "rows", "data", "reshape_param { shape { dim: [4, 6] } }")
    other = source(6).replace('"data"', '"other"')
    text = source(2, 3) + other + fixed + layer("Eltwise", "sum", "rows other") + dense("fc", "sum")
    save(text.replace("[1, ", "[4, "))
    np.savez("x.npz", data=noise(30, 2, 3), other=noise(30, 6, seed=1))
    found = report(f"{NET} --data x.npz --samples 21")
    assert (found["calibrated_on"], found["tested_on"]) == (21, 9) and found["errors"]["fc"] < 0.05
    np.save("x.npy", noise(30, 6))
    assert "the net has 2 inputs" in run(f"minicaffe quantize {NET} --data x.npy -o int8", 1)


def test_a_net_with_a_python_layer(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("doubling.py").write_text(
        "import minicaffe\n"
        "class Twice(minicaffe.Layer):\n"
        "    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)\n"
        "    def forward(self, bottom, top): top[0].data[...] = 2 * bottom[0].data\n"
    )
    twice = layer("Python", "twice", "c", 'python_param { module: "doubling" layer: "Twice" }')
    save(source(3, 8, 8) + conv("c", "data") + twice + dense("fc", "twice"))
    np.save("x.npy", noise(20, 3, 8, 8))
    found = report(f"{NET} --data x.npy")
    assert found["layers"] == ["c", "fc"] and 0 < found["errors"]["fc"] < 0.03


@pytest.fixture
def quantized():
    save(MIXED.replace("num_output: 5", "num_output: 100"))
    np.save("x.npy", noise(32, 3, 8, 8))
    return run(f"minicaffe quantize {NET} --data x.npy --tolerance inf -o int8")


def test_the_other_commands_take_the_result(quantized):
    assert "7 layers in int8, with 100.0% of the multiply-adds" in quantized
    assert os.path.getsize("int8.caffemodel") < 0.3 * os.path.getsize("net.caffemodel")
    assert "OK" in run("minicaffe check int8.prototxt")
    assert "Quantize" in run("minicaffe summary int8.prototxt")
    run("minicaffe draw int8.prototxt -o net.dot")
    assert "Quantize" in Path("net.dot").read_text()
    assert "Average Forward pass" in run("minicaffe time int8.prototxt --iterations 1")
    assert "ONNX Runtime on" in run(f"minicaffe export {INT8} -o net.onnx")
    assert "agrees" in run(f"minicaffe optimize {INT8} -o again")
    assert os.path.getsize("again.caffemodel") == os.path.getsize("int8.caffemodel")
    net = minicaffe.dnn.readNetFromCaffe(*INT8.split())
    net.setInput(np.load("x.npy"))
    wanted = minicaffe.predict("net.prototxt", "x.npy", "net.caffemodel").outputs["prob"]
    assert 0 < error(net.forward(), wanted) < 0.1


def test_what_cannot_be_done_is_refused_and_nothing_is_written(quantized):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for words, fault in {
        f"export {INT8} -o x.py": "a quantized net cannot be exported to PyTorch",
        f"export {INT8} --half -o x.onnx": "a quantized net cannot be exported in float16",
        f"optimize {INT8} --stock -o x": "a quantized net cannot be written for Caffe 1.0",
        f"quantize {INT8} --data x.npy -o x": "a quantized net cannot be quantized again",
        f"quantize {NET} --data x.npy -o net": "would overwrite",
        f"quantize {NET} --data x.npy -o lost/x": 'no folder "lost"',
        f"quantize {NET} --data lost -o x": 'cannot find the data "lost"',
        f"quantize {NET} -o x": "no data to calibrate on",
        f"quantize {NET} --mean 3 -o x": "apply only to data that is given",
        "quantize net.prototxt --data x.npy -o x": "no weights were given",
    }.items():
        assert fault in run(f"minicaffe {words}", 1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
