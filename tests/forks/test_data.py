"""The data layers of the video, segmentation and flow forks."""
# ruff: noqa: E501 (lines of prototxt)

from pathlib import Path

import numpy as np
import pytest
import sketch
from PIL import Image

import minicaffe
from minicaffe import TEST, TRAIN, CaffeError
from minicaffe.data import datums
from minicaffe.data.writer import new_database

RAMP = np.arange(24).reshape(4, 6) * 10


def save(path, grey):
    """Lossless, whatever the name says."""
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(np.asarray(grey, np.uint8)).save(path, "PNG")


def batch(kind, settings, phase=TEST, tops="x,label"):
    net = sketch.net(f"it {kind} > {tops} {settings}", phase)
    net.forward()
    return [np.array(net.blobs[name].data) for name in tops.split(",")]


@pytest.fixture
def pair():
    save("a.png", RAMP)
    save("a_labels.png", RAMP + 1)
    Path("list.txt").write_text("a.png a_labels.png\n")


def test_seg_data_pads_with_the_mean_and_the_ignored_label(pair):
    settings = 'image_data_param { source: "list.txt" label_type: PIXEL ignore_label: 99 } transform_param { crop_size: 6 mean_value: 5 }'
    x, label, size = batch("ImageSegData", settings, tops="x,label,size")
    assert (x[0, 2] == np.pad(RAMP - 5, [(0, 2), (0, 0)])).all() and size.tolist() == [[[[4, 6]]]]
    assert (label[0, 0] == np.pad(RAMP + 1, [(0, 2), (0, 0)], constant_values=99)).all()


@pytest.mark.parametrize(
    "kind, settings",
    [
        (
            "ImageSegData",
            'image_data_param { source: "list.txt" batch_size: 40 label_type: PIXEL } transform_param { crop_size: 3 mirror: true }',
        ),
        (
            "DenseImageData",
            'dense_image_data_param { source: "list.txt" batch_size: 40 crop_height: 2 crop_width: 3 mirror: true }',
        ),
    ],
)
def test_labels_are_cropped_and_mirrored_with_their_image(pair, kind, settings):
    x, label = batch(kind, settings, TRAIN)
    assert (
        (label == x[:, :1] + 1).all()
        and set(x[:, 0, 0, 1] - x[:, 0, 0, 0]) == {10, -10}
        and len(set(x[:, 0, 0, 1])) > 4
    )


def test_resized_labels_are_never_blended(pair):
    _, label = batch(
        "DenseImageData",
        'dense_image_data_param { source: "list.txt" batch_size: 1 new_height: 8 new_width: 12 }',
    )
    assert (label[0, 0] == np.kron(RAMP + 1, np.ones((2, 2)))).all()


def test_edge_maps_follow_their_fork(pair):
    settings, grey = 'image_data_param { source: "list.txt" %s }', RAMP + 1
    assert (batch("ImageLabelmapData", settings % "normalize: true")[1] == (grey > 127)).all()
    with pytest.raises(CaffeError, match="choose one of s9xie/hed, yun-liu/RCF"):
        batch("ImageLabelmapData", settings % "")
    minicaffe.set_fork("yun-liu/RCF")
    np.testing.assert_allclose(
        batch("ImageLabelmapData", settings % "")[1][0, 0], np.where(grey > 127, 1, grey / 255), rtol=1e-6
    )


@pytest.mark.parametrize(
    "pattern, settings, frames",
    [
        ("image_%04d.jpg", "video_data_param { %s }", [2, 3, 4]),
        ("%06d.jpg", "video_data_param { %s use_image: true sampling_rate: 2 }", [2, 4, 6]),
        ("%06d.jpg", "image_data_param { %s use_image: true }", [2, 3, 4]),
    ],
)
def test_clips(pattern, settings, frames):
    for frame in range(1, 8):
        save(f"clip/{pattern % frame}", RAMP + frame)
    Path("list.txt").write_text("clip 2 7\n")
    x, label = batch(
        "VideoData",
        settings % 'source: "list.txt" new_length: 3' + " transform_param { crop_size: 2 mean_value: 80 }",
    )
    assert (x.shape, x[0, 1, :, 0, 0].tolist(), label.tolist()) == ((1, 3, 3, 2, 2), frames, [7])


def test_segments_of_flow():
    for frame in range(1, 13):
        save(f"clip/flow_x_{frame:04}.jpg", np.full((8, 10), frame))
        save(f"clip/flow_y_{frame:04}.jpg", np.full((8, 10), 100 + frame))
    Path("list.txt").write_text("clip 12 3\n")
    settings = 'video_data_param { source: "list.txt" batch_size: 40 new_length: 2 num_segments: 2 } transform_param { crop_size: 4 %s }'
    assert batch("VideoData", settings % "")[0][0, :, 0, 0].tolist() == [3, 103, 4, 104, 9, 109, 10, 110]
    x, _ = batch("VideoData", settings % "mirror: true is_flow: true multi_scale: true fix_crop: true", TRAIN)
    assert x.shape == (40, 8, 4, 4) and set(x[:, 5, 0, 0]) == set(range(107, 112))
    assert set(x[:, 0, 0, 0] + x[:, 1, 0, 0]) > {355} and set(x[:, 1, 0, 0] - x[:, 0, 0, 0]) > {100}


def test_a_missing_frame_names_its_line():
    Path("list.txt").write_text("\nclip 1 0\n")
    with pytest.raises(CaffeError, match=r'list.txt:2.*cannot find "clip/image_0001.jpg"'):
        batch("VideoData", 'video_data_param { source: "list.txt" }')


def test_flo_files():
    Path("a.flo").write_bytes(
        b"PIEH" + np.array([3, 1], "<i4").tobytes() + np.arange(6, dtype="<f4").tobytes()
    )
    Path("list.txt").write_text("a.flo\n")
    assert batch("FloData", 'image_data_param { source: "list.txt" }', tops="x")[0].tolist() == [
        [[[0, 2, 4]], [[1, 3, 5]]]
    ]


@pytest.mark.parametrize("setting", ["shuffle: true", "shuffle_pool_size: 10"])
def test_data_shuffles_each_epoch(setting):
    with new_database(Path("db"), "lmdb") as put:
        for label in range(20):
            put(f"{label:02}", datums.from_array(np.full((1, 1, 1), label, np.uint8), label))
    x, label = batch("Data", f'data_param {{ source: "db" batch_size: 40 {setting} }}', TRAIN)
    first, second = label.reshape(2, 20).tolist()
    assert (
        (x.ravel() == label).all() and first != second and sorted(first) == sorted(second) == list(range(20))
    )
