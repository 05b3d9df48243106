"""Kernels are compiled side by side, and nothing that befalls a helper changes a result."""

import sys
import time

import numpy as np
import pytest

import minicaffe
from minicaffe.backends.cpu import pictures
from minicaffe.backends.cpu.elementwise import pointwise
from minicaffe.backends.cpu.runtime import compile_pool, compiler, recording
from minicaffe.backends.cpu.runtime.rehearsal import rehearse
from minicaffe.backends.cpu.runtime.variants import Variant
from minicaffe.formats.prototxt import parse_net

NET = """
input: "data" input_shape { dim: [2, 16, 12, 12] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 16 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { kernel_size: 2 stride: 2 } }
"""


def small_variants():
    values = [np.zeros(4, dtype) for dtype in (np.uint8, np.int16, np.int32)]
    return rehearse(lambda: [pictures.brighten(x, 1, 1) for x in values])


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(compile_pool, "capacity", lambda: 1)
    yield (pool := compile_pool.CompilePool())
    pool.stop()


def test_a_rehearsal_finds_kernels_and_changes_nothing():
    parts, out = np.ones((3, 5), np.float32), np.zeros(5, np.float32)

    def program():
        pointwise.add_up(parts, out)
        recording.perform(np.copyto, parts, 7)
        raise ValueError

    assert [variant.function.__name__ for variant in rehearse(program)] == ["_add_rows"]
    assert (parts == 1).all() and not out.any()
    assert pointwise.add_up(parts, out).tolist() == [3] * 5


def test_a_rehearsal_in_the_midst_of_a_pass_foresees_it_and_leaves_it_alone(monkeypatch):
    def first_output():
        minicaffe.set_random_seed(1)
        return minicaffe.Net(parse_net(NET), minicaffe.TEST).forward(data=x)["pool"].copy()

    def call(kernel, *arguments, real=compiler.Kernel.__call__):
        if compiler.current.foresee and compiler.current.noted is None:
            foreseen.append(kernel.function in [variant.function for variant in compiler.current.foresee()])
        return real(kernel, *arguments)

    x, foreseen = np.random.default_rng(0).random((2, 16, 12, 12), np.float32), []
    expected = first_output()
    monkeypatch.setattr(compiler.Kernel, "__call__", call)
    np.testing.assert_array_equal(first_output(), expected)
    assert len(foreseen) > 1 and all(foreseen)


def test_a_closure_crosses_to_another_process_whole():
    factor = 3
    variant = Variant(lambda x: factor * x, small_variants()[0].signature)
    copy = Variant.unpack(variant.pack())
    assert copy.function(2) == 6 and copy.symbol == variant.symbol


def test_a_helper_takes_what_the_caller_has_not_come_to(pool, monkeypatch):
    def slowly(variant):
        deadline = time.monotonic() + 120
        while pool._waiting and pool._helpers and time.monotonic() < deadline:
            time.sleep(0.02)
        return "the caller's"

    variants = small_variants()
    monkeypatch.setattr(Variant, "compile", slowly)
    codes = dict(pool.compile(variants))
    helped = {variant: code for variant, code in codes.items() if code != "the caller's"}
    assert codes.keys() == set(variants) and len(helped) == 2
    assert all(code.symbol == variant.symbol and code.content for variant, code in helped.items())


@pytest.mark.parametrize("fault", ["missing", "exits", "chatters"])
def test_without_a_working_helper_the_caller_compiles_all(pool, monkeypatch, fault):
    if fault == "missing":
        monkeypatch.setattr(sys, "executable", "no/such/python")
    monkeypatch.setattr(compile_pool, "_MAIN", "print('hello')" if fault == "chatters" else "")
    monkeypatch.setattr(Variant, "compile", lambda variant: time.sleep(0.05) or "the caller's")
    assert list(dict(pool.compile(small_variants())).values()) == ["the caller's"] * 3


def test_a_program_that_embeds_python_is_never_started_again(monkeypatch):
    monkeypatch.setattr(compile_pool, "thread_count", lambda: 4)
    monkeypatch.setattr(compile_pool.limits, "cores", lambda: 4)
    monkeypatch.setattr(compile_pool.limits, "memory", lambda: 2 << 30)
    assert compile_pool.capacity() == 2
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    assert compile_pool.capacity() == 0
