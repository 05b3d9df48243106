"""What Windows needs of the commands. Where they can, these tests run on other systems too."""

import subprocess
import sys
from pathlib import Path

import pytest
from runs import run

from minicaffe import cli
from minicaffe.formats import command_lines

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@pytest.fixture(autouse=True)
def as_on_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command_lines, "WINDOWS", True)


def test_wildcards_are_expanded_in_operands(parsed):
    for name in "b[1].pt", "a.pt", "c.txt":
        Path(name).touch()
    cli.main(["check", "*.pt", "b[1].p?", "*.absent", "--stage", "*.txt"])
    assert parsed[0].files == ["a.pt", "b[1].pt", "b[1].pt", "*.absent"]
    assert parsed[0].stage == ["*.txt"]


def test_a_hint_is_quoted_for_cmd():
    words = ["train", r"C:\runs\a-2", r"my runs\it's", "R&D", "0,1", "D:\\a b\\"]
    assert command_lines.join(words) == r'''train C:\runs\a-2 "my runs\it's" "R&D" "0,1" "D:\a b\\"'''


@on_windows
def test_redirected_output_spells_any_name():
    layer = 'layer { name: "猫" type: "Input" top: "猫" input_param { shape { dim: 1 } } }'
    Path("net.prototxt").write_text(layer, encoding="utf-8")
    command = [sys.executable, "-X", "utf8=0", "-m", "minicaffe", "summary", "net.prototxt"]
    assert "猫" in subprocess.check_output(command, stdin=subprocess.DEVNULL).decode()


@on_windows
def test_a_net_and_its_run_on_different_drives():
    net = Path(__file__).parents[2] / "models/lenet/net.prototxt"
    if net.drive == Path.cwd().drive:
        pytest.skip("the checkout and the temporary folder are on one drive")
    run(f"minicaffe train '{net}' --iterations 1 --out run")
    assert "Iteration 2" in run(f"minicaffe train '{net}' --iterations 2 --out run --resume")
