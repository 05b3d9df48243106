"""Products in which zeros are skipped for some blocks of terms, and not for others."""

import numpy as np
import pytest

from minicaffe.backends.cpu.elementwise.finishing import finish_for
from minicaffe.backends.cpu.products.gemm import Matrices, multiply, pack
from minicaffe.backends.epilogue import NOTHING


@pytest.mark.parametrize("rows", [48, 49, 53])
@pytest.mark.parametrize("sparse", [slice(416), slice(416, None)], ids=["first", "last"])
def test_every_row_keeps_its_partial_sums(rows, sparse):
    random = np.random.default_rng(0)
    a, b = (random.integers(-9, 10, shape).astype(np.float32) for shape in ((rows, 832), (832, 128)))
    a[:, sparse] *= random.random((rows, 416)) < 0.2
    c = np.empty((rows, 128), np.float32)
    multiply(Matrices(a), pack(Matrices(b)), Matrices(c), finish_for(NOTHING, c, 0))
    np.testing.assert_array_equal(c, a.astype(int) @ b.astype(int))
