"""Our reader of LMDB files, against the library that writes them."""

import os
from pathlib import Path

import lmdb
import numpy as np
import pytest
import sketch
from stores import pixels, raw_records, write_database

from minicaffe import CaffeError
from minicaffe.data.databases import open_database
from minicaffe.data.lmdb_file import Tree

WRITES_VERSION_1 = int(lmdb.__version__.split(".")[0]) >= 3 and os.name != "nt"  # it fails under Wine
VERSIONS = [{}, *[{"lib_version": 1}] * WRITES_VERSION_1]


def written(count, longest, **options):
    """A deep tree with odd keys, values on pages of their own, and deletions. Gives its pairs."""
    random = np.random.default_rng(count)
    with lmdb.open("db", map_size=1 << 28, sync=False, **options) as store:
        for _ in range(3):
            with store.begin(write=True) as transaction:
                for _ in range(count):
                    transaction.put(
                        random.bytes(random.integers(1, 200)), random.bytes(random.integers(longest))
                    )
                for key in list(transaction.cursor().iternext(values=False))[1::7]:
                    transaction.delete(key)
        with store.begin() as transaction:
            return list(transaction.cursor())


@pytest.mark.parametrize("options", VERSIONS, ids=str)
@pytest.mark.parametrize("count, longest", [(0, 1), (1, 10), (1500, 100), (100, 20_000)])
def test_every_record_is_found_from_any_key(count, longest, options):
    pairs = written(count, longest, **options)
    tree = Tree(Path("db/data.mdb").read_bytes())
    assert list(tree.scan(b"", True)) == pairs
    keys = [key for key, _ in pairs]
    for at, key in enumerate(keys):
        assert next(tree.scan(key, False)) == key
        assert [next(tree.scan(key + b"\0", False), None)] == (keys[at + 1 : at + 2] or [None])


@pytest.mark.skipif(os.name == "nt", reason="there, the file is mostly room to grow")
def test_a_damaged_file_gives_an_error_or_records_but_never_a_crash():
    written(60, 3000)
    whole, random, errors = Path("db/data.mdb").read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        content = np.frombuffer(whole, np.uint8).copy()
        content[random.integers(len(whole) // 4096, size=4) * 4096 + random.integers(40, size=4)] = 255
        content[: random.choice([len(whole), random.integers(len(whole))])].tofile("db/data.mdb")
        try:
            list(open_database(Path("db")).chunks())
        except CaffeError:
            errors += 1
    assert errors


@pytest.mark.skipif(os.name == "nt", reason="there, a file that is mapped cannot grow")
def test_a_script_may_hold_or_open_the_database_at_any_moment():
    items = pixels(4, 1, 2, 2)
    write_database("db", raw_records(items))
    layer = 'd Data > x data_param { source: "db" batch_size: 2 backend: LMDB }'
    with lmdb.open("db") as held, held.begin() as transaction:
        net = sketch.net(layer)
        np.testing.assert_array_equal(net.forward()["x"], items[:2])
        assert transaction.stat()["entries"] == 4
    with open_database(Path("db"))._scanning(), lmdb.open("db") as opened:  # as while a batch is prefetched
        assert opened.stat()["entries"] == 4
