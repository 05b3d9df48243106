"""After `minicaffe train`, prediction must give the net just what training gave it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stores import batch, pixels, raw_records, source, write_database, write_image

import minicaffe
from minicaffe.cli import main
from minicaffe.data import feed, images
from minicaffe.errors import CaffeError
from minicaffe.formats.blobs import write_blob
from minicaffe.formats.prototxt import read_net
from minicaffe.proto.caffe_pb2 import TEST

ITEMS, LABELS = pixels(4, 3, 10, 12), [0, 0, 1, 1]
HEAD = """layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
  inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: ["fc", "label"] top: "loss" }"""
TRANSFORM = 'transform_param { crop_size: 5 scale: 0.01 mean_file: "store/mean" }'
SOURCES = {
    "lmdb": f'type: "Data" data_param {{ source: "store/db" batch_size: 4 backend: LMDB }} {TRANSFORM}',
    "list": f"""type: "ImageData" {TRANSFORM}
        image_data_param {{ source: "store/list" batch_size: 4 new_height: 6 new_width: 8 }}""",
    "grey_list": """type: "ImageData" transform_param { mean_value: 100 scale: 0.01 }
        image_data_param { source: "store/list" batch_size: 4 is_color: false }""",
}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [
        write_image(Path("photos", "ab"[y], f"{i}.png"), x) for i, (x, y) in enumerate(zip(ITEMS, LABELS))
    ]
    Path("store").mkdir()
    Path("store/list").write_text("".join(f"{name} {label}\n" for name, label in zip(names, LABELS)))
    write_database("store/db", raw_records(images.resize(ITEMS, 6, 8), LABELS))
    write_blob("store/mean", np.float32(pixels(1, 3, 6, 8, seed=1)), legacy=True)


def write_net(first):
    Path("net.prototxt").write_text(f'layer {{ name: "data" top: ["data", "label"] {first} }}\n{HEAD}')


def train(first, *flags):
    write_net(first)
    assert main(["train", "net.prototxt", "--iterations=2", "--out=run", *flags]) == 0


def declared(*item):
    return f'type: "Input" input_param {{ shape {{ dim: {[4, *item]} }} shape {{ dim: 4 }} }}'


def given(inputs="photos", model="run", **options):
    return minicaffe.predict(model, inputs, blobs=["data"], **options).outputs["data"]


@pytest.mark.parametrize("first", SOURCES.values(), ids=list(SOURCES))
def test_a_data_layers_preprocessing_outlives_its_data_and_a_move(first):
    train(first)
    expected = batch(source(read_net("net.prototxt").message.layer[0]), 0)[0]
    shutil.copy(next(Path("run").glob("*.caffemodel")), "alone")
    np.testing.assert_array_equal(given(model="net.prototxt", weights="alone"), expected)
    shutil.rmtree("store")
    Path("run").rename("moved")
    np.testing.assert_array_equal(given(model="moved"), expected)
    np.testing.assert_array_equal(given(model="moved/deploy.prototxt", weights="alone"), expected)


@pytest.mark.parametrize("data", ["photos", "store/list", "store/db"])
@pytest.mark.parametrize("item", [(3, 7, 7), (1, 4, 4), (144,), (50,)])
def test_fed_data_is_fitted_in_the_same_way(data, item):
    train(declared(*item), "--data", data)
    layer = source(feed.source_layer(data, ["data", "label"], 4, TEST, [item, ()]))
    np.testing.assert_array_equal(given(), batch(layer, 0)[0])


def test_the_command_needs_no_flags_and_knows_the_class_names(capsys):
    train(declared(3, 4, 4), "--data=photos")
    capsys.readouterr()
    assert main(["predict", "run", "photos/a/0.png", "--json"]) == 0
    top = json.loads(capsys.readouterr().out)[0]["top"]
    assert sorted((each["class"], each["label"]) for each in top) == [(0, "a"), (1, "b")]
    assert sum(each["score"] for each in top) == pytest.approx(1)
    assert main(["predict", "run", "photos", "--scale=1/255", "--bgr"]) == 0
    assert "depart" not in capsys.readouterr().err
    assert main(["predict", "run", "photos", "--scale=1"]) == 0
    assert "depart from training" in capsys.readouterr().err


def test_a_net_that_saw_only_the_sample_gets_small_grey_images():
    train(declared(3, 32, 32))
    expected = batch(source(feed.source_layer(None, ["data"], 1, TEST, [(3, 32, 32)])), 0)[0]
    shoe = np.uint8(np.rint(batch(source(feed.source_layer(None, ["data"], 1, TEST, [None])), 0)[0][0] * 255))
    large = write_image(Path("shoe.png"), shoe.repeat(3, 0).repeat(2, 1).repeat(2, 2))
    for same in (large, shoe, shoe[0], expected):
        np.testing.assert_array_equal(given(same), expected)
    with pytest.raises(CaffeError, match="training's inputs were from 0 to 1"):
        given(expected * 255)


def test_what_arrays_do_not_tell_about_images_must_be_given():
    np.savez("bytes.npz", data=ITEMS[:, ::-1], label=LABELS)
    train(declared(3, 10, 12), "--data=bytes.npz")
    with pytest.raises(CaffeError, match="--rgb or --bgr"):
        given()
    np.testing.assert_allclose(given(order="RGB"), ITEMS[:, ::-1] / 255, rtol=1e-6)

    np.savez("floats.npz", data=ITEMS / 128, label=LABELS)
    train(declared(3, 10, 12), "--data=floats.npz")
    np.testing.assert_array_equal(given(ITEMS / 128), ITEMS / 128)
    with pytest.raises(CaffeError, match="trained on arrays"):
        given()
    np.testing.assert_array_equal(given(scale=1 / 128), ITEMS / 128)


def test_a_cifar_database_is_known_to_be_rgb():
    rows = pixels(1, 3073)
    rows[:, 0] = 1
    for name in [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"]:
        rows.tofile(f"{name}.bin")
    assert main(["convert-cifar", ".", "."]) == 0
    train(declared(3, 32, 32), "--data=cifar10_train_lmdb")
    stored = rows[:, 1:].reshape(1, 3, 32, 32)
    np.testing.assert_allclose(given(write_image(Path("x.png"), stored[0, ::-1])), stored / 255, rtol=1e-6)
