"""A sweep of formats, depths and metadata against OpenCV 4; and `load_image` against the pixels written."""

import http.server
import io
import itertools
import struct
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import minicaffe
from minicaffe import CaffeError
from minicaffe.data.decoding import decode, upright_size

cv2, tifffile = pytest.importorskip("cv2"), pytest.importorskip("tifffile")
load_image = minicaffe.io.load_image
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def samples(channels, dtype="u1", size=(35, 42)):
    values = np.random.default_rng(channels).random((*size, channels))
    values = values if np.dtype(dtype).kind == "f" else values * (np.iinfo(dtype).max + 1)
    return values.astype(dtype).squeeze()


def by_opencv(suffix, channels, dtype):
    return cv2.imencode(suffix, samples(channels, dtype))[1].tobytes()


def by_pillow(kind, mode="RGB", **options):
    image, file = Image.fromarray(samples(4)), io.BytesIO()
    (image if "A" in mode else image.convert("RGB")).convert(mode).save(file, kind, **options)
    return file.getvalue()


def by_tifffile(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def assert_as_opencv(content, is_deep=False, slack=0):
    """Caffe cannot take a deep image unchanged, so that way is not compared."""
    for channels, flag in [(3, cv2.IMREAD_COLOR), (1, cv2.IMREAD_GRAYSCALE), (None, -1)][: 3 - is_deep]:
        wanted = np.atleast_3d(cv2.imdecode(np.frombuffer(content, np.uint8), flag)).transpose(2, 0, 1)
        found = decode(content, channels)
        assert (found.shape, found.dtype) == (wanted.shape, np.uint8)
        assert np.abs(found.astype(int) - wanted).max() <= slack


WRITTEN = [
    *itertools.product([".png", ".tif"], (1, 3, 4), ("u1", "u2")),
    *itertools.product([".jp2"], (1, 3, 4), ["u1"]),
    (".jp2", 1, "u2"),
    *itertools.product([".pnm"], (1, 3), ("u1", "u2")),
    *itertools.product([".jpg", ".bmp", ".webp"], (1, 3), ["u1"]),
    (".webp", 4, "u1"),
]


@pytest.mark.parametrize("suffix, channels, dtype", WRITTEN)
def test_what_opencv_writes(suffix, channels, dtype):
    # Pillow brings deep colour to 8 bits before a PNG's grey is mixed, and libpng after.
    is_cut_early = dtype == "u2" and channels > 1 and suffix == ".png"
    assert_as_opencv(by_opencv(suffix, channels, dtype), dtype == "u2", slack=int(is_cut_early))


def test_deep_colour_in_jpeg_2000_is_refused():
    with pytest.raises(CaffeError, match="over 8 bits of colour"):
        decode(by_opencv(".jp2", 3, "u2"))


def test_a_gif_with_clear_pixels():
    assert_as_opencv(
        by_pillow("GIF", "P", transparency=Image.open(io.BytesIO(by_pillow("GIF", "P"))).getpixel((0, 0)))
    )


MODES = {"PNG": "1 L LA P RGBA", "TIFF": "1 L LA P RGB RGBA CMYK", "BMP": "1 L P", "GIF": "1 L P", "PPM": "1"}


@pytest.mark.parametrize(
    "kind, mode", [("JPEG", "CMYK"), *((kind, mode) for kind in MODES for mode in MODES[kind].split())]
)
def test_every_mode(kind, mode):
    assert_as_opencv(by_pillow(kind, mode))


TIFFS = {
    "inverted": (1, {"photometric": "miniswhite"}),
    "straight_alpha": (4, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
    "multiplied_alpha": (4, {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
    "fourth_channel": (4, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
    "big_endian": (3, {"byteorder": ">", "compression": "zlib", "predictor": True, "rowsperstrip": 4}),
    "tiled": (3, {"tile": (16, 32), "compression": "zlib", "predictor": True}),
    "big": (3, {"bigtiff": True}),
}


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channels, options", TIFFS.values(), ids=list(TIFFS))
def test_tiff_layouts(channels, options, dtype):
    assert_as_opencv(by_tifffile(samples(channels, dtype), **options), dtype == "u2")


def test_a_tiff_with_separate_planes():
    planes = samples(3).transpose(2, 0, 1)
    assert_as_opencv(by_tifffile(planes, photometric="rgb", planarconfig="separate", rowsperstrip=8))


@pytest.mark.parametrize("largest", [1, 20, 255, 256, 4095, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_pnm_with_any_maximum(kind, largest):
    values = np.random.default_rng(0).integers(largest + 1, size=15 * (3 if kind in (3, 6) else 1))
    text, binary = (
        " ".join(map(str, values)).encode() + b"\n",
        values.astype("u1" if largest < 256 else ">u2"),
    )
    header = b"P%d\n# a comment\n5 3\n%d\n" % (kind, largest)
    assert_as_opencv(header + (text if kind < 4 else binary.tobytes()), largest > 255)


@pytest.mark.parametrize(
    "kind, mode", [("JPEG", "RGB"), ("PNG", "RGB"), ("TIFF", "RGB"), ("TIFF", "P"), ("WEBP", "RGB")]
)
def test_exif_turns_and_xmp_does_not(kind, mode):
    plain = load_image(io.BytesIO(by_pillow(kind, mode)))
    for turn in range(1, 9):
        exif = Image.Exif()
        exif[0x112] = turn
        assert_as_opencv(content := by_pillow(kind, mode, exif=exif))
        np.testing.assert_array_equal(load_image(io.BytesIO(content)), plain)  # pycaffe's turns nothing
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    assert_as_opencv(by_pillow(kind, mode, xmp=XMP, pnginfo=text, tiffinfo={700: XMP}))


def chunk(kind, data, error=0):
    return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data) ^ error)


def segment(marker, data):
    return struct.pack(">BBH", 255, marker, len(data) + 2) + data


HUGE = b"a\0\0" + zlib.compress(bytes(3 << 20))
MISTYPED = b"II*\0\x08\0\0\0" + struct.pack("<HHHI4sHHI4sI", 2, 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72", 0)
ODD = {
    "png_bad_checksum": chunk(b"tEXt", b"a\0b", 1),
    "png_huge_text": chunk(b"zTXt", HUGE),
    "png_huge_profile": chunk(b"iCCP", HUGE),
    "png_bad_profile": chunk(b"iCCP", b"a\0\1junk"),
    "png_short_chunks": chunk(b"pHYs", b"a") + chunk(b"sRGB", b"") + chunk(b"gAMA", b"1"),
    "png_gamma": chunk(b"gAMA", struct.pack(">I", 45455)),
    "png_bad_exif": chunk(b"eXIf", b"garbage!!"),
    "jpeg_short_segments": segment(0xE2, b"ICC_PROFILE\0")
    + segment(0xE0, b"JFIF\0")
    + segment(0xEE, b"Adobe"),
    "jpeg_bad_index": segment(0xE2, b"MPF\0junkjunkjunk"),
    "jpeg_stray_bytes": b"\0\0junk",
    "jpeg_mistyped_exif": segment(0xE1, b"Exif\0\0" + MISTYPED),
    "jpeg_cut_exif": segment(0xE1, b"Exif\0\0II*\0\xff\xff\0\0"),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_metadata_does_not_refuse_good_pixels(name):
    content, at = (by_pillow("PNG"), 33) if name.startswith("png") else (by_pillow("JPEG"), 20)
    assert_as_opencv(content[:at] + ODD[name] + content[at:])


def test_only_opencvs_limit_on_pixels_holds(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)  # as 200 megapixels are beyond the real one
    monkeypatch.setattr("minicaffe.data.decoding.tiff.BAND", 500)
    for kind in "JPEG", "PNG", "TIFF":
        assert_as_opencv(by_pillow(kind))
    assert_as_opencv(by_tifffile(samples(3), compression="zlib", rowsperstrip=1))
    assert Image.MAX_IMAGE_PIXELS == 500
    content = by_pillow("JPEG")
    at = content.index(b"\xff\xc0") + 5
    with pytest.raises(CaffeError, match="60000 by 60000, and the limit is"):
        decode(content[:at] + struct.pack(">HH", 60000, 60000) + content[at + 4 :])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "PPM", "BMP"])
def test_a_file_that_is_cut_short_is_refused(kind):
    content = by_pillow(kind)
    with pytest.raises(CaffeError, match="cannot decode the image"):
        decode(content[: len(content) * 2 // 3])


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype, top", [("u1", 255), ("u2", 65535), ("f4", 1), ("f8", 1)])
def test_load_image_keeps_a_tiffs_depth_and_ignores_its_alpha(channels, dtype, top):
    values = np.atleast_3d(samples(channels, dtype))
    wanted = np.broadcast_to(values[..., :3] / top, (*values.shape[:2], 3))
    stored = values[..., [2, 1, 0, 3][:channels]] if channels > 1 else values
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 5, *[cv2.IMWRITE_TIFF_PREDICTOR, 3] * (top == 1)]  # LZW
    for content in (
        by_tifffile(values.squeeze(), photometric="rgb" if channels > 1 else None),
        cv2.imencode(".tif", stored, options)[1].tobytes(),
    ):
        np.testing.assert_allclose(load_image(io.BytesIO(content)), wanted, rtol=1e-6)
        if top == 1:
            with pytest.raises(CaffeError, match="float.* take 8 or 16 bits"):
                decode(content)


def test_load_image_takes_bytes_and_urls():
    Path("a.png").write_bytes(by_pillow("PNG"))
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    site = f"http://127.0.0.1:{server.server_port}"
    try:
        for name in b"a.png", f"{site}/a.png", Path("a.png").absolute().as_uri():
            np.testing.assert_allclose(load_image(name), samples(4)[..., :3] / 255, rtol=1e-6)
        with pytest.raises(CaffeError, match="absent.png.*cannot fetch the URL.*404"):
            load_image(f"{site}/absent.png")
    finally:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("turn, size", [(1, (4, 6)), (4, (4, 6)), (5, (6, 4)), (8, (6, 4)), (9, (4, 6))])
def test_the_size_of_a_turned_image_is_that_of_its_pixels(kind, turn, size):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x112] = turn
    Image.new("RGB", (6, 4)).save(file, kind, exif=exif)
    assert upright_size(file.getvalue()) == size
