import pytest

from minicaffe import cli
from minicaffe.cli import caffe


@pytest.fixture
def parsed(monkeypatch):
    """Commands are parsed into this list, and not run."""
    calls = []
    for module in cli, caffe:
        monkeypatch.setattr(module, "execute", lambda _, args: calls.append(args))
    return calls
