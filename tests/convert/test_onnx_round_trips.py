"""What `export` notes in a model comes back through `import-onnx`."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from int8_nets import build, conv, dense, layer, source
from numpy.testing import assert_allclose
from runs import clusters, run
from stores import pixels, write_image

import minicaffe

HEAD = dense("fc", "c", 3) + layer("Softmax", "prob", "fc")
BACK = {"model": "back.prototxt", "weights": "back.caffemodel"}
CLASSES = ("blue", "green", "红")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for channel, name in enumerate(CLASSES):
        for number, image in enumerate(pixels(8, 3, 12, 14, seed=channel) // 2):
            image[channel] += 120
            write_image(Path("photos", name, f"{number}.png"), image)
    write_net(source(3, 8, 8) + conv("c", "data", then="ReLU") + HEAD)


def write_net(text):
    Path("net.prototxt").write_text(text)
    build(text).save("net.caffemodel")


def round_trip(model):
    run(f"minicaffe export {model} -o model.onnx")
    return run("minicaffe import-onnx model.onnx -o back")


def assert_same(found, wanted):
    assert found.labels == wanted.labels
    assert_allclose(found.outputs["prob"], wanted.outputs["prob"], atol=1e-5)


@pytest.mark.parametrize(
    "item, flags, export",
    [
        ((3, 8, 8), "--rgb --mean 90,100,110 --std 50,60,70", ""),
        ((3, 8, 8), "--size 10,11 --crop 8", "--preprocess"),
        ((3, 8, 8), "--mean mean.npy", ""),
        ((1, 8, 8), "", "--preprocess"),
        ((64,), "", ""),
    ],
)
def test_a_run_keeps_its_preprocessing_and_class_names(item, flags, export):
    np.save("mean.npy", pixels(1, 3, 8, 8)[0])
    write_net(source(*item) + (conv("c", "data") if item[1:] else dense("c", "data")) + HEAD)
    run(f"minicaffe train net.prototxt --data photos {flags} --iterations 5 --seed 1 --out run")
    wanted = minicaffe.predict("run", "photos/green")
    assert wanted.labels == CLASSES and np.ptp(wanted.outputs["prob"], axis=0).max() > 1e-3
    assert "Images should be" in round_trip(f"run {export}")
    shutil.rmtree("run")
    Path("mean.npy").unlink()
    assert_same(minicaffe.predict(inputs="photos/green", **BACK), wanted)


@pytest.mark.parametrize("flags", [{"scale": 0.01}, {"scale": 0.01, "crop": 8}], ids=["resized", "cropped"])
def test_the_flags_of_an_export_are_kept(flags):
    round_trip("net.prototxt net.caffemodel --rgb " + " ".join(f"--{k} {v}" for k, v in flags.items()))
    wanted = minicaffe.predict("net.prototxt", "photos/green", "net.caffemodel", order="RGB", **flags)
    assert_same(minicaffe.predict(inputs="photos/green", **BACK), wanted)


@pytest.mark.parametrize("flags", ["", "--scale 0.5 --mean 1"])
def test_a_run_on_numbers_keeps_its_scale(flags):
    np.savez("points.npz", **clusters(60))
    write_net(source(6) + dense("c", "data") + HEAD)
    run(f"minicaffe train net.prototxt --data points.npz {flags} --iterations 5 --out run")
    round_trip("run")
    points = clusters(4, seed=1)["data"]
    assert_same(minicaffe.predict(inputs=points, **BACK), minicaffe.predict("run", points))


def test_a_quantized_run_comes_back_in_int8():
    run("minicaffe train net.prototxt --data photos --rgb --iterations 30 --seed 1 --out run")
    run("minicaffe quantize run -o int8")
    assert "In int8: 2 of 2" in round_trip("int8.prototxt int8.caffemodel")
    wanted = minicaffe.predict("int8.prototxt", "photos/green", "int8.caffemodel")
    assert wanted.labels == CLASSES
    assert_same(minicaffe.predict(inputs="photos/green", **BACK), wanted)


@pytest.mark.parametrize("value", ["resize, then divide", "[1, 2]", '{"size": 224, "data": 1}', "7"])
def test_other_programs_metadata_is_passed_over(value):
    run("minicaffe export net.prototxt net.caffemodel -o model.onnx")
    model = onnx.load("model.onnx")
    onnx.helper.set_model_props(model, dict.fromkeys(("classes", "preprocessing", "input_shapes"), value))
    onnx.save(model, "model.onnx")
    assert "takes its input as the model did" in run("minicaffe import-onnx model.onnx -o back")
    wanted = minicaffe.predict("net.prototxt", "photos/green", "net.caffemodel")
    assert_same(minicaffe.predict(inputs="photos/green", **BACK), wanted)
