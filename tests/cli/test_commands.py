"""The table of commands and their help."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from runs import run

from minicaffe import backends, cli
from minicaffe.version import VERSION

ROOT = Path(__file__).parents[2]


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


def test_caffes_tools_are_programs_too(parsed, monkeypatch):
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert {scripts[name] for name in ("convert_imageset", "compute_image_mean")} == {"minicaffe.cli:tool"}
    monkeypatch.setattr(sys, "argv", ["/bin/convert_imageset", "-gray", "root/", "list", "db"])
    assert cli.tool() == 0
    assert (parsed[0].command, parsed[0].gray) == ("convert_imageset", True)
