"""ImageData, WindowData, HDF5Data and HDF5Output."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from stores import batch, pixels, source, write_image

from minicaffe.data import tables
from minicaffe.errors import CaffeError, MissingData
from minicaffe.proto.caffe_pb2 import TRAIN

ITEMS = pixels(5, 3, 6, 8)
NAMES = ["a.png", "b 2.png", "café/c.png", "#d.png", "猫.png"]
CLEAN = "".join(f"{name} {label}\n" for label, name in enumerate(NAMES))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, item in zip(NAMES, ITEMS):
        write_image(tmp_path / "photos" / name, item)


def image_data(content, extra='root_folder: "photos/"', name="list.txt"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return source(f'type: "ImageData" image_data_param {{ source: "{name}" batch_size: 5 {extra} }}', TRAIN)


SAVED = {
    "clean": CLEAN,
    "crlf_and_bom": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace("png ", "png\t"),
    "blank_lines_and_no_last_newline": "\n" + CLEAN.replace("\n", "  \n\n").rstrip(),
    "gbk_comment": "# 图片 5\n".encode("gbk") + CLEAN.encode(),
    "trailing_comments": CLEAN.replace("\n", " # 类别 9\n"),
    "labels_as_floats": CLEAN.replace("\n", ".0\n"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=list(SAVED))
def test_lists_as_people_save_them(content):
    items, labels = batch(image_data(content), 0)
    np.testing.assert_array_equal(items, ITEMS)
    assert labels.tolist() == [0, 1, 2, 3, 4]


def test_a_root_needs_no_slash_and_paths_may_start_from_the_list():
    np.testing.assert_array_equal(batch(image_data(CLEAN, 'root_folder: "photos"'), 0)[0], ITEMS)
    np.testing.assert_array_equal(batch(image_data(CLEAN, "", "photos/list.txt"), 0)[0], ITEMS)


def test_a_list_of_only_paths_has_label_zero():
    assert batch(image_data("a.png\nb 2.png\n"), 0)[1].tolist() == [0] * 5


def test_shuffling_gives_every_image_once_an_epoch_in_a_new_order():
    layer = image_data(CLEAN, 'root_folder: "photos/" shuffle: true')
    epochs = [batch(layer, number)[1].tolist() for number in range(6)]
    assert all(sorted(epoch) == [0, 1, 2, 3, 4] for epoch in epochs) and len(set(map(tuple, epochs))) > 3
    items, labels = batch(source(layer.spec, TRAIN), 4)
    assert labels.tolist() == epochs[4]
    np.testing.assert_array_equal(items, ITEMS[labels.astype(int)])


def test_rand_skip_starts_at_random():
    spec = image_data(CLEAN, 'root_folder: "photos/" rand_skip: 3').spec
    assert {batch(source(spec, seed=seed), 0)[1][0] for seed in range(20)} == {0, 1, 2}


@pytest.mark.parametrize(
    "content, kind, message",
    [
        ("a.png 0\n\nb 2.png cat\n", CaffeError, "list.txt:3:1: error: this line has no label"),
        ("a.png 0\na.png 0.5\n", CaffeError, "list.txt:2:1: error: this line has no label"),
        ("a.png 0\nz.png 1\n", MissingData, 'list.txt:2:1: error: cannot find the image "photos/z.png"'),
        ("../list.txt 0", CaffeError, "list.txt:1:1: .*cannot decode"),
        ("\n", CaffeError, "lists no images"),
        (CLEAN.encode("utf-16"), CaffeError, "UTF-16"),
    ],
)
def test_a_bad_list_is_explained_at_its_line(content, kind, message):
    with pytest.raises(kind, match=message):
        batch(image_data(content), 0)


WINDOWS = dict(np.load(Path(__file__).with_name("caffe_windows.npz")))


def window_data(boxes, param, transform=""):
    Path("windows.txt").write_text(f"# 0\nphotos/b 2.png\n3\n6\n8\n{len(boxes)}\n" + "\n".join(boxes))
    param = f'window_data_param {{ source: "windows.txt" {param} }}'
    return source(f'type: "WindowData" {param} transform_param {{ crop_size: 9 {transform} }}', TRAIN)


@pytest.mark.parametrize("case", WINDOWS)
def test_windows_are_warped_as_caffe_1_0_warped_them(case):
    box, param = case.split(";")
    layer = window_data(
        [f"4 1 {box}"], f"batch_size: 16 fg_fraction: 1 scale: 0.5 {param}", "mirror: true mean_value: 9"
    )
    np.testing.assert_array_equal(np.unique(batch(layer, 0)[0], axis=0), WINDOWS[case])


def test_background_windows_come_first_and_have_label_zero():
    layer = window_data(
        ["3 0.9 0 0 3 3", "5 0.4 1 1 4 4", "7 0.1 2 2 5 5"], "batch_size: 9 bg_threshold: 0.2"
    )
    assert layer.shapes() == [(9, 3, 9, 9), (9,)]
    items, labels = batch(layer, 0)
    assert labels.tolist() == [0] * 7 + [3] * 2
    np.testing.assert_array_equal(items[:, :, 0, 0], [ITEMS[1, :, 2, 2]] * 7 + [ITEMS[1, :, 0, 0]] * 2)


@pytest.mark.parametrize(
    "box, message",
    [
        ("3 0.9 0 0 3", "windows.txt:7:1.*ends early"),
        ("3 0.1 0 0 3 3", "no foreground"),
        ("3 1 9 9 12 12", "outside"),
    ],
)
def test_bad_windows_are_explained(box, message):
    with pytest.raises(CaffeError, match=message):
        batch(window_data([box], "batch_size: 2 fg_fraction: 1"), 0)


def hdf5_data(extra="", **layout):
    for name, rows in (("one.h5", range(5)), ("and two.h5", range(5, 12))):
        with h5py.File(name, "w") as file:
            file.create_dataset("data", data=np.outer(rows, [1.5, -1]), **layout)
            file["label"] = np.array(rows, ">i2")
    Path("files.txt").write_bytes("\ufeff# 数据\r\none.h5\r\n\r\nand two.h5".encode())
    return source(f'type: "HDF5Data" hdf5_data_param {{ source: "files.txt" batch_size: 4 {extra} }}', TRAIN)


@pytest.mark.parametrize("small", [0, 1 << 20], ids=["streamed", "held"])
@pytest.mark.parametrize("layout", [{}, {"chunks": (2, 1), "compression": "gzip"}], ids=["plain", "chunked"])
def test_hdf5_rows_run_across_files_and_shuffle_in_each_pass(monkeypatch, small, layout):
    monkeypatch.setattr(tables, "SMALL", small)
    assert batch(hdf5_data(**layout), 4)[1].tolist() == [4, 5, 6, 7]
    layer = hdf5_data("shuffle: true", **layout)
    items, labels = map(np.concatenate, zip(*(batch(layer, number) for number in range(30))))
    np.testing.assert_array_equal(items, np.outer(labels, [1.5, -1]))
    passes = labels.reshape(10, 12)
    assert (np.sort(passes) == np.arange(12)).all() and len(np.unique(passes, axis=0)) == 10
    assert set(passes[:, 0] < 5) == {True, False}
    np.testing.assert_array_equal(batch(source(layer.spec, TRAIN), 16)[1], labels[64:68])


@pytest.mark.parametrize("layout", [{}, {"chunks": (2, 1), "compression": "gzip"}], ids=["plain", "chunked"])
@pytest.mark.parametrize("change", ["cut short", "rewritten"])
def test_an_hdf5_file_that_changes_while_it_is_streamed_is_an_error(monkeypatch, change, layout):
    monkeypatch.setattr(tables, "SMALL", 0)
    layer = hdf5_data(**layout)
    os.utime("one.h5", (0, 0))  # so that even a coarse clock tells
    assert batch(layer, 0)[1].tolist() == [0, 1, 2, 3]
    if change == "cut short":
        os.truncate("one.h5", 100)
    else:
        with h5py.File("one.h5", "w") as file:
            file["label"], file["data"] = np.zeros(5, np.float32), np.zeros((5, 2))
    with pytest.raises(CaffeError, match='one.h5" was changed while it was being read'):
        batch(layer, 1)


def test_an_hdf5_file_may_be_rewritten_between_its_turns_if_it_keeps_its_shapes():
    layer = hdf5_data()
    assert batch(layer, 2)[1].tolist() == [8, 9, 10, 11]
    with h5py.File("one.h5", "r+") as file:
        file["label"][...] = 7
    assert batch(layer, 3)[1].tolist() == [7] * 4
    batch(layer, 5)
    with h5py.File("one.h5", "w") as file:
        file["data"], file["label"] = np.zeros((10, 1)), np.zeros(10)
    with pytest.raises(CaffeError, match="was changed"):
        batch(layer, 6)


def test_hdf5_mistakes_are_explained():
    spec = hdf5_data().spec
    spec.top[1] = "labels"
    with pytest.raises(CaffeError, match='no dataset "labels"\n.*did you mean "label"'):
        source(spec).shapes()
    spec.hdf5_data_param.source = "one.h5"
    with pytest.raises(CaffeError, match="is itself an HDF5 file"):
        source(spec).shapes()
    layer = hdf5_data()
    with h5py.File("and two.h5", "w") as file:
        file["data"], file["label"] = np.zeros((3, 2)), np.zeros(4)
    with pytest.raises(CaffeError, match='has 4 rows, but "data" has 3'):
        layer.shapes()


def test_hdf5_output_replaces_the_file_then_adds_each_pass():
    Path("out.h5").write_text("an earlier run's")
    layer = source('type: "HDF5Output" bottom: ["x", "y"] hdf5_output_param { file_name: "out.h5" }')
    for number in range(2):
        batch(layer, number, np.float32(ITEMS[number::2]), np.float32(range(number, 5, 2)))
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["data"], ITEMS[[0, 2, 4, 1, 3]])
        assert file["label"][...].tolist() == [[[[n]]] for n in (0, 2, 4, 1, 3)]
