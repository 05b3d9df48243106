"""Labels must be class numbers, and must belong to their items."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import sketch
from stores import pixels, raw_records, write_database, write_image

from minicaffe import CaffeError


@pytest.mark.parametrize("kind", ["SoftmaxWithLoss", "Accuracy", "HingeLoss", "MultinomialLogisticLoss"])
@pytest.mark.parametrize("label", [1 / 256, 1.5, -0.5])
def test_a_class_label_must_be_a_whole_number(kind, label):
    net = sketch.net(f"in Input > x,label {sketch.shaped((2, 3), (2,))}\n it {kind} x,label > y")
    for _ in range(3):
        net.forward(x=np.ones((2, 3)), label=[0, 2])
    with pytest.raises(CaffeError, match=f'layer "it": label {label:g} is not a whole number'):
        net.forward(x=np.ones((2, 3)), label=[0, label])


def source(name, items, batch=4, more="", labelled=False):
    """A layer whose item i is the number i."""
    tops = [name, f"{name}_label"][: 1 + labelled]
    with h5py.File(f"{name}.h5", "w") as file:
        file.update(dict.fromkeys(tops, np.arange(items, dtype="f")[:, None]))
    Path(f"{name}.txt").write_text(f"{name}.h5")
    settings = f'hdf5_data_param {{ source: "{name}.txt" batch_size: {batch} {more} }}'
    return f"{name} HDF5Data > {','.join(tops)} {settings}\n"


LOSS = "loss EuclideanLoss a,b > loss"


@pytest.mark.parametrize(
    "rest",
    [
        LOSS,
        "relu ReLU a > c\n loss EuclideanLoss c,b > loss",
        "join Concat a,b > both\n sum Reduction both > loss loss_weight: 1",
    ],
    ids=["compared", "through_a_layer", "joined_by_channel"],
)
@pytest.mark.parametrize("items", [11, 26])
def test_sources_of_different_lengths_are_refused(rest, items):
    with pytest.raises(CaffeError, match=f'layer "b": it has {items} items, and layer "a" has 13'):
        sketch.net(source("a", 13) + source("b", items) + rest)


def test_databases_and_lists_are_counted_too():
    write_database("db", raw_records(pixels(5, 1, 2, 2)))
    Path("list").write_text(f"{write_image(Path('a.png'), pixels(3, 2, 2))} 0\n" * 7)
    layers = """a Data > a data_param { source: "db" batch_size: 2 }
        b ImageData > b image_data_param { source: "list" batch_size: 2 is_color: false }"""
    with pytest.raises(CaffeError, match='it has 7 items, and layer "a" has 5'):
        sketch.net(f"{layers}\n{LOSS}")


def test_a_shuffled_source_cannot_be_paired():
    with pytest.raises(CaffeError, match='layer "a": its order is random, so its items are not paired'):
        sketch.net(source("a", 13, more="shuffle: true") + source("b", 13) + LOSS)


def test_sources_that_keep_in_step_are_taken():
    net = sketch.net(source("a", 13) + source("b", 13) + LOSS)
    assert [net.forward()["loss"] for _ in range(5)] == [0] * 5
    clips = "clips Reshape a > c reshape_param { shape { dim: [4, 2] } }"
    clips += "\n sum Reduction c > d reduction_param { axis: 1 }"
    sketch.net(source("a", 26, batch=8) + source("b", 13) + f"{clips}\n loss EuclideanLoss d,b > loss")
    sketch.net(source("a", 13) + source("b", 1) + LOSS)  # a constant


def test_two_data_sets_may_be_stacked_or_have_a_loss_each():
    both = source("a", 13, labelled=True, more="shuffle: true") + source("b", 11, labelled=True)
    stacked = """x Concat a,b > x concat_param { axis: 0 }
        y Concat a_label,b_label > y concat_param { axis: 0 }
        loss EuclideanLoss x,y > loss"""
    apart = "one EuclideanLoss a,a_label > one\n two EuclideanLoss b,b_label > two"
    for rest in stacked, apart:
        assert not any(sketch.net(both + rest).forward().values())
