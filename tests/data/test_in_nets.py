"""Data layers inside nets and solvers."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from stores import pixels, raw_records, read_database, write_database

import minicaffe
from minicaffe.cli import main
from minicaffe.errors import CaffeError

ITEMS = pixels(6, 1, 2, 3)
MEMORY = """layer { name: "m" type: "MemoryData" top: "data" top: "label"
  memory_data_param { batch_size: 2 channels: 1 height: 2 width: 3 } }"""
DATA = """layer { name: "d" type: "Data" top: "data" top: "label"
  data_param { source: "db" batch_size: 4 backend: LMDB } transform_param { scale: 0.01 %s } }"""
FC = """layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
  inner_product_param { num_output: 6 weight_filler { type: "xavier" } } }"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_database("db", raw_records(ITEMS))


def net_of(text):
    Path("net.prototxt").write_text(text)
    return minicaffe.Net("net.prototxt", minicaffe.TEST)


def test_memory_data_wraps_sees_changes_and_restarts_on_new_arrays():
    net, items, labels = net_of(MEMORY), np.float32(ITEMS), np.arange(6, dtype=np.float32)
    assert net.blobs["label"].data.shape == (2,)
    with pytest.raises(CaffeError, match="set_input_arrays"):
        net.forward()
    net.set_input_arrays(items, labels)
    assert [net.forward()["label"].ravel().tolist() for _ in range(4)] == [[0, 1], [2, 3], [4, 5], [0, 1]]
    assert net.blobs["label"].data.shape == (2, 1, 1, 1)
    items += 1
    np.testing.assert_array_equal(net.forward()["data"], items[2:4])
    net.set_input_arrays(items, labels + 10)
    assert net.forward()["label"].ravel().tolist() == [10, 11]


@pytest.mark.parametrize(
    "items, count, message",
    [
        (ITEMS, 6, "float32"),
        (np.float32(ITEMS[:, :, :1]), 6, "Nx1x2x3"),
        (np.float32(ITEMS), 4, "labels must be 6"),
        (np.float32(ITEMS[:3]), 3, "multiple of batch_size 2"),
    ],
)
def test_memory_data_refuses_what_caffe_refuses(items, count, message):
    with pytest.raises(RuntimeError, match=message):
        net_of(MEMORY).set_input_arrays(items, np.zeros(count, np.float32))


def test_dummy_data_fills_constants_once_and_the_rest_each_pass():
    net = net_of("""layer { name: "d" type: "DummyData" top: ["a", "b", "c"] dummy_data_param {
      num: 2 channels: [1, 1, 3] height: 1 width: 1
      data_filler { value: 7 } data_filler { value: 8 } data_filler { type: "gaussian" } } }""")
    assert net.blobs["a"].data.ravel().tolist() == [7, 7] and net.blobs["c"].data.shape == (2, 3, 1, 1)
    net.blobs["b"].data[0] = 5
    first = net.forward()["c"].copy()
    net.blobs["a"].data[1] = 6
    found = net.forward()
    assert found["a"].ravel().tolist() == [7, 6] and found["b"].ravel().tolist() == [5, 8]
    assert (found["c"] != first).all()


def test_hdf5_output_gets_each_pass():
    output = 'type: "HDF5Output" bottom: ["data", "label"] hdf5_output_param { file_name: "o.h5" }'
    net = net_of(DATA % "" + f"layer {{ {output} }}")
    net.forward(), net.forward()
    with h5py.File("o.h5") as file:
        assert file["label"][...].ravel().tolist() == [0, 1, 2, 3, 4, 5, 0, 1]


def test_a_fault_in_the_data_names_the_layer_and_its_place():
    with pytest.raises(CaffeError, match='net.prototxt:2:.*layer "d": cannot find "absent"'):
        net_of(DATA.replace('"db"', '"absent"') % "")


def test_a_run_resumed_in_mid_epoch_is_the_unbroken_run():
    loss = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: ["fc", "label"] top: "loss" }'
    Path("net.prototxt").write_text(DATA % "crop_size: 2 mirror: true" + FC + loss)
    Path("solver").write_text(
        'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" snapshot: 4 snapshot_prefix: "s"'
    )
    unbroken, resumed = minicaffe.get_solver("solver"), minicaffe.get_solver("solver")
    unbroken.step(7)
    resumed.restore("s_iter_4.solverstate")
    resumed.step(3)
    np.testing.assert_array_equal(resumed.net.params["fc"][0].data, unbroken.net.params["fc"][0].data)


def test_extract_features(capsys):
    net = net_of(DATA % "" + FC)
    net.save("weights")
    weights = net.params["fc"][0].data
    assert (
        main(["extract_features", "weights", "net.prototxt", "fc,data", "fc_db,data_db", "2", "lmdb", "CPU"])
        == 0
    )
    found = read_database("fc_db")
    assert list(found) == [f"{number:010d}" for number in range(8)]
    assert {(d.channels, d.height, d.width, d.HasField("label")) for d in found.values()} == {
        (6, 1, 1, False)
    }
    expected = (ITEMS.reshape(6, 6) * 0.01 @ weights.T)[[0, 1, 2, 3, 4, 5, 0, 1]]
    np.testing.assert_allclose([datum.float_data for datum in found.values()], expected, atol=1e-5)
    assert read_database("data_db")["0000000000"].width == 3
    assert main(["extract-features", "weights", "net.prototxt", "fcc", "other", "1", "lmdb"]) == 1
    assert 'did you mean "fc"' in capsys.readouterr().err and not Path("other").exists()
