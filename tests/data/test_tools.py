import os
from pathlib import Path

import numpy as np
import pytest
from stores import pixels, raw_records, read_database, write_database, write_idx, write_image

from minicaffe.cli import main
from minicaffe.data import images
from minicaffe.data.writer import new_database
from minicaffe.proto.caffe_pb2 import BlobProto, Datum

ITEMS = pixels(12, 3, 6, 8)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, item in enumerate(ITEMS):
        write_image(Path(f"photos/{number}.png"), item)
    Path("list.txt").write_text("".join(f"{number}.png {number}\n" for number in range(12)))


def convert(flags=""):
    return main(f"convert_imageset {flags} photos/ list.txt db".split())


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_imageset_has_caffes_keys_and_records(backend):
    pytest.importorskip("lmdb" if backend == "lmdb" else "plyvel")
    assert convert(f"-backend {backend}") == 0
    found = read_database("db", backend)
    assert list(found) == [f"{number:08d}_{number}.png" for number in range(12)]
    assert [datum.SerializeToString() for datum in found.values()] == [
        x + b"\x38\0" for x in raw_records(ITEMS)
    ]


def test_imageset_shuffles_resizes_and_greys():
    assert convert("-shuffle=true -gray -resize_height 3 --resize-width=4") == 0
    found = read_database("db")
    labels = [datum.label for datum in found.values()]
    assert labels != sorted(labels) == list(range(12))
    for key, datum in found.items():
        assert key.endswith(f"_{datum.label}.png") and (datum.channels, datum.height, datum.width) == (
            1,
            3,
            4,
        )
        grey = np.tensordot([0.114, 0.587, 0.299], ITEMS[datum.label], 1).reshape(3, 2, 4, 2).mean((1, 3))
        np.testing.assert_allclose(list(datum.data), grey.ravel(), atol=1.5)


@pytest.mark.parametrize(
    "flags, start, shape",
    [
        ("-encoded", None, (3, 6, 8)),
        ("-encode_type jpg", b"\xff\xd8", (3, 6, 8)),
        ("-encoded -gray", b"\x89PNG", (1, 6, 8)),
        ("-encoded -resize_height 2 -resize_width 3", b"\x89PNG", (3, 2, 3)),
    ],
)
def test_encoded_records_keep_the_file_unless_it_must_change(flags, start, shape):
    assert convert(flags) == 0
    datum = read_database("db")["00000001_1.png"]
    assert datum == Datum(data=datum.data, label=1, encoded=True)
    assert datum.data.startswith(start or Path("photos/1.png").read_bytes())
    assert images.decode(datum.data, None).shape == shape


def test_bad_images_are_listed_and_the_status_says_so(capsys):
    os.remove("photos/3.png")
    Path("photos/5.png").write_text("<html>")
    assert convert() == 1
    log = capsys.readouterr().err
    assert "list.txt:4:1: cannot find" in log and "list.txt:6:1" in log and "2 of the 12 images" in log
    assert [datum.label for datum in read_database("db").values()] == [0, 1, 2, 4, 6, 7, 8, 9, 10, 11]


def test_a_failed_conversion_leaves_nothing(capsys):
    write_image(Path("photos/7.png"), ITEMS[7, :, :5])
    assert (
        convert("-check_size") == 1 and "list.txt:8:1: error: this image is 3x5x8" in capsys.readouterr().err
    )
    assert main(["convert-imageset", "elsewhere/", "list.txt", "db"]) == 1
    assert convert("-resize_width 4") == 1
    assert sorted(os.listdir()) == ["list.txt", "photos"]


def test_a_database_is_never_overwritten(capsys):
    write_database("db", raw_records(ITEMS[:1]))
    assert convert() == 1 and "already exists" in capsys.readouterr().err
    assert len(read_database("db")) == 1


def test_an_lmdb_grows_and_takes_keys_in_any_order():
    with new_database(Path("db"), "lmdb") as put:
        for number in [*range(5, 12), *range(5)]:
            put(f"{number:02d}", Datum(data=bytes(1 << 20), label=number))
    assert [datum.label for datum in read_database("db").values()] == list(range(12))


def test_mnist(capsys):
    write_idx(Path("images.gz"), ITEMS[:, 0]), write_idx(Path("labels"), np.arange(12))
    assert main(["convert_mnist_data", "images.gz", "labels", "db", "--backend=lmdb"]) == 0
    found = read_database("db")
    assert list(found)[-1] == "00000011"
    assert [datum.SerializeToString() for datum in found.values()] == raw_records(ITEMS[:, :1])
    assert main(["convert-mnist", "labels", "images.gz", "other"]) == 1
    assert "images first" in capsys.readouterr().err


def test_cifar():
    rows = pixels(6, 2, 3073)
    for name, part in zip([f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"], rows):
        part.tofile(f"{name}.bin")
    assert main(["convert_cifar_data", ".", "out", "lmdb"]) == 0
    train, test = read_database("out/cifar10_train_lmdb"), read_database("out/cifar10_test_lmdb")
    assert (len(train), len(test)) == (10, 2)
    row = rows[4, 1]
    assert train["00009"] == Datum(channels=3, height=32, width=32, data=row[1:].tobytes(), label=row[0])


@pytest.mark.parametrize("flags", ["", "-encoded"])
def test_mean_image_is_a_legacy_blob(capsys, flags):
    assert convert(flags) == main(["compute_image_mean", "-backend=lmdb", "db", "mean"]) == 0
    blob = BlobProto.FromString(Path("mean").read_bytes())
    assert (blob.num, blob.channels, blob.height, blob.width) == (1, 3, 6, 8)
    np.testing.assert_allclose(blob.data, ITEMS.mean(0).ravel(), rtol=1e-6)
    assert f"mean_value channel [2]: {ITEMS[:, 2].mean():g}" in capsys.readouterr().err
