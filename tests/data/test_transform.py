"""Cropping, mirroring and centring, for items in any memory order."""

from pathlib import Path

import numpy as np
import pytest

from minicaffe.data import datums
from minicaffe.data.converters import mean_image
from minicaffe.data.transform import Transform
from minicaffe.formats.blobs import write_blob
from minicaffe.proto.caffe_pb2 import TransformationParameter

ORDERS = {
    "planes": lambda x: x,
    "decoded": lambda x: x[::-1].transpose(1, 2, 0).copy().transpose(2, 0, 1)[::-1],
    "columns": np.asfortranarray,
}


@pytest.mark.parametrize("mean", ["none", "values", "item", "crop"])
@pytest.mark.parametrize("dtype", ["u1", "f4", ">f8", "i2"])
@pytest.mark.parametrize("order", ORDERS)
def test_every_item_is_a_centred_crop_or_its_mirror_image(order, dtype, mean, tmp_path):
    rng = np.random.default_rng(0)
    items = rng.integers(256, size=(12, 3, 75, 71)).astype(dtype)
    param, subtracted = TransformationParameter(crop_size=67, mirror=True, scale=0.3), np.float32(0)
    if mean == "values":
        param.mean_value.extend([1.5, 20, 300])
        subtracted = np.float32([1.5, 20, 300])[:, None, None]
    elif mean != "none":
        image = rng.random((3, 75, 71) if mean == "item" else (3, 67, 67), np.float32)
        param.mean_file = str(tmp_path / "mean.binaryproto")
        write_blob(Path(param.mean_file), image)
        subtracted = image[:, 4:71, 2:69] if mean == "item" else image
    batch = Transform(param, False, tmp_path)([ORDERS[order](item) for item in items])
    wanted = (items[:, :, 4:71, 2:69].astype(np.float32) - subtracted) * np.float32(0.3)
    plain, mirrored = ((batch == each).all((1, 2, 3)) for each in (wanted, wanted[..., ::-1]))
    assert (plain ^ mirrored).all() and plain.any() and mirrored.any()


@pytest.mark.parametrize("count, side", [(3, 120), (300, 2)])
def test_records_large_and_small_give_their_pixels_and_their_mean(count, side):
    items = np.random.default_rng(0).integers(230, 256, (count, 3, side, side), np.uint8)
    records = [datums.from_array(item, label).SerializeToString() for label, item in enumerate(items)]
    found, labels = datums.unpack(records)
    assert np.array_equal(found, items) and labels.tolist() == list(range(count))
    assert np.array_equal(mean_image([records])[0], items.mean(0).astype(np.float32))
