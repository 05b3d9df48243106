import itertools

import caffe
import pytest


@pytest.fixture
def file_of(tmp_path, monkeypatch):
    """Writes text to a new file in the test's own folder, which is also the current one."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def write(text):
        path = tmp_path / f"file{next(numbers)}.prototxt"
        path.write_text(str(text))
        return path

    return write


@pytest.fixture
def net_of(file_of):
    return lambda text, phase=caffe.TEST, **options: caffe.Net(file_of(text), phase, **options)
