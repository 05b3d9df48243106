"""Seeded random inputs: valid ones round-trip, and mutated ones are read or refused."""

import fuzz
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from minicaffe.formats import prototxt
from minicaffe.formats.outline import is_repeated
from minicaffe.formats.state import State, read_state, write_state
from minicaffe.formats.weights import SavedLayer, read_weights, write_weights
from minicaffe.proto import caffe_pb2 as pb

seeded = settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
shapes = array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=3)
blob_lists = st.lists(arrays(st.sampled_from(["<f4", "<f8"]), shapes), max_size=3)


@st.composite
def messages(draw, descriptor):
    """Any message of this type, as a dictionary."""
    result = {}
    for field in draw(st.lists(st.sampled_from(list(descriptor.fields)), min_size=1, max_size=5)):
        if field.message_type:
            values = messages(field.message_type)
        elif field.enum_type:
            values = st.sampled_from([value.number for value in field.enum_type.values])
        elif field.type == field.TYPE_BYTES:
            values = st.binary()
        else:
            values = {
                field.CPPTYPE_STRING: st.text(),
                field.CPPTYPE_BOOL: st.booleans(),
                field.CPPTYPE_FLOAT: st.floats(width=32, allow_nan=False),
            }.get(field.cpp_type, st.integers(0, 2**31 - 1))
        result[field.name] = draw(st.lists(values, max_size=3) if is_repeated(field) else values)
    return result


def exactly(blobs):
    return [(blob.dtype if blob.size else None, blob.shape, blob.tobytes()) for blob in blobs]


@seeded
@given(layers=st.lists(messages(pb.LayerParameter.DESCRIPTOR), min_size=1, max_size=4), name=st.text())
def test_any_net_round_trips_as_text_with_every_field_located(tmp_path, layers, name):
    net = pb.NetParameter(name=name, layer=layers)
    prototxt.write(net, tmp_path / "n")
    document = prototxt.read(tmp_path / "n")
    assert document.message == net
    for index, layer in enumerate(net.layer):
        for field, _ in layer.ListFields():
            position = document.locate("layer", index, field.name)
            assert position.text[position.column - 1 :].startswith(field.name)


@seeded
@given(layers=st.lists(st.tuples(st.text(), blob_lists), min_size=1, max_size=4), hdf5=st.booleans())
def test_any_weights_round_trip_bit_for_bit(tmp_path, layers, hdf5):
    saved = [SavedLayer(pb.LayerParameter(name=name), blobs) for name, blobs in layers]
    write_weights(tmp_path / "w", "n", saved, hdf5)
    found = sorted(read_weights(tmp_path / "w"), key=lambda layer: layer.name)
    expected = sorted(layers, key=lambda layer: layer[0])
    assert [(name, exactly(blobs)) for name, _, blobs in found] == [(n, exactly(b)) for n, b in expected]


@seeded
@given(iteration=st.integers(0, 2**31 - 1), history=blob_lists, hdf5=st.booleans())
def test_any_state_round_trips_bit_for_bit(tmp_path, iteration, history, hdf5):
    write_state(tmp_path / "s", State(iteration, "w", 0, history), hdf5)
    state = read_state(tmp_path / "s")
    assert (state.iter, exactly(state.history)) == (iteration, exactly(history))


@pytest.mark.parametrize("target", fuzz.targets())
def test_mutated_files_are_read_or_refused(tmp_path, target):
    accepted = []
    with np.errstate(all="ignore"):
        for content in fuzz.inputs(target, 200, seed=0):
            (tmp_path / "input").write_bytes(content)
            accepted.append(fuzz.attempt(target, tmp_path / "input"))
    assert any(accepted) and not all(accepted)
