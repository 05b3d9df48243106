"""A Predictor that is shared."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import minicaffe
from minicaffe.prediction import Predictor


def test_one_predictor_serves_many_threads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sum.prototxt").write_text("""
    layer { name: "input" type: "Input" top: "x" input_param { shape { dim: [1, 50000] } } }
    layer { name: "y" type: "Reduction" bottom: "x" top: "y" reduction_param { axis: 1 } }""")
    minicaffe.Net("sum.prototxt", minicaffe.TEST).save("sum.caffemodel")
    predictor = Predictor("sum.prototxt", "sum.caffemodel")
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda k: predictor(np.full((1 + k % 3, 50000), k, np.float32)), range(100))
    assert [each.outputs["y"].tolist() for each in found] == [[50000 * k] * (1 + k % 3) for k in range(100)]
