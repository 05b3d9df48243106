import copy
import csv
import runpy
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, text_format

from minicaffe.proto import caffe_pb2 as pb

PACKAGE = Path(pb.__file__).parent
Field = descriptor_pb2.FieldDescriptorProto
(SCHEMA,) = descriptor_pb2.FileDescriptorSet.FromString((PACKAGE / "caffe.desc").read_bytes()).file
MESSAGES = {message.name: message for message in SCHEMA.message_type}
with open(Path(__file__).with_name("bvlc_schema.tsv")) as table:
    BVLC = list(csv.DictReader(table, delimiter="\t"))


def test_generated_files_are_fresh(tmp_path):
    pytest.importorskip("grpc_tools")
    runpy.run_path(Path(__file__).parents[2] / "proto" / "generate.py")["generate"](tmp_path)
    cure = "run python proto/generate.py"
    assert (tmp_path / "caffe.desc").read_bytes() == (PACKAGE / "caffe.desc").read_bytes(), cure
    fresh, kept = ((folder / "caffe_pb2.pyi").read_text().splitlines()[0] for folder in (tmp_path, PACKAGE))
    assert fresh == kept, cure


def test_every_bvlc_field_keeps_its_number_type_and_default():
    for row in (row for row in BVLC if row["kind"] == "field"):
        (field,) = (field for field in MESSAGES[row["scope"]].field if field.name == row["name"])
        kind = Field.Type.Name(field.type).removeprefix("TYPE_").lower()
        kind += field.type_name.replace(".caffe.", ":")
        label = Field.Label.Name(field.label).removeprefix("LABEL_").lower()
        found = (str(field.number), label, kind, field.default_value, field.options.packed)
        assert found == (row["number"], row["label"], row["type"], row["default"], bool(row["packed"]))


def test_every_bvlc_enum_value_keeps_its_number():
    for row in (row for row in BVLC if row["kind"] == "value"):
        enum = pb.DESCRIPTOR.pool.FindEnumTypeByName(f"caffe.{row['scope']}")
        assert enum.values_by_name[row["name"]].number == int(row["number"])


def test_fields_added_to_bvlc_messages_are_numbered_from_1000():
    theirs = {(row["scope"], row["name"]) for row in BVLC if row["kind"] == "field"}
    for scope in {scope for scope, _ in theirs}:
        added = [field for field in MESSAGES[scope].field if (scope, field.name) not in theirs]
        assert all(field.number >= 1000 for field in added), scope


@pytest.mark.parametrize(
    "text, wire",  # worked out by hand from protobuf's encoding rules
    [
        ('name: "d" dropout_param { dropout_ratio: 0.25 }', "0a0164 e206 05 0d0000803e"),
        ("dropout_param { scale_train: false sample_weights_test: true }", "e206 06 c03e00 c83e01"),
        ("blobs { shape { dim: 1 } data: 1 }", "3a0b 2a040000803f 3a030a0101"),
        ("permute_param { order: 2 }", "c23e 02 0802"),
    ],
)
def test_wire_format(text, wire):
    assert text_format.Parse(text, pb.LayerParameter()).SerializeToString() == bytes.fromhex(wire)


def test_module_reads_like_one_from_protoc():
    assert (pb.TRAIN, pb.TEST, pb.Phase.Name(1), pb.Phase.Value("TRAIN")) == (0, 1, "TEST", 0)
    assert pb.PoolingParameter.AVE == pb.PoolingParameter.PoolMethod.Value("AVE") == 1
    net = pb.NetParameter(layer=[pb.LayerParameter(name="a")])
    assert copy.deepcopy(net) == net
    assert isinstance(net.layer[0], pb.LayerParameter)
