"""The commands and code that the manual shows."""

import csv
import re
import runpy
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from runs import HEAD, HIDDEN, INPUT, TINY, run, write_project

import minicaffe
from minicaffe.training import defaults

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
DEPLOY = """input: "data" input_shape { dim: [1, 3, 227, 227] }
layer { name: "pool" type: "Pooling" bottom: "data" top: "pool"
        pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
"""


def blocks(page, language):
    return "".join(re.findall(rf"```(?:{language})\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def commands_in(page):
    return re.findall(
        r"^(?:mini)?caffe [^|>&;\n]*", blocks(page, "sh|bash").replace("\\\n", ""), re.MULTILINE
    )


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A working folder with the same pictures as files and as arrays. Gives the text of their list."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(defaults, "iterations", lambda *_: 2)
    pixels = np.random.default_rng(0).integers(0, 256, (24, 28, 28), np.uint8)
    names = [f"{kind}/{number}.png" for kind in ("cat", "dog") for number in range(12)]
    for name, image in zip(names, pixels):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("photos", name))
    for name in "train", "test":
        np.savez(name, data=pixels, label=np.arange(24) % 2)
    return "".join(f"{name} 0\n" for name in names)


def caffe_project(listing):
    write_project()
    Path("fragment.prototxt").write_text(HIDDEN)
    Path("photos.txt").write_text(listing)
    Path("caffe.log").write_text(run("caffe train -solver solver.prototxt"))


def bare_net(listing):
    Path("net.prototxt").write_text(TINY)
    Path("train.txt").write_text(listing)


def trained_nets(listing):
    caffe_project(listing)
    Path("tiny.prototxt").write_text(TINY)
    for name in "lenet", "lenet-2", "fc6_fc7", "resnet18":
        run(f"minicaffe train tiny.prototxt --data photos --out runs/{name}")
    Path("deploy.prototxt").write_text(DEPLOY)
    minicaffe.Net("deploy.prototxt", minicaffe.TEST).save("net.caffemodel")
    shutil.copy("photos/cat/0.png", "shoe.png")
    Path("names.txt").write_text("cat\ndog\n")


def mxnet_model(_):
    for end in "symbol.json", "0000.params":
        shutil.copy(ROOT / f"tests/convert/mxnet/mini_resnet-{end}", f"resnet-{end}")


PAGES = {  # the files that a page speaks of, and the optional package that it needs
    "command-line.md": (caffe_project, "onnxruntime"),
    "data.md": (bare_net, None),
    "inspecting.md": (trained_nets, "matplotlib"),
    "mxnet.md": (mxnet_model, None),
    "onnx.md": (trained_nets, "onnxruntime"),
    "optimize.md": (trained_nets, None),
    "predict.md": (trained_nets, None),
    "training.md": (caffe_project, "matplotlib"),
}


def test_every_command_in_the_docs_parses(parsed):
    pages = [ROOT / "README.md", *DOCS.glob("*.md")]
    lines = [line for page in pages for line in commands_in(page) if "--help" not in line]
    for line in lines:
        run(line)
    assert len(parsed) == len(lines) > 30


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_and_code_of_a_page_run_in_order(page, photos):
    prepare, needs = PAGES[page]
    if needs:
        pytest.importorskip(needs)
    prepare(photos)
    lines = commands_in(DOCS / page)
    assert lines
    for line in lines:
        if "pretrained" in line:
            lenet = next(Path("runs/lenet").glob("*.caffemodel"))
            own = "snapshots/own_iter_20.caffemodel"
            shutil.copy(lenet if "lenet" in line else own, "pretrained.caffemodel")
        if " draw " in line and not shutil.which("dot"):
            line = re.sub(r"\.(svg|png)\b", ".dot", line)
        said = run(re.sub(r"(--iterations \d)\d+", r"\1", line))
        words = shlex.split(line)
        if "-o" in words:
            written = list(Path().glob(f"{words[words.index('-o') + 1]}*"))
            assert written and all(file.stat().st_size for file in written), said
    exec(blocks(DOCS / page, "python"), {"array": np.zeros((3, 227, 227), np.uint8)})


def test_the_feed_layer_of_the_data_page_trains(photos):
    Path("net.prototxt").write_text(blocks(DOCS / "data.md", "prototxt") + HIDDEN + HEAD)
    assert "Top shape: 32 3 64 64" in run("minicaffe train net.prototxt")


def test_the_outputs_on_the_inspecting_page_are_the_real_ones(photos):
    lenet = (ROOT / "models/lenet/net.prototxt").read_text()
    Path("typo.prototxt").write_text(lenet.replace("kernel_size", "kernal_size", 1))
    said = run("minicaffe check typo.prototxt", status=1) + run("minicaffe summary lenet")
    shown = blocks(DOCS / "inspecting.md", "text").splitlines()
    assert shown and set(shown) <= set(said.splitlines())


def test_the_line_that_replaces_opencvs_loads_a_model(photos):
    Path("deploy.prototxt").write_text(DEPLOY)
    minicaffe.Net("deploy.prototxt", minicaffe.TEST).save("model.caffemodel")
    exec(blocks(DOCS / "from-opencv.md", "diff").partition("\n+")[2], names := {})
    assert names["net"].getLayerNames()[-1] == "fc"


def test_the_dropout_tutorial_in_short(photos, capsys):
    pytest.importorskip("matplotlib")
    flags = "--seeds 1 --steps 2 --width 32 --images 50 --test-images 50 --masks 2 -o curves.png"
    results = runpy.run_path(str(DOCS / "dropout.py"))["main"](flags.split())
    losses = {label: runs[0].test[-1][1] for label, runs in results.items()}
    assert len(set(losses.values())) == len(losses) and np.isfinite([*losses.values()]).all()
    assert results["ratio 0.5"][0].ensembles[2][1] < results["ratio 0.5"][0].ensembles[1][1]  # by Jensen
    rows = re.findall(r"^\| [^|]+ \|", capsys.readouterr().out, re.MULTILINE)
    assert len(rows) > 12 and all(row in (DOCS / "dropout.md").read_text("utf-8") for row in rows)
    assert Image.open("curves.png").width


def test_the_tutorials_recipe_makes_classic_dropout_train_as_inverted(photos):
    def losses(dropout, gain):
        hidden = HIDDEN.replace("dropout_ratio: 0.1", f"dropout_ratio: 0.5 {dropout}")
        multipliers = f"param {{ lr_mult: {gain**2} decay_mult: {gain**-2} }} inner_product_param"
        head = HEAD.replace("inner_product_param", multipliers)
        head = head.replace('"xavier"', f'"gaussian" std: {gain / 8}')
        Path("net.prototxt").write_text(INPUT + hidden + head)
        run("minicaffe train net.prototxt --iterations 5 --out run")
        return [float(row["loss"]) for row in csv.DictReader(Path("run/metrics.csv").open()) if row["loss"]]

    inverted = losses("", 1)
    assert losses("scale_train: false", 2) == pytest.approx(inverted, rel=1e-5)
    assert losses("scale_train: false", 1) != pytest.approx(inverted, rel=1e-3)


def test_the_readmes_commands_run(photos):
    Path("net.prototxt").write_text(TINY)
    shutil.copy("photos/cat/0.png", "new.jpg")
    said = [run(line) for line in commands_in(ROOT / "README.md")]
    assert "new.jpg" in said[-1] and "cat" in said[-1]
