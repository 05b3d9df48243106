"""Our reader and writer of LevelDB's files, against the library itself where it can be installed."""

import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from minicaffe import log
from minicaffe.data import leveldb
from minicaffe.data.databases import open_database
from minicaffe.errors import CaffeError

RECORDED = Path(__file__).parents[1] / "conformance/data"


def random_pairs(rng, count):
    """Keys that recur and share long beginnings, and values of all sizes that compress or do not."""
    for _ in range(count):
        key = b"k" * int(rng.choice([0, 3, 200])) + b"%d" % rng.integers(150)
        size = int(
            rng.choice([0, 20, 127, 128, 900, 16_384, 70_000], p=[0.1, 0.3, 0.1, 0.1, 0.3, 0.05, 0.05])
        )
        yield key, rng.bytes(size) if rng.random() < 0.5 else rng.bytes(1) * size


def assert_holds(folder, wanted):
    reader, pairs = leveldb.Reader(folder), sorted(wanted.items())
    for start in (
        b"",
        b"7",
        b"kkk",
        b"kkk75\0",
        pairs[0][0],
        pairs[len(pairs) // 2][0],
        pairs[-1][0],
        b"z",
        b"",
    ):
        assert list(reader.items(start)) == [pair for pair in pairs if pair[0] >= start]


@pytest.mark.parametrize("seed", range(6))
def test_reading_what_the_library_wrote(seed, tmp_path, monkeypatch):
    plyvel, rng, wanted = pytest.importorskip("plyvel"), np.random.default_rng(seed), {}
    monkeypatch.setattr(leveldb.reader, "KEPT_BYTES", 100_000)
    options = {
        "write_buffer_size": 1 << 16,
        "compression": ["snappy", None][seed % 2],
        "bloom_filter_bits": seed,
    }
    for session in range(3):
        with plyvel.DB(str(tmp_path), create_if_missing=True, **options) as store, store.snapshot():
            for key, value in random_pairs(rng, 250):
                if rng.random() < 0.25:
                    store.delete(key), wanted.pop(key, None)
                else:
                    store.put(key, wanted.update({key: value}) or value)
            if session == seed % 3:
                store.compact_range(start=b"0", stop=b"kkk5")
        assert_holds(tmp_path, wanted)


@pytest.mark.parametrize("in_order", [True, False])
def test_what_we_write_is_read_by_us_and_by_the_library(in_order, tmp_path):
    pairs, writer = list(random_pairs(np.random.default_rng(0), 600)), leveldb.Writer(tmp_path)
    pairs = sorted(dict(pairs).items()) if in_order else pairs
    for start in range(0, 700, 3 if in_order else 50):  # so many tables that the manifest spans blocks
        writer.add(pairs[start : start + (3 if in_order else 50)])
    writer.finish()
    assert_holds(tmp_path, wanted := dict(pairs))
    with pytest.importorskip("plyvel").DB(str(tmp_path), paranoid_checks=True) as store:
        assert list(store.iterator(verify_checksums=True)) == sorted(wanted.items())
        assert {key: store.get(key) for key in wanted} == wanted
        store.put(pairs[0][0], b"new")
        store.compact_range(start=b"0", stop=b"z")
    assert_holds(tmp_path, wanted | {pairs[0][0]: b"new"})


def recorded(name, tmp_path):
    return shutil.copytree(RECORDED / name / f"{name}_db", tmp_path / "db")


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name, pattern, damage, message",
    [
        ("leveldb_table_mean_file", "*.ldb", lambda path: flip(path, 30), r"\d.ldb: .* fails its checksum"),
        ("leveldb_table_mean_file", "*.ldb", lambda path: flip(path, -1), "does not end as a table"),
        ("leveldb_table_mean_file", "*.ldb", lambda path: os.truncate(path, 100), "it has 100 of its"),
        ("leveldb_table_mean_file", "*.ldb", os.remove, r"table \d+.ldb is missing"),
        ("leveldb_table_mean_file", "MANIFEST*", lambda path: flip(path, 20), "fails its checksum"),
        ("leveldb_table_mean_file", "MANIFEST*", lambda path: os.truncate(path, 0), "is incomplete"),
        ("leveldb_table_mean_file", "CURRENT", lambda path: path.write_text("../x"), "not name a manifest"),
        ("leveldb_log_spans_blocks", "*.log", lambda path: flip(path, 33_000), r"\d.log fails its checksum"),
    ],
)
def test_damage_is_named(name, pattern, damage, message, tmp_path):
    damage(next(recorded(name, tmp_path).glob(pattern)))
    with pytest.raises(CaffeError, match=f"cannot read the LevelDB .*{message}"):
        len(open_database(tmp_path / "db"))


def test_an_unfinished_write_is_left_out_with_a_warning(tmp_path):
    (path,) = recorded("leveldb_log_spans_blocks", tmp_path).glob("*.log")
    whole = len(open_database(path.parent))
    os.truncate(path, path.stat().st_size - 1)
    with log.held() as records:
        assert len(open_database(path.parent)) < whole
    assert [record.levelno for record in records] == [logging.WARNING]


def test_old_table_names_and_windows_line_ends(tmp_path):
    folder = recorded("leveldb_table_mean_file", tmp_path)
    wanted = list(open_database(folder).chunks())
    for table in list(folder.glob("*.ldb")):
        table.rename(table.with_suffix(".sst"))
    (folder / "CURRENT").write_bytes((folder / "CURRENT").read_bytes().replace(b"\n", b"\r\n"))
    files = {path: path.read_bytes() for path in folder.iterdir()}
    assert list(open_database(folder).chunks()) == wanted != []
    assert {path: path.read_bytes() for path in folder.iterdir()} == files
