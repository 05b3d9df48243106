import math
import shutil
from pathlib import Path

import pytest
from runs import run

from minicaffe.training.logs import RATE, read_curves
from minicaffe.training.plot import draw

pytest.importorskip("matplotlib")

CAFFES = Path(__file__).with_name("caffe.log")  # recorded from Caffe 1.0.0


def test_caffes_log():
    assert read_curves(CAFFES) == {
        ("train", "loss"): {0: 2.64117, 10: 0.0114292, 20: 0.0114245},
        ("test", "loss"): {0: 2.74637, 10: 0.00852776, 20: 5.81751e-06},
        ("test", "accuracy"): {0: 0, 10: 1, 20: 1},
        RATE: {0: 0.1, 10: 0.1},
    }


def test_several_test_nets_outputs_of_several_values_nan_and_a_restart():
    Path("log").write_text("""\
        I] Iteration 5, Testing net (#0)
        I]     Test net output #0: per class = 0.5
        I]     Test net output #1: per class = 1
        I] Iteration 5, Testing net (#1)
        I]     Test net output #0: loss3/top-1 = 0.25
        I] Iteration 5, loss = -nan
        I] Iteration 9, loss = 7
        I] Resuming from a_iter_5.solverstate
        I] Iteration 6, loss = 1e+02""")
    curves = read_curves(Path("log"))
    assert math.isnan(curves["train", "loss"].pop(5))
    assert curves == {
        ("test", "per class"): {5: 0.75},
        ("test 1", "loss3/top-1"): {5: 0.25},
        ("train", "loss"): {6: 100},
    }


def test_each_quantity_has_a_panel_and_each_run_a_colour():
    figure = draw({"a": read_curves(CAFFES), "b": {("test", "accuracy"): {3: 0.5}}})
    assert [axes.get_title() for axes in figure.axes] == ["loss", "accuracy", "learning rate"]
    lines = {line.get_color(): line.get_xydata().tolist() for line in figure.axes[1].lines}
    assert lines == {"C0": [[0, 0], [10, 1], [20, 1]], "C1": [[3, 0.5]]}
    assert [text.get_text() for text in figure.legends[0].texts] == ["a, test", "a, train", "b, test"]


def test_the_command_overlays_a_run_and_a_log_whose_name_stays_text():
    run("minicaffe train tiny.prototxt --iterations 4")
    shutil.copy(CAFFES, r"_$\nope$ <b>.log")
    run(r"minicaffe plot runs/tiny '_$\nope$ <b>.log' -o curves.svg")
    picture = Path("curves.svg").read_text()
    assert "runs/tiny, train" in picture and "&lt;b&gt;.log, test" in picture


@pytest.mark.parametrize(
    "words, said",
    [("tiny.prototxt", "no training or test results"), ("absent", "cannot open"), ("log -o x.abc", "format")],
)
def test_mistakes(words, said):
    shutil.copy(CAFFES, "log")
    assert said in run(f"minicaffe plot {words}", status=1)
