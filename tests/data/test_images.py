"""Decoding and resizing, against what OpenCV 4.14 gave for the files in images/."""

from pathlib import Path

import numpy as np
import pytest
from stores import pixels

from minicaffe.data import images
from minicaffe.errors import CaffeError

FOLDER = Path(__file__).with_name("images")
OPENCV = dict(np.load(FOLDER / "opencv.npz"))
NAMES = [Path(path).name for path in images.images_under(FOLDER)]


@pytest.mark.parametrize("channels", [3, 1, None])
@pytest.mark.parametrize("name", NAMES)
def test_decodes_as_opencv(name, channels):
    found, expected = images.load(FOLDER / name, channels), OPENCV[f"{name} {channels}"]
    assert (found.shape, found.dtype) == (expected.shape, np.uint8)
    # Pillow drops a colour PNG's low bytes before the channels are mixed, and libpng after.
    assert np.abs(found.astype(int) - expected).max() <= ((name, channels) == ("rgb16.png", 1))


@pytest.mark.parametrize("key", [key for key in OPENCV if key.startswith("resized")])
def test_resizes_as_opencv_to_the_bit(key):
    image = images.load(FOLDER / "rgb.png")
    both = images.resize(np.stack([image, image]), *map(int, key.split()[1:]))
    np.testing.assert_array_equal(both, [OPENCV[key]] * 2)


@pytest.mark.parametrize("shape", [(1, 6, 8), (3, 9, 9), (48,), (50,), (5, 7), (16, 3, 3), (48, 1, 1), (1,)])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_fits_any_shape_and_keeps_the_brightness(shape, channels):
    fitted = images.fit(np.full((2, channels, 6, 8), 77, np.uint8), shape)
    assert fitted.shape == (2, *shape) and (fitted == 77).all()


def test_a_flat_input_of_the_right_length_takes_the_pixels_as_they_are():
    image = pixels(3, 4, 5)
    np.testing.assert_array_equal(images.fit(image, (60,)), image.ravel())


@pytest.mark.parametrize(
    "content, cause",
    [(b"", "empty"), (b"<html>", "not one of"), ((FOLDER / "rgb.png").read_bytes()[:90], "truncated")],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises(CaffeError, match=f"bad.png.*{cause}"):
        images.load(tmp_path / "bad.png")
