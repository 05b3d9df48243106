import tempfile

import pytest
from runs import TINY


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # where `caffe` keeps its log
    (tmp_path / "tiny.prototxt").write_text(TINY)
