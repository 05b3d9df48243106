from pathlib import Path

import h5py
import numpy as np
import pytest
from stores import batch, pixels, raw_records, source, write_database, write_idx, write_image

from minicaffe.data import feed, tables
from minicaffe.errors import CaffeError, MissingData
from minicaffe.proto.caffe_pb2 import TEST, TRAIN

ITEMS, LABELS = pixels(6, 1, 5, 7), np.array([0, 0, 1, 1, 2, 2])
TOPS = ["data", "label"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fed(path, phase=TEST, shapes=(None, None), size=6, tops=TOPS, **options):
    return source(feed.source_layer(path, tops, size, phase, shapes, **options), phase)


def npz(save, items=ITEMS):
    save("set.npz", data=items, label=LABELS)
    return "set.npz"


def hdf5():
    with h5py.File("set.h5", "w") as file:
        file["data"], file["label"] = ITEMS, LABELS
    return "set.h5"


def idx(suffix):
    write_idx(Path(f"train-images-idx3-ubyte{suffix}"), ITEMS[:, 0])
    write_idx(Path(f"train-labels-idx1-ubyte{suffix}"), LABELS)
    return "."


def folders(root="set", names=("ant", "bee", "cat")):
    for number, (item, label) in enumerate(zip(ITEMS, LABELS)):
        if names[label]:
            write_image(Path(root, names[label], f"{number}.PNG"), item)
            Path(root, names[label], f"._{number}.PNG").write_text("a Mac's notes")
    return root


def image_list():
    files = sorted(Path(folders()).glob("*/[0-9]*"))
    Path("list.txt").write_text("".join(f"{file} {label}\n" for file, label in zip(files, LABELS)))
    return "list.txt"


STORES = {
    "npz": lambda: npz(np.savez),
    "compressed_npz": lambda: npz(np.savez_compressed),
    "fortran_npz": lambda: npz(np.savez, np.asfortranarray(ITEMS)),
    "npz_without_channels": lambda: npz(np.savez, ITEMS[:, 0]),
    "npz_with_channels_last": lambda: npz(np.savez, ITEMS.transpose(0, 2, 3, 1)),
    "hdf5": hdf5,
    "idx": lambda: idx(""),
    "gzipped_idx": lambda: idx(".gz"),
    "lmdb": lambda: write_database("db", raw_records(ITEMS, LABELS)),
    "leveldb": lambda: write_database("db", raw_records(ITEMS, LABELS), "leveldb"),
    "folders": folders,
    "list": image_list,
}


@pytest.mark.parametrize("small", [0, 1 << 20], ids=["streamed", "held"])
@pytest.mark.parametrize("make", STORES.values(), ids=list(STORES))
def test_every_store_feeds_the_same_batches(make, small, monkeypatch):
    monkeypatch.setattr(tables, "SMALL", small)
    path = make()
    assert feed.describe(path)[:3] == (6, (1, 5, 7), 3) and not feed.has_test_split(path)
    items, labels = batch(fed(path), 0)
    np.testing.assert_allclose(items, ITEMS / 255, rtol=1e-6)
    assert labels.tolist() == LABELS.tolist() and items.dtype == labels.dtype == np.float32

    layer = fed(path, TRAIN, [(35,), (1, 1, 1)])
    assert layer.shapes() == [(6, 35), (6, 1, 1, 1)]
    orders = set()
    for number in range(4):
        mixed, labels = batch(layer, number)
        order = [items.reshape(6, 35).tolist().index(row) for row in mixed.tolist()]
        assert sorted(order) == list(range(6)) and labels.ravel().tolist() == LABELS[order].tolist()
        orders.add(tuple(order))
    assert len(orders) > 2


def test_a_large_database_that_is_sorted_by_class_is_mixed_in_every_batch():
    items = (np.arange(100_000)[:, None] >> np.array([0, 8, 16])).astype(np.uint8).reshape(-1, 3, 1, 1)
    layer = fed(write_database("db", raw_records(items, np.arange(100_000) // 10_000)), TRAIN, size=1000)
    items, labels = map(np.stack, zip(*(batch(layer, number) for number in range(100))))
    numbers = np.rint(items.reshape(-1, 3) * 255) @ [1, 1 << 8, 1 << 16]
    assert (np.sort(numbers) == np.arange(100_000)).all() and (numbers // 10_000 == labels.ravel()).all()
    assert min(np.bincount(each.astype(int), minlength=10).min() for each in labels) > 40


def test_the_sample_is_the_start_of_fashion_mnist():
    assert feed.has_test_split(None)
    assert feed.describe(None)[:3] == (4000, (1, 28, 28), 10) and feed.describe(None, TEST).items == 1000
    items, labels = batch(fed(None), 0)
    assert labels.tolist() == [9, 2, 1, 1, 6, 1] and (items.min(), items.max()) == (0, 1)


def test_the_sample_is_fitted_and_cut_to_the_net():
    items, labels = batch(fed(None, TRAIN, [(3, 40, 50), ()], 100, classes=2), 0)
    assert items.shape == (100, 3, 40, 50) and set(labels) == {0, 1}
    assert feed.describe(None, classes=2)[2:] == (2, ["T-shirt/top", "Trouser"])
    assert feed.describe(None, classes=1000)[::2] == (4000, 10)


def test_a_users_data_is_never_cut():
    assert batch(fed(hdf5(), classes=2), 0)[1].max() == 2


def test_float_arrays_are_fed_unchanged_by_name():
    x, y = np.float32(ITEMS.reshape(6, 35)), np.arange(6) / 2
    np.savez("set.npz", other=LABELS, target=y, x=x)
    found = batch(fed("set.npz", shapes=[None] * 3, tops=["x", "target", "other"]), 0)
    assert [each.tolist() for each in found] == [x.tolist(), y.tolist(), LABELS.tolist()]
    assert feed.describe("set.npz", tops=["x", "target"]).classes == 0


def test_a_dangling_bottom_takes_the_array_called_data():
    assert fed(hdf5(), tops=["pool5", "label"]).shapes() == [(6, 1, 5, 7), (6,)]


def test_a_held_out_share_is_never_trained_on():
    np.savez("set.npz", data=np.arange(100.0), label=np.arange(100) % 10)
    counts = [feed.describe("set.npz", phase, holdout=0.2).items for phase in (TRAIN, TEST)]
    train, test = (batch(fed("set.npz", p, size=n, holdout=0.2), 0) for p, n in zip((TRAIN, TEST), counts))
    assert abs(counts[1] - 20) <= 1 and sorted([*train[0], *test[0]]) == list(range(100))
    assert len(set(test[1])) == 10


def test_class_folders_keep_their_numbers_when_the_test_set_lacks_one():
    folders("set/train"), folders("set/val", ("", "bee", "cat"))
    assert feed.has_test_split("set") and feed.describe("set").names == ["ant", "bee", "cat"]
    assert batch(fed("set", size=4), 0)[1].tolist() == [1, 1, 2, 2]
    assert batch(fed("set/val", size=4, names=["ant", "bee", "cat"]), 0)[1].tolist() == [1, 1, 2, 2]
    with pytest.raises(CaffeError, match='class "cat" of "set.val" is not in the training data'):
        fed("set/val", names=["ant", "bee"])


def test_numbered_folders_are_in_numeric_order():
    assert feed.describe(folders(names=("10", "9", "1"))).names == ["1", "9", "10"]


@pytest.mark.parametrize(
    "arrays, shape, message",
    [
        ({"x": ITEMS, "y": LABELS}, None, 'no array "data"\n.*it has "x", "y"'),
        ({"data": ITEMS, "label": LABELS[:5]}, None, 'has 5 rows, but "data" has 6'),
        ({"data": ITEMS, "label": LABELS.astype(str)}, None, "no rows of numbers"),
        ({"data": ITEMS, "label": LABELS.astype(object)}, None, "no rows of numbers"),
        ({"data": ITEMS, "label": LABELS}, (1, 7, 5), "items of 1x5x7, but the net takes 1x7x5"),
    ],
)
def test_unusable_arrays_are_explained(arrays, shape, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(CaffeError, match=message):
        batch(fed("set.npz", shapes=[shape, None]), 0)


@pytest.mark.parametrize("name", ["npz", "hdf5", "idx", "gzipped_idx"])
def test_a_file_that_is_cut_short_is_named(name):
    path = STORES[name]()
    file = max(Path().iterdir(), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(CaffeError, match=f"{file.name}(?s:.*)cut short"):
        batch(fed(path), 0)


def test_what_is_not_data_is_explained():
    with pytest.raises(MissingData):
        fed("absent.npz")
    with pytest.raises(CaffeError, match="no subfolders with images"):
        fed(".")
    np.save("one.npy", ITEMS)
    with pytest.raises(CaffeError, match="not a kind of data"):
        fed("one.npy")
