import caffe
import numpy as np
import pytest
from caffe.io import caffe_pb2
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image


def test_blob_with_legacy_fields_has_four_axes():
    blob = caffe_pb2.BlobProto(num=1, channels=1, height=2, width=3, data=range(6), diff=range(6, 12))
    array = caffe.io.blobproto_to_array(blob)
    assert (array.shape, array.dtype) == ((1, 1, 2, 3), np.float64)
    assert caffe.io.blobproto_to_array(blob, return_diff=True).ravel().tolist() == [6, 7, 8, 9, 10, 11]


def test_blob_without_a_shape_is_a_scalar_or_an_error():
    assert caffe.io.blobproto_to_array(caffe_pb2.BlobProto(data=[123])) == 123
    with pytest.raises(ValueError, match="holds 4 values"):
        caffe.io.blobproto_to_array(caffe_pb2.BlobProto(data=[1, 2, 3, 4]))


def test_doubles_are_written_as_floats_so_that_caffe_reads_them():
    blob = caffe.io.array_to_blobproto(np.array([[1.0, 2.0]]), np.array([[3.0, 4.0]]))
    assert blob == caffe_pb2.BlobProto(shape={"dim": [1, 2]}, data=[1, 2], diff=[3, 4])


def test_blob_vector_round_trip():
    arrays = [np.arange(6).reshape(2, 3), np.ones(4)]
    text = caffe.io.arraylist_to_blobprotovector_str(arrays)
    assert len(caffe_pb2.BlobProtoVector.FromString(text).blobs) == 2
    for found, wanted in zip(caffe.io.blobprotovector_str_to_arraylist(text), arrays, strict=True):
        assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    "dtype, field, back", [("u1", "data", "u1"), ("f4", "float_data", "f8"), ("i8", "float_data", "f8")]
)
def test_datum_round_trip(dtype, field, back):
    array = np.arange(24, dtype=dtype).reshape(4, 3, 2).T
    datum = caffe.io.array_to_datum(array, np.int64(7))
    assert (datum.channels, datum.height, datum.width, datum.label, len(getattr(datum, field))) == (
        2,
        3,
        4,
        7,
        24,
    )
    assert_array_equal(caffe.io.datum_to_array(datum), array.astype(back), strict=True)
    assert not caffe.io.array_to_datum(array).HasField("label")
    with pytest.raises(ValueError, match="channels x height x width"):
        caffe.io.array_to_datum(array[0])


@pytest.mark.parametrize(
    "pixel, dtype, rgb",
    [
        ([255, 51, 0], "u1", [1, 0.2, 0]),
        ([255, 51, 0, 9], "u1", [1, 0.2, 0]),
        (51, "u1", [0.2] * 3),
        (300, "u2", [300 / 65535] * 3),
    ],
    ids=["rgb", "alpha", "grey", "16 bits"],
)
def test_load_image(tmp_path, pixel, dtype, rgb):
    Image.fromarray(np.array([[pixel] * 3] * 2, dtype)).save(path := tmp_path / "a.png")
    with open(path, "rb") as file:
        colour, grey = caffe.io.load_image(file), caffe.io.load_image(str(path), color=False)
    assert (colour.shape, grey.shape, colour.dtype, grey.dtype) == ((2, 3, 3), (2, 3, 1), "f", "f")
    assert_allclose(colour[1, 2], rgb, rtol=1e-6)
    assert_allclose(grey[1, 2], np.dot(rgb, [0.2125, 0.7154, 0.0721]), rtol=1e-6)


@pytest.mark.parametrize(
    "channels, order, wanted",
    [
        (3, 1, [1, 1, 3, 3]),  # centres at -0.25, 0.25, 0.75 and 1.25, mirrored at the ends
        (1, 0, [0, 0, 4, 4]),
        (2, 1, [0, 4 / 3, 8 / 3, 4]),  # corners aligned
    ],
)
def test_resize(channels, order, wanted):
    image = np.tile(np.array([0, 4]).reshape(1, 2, 1), (2, 1, channels))
    resized = caffe.io.resize_image(image, (3, 4), order)
    assert (resized.shape, resized.dtype) == ((3, 4, channels), "f")
    assert_allclose(resized[1, :, -1], wanted, atol=1e-6)


def test_shrinking_does_not_alias():
    stripes = np.tile((np.arange(90) % 2).reshape(1, 90, 1), (9, 1, 3))
    assert_allclose(caffe.io.resize_image(stripes, (3, 10)), 0.5, atol=1e-3)


def test_cubic_resizing_is_exact_for_a_parabola():
    resized = caffe.io.resize_image(np.arange(8.0).reshape(8, 1, 1) ** 2, (16, 1), 3)
    assert_allclose(resized.ravel()[4:12], (np.arange(4, 12) / 2 - 0.25) ** 2, rtol=1e-5)


def test_oversample_order():
    image = np.arange(20).reshape(4, 5, 1)
    crops = caffe.io.oversample([image, image + 100], (2, 2))
    assert (crops.shape, crops.dtype) == ((20, 2, 2, 1), "f")
    assert crops[:11, 0, 0, 0].tolist() == [0, 3, 10, 13, 6, 1, 4, 11, 14, 7, 100]
    with pytest.raises(ValueError, match="cannot crop"):
        caffe.io.oversample([image], (5, 5))


def transformer(channels=3):
    result = caffe.io.Transformer({"data": (1, channels, 2, 4)})
    result.set_transpose("data", (2, 0, 1))
    result.set_raw_scale("data", 10)
    result.set_input_scale("data", 0.5)
    return result


def test_preprocess_order_and_its_inverse():
    t = transformer()
    t.set_channel_swap("data", (1, 2, 0))
    t.set_mean("data", np.array([2, 4, 6]))
    image = np.tile([1.0, 2.0, 3.0], (2, 4, 1))
    item = t.preprocess("data", image)
    assert (item.shape, item.dtype) == ((3, 2, 4), "f")
    assert item[:, 0, 0].tolist() == [9, 13, 2]
    assert_allclose(t.deprocess("data", item[None]), image)
    assert t.preprocess("data", image[:1]).shape == (3, 2, 4)
    assert (t.raw_scale, t.input_scale, t.mean["data"].shape) == ({"data": 10}, {"data": 0.5}, (3, 1, 1))


def test_grey_image_round_trip_leaves_the_callers_array_alone():
    image = np.ones((2, 4, 1), "f")
    item = transformer(1).preprocess("data", image)
    assert (image == 1).all() and (item == 5).all()
    assert_array_equal(transformer(1).deprocess("data", item), image)


@pytest.mark.parametrize("shape", [(2, 4), (3, 2, 4), (3, 8, 8)])
def test_mean_images(shape):
    t = transformer()
    t.set_mean("data", np.full(shape, 4.0))
    assert_allclose(t.preprocess("data", np.ones((2, 4, 3))), 3)


@pytest.mark.parametrize(
    "setter, arguments, error",
    [
        ("set_raw_scale", ("dat", 1), 'did you mean "data"'),
        ("set_transpose", ("data", (1, 0)), "has 2 axes"),
        ("set_channel_swap", ("data", (0,)), "has 1 channels"),
        ("set_mean", ("data", np.ones(2)), "does not fit"),
        ("set_mean", ("data", np.ones((2, 4, 3))), "does not fit"),
    ],
)
def test_bad_settings(setter, arguments, error):
    with pytest.raises(ValueError if setter == "set_mean" else caffe.CaffeError, match=error):
        getattr(transformer(), setter)(*arguments)
