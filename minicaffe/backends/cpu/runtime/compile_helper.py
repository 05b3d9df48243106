"""The life of one of `compile_pool`'s processes, which ends with its input."""

from __future__ import annotations

import pickle
import sys

import numpy as np

from minicaffe.backends.cpu.runtime.rehearsal import rehearse
from minicaffe.backends.cpu.runtime.strided import clear
from minicaffe.backends.cpu.runtime.variants import Variant


def serve() -> None:
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    # Numba's first kernel takes half a second longer than any other. The caller is at its own first just now.
    for variant in rehearse(lambda: clear(np.zeros(1, np.float32))):
        variant.compile()
    reply = None
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        reply = Variant.unpack(pickle.load(requests)).compile()
