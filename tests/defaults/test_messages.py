"""A message names the true cause, and a file as people save it reads as a clean one does."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sketch
from runs import run
from stores import pixels, write_image

import minicaffe
from minicaffe import CaffeError
from minicaffe.data.lists import names_in
from minicaffe.formats.blobs import read_blob
from minicaffe.formats.prototxt import parse_net
from minicaffe.proto.caffe_pb2 import BlobProto

IMAGE = pixels(3, 4, 4)
LISTED = 'd ImageData > x,label image_data_param {{ source: "{}" {} }}'


@pytest.fixture(autouse=True)
def pictures(in_scratch_folder):
    for name in "a.png", "cats/tom 1.png":
        write_image(Path(name), IMAGE)


def first_batch(lines, more=""):
    Path("list.txt").write_bytes(lines)
    return sketch.net(LISTED.format("list.txt", more)).forward()


@pytest.mark.parametrize(
    "lines, message",
    [
        (b"a.png 1 0 1", "several labels"),
        (b"a.png 0.5 0.25", "several labels"),
        (b"a.png 0\na.png 0.5", "no label that is a whole number"),
        (b"a.png,1", "no label that is a whole number after a space"),
        (b"D:\\cats\\b.png 1", "a Windows path, with a drive and backslashes"),
        ("狗.png 1".encode("gbk"), "not UTF-8"),
        (b"b.png 1", 'cannot find the image "b.png"'),
    ],
)
def test_a_line_of_a_list_is_refused_for_its_own_fault(lines, message):
    if os.name == "nt" and "a Windows path" in message:
        pytest.skip("there, such a path is no fault")
    with pytest.raises(CaffeError, match=message):
        first_batch(lines)


def test_a_list_may_have_backslashes_and_numbers_in_its_names():
    found = first_batch(b"cats\\tom 1.png 7\r\n")
    np.testing.assert_array_equal(found["x"][0], IMAGE)
    assert found["label"] == 7


@pytest.mark.parametrize(
    "build",
    [
        lambda: sketch.net(LISTED.format(r"data\train.txt", "")),
        lambda: first_batch(b"b.png 1", r'root_folder: "data\new\\"'),
        lambda: sketch.solver(f"in Input > x {sketch.shaped((1,))}", r'snapshot_prefix: "out\net"'),
    ],
    ids=["source", "root_folder", "snapshot_prefix"],
)
def test_an_escape_in_a_windows_path_is_named(build):
    with pytest.raises(CaffeError, match=r"\\[tn] is an escape, and not a backslash"):
        build()


def test_one_image_where_a_list_is_wanted():
    Path("net.prototxt").write_text(sketch.text(f"in Input > x {sketch.shaped((1, 3, 4, 4))}"))
    net = minicaffe.Net("net.prototxt")
    net.save("w.caffemodel")
    image = minicaffe.io.load_image("a.png")
    for call in (
        lambda: sketch.net(LISTED.format("a.png", "")),
        lambda: minicaffe.io.oversample(image, (2, 2)),
        lambda: minicaffe.Classifier("net.prototxt", "w.caffemodel").predict(image),
    ):
        with pytest.raises(CaffeError, match="one image.*, where a list of images is wanted"):
            call()
    for command in "train net.prototxt --data a.png", "convert-imageset . a.png db":
        assert "is one image" in run(f"minicaffe {command}", status=1)


def test_a_mean_with_no_num():
    Path("mean").write_bytes(BlobProto(channels=3, height=1, width=2, data=range(6)).SerializeToString())
    with pytest.raises(CaffeError, match="has no num;"):
        read_blob("mean")


@pytest.mark.parametrize(
    "text, count, names",
    [
        ("a\n \nb\n", 3, ["a", " ", "b"]),
        ("a\nb\n \n", 3, ["a", "b", " "]),
        ("\u3000\n#\na\x0cb\nc\u2028d", 4, ["\u3000", "#", "a\x0cb", "c\u2028d"]),
        ("\na\nb", 3, ["", "a", "b"]),
        ("a\n\nb", 0, ["a", "", "b"]),
        ("\ufeff# classes\r\na \r\n\r\nb\r\n \r\n\r\n", 2, ["a", "b"]),
        ("a\nb\n\n", 3, ["a", "b"]),  # one is missing, which the caller refuses
    ],
)
def test_a_names_file_keeps_every_line(text, count, names):
    Path("names").write_bytes(text.encode())
    assert names_in(Path("names"), count) == names


def test_names_that_are_not_utf8_are_refused_but_comments_may_be():
    Path("names").write_bytes("# 类\na\n狗".encode("gbk"))
    with pytest.raises(CaffeError, match="names:3:.*not UTF-8"):
        names_in(Path("names"), 2)
    Path("names").write_bytes("# 类\na\nb".encode("gbk"))
    assert names_in(Path("names"), 2) == ["a", "b"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names are always Unicode")
def test_an_ascii_locale_gives_no_traceback():
    write_image(Path("thé/é/a.png"), IMAGE)
    Path("list.txt").write_text("thé/é/a.png 0", "utf-8")
    Path("own.prototxt").write_text(
        sketch.text(LISTED.format("list.txt", "").replace("d ", "é ", 1)), "utf-8"
    )
    layers = f"in Input > x {sketch.shaped((1, 3, 4, 4))}\n fc InnerProduct x > y {sketch.dense(2)}"
    layers += "\n p Softmax y > p"
    Path("net.prototxt").write_text(sketch.text(layers))
    script = """from minicaffe.cli import main
data = "th\\udcc3\\udca9"
lines = "summary own.prototxt", "time own.prototxt --iterations 1", "train net.prototxt --data " + data
print([main(line.split()) for line in lines])"""
    variables = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True)
    assert done.stdout.endswith(b"[0, 0, 1]\n"), done.stderr
    assert b"PYTHONUTF8=1" in done.stderr


def test_space_may_follow_a_minus_but_not_within_a_string():
    text = 'name: "a - 1" layer { power_param { scale: - 1 shift: -  # why - not\n .5 power: - inf } }'
    net = parse_net(text).message
    power = net.layer[0].power_param
    assert (net.name, power.scale, power.shift, power.power) == ("a - 1", -1, -0.5, -np.inf)
