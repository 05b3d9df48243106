import pytest

import minicaffe


@pytest.fixture(autouse=True)
def no_fork_afterwards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    minicaffe.set_fork(None)
