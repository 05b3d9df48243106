"""Pretrained weights, the new classifier, the controls, and what `test` reports."""

import csv
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from runs import HEAD, TINY, run, weights

import minicaffe
from minicaffe.formats.prototxt import read_net, read_solver
from minicaffe.formats.weights import read_weights
from minicaffe.prediction import Predictor
from minicaffe.training import pretrained

ROOT = Path(__file__).parents[2]
COLOURS = {"blue": (30, 60, 220), "green": (40, 200, 60), "red": (220, 40, 30)}
DEPLOY = """name: "small" input: "data" input_shape { dim: [1, 3, 12, 12] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "msra" } } }
layer { name: "conv_bn" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool"
        pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param { num_output: 7 weight_filler { type: "xavier" } } }
layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }
"""
TUNE = "minicaffe train small.prototxt --weights small.caffemodel --data photos --scale 1/255"


@pytest.fixture(autouse=True)
def photos(in_a_scratch_folder):
    """Three colours, of which red is rare, in pictures of many sizes; and a small net with weights."""
    random = np.random.default_rng(0)
    for (name, colour), count in zip(COLOURS.items(), (16, 16, 4)):
        Path("photos", name).mkdir(parents=True)
        for number in range(count):
            pixels = colour + random.integers(-30, 30, (*random.integers(30, 60, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{name}/{number}.jpg")
    Path("small.prototxt").write_text(DEPLOY)
    minicaffe.set_random_seed(0)
    minicaffe.Net("small.prototxt", minicaffe.TEST).save("small.caffemodel")


def write_state_dict(name, path):
    """Random weights under timm's names, which stand in for the download."""
    save_file = pytest.importorskip("safetensors.numpy").save_file
    minicaffe.set_random_seed(0)
    net, tensors = minicaffe.Net(str(ROOT / "models" / name / "net.prototxt"), minicaffe.TEST), {}
    for layer, blobs in net.params.items():
        arrays = [np.array(blob.data) for blob in blobs]
        if net.layer_dict[layer].type == "BatchNorm":
            tensors |= {f"{layer}.running_mean": arrays[0], f"{layer}.running_var": arrays[1] + 2}
        else:
            tensors |= zip((f"{layer.removesuffix('.scale')}.{part}" for part in ("weight", "bias")), arrays)
    save_file(tensors, path)


def layer_of(folder, name):
    return next(x for x in read_net(f"{folder}/net.prototxt").message.layer if x.name == name)


def report(words):
    text = run(f"minicaffe test {words} --json --minloglevel 3")
    return json.loads(text)


def test_the_bundled_prototxts_are_fresh(tmp_path):
    runpy.run_path(ROOT / "models/generate.py")["generate"](tmp_path)
    for name in pretrained.MODELS:
        assert (tmp_path / name / "net.prototxt").read_text() == (
            ROOT / "models" / name / "net.prototxt"
        ).read_text()


@pytest.mark.parametrize(
    "name, parameters",  # as timm counts them
    {
        "resnet18": 11689512,
        "resnet50": 25557032,
        "mobilenet_v2": 3504872,
        "mobilenet_v3_small": 2542856,
    }.items(),
)
def test_a_model_has_as_many_parameters_as_timms(name, parameters):
    graph = minicaffe.graph.Graph(
        read_net(ROOT / "models" / name / "net.prototxt"), minicaffe.TEST, static=True
    )
    assert sum(np.prod(x.shape) for node in graph.nodes for x in node.params if x.learned) == parameters


def test_the_tutorial(monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    write_state_dict("resnet18", "download.safetensors")
    monkeypatch.setattr(pretrained, "download", lambda _: Path("download.safetensors").absolute())
    Image.open("photos/red/0.jpg").resize((150, 101)).save("new.jpg")
    page = (ROOT / "docs/finetune.md").read_text("utf-8")
    lines = re.findall(r"^minicaffe .*", page, re.MULTILINE)
    said = [run(line.replace("96", "32").replace("--epochs 5", "--epochs 1")) for line in lines]
    assert 'Replaced the classifier "fc", of 1,000 classes, by the new layer "fc_3"' in said[0]
    assert re.search('imbalanced: "red" has [34] items', said[0]) and "depart" not in said[0]
    assert Image.open("confusion.png").width and Image.open("mistakes.png").width
    ours = minicaffe.predict("runs/balanced", "new.jpg").outputs["prob"]
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["classes"] == list(COLOURS)
    assert_allclose(names["prob"], ours, atol=2e-3)
    stock = minicaffe.predict("model.prototxt", "new.jpg", "model.caffemodel")
    assert_allclose(stock.outputs["prob"], ours, atol=1e-5)
    assert list(stock.labels) == list(COLOURS) and "CLASSES = [\n    'blue'," in Path("model.py").read_text()


def test_pretrained_weights_bring_their_preprocessing_and_class_names():
    write_state_dict("mobilenet_v3_small", "model.safetensors")
    picture = Image.open("photos/red/0.jpg").resize((400, 300))
    picture.save("wide.png")
    predictor = Predictor("mobilenet_v3_small", "model.safetensors", blobs=["data"])
    wanted = np.asarray(picture.resize((341, 256), Image.Resampling.BICUBIC))[16:240, 58:282] / 255
    wanted = ((wanted - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
    assert_allclose(predictor("wide.png").outputs["data"][0], wanted, atol=1e-5)
    assert (predictor.labels[1], len(predictor.labels)) == ("goldfish", 1000)


def test_offline_the_message_says_what_to_fetch(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")

    def fail(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(hub, "hf_hub_download", fail)
    message = run("minicaffe train resnet18 --pretrained --data photos", status=1)
    assert "timm/resnet18.a1_in1k/resolve/main/model.safetensors" in message and "--weights" in message
    assert "is for resnet18, resnet50" in run("minicaffe train lenet --pretrained", status=1)
    assert not Path("runs").exists()


def test_a_new_classifier_learns_on_a_frozen_trunk():
    said = run(
        f"{TUNE} --freeze --epochs 30 --batch-size 8 --lr 0.01 --balance weights --test-data photos --out run"
    )
    assert 'Froze the 2 layers with weights up to "pool"' in said
    before, after = (
        {x.name: x.blobs for x in read_weights(f)}
        for f in ("small.caffemodel", *Path("run").glob("*_best.*"))
    )
    assert_array_equal(before["conv"][0], after["conv"][0])
    assert_array_equal(before["conv_bn"][2], after["conv_bn"][2])
    assert after["fc_3"][0].shape == (3, 4) and report("run --data photos")["accuracy"] == 1
    counts = np.array([16, 16, 4])
    assert_allclose(layer_of("run", "loss").loss_param.class_weighting, counts.sum() / 3 / counts, rtol=1e-6)
    solver = read_solver("run/solver.prototxt").message
    assert (solver.type, solver.lr_policy, solver.max_iter, solver.test_interval) == (
        "AdamW",
        "cosine",
        150,
        5,
    )


def test_a_net_with_its_own_loss_is_left_as_it_is_but_for_what_is_asked():
    Path("own.prototxt").write_text(TINY.replace("dim: 48", "dim: 1"))
    said = run("minicaffe train own.prototxt --data photos --epochs 1 --out run")
    assert "Replaced" not in said and "Set the batch size to 64" in said
    assert not layer_of("run", "loss").HasField("loss_param") and not Path("run/minicaffe.best.json").exists()
    run("minicaffe train own.prototxt --data photos --epochs 1 --label-smoothing 0.2 --out run")
    assert layer_of("run", "loss").loss_param.label_smoothing == pytest.approx(0.2)


def test_every_control_resumes_exactly():
    flags = "--augment flip,crop,rotate,color,erase=0.9 --balance sampling --batch-size 8 --iterations 12"
    run(f"{TUNE} {flags} --set 'snapshot: 5' --out whole")
    run("minicaffe train whole/solver.prototxt --snapshot whole/small_iter_5.solverstate --out again")
    assert weights("whole/small_iter_12.caffemodel") == weights(next(Path().glob("again/*_12.caffemodel")))


@pytest.mark.parametrize("start", ["", "--weights small.caffemodel"])
@pytest.mark.parametrize("ending", ["Softmax", "SoftmaxWithLoss"])
def test_a_run_with_a_new_classifier_resumes_from_its_net_file(start, ending):
    label = 'bottom: "label"' * (ending != "Softmax")
    Path("small.prototxt").write_text(
        DEPLOY.replace('"Softmax" bottom: "fc"', f'"{ending}" bottom: "fc" {label}')
    )
    run(f"minicaffe train small.prototxt {start} --data photos --iterations 4 --set 'snapshot: 2' --out run")
    whole = weights("run/small_iter_4.caffemodel")
    assert "Resuming" in run("minicaffe train small.prototxt --snapshot run/small_iter_2.solverstate")
    assert weights("run/small_iter_4.caffemodel") == whole


def test_patience_stops_a_run_and_the_best_weights_are_used():
    rising = """--set 'keep_best: "loss" lr_policy: "exp" gamma: 2 warmup_iter: 0 test_interval: 1'"""
    said = run(f"{TUNE} --iterations 40 --lr 0.001 --patience 3 {rising} --out run")
    rows = [
        row for row in csv.DictReader(Path("run/metrics.csv").read_text().splitlines()) if row["test loss"]
    ]
    best = min(rows, key=lambda row: float(row["test loss"]))
    assert "Stopped early" in said and rows.index(best) == len(rows) - 4
    assert [x.name for x in Path("run").glob("*_best.*")] == [
        f"small_iter_{best['iteration']}_best.caffemodel"
    ]
    assert report("run")["outputs"]["loss"] == pytest.approx(float(best["test loss"]), rel=1e-4)


def test_unreadable_images_are_all_found_before_the_first_step():
    Path("photos/red/empty.jpg").touch()
    Path("photos/blue/cut.jpg").write_bytes(Path("photos/blue/0.jpg").read_bytes()[:700])
    message = run(TUNE, status=1)
    assert "2 images cannot be read" in message and "empty.jpg" in message and "cut.jpg" in message
    assert "Iteration" not in message and not Path("runs").exists()


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--freeze conv9", 'has no layer "conv9"'),
        ("--freeze fc", "leaves nothing to train"),
        ("--augment blur", "is not one of flip, crop"),
        ("--augment crop=7", "an amount from 0.01 to 1"),
        ("--epochs 2 --iterations 3", "not both"),
        ("--holdout 0 --patience 2", "need tests"),
        ("""--set 'keep_best: "acuracy"'""", 'did you mean "accuracy"'),
    ],
)
def test_a_mistaken_control_is_refused(flags, cause):
    assert cause in run(f"{TUNE} {flags}", status=1)


def judged(scores, labels, settings=""):
    """The words that test a net whose scores are its data."""
    np.savez("given", data=np.float32(scores), label=np.float32(labels))
    shapes = " ".join(f"shape {{ dim: {[2, *np.shape(x)[1:]]} }}" for x in (scores, labels))
    Path("judge.prototxt").write_text(f"""
        layer {{ name: "in" type: "Input" top: "data" top: "label"
                 input_param {{ {shapes} }} }}
        layer {{ name: "s" type: "Scale" bottom: "data" top: "s" }}
        layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "s" bottom: "label" top: "loss"
                 {settings} }}""")
    minicaffe.Net("judge.prototxt", minicaffe.TEST).save("judge.caffemodel")
    return "judge.prototxt --weights judge.caffemodel --data given.npz"


def test_the_table_of_classes():
    #          right         right         wrong         a tie         wrong
    scores = [[5, 0, 0], [0, 2, 1], [0, 9, 0], [3, 0, 3], [1, 0, 0]]
    words = judged(scores, [0, 1, 0, 2, 2])
    found = report(f"{words} --batch-size 2")
    assert (found["accuracy"], found["count"], found["confusion"]) == (
        0.4,
        5,
        [[1, 1, 0], [0, 1, 0], [2, 0, 0]],
    )
    assert [(x["precision"], x["recall"], x["count"]) for x in found["classes"]] == [
        (1 / 3, 0.5, 2),
        (0.5, 1, 1),
        (None, 0, 2),
    ]
    assert [x["item"] for x in found["mistakes"]] == ["2", "4", "3"]
    table = run(f"minicaffe test {words} --minloglevel 3")
    assert re.search(r"^2 +- +0.0000 +2$", table, re.M) and re.search(r"^accuracy +0.4000$", table, re.M)


def test_top_five_and_mean_iou():
    assert report(judged([np.arange(7)] * 4, [6, 2, 1, 0]))["top5"] == 0.5
    predicted, labels = np.array([[[0, 0], [1, 1]]] * 2), [[[0, 1], [1, 255]]] * 2
    scores = np.eye(2)[predicted].transpose(0, 3, 1, 2)
    found = report(judged(scores, labels, "loss_param { ignore_label: 255 }"))
    assert (found["accuracy"], found["mean_iou"], found["count"]) == (2 / 3, 0.5, 6)


def test_a_net_that_is_no_classifier_prints_its_outputs():
    Path("own.prototxt").write_text(
        TINY.replace(HEAD, "")
        + """
        layer { name: "y" type: "InnerProduct" bottom: "fc1" top: "y" inner_product_param { num_output: 1 } }
        layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "label" top: "loss" }"""
    )
    run("minicaffe train own.prototxt --data photos --iterations 1 --lr 0 --out run")
    assert run("minicaffe test run --data photos --minloglevel 3") == f"loss = {(16 + 4 * 4) / 36 / 2:g}\n"
