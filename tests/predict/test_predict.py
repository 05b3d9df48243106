"""Prediction with a net and weights. The nets are simple enough to work out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest
from stores import pixels, write_image

import minicaffe
from minicaffe.cli import main
from minicaffe.data import images
from minicaffe.errors import CaffeError
from minicaffe.formats.blobs import write_blob

ITEMS = pixels(3, 3, 4, 6)
INPUT = 'layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [10, 3, 4, 6] } } }'
ECHO = 'layer { name: "echo" type: "Scale" bottom: "data" top: "echo" }'
CLASSIFIER = """layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
  inner_product_param { num_output: 4 weight_filler { type: "gaussian" std: 0.001 } } }
layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }"""
DROPOUT = """layer { name: "echo" type: "Scale" bottom: "data" top: "x" }
layer { name: "drop" type: "Dropout" bottom: "x" top: "x" dropout_param { dropout_ratio: 0.2 } }
layer { name: "bn" type: "BatchNorm" bottom: "x" top: "x" batch_norm_param { eps: 0 } }"""
DETECTOR = """layer { name: "pool" type: "Pooling" bottom: "data" top: "pool"
  pooling_param { pool: AVE global_pooling: true } }
layer { name: "loc" type: "InnerProduct" bottom: "pool" top: "loc" inner_product_param { num_output: 4 } }
layer { name: "conf" type: "InnerProduct" bottom: "pool" top: "conf" inner_product_param { num_output: 2 } }
layer { name: "prior" type: "PriorBox" bottom: "pool" bottom: "data" top: "prior"
  prior_box_param { min_size: 2 variance: [0.1, 0.1, 0.2, 0.2] } }
layer { name: "out" type: "DetectionOutput" bottom: ["loc", "conf", "prior"] top: "out"
  detection_output_param { num_classes: 2 code_type: CENTER_SIZE confidence_threshold: 0.01 } }"""


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, item in zip(["a.png", "b é.png", "deep/c.bmp"], ITEMS):
        write_image(Path("photos", name), item)


def model(body, **weights):
    Path("net.prototxt").write_text(INPUT + body)
    net = minicaffe.Net("net.prototxt", minicaffe.TEST, seed=1)
    for name, values in weights.items():
        for blob, value in zip(net.params[name], values):
            blob.data[...] = value
    net.save("net.caffemodel")
    return net


def predict(inputs="photos", **options):
    return minicaffe.predict("net.prototxt", inputs, "net.caffemodel", **options)


def command(capsys, *words, status=0):
    capsys.readouterr()
    assert main(["predict", "net.prototxt", "net.caffemodel", *words]) == status
    return capsys.readouterr()


def probabilities(net):
    scores = np.exp(ITEMS.reshape(3, -1) @ net.params["fc"][0].data.T)
    return scores / scores.sum(1, keepdims=True)


@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_images_go_in_as_a_data_layer_gives_them(batch_size):
    model(ECHO)
    found = predict(batch_size=batch_size)
    assert [Path(name).name for name in found.names] == ["a.png", "b é.png", "c.bmp"]
    np.testing.assert_array_equal(found.outputs["echo"], ITEMS)


def test_flags_apply_in_order(capsys):
    model(ECHO)
    flags = "--rgb --size 8,12 --crop 5 --mean 1,2,3 --scale 1/4 -o out.npz --blobs data"
    assert (
        "RGB, resized to 8x12, cropped to 5, less 1 2 3, times 0.25"
        in command(capsys, "photos", *flags.split()).err
    )
    expected = (images.resize(ITEMS[:, ::-1], 8, 12)[..., 1:6, 3:8] - np.reshape([1, 2, 3], (3, 1, 1))) / 4
    with np.load("out.npz") as saved:
        assert sorted(saved) == ["data", "echo", "inputs"] and saved["inputs"][0].endswith("a.png")
        np.testing.assert_array_equal(saved["echo"], expected)


@pytest.mark.parametrize("name, save", [("mean.binaryproto", write_blob), ("mean.npy", np.save)])
def test_a_mean_image_may_be_larger_than_the_input(name, save):
    model(ECHO)
    mean = np.float32(pixels(1, 3, 6, 8, seed=1))
    save(name, mean)
    np.testing.assert_array_equal(predict(mean=name).outputs["echo"], ITEMS - mean[..., 1:5, 1:7])


def test_size_zero_keeps_each_images_own():
    model(ECHO)
    write_image(Path("photos/b é.png"), ITEMS[1, :, :3])
    assert [row.shape for row in predict(size=0).outputs["echo"]] == [(3, 4, 6), (3, 3, 6), (3, 4, 6)]
    assert predict().outputs["echo"].shape == (3, 3, 4, 6)


@pytest.mark.parametrize(
    "array, count",
    [
        (ITEMS, 3),
        (ITEMS[0], 1),
        (np.float64(ITEMS), 3),
        (ITEMS.transpose(0, 2, 3, 1), 3),
        (ITEMS[0].transpose(1, 2, 0), 1),
    ],
    ids=["batch", "one", "floats", "batch_channels_last", "one_channels_last"],
)
def test_arrays_of_one_item_or_many(array, count):
    model(ECHO)
    np.save("x.npy", array)
    for given in (array, "x.npy"):
        np.testing.assert_array_equal(predict(given).outputs["echo"], ITEMS[:count])


def test_a_batch_size_written_into_the_net_is_respected():
    reshape = 'layer { type: "Reshape" bottom: "echo" top: "flat" reshape_param { shape { dim: [1, -1] } } }'
    model(ECHO + reshape)
    np.testing.assert_array_equal(predict().outputs["flat"], ITEMS.reshape(3, -1))


def test_top_classes_as_a_table_and_as_json(capsys):
    expected = probabilities(model(CLASSIFIER))
    Path("labels.txt").write_bytes("\ufeff# 类别\r\nant\r\n\r\nbée\r\n猫\r\nred\x1b[0m".encode())
    names = ["ant", "bée", "猫", "red\x1b[0m"]
    records = json.loads(command(capsys, "photos", "--labels=labels.txt", "--top=2", "--json").out)
    for record, row in zip(records, expected, strict=True):
        assert record["top"] == [
            {"class": c, "label": names[c], "score": pytest.approx(row[c], 1e-4)}
            for c in np.argsort(-row)[:2]
        ]
    table = command(capsys, "photos/a.png", "--labels=labels.txt").out
    assert table.split()[:3] == [
        str(Path("photos/a.png")),
        f"{expected[0].max():.4f}",
        str(expected[0].argmax()),
    ]
    assert len(table.splitlines()) == 5 and "\x1b" not in table


def test_a_map_of_scores_is_not_taken_for_classes():
    model("""layer { name: "c" type: "Convolution" bottom: "data" top: "c"
      convolution_param { num_output: 2 kernel_size: [4, 6] bias_filler { value: 1 } } }""")
    assert [len(guesses) for guesses in predict().top()] == [2] * 3
    assert predict(size=8).top() == [[]] * 3 and predict(size=8).outputs["c"].shape == (3, 2, 5, 3)


def test_a_bad_image_is_left_out_and_the_status_says_so(capsys):
    model(CLASSIFIER)
    Path("photos/b é.png").write_text("")
    shown = command(capsys, "photos", "--json", status=1)
    assert len(json.loads(shown.out)) == 2 and "b é.png" in shown.err
    with pytest.raises(CaffeError, match="it is empty"):
        predict()


@pytest.mark.parametrize(
    "words, message",
    [
        ("absent.png", "cannot find the input"),
        ("photos --size 9", "--size and --crop"),
        ("photos --mean 1,2", "2 mean values"),
        ("photos --blobs fcc", 'did you mean "fc"'),
        ("photos --mc-dropout 5", "no Dropout layer"),
        ("photos --draw boxes", "needs a detector"),
        ("photos --labels net.prototxt", "has 3 names, but the net has 4 classes"),
        ("wrong.npy", "is 5x7, but the net takes items of 3x4x6"),
        ("objects.npy", "cannot read"),
    ],
)
def test_mistakes_are_explained(capsys, words, message):
    model(CLASSIFIER)
    np.save("wrong.npy", np.zeros((5, 7)))
    np.save("objects.npy", np.array([{}]))
    assert message in command(capsys, *words.split(), status=1).err


def test_mc_dropout_gives_the_ensembles_mean_and_spread_with_batchnorm_frozen():
    model(DROPOUT, bn=[0, 4, 1])
    x = np.full((2, 3, 4, 6), 10, np.float32)
    minicaffe.set_random_seed(3)
    found = predict(x, mc_dropout=400)
    # Each pass gives 10 / 0.8 / 2 with probability 0.8, else 0: mean 5, deviation 2.5.
    assert found.outputs["x"].mean() == pytest.approx(5, 0.01) and found.outputs["x"].std() < 0.2
    assert found.spreads["x"].mean() == pytest.approx(2.5, 0.02)
    kept = found.outputs["x"] / 6.25
    np.testing.assert_allclose(found.spreads["x"], 6.25 * np.sqrt(kept * (1 - kept)), rtol=1e-4)
    minicaffe.set_random_seed(3)
    np.testing.assert_array_equal(predict(x, mc_dropout=400).outputs["x"], found.outputs["x"])
    np.testing.assert_allclose(predict(x).outputs["x"], 5)


def test_mc_dropout_runs_the_layers_before_the_first_dropout_once():
    model(DROPOUT, bn=[0, 4, 1])
    predictor, ran = minicaffe.prediction.Predictor("net.prototxt", "net.caffemodel", mc_dropout=3), []
    predictor.net.before_forward(ran.append)
    predictor("photos")
    assert ran == [0, 1, 2, 3, 2, 3, 2, 3]


def test_a_detectors_boxes_are_listed_and_drawn(capsys):
    model(DETECTOR, conf=[[[0, 0, 0], [0.005, 0, 0]]])  # the one prior scores by how blue the image is
    for name, blue in (("one/x.png", 180), ("two/x.png", 0), ("three/x.png", 20)):
        write_image(Path(name), np.full((3, 120, 120), [[[blue]], [[0]], [[0]]], np.uint8))
    records = json.loads(command(capsys, "two", "one", "three", "--json", "--draw", "out", "-o", "o.npz").out)
    box = {"class": 1, "score": pytest.approx(0.9), "box": pytest.approx([1 / 3, 1 / 4, 2 / 3, 3 / 4])}
    assert [record["boxes"] for record in records] == [[], [box], []]
    assert [np.load("o.npz")[f"out/{index}"].shape for index in range(3)] == [(0, 6), (1, 6), (1, 6)]
    assert not images.load(Path("out/x.boxes.png")).any()
    changed = images.load(Path("out/x.boxes.2.png"))[0] != 180
    assert changed[60].nonzero()[0].tolist() == [40, 79] and changed[:, 60].nonzero()[0].max() == 89
