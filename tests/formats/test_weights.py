import struct

import h5py
import numpy as np
import pytest
from google.protobuf import text_format

from minicaffe.errors import CaffeError
from minicaffe.formats import blobs
from minicaffe.formats.state import NetProgress, Progress, State, read_state, write_state
from minicaffe.formats.weights import SavedLayer, read_weights, write_weights
from minicaffe.proto import caffe_pb2 as pb

W = np.arange(6, dtype=np.float32).reshape(2, 3) / 7
B = np.float32([1.5, -2])
both_formats = pytest.mark.parametrize("hdf5", [False, True], ids=["binary", "hdf5"])


def saved(name, *data, **options):
    return SavedLayer(pb.LayerParameter(name=name, type="InnerProduct"), list(data), **options)


def listed(layers):
    return [
        (layer.name, [None if blob is None else blob.tolist() for blob in layer.blobs]) for layer in layers
    ]


def field(tag, body):
    return bytes.fromhex(tag) + bytes([len(body)]) + body


def refusal(read, path, content=None):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(CaffeError) as caught:
        read(path)
    assert path.name in str(caught.value)
    return str(caught.value)


def test_protobuf_reads_what_is_written(tmp_path):
    write_weights(
        tmp_path / "w", "n", [saved("fc", W.T, np.float32(3), B.astype(float), diffs=[-W.T, B[0], B])]
    )
    expected = pb.NetParameter(name="n")
    layer = expected.layer.add(name="fc", type="InnerProduct")
    layer.blobs.add(shape={"dim": [3, 2]}, data=W.T.ravel(), diff=-W.T.ravel())
    layer.blobs.add(data=[3], diff=[1.5])
    layer.blobs.add(shape={"dim": [2]}, double_data=B, double_diff=B)
    assert (tmp_path / "w").read_bytes() == expected.SerializeToString()


@pytest.mark.parametrize(
    "text, kind, shape",
    [
        ('layer { name: "a" type: "Bias" blobs { shape { dim: 2 } data: [1, 2] } }', "Bias", (2,)),
        ('layer { name: "a" blobs { shape { dim: 2 } data: [8, 9] double_data: [1, 2] } }', "", (2,)),
        ('layers { name: "a" type: INNER_PRODUCT blobs { LEGACY } }', "InnerProduct", (1, 1, 1, 2)),
        ('layers { layer { name: "a" type: "conv" blobs { LEGACY } } }', "Convolution", (1, 1, 1, 2)),
        ('layer { name: "a" blobs { LEGACY shape { dim: 2 } } }', "", (1, 1, 1, 2)),
    ],
)  # fmt: skip
def test_every_syntax_is_read(tmp_path, text, kind, shape):
    net = text_format.Parse(
        text.replace("LEGACY", "num: 1 channels: 1 height: 1 width: 2 data: [1, 2]"), pb.NetParameter()
    )
    (tmp_path / "w").write_bytes(net.SerializeToString())
    ((name, found, (blob,)),) = read_weights(tmp_path / "w")
    assert (name, found, blob.shape, blob.ravel().tolist()) == ("a", kind, shape, [1, 2])


@pytest.mark.parametrize(
    "values",
    [
        b"\x50\x02" + field("62", struct.pack("<2e", 1.5, -2)),
        b"\x50\x01" + field("62", struct.pack("<2f", 1.5, -2)),
        b"\x2d" + struct.pack("<f", 1.5) + b"\x2d" + struct.pack("<f", -2),
        field("2a", struct.pack("<f", 1.5)) + field("2a", struct.pack("<f", -2)),
    ],
    ids=["raw_half", "raw_float", "unpacked", "in_pieces"],
)
def test_a_forks_colliding_fields_are_skipped_and_its_values_read(tmp_path, values):
    # 143 is input_param and 145 is parameter_param to BVLC, and neither would parse.
    foreign = field("fa08", b"\x0d\0\0\0\0\xff") + bytes.fromhex("880907")
    layer = field("0a", b"a") + foreign + field("3a", field("3a", b"\x0a\x01\x02") + values)
    (tmp_path / "w").write_bytes(field("a206", layer))
    ((_, _, (blob,)),) = read_weights(tmp_path / "w")
    assert blob.dtype == np.float32
    assert blob.tolist() == [1.5, -2]


@both_formats
def test_awkward_and_repeated_names_survive(tmp_path, hdf5):
    names = ["conv1", "conv1/0", "conv1/7x7", "", ".", "卷积 1", "a%2Fb", "x%%1", "conv1", "conv1"]
    write_weights(tmp_path / "w", "n", [saved(name, B + i) for i, name in enumerate(names)], hdf5)
    found = listed(read_weights(tmp_path / "w"))
    expected = [(name, [(B + i).tolist()]) for i, name in enumerate(names)]
    assert sorted(found) == sorted(expected)
    assert [row for row in found if row[0] == "conv1"] == [row for row in expected if row[0] == "conv1"]


def test_hdf5_has_caffes_layout(tmp_path):
    layers = [saved("fc", W, B, diffs=[-W, -B], owned=[False, True]), saved("relu")]
    write_weights(tmp_path / "w", "n", layers, hdf5=True)
    with h5py.File(tmp_path / "w") as file:
        assert (list(file["data"]), list(file["data/fc"])) == (["fc", "relu"], ["1"])
        np.testing.assert_array_equal(file["diff/fc/0"], -W)
    assert listed(read_weights(tmp_path / "w")) == [("fc", [None, B.tolist()]), ("relu", [])]


@pytest.mark.parametrize(
    "content, said",
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>404</html>", "is an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d\n", "is a Git LFS pointer"),
        (b'name: "net"\nlayer { }\n', "is a text file"),
        (b"PK\x03\x04\x14\0\0\0", "is an archive"),
        (bytes(5000), "full of zeros"),
        (b"\x12\x01" + bytes(30), "import-mxnet"),
        (b"\x0a\x01n", "holds no layers"),
        (b"\x0a\x01n" + bytes(100), "is damaged"),
        (field("a206", field("0a", b"a") + field("3a", field("3a", b"\x0a\x01\x02"))), 'layer "a", a blob'),
        (field("a206", field("3a", field("3a", field("0a", b"\xff\xff\x7f" * 2)))), "outside the limit"),
        (field("a206", field("3a", field("3a", field("0a", b"\x01" * 33)))), "33 axes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_weights_file_is_named_for_what_it_is(tmp_path, content, said):
    assert said in refusal(read_weights, tmp_path / "bad.caffemodel", content)


@both_formats
def test_truncated_files(tmp_path, hdf5):
    write_weights(tmp_path / "w", "n", [saved("fc", W, B)], hdf5)
    write_state(tmp_path / "s", State(5, "w", 0, [W, B]), hdf5)
    for read, path in ((read_weights, tmp_path / "w"), (read_state, tmp_path / "s")):
        assert "is truncated" in refusal(read, path, path.read_bytes()[:-9])


@both_formats
def test_weights_and_state_mistaken_for_each_other_get_the_right_flag(tmp_path, hdf5):
    write_weights(tmp_path / "w", "n", [saved("fc", W)], hdf5)
    write_state(tmp_path / "s", State(0, "w", 0, [W]), hdf5)
    assert "is a solver state" in (said := refusal(read_weights, tmp_path / "s"))
    assert "resume from it with --snapshot" in said
    assert "give it with --weights" in refusal(read_state, tmp_path / "w")


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "w", "wb") as file:
        file.truncate(17 << 30)
    assert "limit of 16 GiB" in refusal(read_weights, tmp_path / "w")


def test_hdf5_cannot_claim_memory_or_reach_other_files(tmp_path):
    with h5py.File(tmp_path / "huge", "w") as file:
        file.create_dataset("data/fc/0", (40000, 40000), "f4", chunks=True)
    assert "more values than it can hold" in refusal(read_weights, tmp_path / "huge")
    (tmp_path / "other").write_bytes(B.tobytes())
    with h5py.File(tmp_path / "outer", "w") as file:
        file.create_dataset("data/fc/0", (2,), "f4", external=[(tmp_path / "other", 0, 8)])
    assert "other files" in refusal(read_weights, tmp_path / "outer")


@both_formats
def test_state_round_trip(tmp_path, hdf5):
    progress = Progress("Adam", 2**64 - 1, [NetProgress([3, 2**40], {1: [W, B]}), NetProgress([])])
    write_state(tmp_path / "s", State(7, "dossier é/w", 2, [W] * 11 + [B], progress), hdf5)
    state = read_state(tmp_path / "s")
    assert (state.iter, state.learned_net, state.current_step) == (7, "dossier é/w", 2)
    np.testing.assert_equal(state.history, [W] * 11 + [B])
    assert (state.progress.solver_type, state.progress.seed) == ("Adam", 2**64 - 1)
    assert [net.counts for net in state.progress.nets] == [[3, 2**40], []]
    np.testing.assert_equal(state.progress.nets[0].carried, {1: [W, B]})


def test_a_state_passes_to_and_from_protobuf(tmp_path):
    theirs = pb.SolverState(
        iter=7, learned_net="w", current_step=2, history=[{"shape": {"dim": [2]}, "data": B}]
    )
    (tmp_path / "s").write_bytes(theirs.SerializeToString())
    state = read_state(tmp_path / "s")
    assert state.progress is None
    write_state(tmp_path / "s", state)
    assert pb.SolverState.FromString((tmp_path / "s").read_bytes()) == theirs


def test_a_state_from_a_later_release_is_refused(tmp_path):
    content = pb.SolverState(iter=1, progress={"version": 2}).SerializeToString()
    assert "format 2" in refusal(read_state, tmp_path / "s", content)


def test_mean_files(tmp_path):
    mean = np.full((3, 50, 50), 127.3, np.float32)  # no byte of it is a control character, as in text
    blobs.write_blob(tmp_path / "new", mean)
    blobs.write_blob(tmp_path / "old", mean, legacy=True)
    np.testing.assert_array_equal(blobs.read_blob(tmp_path / "new"), mean, strict=True)
    np.testing.assert_array_equal(blobs.read_blob(tmp_path / "old"), mean[None], strict=True)
    old = pb.BlobProto.FromString((tmp_path / "old").read_bytes())
    assert (old.num, old.channels, old.height, old.width) == (1, 3, 50, 50)
    assert "such as a mean image" in refusal(read_weights, tmp_path / "old")
    assert "is truncated" in refusal(blobs.read_blob, tmp_path / "old", old.SerializeToString()[:99])


def test_messages_and_arrays():
    blob = blobs.array_to_blob(W, -W)
    assert blob == pb.BlobProto(shape={"dim": [2, 3]}, data=W.ravel(), diff=-W.ravel())
    np.testing.assert_array_equal(blobs.blob_to_array(blob, diff=True), -W)
    with pytest.raises(CaffeError, match="2x3 holds 1 values"):
        blobs.blob_to_array(pb.BlobProto(shape={"dim": [2, 3]}, data=[1]))
