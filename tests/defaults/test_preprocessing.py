"""`train`, `test` and `predict` give a net the same numbers for the same images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from runs import run
from stores import pixels, raw_records, write_database, write_image

import minicaffe
from minicaffe import TEST, TRAIN
from minicaffe.formats.blobs import write_blob
from minicaffe.formats.prototxt import read_net
from minicaffe.training import measuring

ITEMS, LABELS = pixels(4, 3, 6, 6), [0, 0, 1, 1]
MEAN = np.float32(pixels(1, 3, 6, 6, seed=1))[0]
NET = """name: "net"
layer {{ name: "in" type: "Input" top: "data" input_param {{ shape {{ dim: [4, 3, {0}, {0}] }} }} {1} }}
layer {{ name: "pool" type: "Pooling" bottom: "data" top: "pool" pooling_param {{ global_pooling: true }} }}
layer {{ name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param {{ num_output: 2 weight_filler {{ type: "xavier" }} }} }}"""
TRAIN_ONCE = "minicaffe train net.prototxt --data photos --test-data photos --iterations 1 --lr 0"


@pytest.fixture(autouse=True)
def project(in_scratch_folder):
    for number, (item, label) in enumerate(zip(ITEMS, LABELS)):
        write_image(Path("photos", "ab"[label], f"{number}.png"), item)
    write_blob("mean.binaryproto", MEAN)
    np.save("mean.npy", MEAN)
    write_net()
    minicaffe.Net("net.prototxt", TEST).save("foreign.caffemodel")


def write_net(side=6, more=""):
    Path("net.prototxt").write_text(NET.format(side, more))


def predicted(model, flags=""):
    log = run(f"minicaffe predict {model} photos --blobs data -o out.npz {flags}")
    assert "Images are" in log
    return np.load("out.npz")["data"]


@pytest.fixture
def scored(monkeypatch):
    """What `minicaffe test` with these words feeds the net."""
    nets, score = [], measuring.score
    monkeypatch.setattr(measuring, "score", lambda net, *rest: nets.append(net) or score(net, *rest))

    def fed(words):
        assert "Images are" in run(f"minicaffe test {words} --batch-size 4")
        return nets.pop().blobs["data"].data

    return fed


def trained(flags=""):
    assert "Images are" in run(f"{TRAIN_ONCE} --batch-size 4 --out new {flags}")
    return minicaffe.Net("new/net.prototxt", TEST).forward(["data"])["data"]


FLAGS = {
    "": ITEMS,
    "--scale 1/255": ITEMS / 255,
    "--rgb --mean 1,2,3 --scale 0.5": (ITEMS[:, ::-1] - np.float32([1, 2, 3])[:, None, None]) / 2,
    "--size 6 --crop 4 --mean mean.binaryproto": (ITEMS - MEAN)[..., 1:5, 1:5],
    "--mean mean.npy": ITEMS - MEAN,
}


@pytest.mark.parametrize("flags, expected", FLAGS.items(), ids=list(FLAGS))
def test_foreign_weights_get_caffes_convention_and_the_flags(scored, flags, expected):
    for found in (
        predicted("net.prototxt foreign.caffemodel", flags),
        scored(f"net.prototxt --weights foreign.caffemodel --data photos {flags}"),
        trained(f"--weights foreign.caffemodel {flags}"),
        predicted("new"),
        scored("new --data photos"),
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_convention_is_stated_as_an_assumption():
    for command in (
        "predict net.prototxt foreign.caffemodel photos",
        "test net.prototxt",
        "train net.prototxt",
    ):
        flags = "" if "predict" in command else "--data photos --weights foreign.caffemodel --iterations 1"
        assert "Caffe's convention applies" in run(f"minicaffe {command} {flags}")


@pytest.mark.parametrize("flags", ["", "--rgb --mean 1,2,3 --scale 0.5"])
@pytest.mark.parametrize("moved", [False, True])
def test_a_runs_weights_keep_its_preprocessing_even_outside_its_folder(scored, flags, moved):
    expected = FLAGS[flags or "--scale 1/255"]
    run(f"{TRAIN_ONCE} --out old {flags}")
    weights = "old/net_iter_1.caffemodel"
    if moved:
        weights = shutil.copy(weights, "alone.caffemodel")
        shutil.rmtree("old")
    for found in (
        predicted(f"net.prototxt {weights}"),
        scored(f"net.prototxt --weights {weights} --data photos"),
        trained(f"--weights {weights}"),
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_flags_override_a_runs_own_test_data(scored):
    run(f"{TRAIN_ONCE} --out old")
    np.testing.assert_array_equal(scored("old --scale 1 --rgb"), ITEMS[:, ::-1])


def test_fine_tuning_at_another_size_keeps_the_mean_and_scale():
    write_net(side=3)
    run(f"{TRAIN_ONCE} --out old --mean 100")
    write_net(side=6)
    np.testing.assert_allclose(
        trained("--weights old/net_iter_1.caffemodel"), (ITEMS - 100.0) / 255, atol=1e-6
    )


def test_a_resumed_run_keeps_what_it_began_with():
    """Its weights may have been prepared for by another rule, or be gone."""
    run(f"{TRAIN_ONCE} --out old")
    trained("--weights old/net_iter_1.caffemodel")
    shutil.rmtree("old")
    run("minicaffe train net.prototxt --resume --out new --iterations 2")
    np.testing.assert_allclose(predicted("new"), ITEMS / 255, rtol=1e-6)


def test_a_database_is_swapped_for_rgb_and_arrays_are_not(scored):
    write_database("db", raw_records(ITEMS, LABELS))
    np.savez("arrays.npz", data=ITEMS, label=LABELS)
    for data, expected in ("db", ITEMS[:, ::-1]), ("arrays.npz", ITEMS):
        found = scored(f"net.prototxt --weights foreign.caffemodel --rgb --data {data}")
        np.testing.assert_array_equal(found, expected)


def test_what_predict_refuses_test_refuses():
    np.savez("bytes.npz", data=ITEMS, label=LABELS)
    np.savez("floats.npz", data=np.float32(ITEMS), label=LABELS)
    run("minicaffe train net.prototxt --data bytes.npz --iterations 1 --out old")
    assert "--rgb or --bgr" in run("minicaffe test old --data photos", status=1)
    assert "training's inputs were from 0 to 1" in run("minicaffe test old --data floats.npz", status=1)


def test_an_input_layers_transform_applies_everywhere_but_mirrors_only_in_training(scored):
    write_net(more="transform_param { scale: 0.5 mirror: true crop_size: 4 }")
    expected = ITEMS[..., 1:5, 1:5] / 2
    np.testing.assert_array_equal(predicted("net.prototxt foreign.caffemodel"), expected)
    np.testing.assert_array_equal(scored("net.prototxt --weights foreign.caffemodel --data photos"), expected)
    np.testing.assert_array_equal(trained(), expected)
    layers = read_net("new/net.prototxt").message.layer
    assert [layer.include[0].phase for layer in layers if layer.transform_param.mirror] == [TRAIN]


def test_flags_are_refused_for_a_net_that_prepares_its_own_data():
    run(f"{TRAIN_ONCE} --out old")
    assert "transform_param" in run("minicaffe train old/net.prototxt --scale 2", status=1)
