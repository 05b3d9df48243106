"""Small PNG files are decoded a batch at a time, and give what each would give alone."""

import io
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import minicaffe
from minicaffe.data import datums
from minicaffe.data.converters import ImageSet, mean_image
from minicaffe.data.decoding import decode, decode_stack
from minicaffe.data.lists import ImageList
from minicaffe.formats.prototxt import parse_net
from minicaffe.proto.caffe_pb2 import Datum

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def picture(mode="RGB", size=(11, 7)):
    """Smooth, so that the encoder filters rows against those above."""
    image = Image.fromarray(RANDOM.integers(256, size=(3, 4, 4), dtype=np.uint8)).resize(size)
    if mode == "I;16":
        return Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 250)
    return image.convert("RGB").convert(mode) if mode in ("P", "1") else image.convert(mode)


def png(image, chunks=(), **options):
    file, info = io.BytesIO(), PngImagePlugin.PngInfo()
    for kind, content in chunks:
        info.add(kind, content)
    image.save(file, "PNG", pnginfo=info, **options)
    return file.getvalue()


def in_two_chunks(content):
    start = content.index(b"IDAT") + 4
    parts = content[start : start + 9], content[start + 9 : -16]
    chunks = (len(x).to_bytes(4) + b"IDAT" + x + zlib.crc32(b"IDAT" + x).to_bytes(4) for x in parts)
    return content[: start - 8] + b"".join(chunks) + content[-12:]


def listed(contents, folder="."):
    Path(folder).mkdir(exist_ok=True)
    for number, content in enumerate(contents):
        Path(folder, f"{number}.png").write_bytes(content)
    Path(folder, "list.txt").write_text("".join(f"{n}.png {n}\n" for n in range(len(contents))))
    return ImageList(Path(folder, "list.txt"))


def batch(source="list.txt"):
    settings = f'image_data_param {{ source: "{source}" batch_size: 3 }}'
    text = f'layer {{ name: "in" type: "ImageData" top: "data" {settings} }}'
    return minicaffe.Net(parse_net(text), minicaffe.TEST).forward()["data"]


@pytest.mark.parametrize("channels", [1, 3, None])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
@pytest.mark.parametrize("chunks", [(), [(b"gAMA", (45455).to_bytes(4))]], ids=["plain", "gamma"])
def test_a_stack_is_each_file_decoded(mode, channels, chunks):
    files = [png(picture(mode), chunks) for _ in range(3)]
    files += [in_two_chunks(files[0]), png(picture(mode), [*chunks, (b"tEXt", b"date\0today")])]
    np.testing.assert_array_equal(
        decode_stack(files, channels), [decode(x, channels) for x in files], strict=True
    )


def turned():
    exif = Image.Exif()
    exif[0x112] = 3
    return png(picture(), exif=exif)


ODD = {
    "size": lambda: png(picture(size=(7, 11))),
    "mode": lambda: png(picture("L")),
    "gamma": lambda: png(picture(), [(b"gAMA", (45455).to_bytes(4))]),
    "transparency": lambda: png(picture(), transparency=(0, 0, 0)),
    "turned": turned,
    "cut": lambda: png(picture())[:-30],
    "flipped_bit": lambda: (x := png(picture()))[:60] + bytes([x[60] ^ 4]) + x[61:],
    "empty": bytes,
}


@pytest.mark.parametrize("odd", ODD.values(), ids=list(ODD))
def test_an_odd_file_makes_no_stack(odd):
    assert decode_stack([png(picture()), odd()]) is None
    assert decode_stack([odd(), png(picture())]) is None


def test_the_layer_the_converter_and_encoded_records_give_the_pixels():
    images = [picture() for _ in range(3)]
    expected = np.array(images)[..., ::-1].transpose(0, 3, 1, 2)
    listing = listed(files := list(map(png, images)))
    assert listing.load_stack(listing.entries, 3) is not None
    np.testing.assert_array_equal(batch(), expected)
    for number, (key, datum) in enumerate(ImageSet(listing)):
        pixels = expected[number].tobytes()
        assert key == f"0000000{number}_{number}.png"
        assert datum == Datum(channels=3, height=7, width=11, data=pixels, label=number, encoded=False)
    records = [Datum(data=content, encoded=True).SerializeToString() for content in files]
    np.testing.assert_array_equal(datums.unpack(records)[0], expected)


def test_the_working_directory_comes_before_the_lists_folder():
    listed([png(Image.new("RGB", (2, 2), (n,) * 3)) for n in range(3)], "set")
    Path("1.png").write_bytes(png(Image.new("RGB", (2, 2), (9,) * 3)))
    assert batch("set/list.txt")[:, 0, 0, 0].tolist() == [0, 9, 2]


@pytest.mark.parametrize("fault", [lambda path: path.write_bytes(ODD["cut"]()), os.remove])
def test_a_bad_file_among_good_ones_is_named(fault):
    listed([png(picture()) for _ in range(3)])
    fault(Path("2.png"))
    with pytest.raises(minicaffe.CaffeError, match=r"(?s)list.txt:3.*2\.png"):
        batch()


def test_the_mean_of_many_large_bright_images_does_not_overflow():
    record = datums.from_array(np.full((1, 200, 200), 255, np.uint8)).SerializeToString()
    mean, count = mean_image([[record] * 100] * 6)
    assert count == 600 and (mean == 255).all()
