"""The layers of docs/extending.md, as a user would define them."""

import re
from pathlib import Path

import numpy as np
import pytest
import sketch

from minicaffe import draw
from minicaffe.convert.to_onnx import export
from minicaffe.inspection.summary import summarize
from minicaffe.layers import registry
from minicaffe.layers.base import Family

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def defined(monkeypatch):
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    names = {"__name__": "mine"}
    exec(BLOCKS[0] + BLOCKS[1], names)
    return names


def test_the_first_recipe_runs(defined):
    net = sketch.net(f"in Input > x {sketch.shaped((2,))}\n it Softsign x > y")
    assert net.forward(x=[-1, 3])["y"].tolist() == [-0.5, 0.75]
    assert net.backward(y=[4, 16])["x"].tolist() == [1, 1]


def test_a_users_layer_describes_itself(defined, tmp_path):
    defined["SumOfPairs"].multiply_adds = lambda self, x: int(np.prod(x))
    net = sketch.net(
        f"""in Input > x {sketch.shaped((1, 2, 6, 8))}
        it SumOfPairs x > y
        c Convolution y > z {sketch.conv(1, 3)}"""
    )
    _, own, after = summarize(net.graph)
    assert (own.flops, own.receptive_field, after.receptive_field) == (192, (1, 2), (3, 6))
    assert Family.POOLING.value in draw.overview(net.graph).to_string()
    exported, agreements = export(net, tmp_path / "net.onnx")
    assert "AveragePool" in [node.op_type for node in exported.model.graph.node]
    assert agreements[0].outputs < 1e-5
