import contextlib
import os
import tempfile
from pathlib import Path

import lmdb
import numpy as np
import pytest
from stores import batch, pixels, raw_records, source, write_database, write_image

from minicaffe import ranks
from minicaffe.data import databases
from minicaffe.errors import CaffeError, MissingData
from minicaffe.formats.blobs import write_blob
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, Datum

ITEMS = pixels(7, 3, 6, 8)


@pytest.fixture(params=["lmdb", "leveldb"])
def any_database(request, tmp_path):
    return write_database(tmp_path / "db", raw_records(ITEMS), request.param)


@pytest.fixture
def database(tmp_path):
    return write_database(tmp_path / "db", raw_records(ITEMS))


def data(path, transform="", phase=TEST, size=3, extra="", seed=1):
    param = f'data_param {{ source: "{Path(path).as_posix()}" batch_size: {size} {extra} }}'
    return source(f'type: "Data" {param} transform_param {{ {transform} }}', phase, seed)


def test_records_come_in_key_order_and_wrap_in_mid_batch(any_database):
    layer = data(any_database)
    assert layer.shapes() == [(3, 3, 6, 8), (3,)]
    for number, expected in enumerate([[0, 1, 2], [3, 4, 5], [6, 0, 1], [2, 3, 4]]):
        items, labels = batch(layer, number)
        assert labels.tolist() == expected and items.dtype == labels.dtype == np.float32
        np.testing.assert_array_equal(items, ITEMS[expected])


def test_any_batch_can_be_made_afresh(any_database):
    unbroken = data(any_database, "crop_size: 4 mirror: true", TRAIN)
    expected = [batch(unbroken, number)[0] for number in range(12)]
    resumed = data(any_database, "crop_size: 4 mirror: true", TRAIN)
    for number in (9, 10, 2, 11, 0, 1):
        np.testing.assert_array_equal(batch(resumed, number)[0], expected[number])
    reseeded = data(any_database, "crop_size: 4 mirror: true", TRAIN, seed=2)
    assert (batch(reseeded, 0)[0] != expected[0]).any()


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_a_long_database_is_indexed_by_few_keys(tmp_path, monkeypatch, backend):
    monkeypatch.setattr(databases, "MOST_MARKS", 3000)
    records = [b"%d" % number for number in range(20_001)]
    database = databases.open_database(write_database(tmp_path / "db", records, backend))
    numbers = [20_000, 0, 8191, 8192, 8193, 16_385, 7]
    assert database.pick(numbers) == [records[number] for number in numbers]
    assert len(database) == 20_001 and len(database._index[2]) <= 3000
    assert database.read_on(39_999, 5000) == (records * 3)[39_999:44_999]
    assert sum(database.chunks(), []) == records


@pytest.mark.parametrize("count, is_held", [(30, True), (60, False)])
def test_only_a_small_database_is_held_in_memory(tmp_path, monkeypatch, count, is_held):
    monkeypatch.setattr(databases, "READ_AHEAD", 7000)
    monkeypatch.setattr(databases, "KEPT_BYTES", 40_000)
    records = [b"%1000d" % number for number in range(count)]
    database = databases.open_database(write_database(tmp_path / "db", records))
    assert database.read_on(0, 3 * count) == 3 * records
    (tmp_path / "db" / "data.mdb").unlink()
    with contextlib.nullcontext() if is_held else pytest.raises(CaffeError):
        assert database.read_on(3 * count, count) == records


def test_training_crops_and_mirrors_are_uniform_and_carry_the_mean_with_them(tmp_path):
    image = np.arange(12, dtype=np.uint8).reshape(1, 3, 4) * 10
    path = write_database(tmp_path / "db", raw_records([image]))
    write_blob(tmp_path / "mean", image[None] / 2, legacy=True)
    transform = f'crop_size: 2 mirror: true scale: 0.2 mean_file: "{tmp_path.as_posix()}/mean"'
    seen, counts = np.unique(batch(data(path, transform, TRAIN, 2400), 0)[0], axis=0, return_counts=True)
    crops = [
        image[:, y : y + 2, x : x + 2][..., ::s] / 10 for y in (0, 1) for x in (0, 1, 2) for s in (1, -1)
    ]
    np.testing.assert_allclose(seen, np.unique(crops, axis=0), rtol=1e-6)
    assert counts.min() > 150 and counts.max() < 250


@pytest.mark.parametrize(
    "size, crop, window",
    [((8, 12), 0, np.s_[1:7, 2:10]), ((8, 12), 4, np.s_[2:6, 4:8]), ((4, 4), 4, np.s_[:, :])],
    ids=["larger_than_the_image", "larger_and_cropped", "as_large_as_the_crop"],
)
def test_a_mean_of_another_size_is_centred(database, tmp_path, size, crop, window):
    mean = pixels(3, *size, seed=1).astype(np.float32)
    write_blob(tmp_path / "mean", mean[None], legacy=True)
    found = batch(data(database, f'crop_size: {crop} mean_file: "{tmp_path.as_posix()}/mean"'), 0)[0]
    np.testing.assert_array_equal(found, (ITEMS[:3, :, 1:5, 2:6] if crop else ITEMS[:3]) - mean[:, *window])


def test_encoded_and_float_records(tmp_path):
    png = write_image(tmp_path / "a.png", ITEMS[0, :1]).read_bytes()
    floats = Datum(channels=3, height=6, width=8, float_data=ITEMS[1].ravel() / 4)
    records = [Datum(data=png, encoded=True).SerializeToString(), floats.SerializeToString()]
    path = write_database(tmp_path / "db", records)
    found = batch(data(path, "force_color: true", size=2), 0)[0]
    np.testing.assert_array_equal(found, [ITEMS[0, [0, 0, 0]], ITEMS[1] / 4])
    with pytest.raises(CaffeError, match="1x6x8 and of 3x6x8(?s:.*)force_color"):
        batch(data(path, size=2), 0)


def test_records_from_other_writers_give_the_same_batch(tmp_path):
    plain = raw_records(ITEMS[:4], [300, -1, None, 2])
    plain[3] += Datum(encoded=False).SerializeToString()
    label_first = Datum(label=2).SerializeToString() + raw_records(ITEMS[3:4], [None])[0]
    for name, records in (("plain", plain), ("mixed", [*plain[:3], label_first])):
        items, labels = batch(data(write_database(tmp_path / name, records), size=4), 0)
        assert labels.tolist() == [300, -1, 0, 2] and (items == ITEMS[:4]).all()


def test_reading_changes_nothing_and_keeps_nobody_out(any_database, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    before = {file.name: file.read_bytes() for file in any_database.iterdir()}
    for path in [*any_database.iterdir(), any_database]:
        path.chmod(0o555)
    layers = [data(any_database), data(any_database)]
    assert [batch(layer, 1)[1].tolist() for layer in layers] == [[3, 4, 5]] * 2
    assert {file.name: file.read_bytes() for file in any_database.iterdir()} == before
    del layers
    assert not os.listdir(tmp_path / "scratch")
    any_database.chmod(0o755)


def test_a_script_can_open_the_lmdb_that_a_net_reads(database):
    layer = data(database)
    batch(layer, 0)
    with lmdb.open(str(database), readonly=True) as store:
        assert store.stat()["entries"] == 7


def test_solvers_side_by_side_take_records_in_turn(database, monkeypatch):
    monkeypatch.setattr(ranks._place, "count", 2)
    monkeypatch.setattr(ranks._place, "rank", 1)
    assert batch(data(database, phase=TRAIN), 1)[1].tolist() == [0, 2, 4]
    assert batch(data(database, phase=TEST), 1)[1].tolist() == [3, 4, 5]


@pytest.mark.parametrize("setting", ["scale: 0.5", "mirror: true", "crop_size: 3", 'mean_file: "m"'])
def test_a_transform_in_data_param_is_refused_with_the_cure(setting):
    with pytest.raises(CaffeError, match="move it into transform_param") as caught:
        data("db", extra=setting)
    assert caught.value.field == ("data_param", setting.split(":")[0])


def test_suspect_settings_are_noted():
    layer = data("db", "mirror: true", extra="rand_skip: 3 mirror: true")
    assert [warning.field[-1] for warning in layer.warnings] == ["mirror", "rand_skip"]


@pytest.mark.parametrize(
    "transform, message",
    [
        ("crop_size: 7", "crop_size 7 does not fit in an item of 3x6x8"),
        ("mean_value: [1, 2]", "2 mean values"),
        ('mean_value: 1 mean_file: "m"', "both given"),
        ("force_color: true force_gray: true", "both set"),
        ('mean_file: "absent"', "cannot find"),
        ("crop_h: 3", "both a height and a width"),
        ("expand_param { }", "only the AnnotatedData layer"),
    ],
)
def test_a_bad_transform_is_explained(database, transform, message):
    with pytest.raises(CaffeError, match=message):
        data(database, transform).shapes()


@pytest.mark.parametrize(
    "records, message",
    [
        ([], "has no records"),
        ([b"\xff\xff"], "not a Datum"),
        ([Datum(channels=3, height=2, width=2, data=b"abc").SerializeToString()], "3x2x2, but holds 3"),
        (raw_records([ITEMS[0], ITEMS[1, :, :5]]), "3x6x8 and of 3x5x8"),
    ],
)
def test_bad_records_are_explained(tmp_path, records, message):
    with pytest.raises(CaffeError, match=message):
        batch(data(write_database(tmp_path / "db", records)), 0)


@pytest.mark.skipif(os.name == "nt", reason="there, the file has all its pages")
def test_an_lmdb_that_lacks_only_unused_pages_is_read(database):
    with lmdb.open(str(database)) as store:
        for number in range(4):  # so that there are freed pages to reuse
            with store.begin(write=True) as transaction:
                transaction.put(b"z", bytes(100_000 if number == 3 else 1))
                transaction.delete(b"z")
        assert (database / "data.mdb").stat().st_size <= store.info()["last_pgno"] * store.stat()["psize"]
    assert batch(data(database), 2)[1].tolist() == [6, 0, 1]


def test_absent_wrong_and_truncated_databases(database, tmp_path):
    with pytest.raises(MissingData):
        data(tmp_path / "absent").shapes()
    with pytest.raises(CaffeError, match="not an LMDB or LevelDB"):
        data(tmp_path).shapes()
    with lmdb.open(str(database), readonly=True) as store:  # on Windows the file has unused pages too
        last_page = store.info()["last_pgno"] * store.stat()["psize"]
    os.truncate(database / "data.mdb", last_page)
    with pytest.raises(CaffeError, match="cut short"):
        data(database).shapes()
