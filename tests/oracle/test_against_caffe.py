import os

import pytest
from oracle.compare import main


@pytest.mark.skipif("CAFFE_PYTHON" not in os.environ, reason="set CAFFE_PYTHON to real Caffe's Python")
def test_random_nets_give_caffes_numbers():
    assert main([os.environ["CAFFE_PYTHON"], "--nets", "100"]) == 0
