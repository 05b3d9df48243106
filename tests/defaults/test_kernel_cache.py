"""The kernel cache may cost a recompile, and nothing more."""

import errno
import signal
from pathlib import Path

import pytest

from minicaffe.backends.cpu.runtime import codegen, compiler, kernel_cache, machine_code
from minicaffe.backends.cpu.runtime.compiler import kernel

compiled = []


def double(x):
    return 2 * x


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    def compile_kernel(*arguments, real=codegen.compile_kernel):
        compiled.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(kernel_cache, "folders", lambda: [tmp_path / "cache"])
    monkeypatch.setattr(codegen, "compile_kernel", compile_kernel)
    monkeypatch.setattr(compiler, "_addresses", {})


def is_loaded(value=21):
    """Whether a new process would find the kernel. Either way its answer must be right."""
    compiled.clear()
    compiler._addresses.clear()
    assert kernel(double)(value) == 2 * value
    return not compiled


def flipped(content):
    middle = len(content) // 3
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda old: old[: len(old) // 2], lambda old: bytes(len(old)), flipped],
    ids=["empty", "cut", "zeros", "one_bit"],
)
def test_a_damaged_file_is_never_run_and_is_replaced(damage):
    assert not is_loaded()
    (file,) = Path("cache").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]


def test_a_file_of_other_arguments_is_never_run():
    assert not is_loaded(21) and not is_loaded(0.25)
    first, second = Path("cache").iterdir()
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])
    assert not is_loaded(21) and not is_loaded(0.25)


def test_a_folder_that_cannot_be_made_gives_way_to_the_next(monkeypatch, tmp_path):
    Path("cache").touch()
    assert [is_loaded(), is_loaded()] == [False, False]
    monkeypatch.setattr(kernel_cache, "folders", lambda: [tmp_path / "cache", tmp_path / "other"])
    assert [is_loaded(), is_loaded()] == [False, True]


def test_a_full_disk_leaves_nothing_behind(monkeypatch):
    def write_part(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_part)
    assert not is_loaded()
    assert not list(Path("cache").iterdir())


def test_unlike_processors_share_no_kernel(monkeypatch):
    assert [is_loaded(), is_loaded()] == [False, True]
    name, features = machine_code.processor()
    monkeypatch.setattr(machine_code, "processor", lambda: (name, f"{features},{features}"))
    assert not is_loaded()


def test_kernels_of_one_factory_are_told_apart_by_its_values():
    def multiplier(factor):
        return kernel(lambda x: factor * x)

    assert [multiplier(factor)(7) for factor in (2, 3, 2)] == [14, 21, 14]
    assert len(list(Path("cache").iterdir())) == 2


def test_ctrl_c_while_compiling_arrives_once_the_kernel_is_whole(monkeypatch):
    def interrupted(*arguments, real=codegen.compile_kernel):
        signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(codegen, "compile_kernel", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kernel(double)(21)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert is_loaded()
