import pytest
from google.protobuf import text_format

from minicaffe.cli import main
from minicaffe.proto import caffe_pb2 as pb

# Padding by 3 round a 1x1 kernel moves everything by 3.
CROPPED = """
layer { type: "Convolution" bottom: "x" top: "y" convolution_param { kernel_size: 1 pad: 3 } }
layer { name: "crop" type: "Crop" bottom: "y" bottom: "x" top: "z" }
"""
OLD_CROPPED = (
    CROPPED.replace("layer", "layers").replace('"Convolution"', "CONVOLUTION").replace('"Crop"', "CROP")
)


@pytest.fixture
def upgrade(tmp_path):
    def run(content, command="upgrade", *flags):
        (tmp_path / "in").write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main([command, str(tmp_path / "in"), str(tmp_path / "out"), *flags])
        return (tmp_path / "out").read_bytes() if status == 0 else status

    return run


@pytest.mark.parametrize("command", ["upgrade", "upgrade_net_proto_text"])
def test_a_net(upgrade, command):
    assert (
        upgrade('layers { name: "é" type: RELU }', command).decode()
        == 'layer {\n  name: "é"\n  type: "ReLU"\n}\n'
    )


@pytest.mark.parametrize("command", ["upgrade", "upgrade_solver_proto_text"])
def test_a_solver(upgrade, command):
    assert upgrade("base_lr: 0.01 solver_type: ADAM", command) == b'base_lr: 0.01\ntype: "Adam"\n'


@pytest.mark.parametrize("command", ["upgrade", "upgrade_net_proto_binary"])
def test_weights_keep_their_legacy_shapes(upgrade, command):
    blob = {"num": 1, "channels": 1, "height": 1, "width": 2, "data": [3, 4]}
    old = pb.NetParameter(layers=[{"name": "fc", "type": "INNER_PRODUCT", "blobs": [blob], "blobs_lr": [2]}])
    new = pb.NetParameter(
        layer=[{"name": "fc", "type": "InnerProduct", "blobs": [blob], "param": [{"lr_mult": 2}]}]
    )
    assert upgrade(old.SerializeToString(), command) == new.SerializeToString()


def test_a_forks_modern_weights_pass_unchanged(upgrade):
    content = bytes.fromhex("a20607 0a0161 fa0801ff")  # field 143 is not an InputParameter
    assert upgrade(content) == content


@pytest.mark.parametrize(
    "text, flags, offsets, warned",
    [(CROPPED, ["--crop-offsets"], [3], False), (CROPPED, [], [], True), (OLD_CROPPED, [], [3], False)],
    ids=["asked", "not_asked", "v1"],
)
def test_crop_offsets(upgrade, capsys, text, flags, offsets, warned):
    net = text_format.Parse(upgrade(text, "upgrade", *flags), pb.NetParameter())
    assert net.layer[1].crop_param == pb.CropParameter(offset=offsets)
    assert ('in:3:22: warning: layer "crop"' in capsys.readouterr().err) == warned


def test_unreadable_input_writes_nothing(upgrade, tmp_path, capsys):
    assert (upgrade("layer {"), upgrade("base_lr: 1", "upgrade_net_proto_text")) == (1, 2)
    assert upgrade("layer { }".encode("utf-16")) == 1
    assert "UTF-16" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
