"""`minicaffe train` on an SSD's deploy net and a folder of images with boxes."""
# ruff: noqa: E501 (lines of prototxt)

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from runs import run

import minicaffe
from minicaffe import CaffeError
from minicaffe.formats.prototxt import read_net
from minicaffe.prediction import Predictor
from minicaffe.training import pretrained
from minicaffe.training.options import Options
from minicaffe.training.plan import make_plan

MODELS = Path(__file__).parents[2] / "models"
COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
DEPLOY = """name: "tiny"
layer { name: "input" type: "Input" top: "data" input_param { shape { dim: 1 dim: 3 dim: 64 dim: 64 } } }
layer { name: "c" type: "Convolution" bottom: "data" top: "c" convolution_param { num_output: 16 kernel_size: 8 stride: 4 pad: 2 } }
layer { name: "r" type: "ReLU" bottom: "c" top: "c" }
layer { name: "loc" type: "Convolution" bottom: "c" top: "loc" convolution_param { num_output: 4 kernel_size: 3 pad: 1 } }
layer { name: "conf" type: "Convolution" bottom: "c" top: "conf" convolution_param { num_output: 21 kernel_size: 3 pad: 1 } }
layer { name: "lp" type: "Permute" bottom: "loc" top: "lp" permute_param { order: [0, 2, 3, 1] } }
layer { name: "cp" type: "Permute" bottom: "conf" top: "cp" permute_param { order: [0, 2, 3, 1] } }
layer { name: "lf" type: "Flatten" bottom: "lp" top: "lf" }
layer { name: "cf" type: "Flatten" bottom: "cp" top: "cf" }
layer { name: "priors" type: "PriorBox" bottom: "c" bottom: "data" top: "priors" prior_box_param { min_size: 24 variance: [0.1, 0.1, 0.2, 0.2] } }
layer { name: "rows" type: "Reshape" bottom: "cf" top: "rows" reshape_param { shape { dim: [0, -1, 21] } } }
layer { name: "prob" type: "Softmax" bottom: "rows" top: "prob" softmax_param { axis: 2 } }
layer { name: "flat" type: "Flatten" bottom: "prob" top: "flat" }
layer { name: "out" type: "DetectionOutput" bottom: "lf" bottom: "flat" bottom: "priors" top: "out" include { phase: TEST }
  detection_output_param { num_classes: 21 code_type: CENTER_SIZE confidence_threshold: 0.25 nms_param { nms_threshold: 0.3 } keep_top_k: 10 } }
"""


def square(path, name, x, y):
    picture = Image.new("RGB", (32, 32))
    picture.paste(COLOURS[name], (x, y, x + 12, y + 12))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)
    return f"{list(COLOURS).index(name)} {(x + 6) / 32} {(y + 6) / 32} 0.375 0.375\n"


def folder(path, count, names=tuple(COLOURS)):
    random = np.random.default_rng(count)
    for number in range(count):
        line = square(f"{path}/{number}.png", names[number % len(names)], *random.integers(21, size=2))
        Path(f"{path}/{number}.txt").write_text(line)
    Path(f"{path}/classes.txt").write_text("\n".join(COLOURS))


@pytest.fixture(autouse=True)
def files():
    Path("tiny.prototxt").write_text(DEPLOY)
    folder("set", 60)


def plan(file="tiny.prototxt", **options):
    return make_plan(Path(file), Options(**{"data": "set"} | options))


def layers_of(plan):
    return {layer.name: layer for layer in reversed(plan.net.message.layer)}


def report(words):
    return json.loads(run(f"minicaffe test {words} --json --minloglevel 3"))


def test_a_deploy_net_learns_a_folder_and_the_run_can_be_used():
    run(
        "minicaffe train tiny.prototxt --data set --size 32 --epochs 30 --augment flip --lr 0.02 --rgb --std 0.5 --mean 9,20,40 --out run"
    )
    assert report("run")["mAP"] > 0.9
    folder("other", 7, ["blue"])
    other = report("run --data other")
    assert [(row["name"], row["count"]) for row in other["classes"]] == [("red", 0), ("blue", 7)]
    assert other["classes"][0]["AP"] is None and other["mAP"] == other["classes"][1]["AP"] > 0.9
    weights = next(Path("run").glob("*_best.caffemodel"))
    assert report(f"run/deploy.prototxt --weights {weights} --data other") == other

    square("new.png", "red", 4, 16)
    predictor = Predictor("run")
    (box,) = predictor("new.png").outputs["out"][0][:1]
    assert predictor.labels[int(box[0])] == "red"
    np.testing.assert_allclose(box[2:] * 32, [4, 16, 16, 28], atol=2.5)
    # Prediction prepares an image just as the test's data layer does.
    net = minicaffe.Net("run/net.prototxt", minicaffe.TEST)
    net.forward()
    first = net.graph.nodes[0].layer.store.entries[0].image
    np.testing.assert_allclose(predictor.steps.image(first)[0], net.blobs["data"].data[0], atol=1e-5)
    run("minicaffe predict run new.png --draw drawn")
    assert len(list(Path("drawn").iterdir())) == 1

    int8 = json.loads(run("minicaffe quantize run -o int8 --json --minloglevel 3"))
    assert (int8["calibrated_on"] + int8["tested_on"], int8["measure"]) == (60, "mAP")
    assert int8["accuracy_before"] == pytest.approx(report("run")["mAP"]) and int8["accuracy_after"] > 0.9
    assert report("int8.prototxt --weights int8.caffemodel --data other")["mAP"] > 0.9


def test_the_net_is_fitted_to_the_size_and_the_classes():
    made = plan(size=[32], epochs=2, holdout=0.5)
    layers, solver = layers_of(made), made.solver.message
    assert (layers["conf"].convolution_param.num_output, layers["rows"].reshape_param.shape.dim) == (
        3,
        [0, -1, 3],
    )
    assert layers["priors"].prior_box_param.min_size == [12]
    assert layers["loss"].bottom == ["lf", "cf", "priors", "label"]
    assert layers["out"].detection_output_param.confidence_threshold == pytest.approx(0.01)
    assert (solver.max_iter, solver.test_interval, solver.keep_best) == (4, 2, "mAP")


def test_weights_keep_all_but_the_scores_layers():
    minicaffe.Net("tiny.prototxt", minicaffe.TEST).save("old.caffemodel")
    layers = layers_of(plan(weights=["old.caffemodel"], freeze="backbone"))
    assert "conf" not in layers and layers["conf_3"].top == ["conf"]
    assert layers["c"].param[0].lr_mult == 0 and not layers["loc"].param


def test_a_run_with_no_tests_still_gets_a_detector_to_deploy():
    Path("solver.prototxt").write_text('net: "tiny.prototxt" base_lr: 0.001 lr_policy: "fixed" max_iter: 1')
    run("minicaffe train solver.prototxt --data set --out run")
    assert read_net("run/deploy.prototxt").message.layer[-1].type == "DetectionOutput"


@pytest.mark.parametrize(
    "options, fault",
    [
        ({"data": None}, "needs images with boxes"),
        ({"data": "absent"}, "there is no folder"),
        ({"crop": 8}, "--crop does not apply"),
        ({"augment": ["rotate"]}, "cannot be augmented by rotate"),
    ],
)
def test_what_does_not_apply_is_refused(options, fault):
    with pytest.raises(CaffeError, match=fault):
        plan(**options)


def test_the_bundled_ssd_is_fresh_and_has_mobilenets_first_layers(tmp_path):
    runpy.run_path(MODELS / "generate.py")["generate"](tmp_path)
    assert (tmp_path / "ssd/net.prototxt").read_text() == (MODELS / "ssd/net.prototxt").read_text()
    ssd, backbone = (
        read_net(MODELS / name / "net.prototxt").message for name in ("ssd", pretrained.BACKBONES["ssd"])
    )
    end = [layer.name for layer in ssd.layer].index("lateral16")
    assert ssd.layer[1:end] == backbone.layer[1:end]
    assert layers_of(plan(MODELS / "ssd/net.prototxt", size=[96]))["conf8"].convolution_param.num_output == 12


def test_yolo_predicts_each_image_apart():
    Path("yolo.prototxt").write_text("""
    layer { name: "input" type: "Input" top: "data" input_param { shape { dim: [1, 3, 32, 32] } } }
    layer { name: "c" type: "Convolution" bottom: "data" top: "c" convolution_param { num_output: 7 kernel_size: 32 } }
    layer { name: "out" type: "YoloDetectionOutput" bottom: "c" top: "out"
      yolo_detection_output_param { num_classes: 2 num_box: 1 biases: [0.5, 0.5] } }""")
    net = minicaffe.Net("yolo.prototxt", minicaffe.TEST)
    net.params["c"][0].data[5, 2] = net.params["c"][0].data[6, 0] = 0.001  # red, and blue
    net.params["c"][1].data[4] = 20
    net.save("yolo.caffemodel")
    found = Predictor("yolo.prototxt", "yolo.caffemodel", labels=["none", *COLOURS])(
        ["set/0.png", "set/1.png"]
    )
    np.testing.assert_allclose(
        found.outputs["out"], [[[k, 1, 0.25, 0.25, 0.75, 0.75]] for k in (1, 2)], atol=1e-6
    )


@pytest.mark.parametrize("crop", ["crop_h: 8 crop_w: 20", "crop_height: 8 crop_width: 20"])
def test_a_crop_need_not_be_square(crop):
    Path("list.txt").write_text("set/0.png 0\n")
    Path("net.prototxt").write_text(f"""
    layer {{ name: "d" type: "ImageData" top: "data" top: "label" image_data_param {{ source: "list.txt" }} transform_param {{ {crop} }} }}""")
    net = minicaffe.Net("net.prototxt", minicaffe.TEST)
    wanted = np.asarray(Image.open("set/0.png")).transpose(2, 0, 1)[::-1, 12:20, 6:26]
    np.testing.assert_array_equal(net.forward()["data"][0], wanted)
    steps = net.graph.nodes[0].layer.preprocessing()
    steps.save(Path())
    np.testing.assert_array_equal(steps.load(Path()).image(Path("set/0.png"))[0], wanted)


def test_a_run_remembers_its_fork():
    try:
        run("minicaffe train tiny.prototxt --data set --iterations 1 --out run --fork weiliu89/caffe")
    finally:
        minicaffe.set_fork(None)
    assert [read_net(f"run/{name}.prototxt").message.fork for name in ("net", "deploy")] == [
        "weiliu89/caffe"
    ] * 2
