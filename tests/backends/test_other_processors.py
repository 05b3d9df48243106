"""The narrow kernels again, compiled for processors that lack the newest instructions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from minicaffe.backends.cpu.runtime.emitter import FEATURES

PROCESSORS = {"x86-64-v3": "+avx2,+fma", "x86-64-v4": "+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl"}
SAMPLE = (
    "round or (in_integers and (odd_channels or depthwise_strided or in_one_kernel))"
    " or (in_bfloat16 and pointwise)"
)


@pytest.mark.parametrize("name", PROCESSORS)
def test_bytes_do_not_saturate_and_bfloat16_is_emulated(name):
    if not FEATURES.issuperset(PROCESSORS[name].split(",")):
        pytest.skip(f"this processor cannot run code for {name}")
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": PROCESSORS[name]}
    tests = Path(__file__).with_name("test_narrow.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests), "-k", SAMPLE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
