"""The table of commands, their help, and the commands that the docs show."""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from runs import HIDDEN, run, write_project

from minicaffe import backends, cli
from minicaffe.training import defaults
from minicaffe.version import VERSION

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands_in(page):
    blocks = re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL)
    return re.findall(r"^(?:mini)?caffe [^|>&;\n]*", "".join(blocks).replace("\\\n", ""), re.MULTILINE)


@pytest.fixture
def parsed(monkeypatch):
    """Commands are parsed into this list, and not run."""
    calls = []
    for module in cli, cli.caffe:
        monkeypatch.setattr(module, "execute", lambda _, args: calls.append(args))
    return calls


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_each_command_is_listed_and_has_an_example_that_parses(name, parsed):
    assert re.search(rf"^  {name} +[A-Z]", run("minicaffe --help"), re.MULTILINE)
    assert f"| `{name}` |" in (ROOT / "docs" / "command-line.md").read_text()
    examples = re.findall(r"^  (minicaffe .*)", run(f"minicaffe help {name}"), re.MULTILINE)
    for example in examples:
        run(example)
    assert len(parsed) == len(examples) > 0


@pytest.mark.parametrize(
    "words, command",
    [
        ("-stage test train x", "train"),
        ("-resume train x", "train"),
        ("--threads=1 test train", "test"),
        ("device_query", "device_query"),
        ("convert_mnist_data a b c", "convert_mnist_data"),
    ],
)
def test_the_command_is_found_among_the_flags(words, command, parsed):
    run(f"minicaffe {words}")
    assert parsed[0].command == command


def test_an_unknown_command_gets_a_suggestion():
    assert 'did you mean "train"' in run("minicaffe trian", status=1)


def test_threads(monkeypatch):
    counts = []
    monkeypatch.setattr("minicaffe.set_num_threads", counts.append)
    monkeypatch.setattr(backends, "describe_devices", lambda: [{"Name": "Abacus"}])
    assert re.search("Name: +Abacus", run("minicaffe device-query --threads 3"))
    assert counts == [3]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "minicaffe", "train", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "usage: minicaffe train" in result.stdout
    assert not re.search(r"\| +(numpy|numba|rich|google)\b", result.stderr)
    assert run("minicaffe --version") == f"minicaffe {VERSION}\n"


def test_every_command_in_the_docs_parses(parsed):
    lines = [line for page in PAGES for line in commands_in(page) if "--help" not in line]
    for line in lines:
        run(line)
    assert len(parsed) == len(lines) > 30


@pytest.mark.parametrize("page, needs", [("training.md", "matplotlib"), ("command-line.md", "onnxruntime")])
def test_the_commands_of_a_page_run_in_order(page, needs, tmp_path, monkeypatch):
    pytest.importorskip(needs)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(defaults, "iterations", lambda *_: 2)
    shutil.copytree(ROOT / "models", "models")
    write_project()
    Path("fragment.prototxt").write_text(HIDDEN)
    pixels = np.random.default_rng(0).integers(0, 256, (24, 28, 28), np.uint8)
    names = [f"{kind}/{number}.png" for kind in ("cat", "dog") for number in range(12)]
    for name, image in zip(names, pixels):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("photos", name))
    Path("photos.txt").write_text("".join(f"{name} 0\n" for name in names))
    for name in "train", "test":
        np.savez(name, data=pixels, label=np.arange(24) % 2)
    Path("caffe.log").write_text(run("caffe train -solver solver.prototxt"))

    lines = commands_in(ROOT / "docs" / page)
    for line in lines:
        if "pretrained" in line:
            lenet = next(Path("runs/lenet").glob("*.caffemodel"))
            shutil.copy(
                lenet if "lenet" in line else "snapshots/own_iter_20.caffemodel", "pretrained.caffemodel"
            )
        run(re.sub(r"(--iterations \d)\d+", r"\1", line))
        words = shlex.split(line)
        assert "-o" not in words or Path(words[words.index("-o") + 1]).stat().st_size
    assert len(lines) > 10
