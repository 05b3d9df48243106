import gc
import os
import signal
import subprocess
import sys
import threading

import pytest
from stores import batch, pixels, raw_records, source, write_database

from minicaffe.data import prefetch
from minicaffe.data.prefetch import Prefetcher, parallel_map


@pytest.fixture
def all_slow(monkeypatch):
    monkeypatch.setattr(prefetch, "SLOW", 1e-12)


def where(number):
    return number, threading.current_thread()


def test_slow_batches_are_made_ahead_and_a_jump_starts_afresh(all_slow):
    prefetcher, numbers = Prefetcher(), [*range(8), 50, 51, 2]
    made = [prefetcher.get(number, where) for number in numbers]
    assert [number for number, _ in made] == numbers
    here = [thread is threading.current_thread() for _, thread in made]
    assert here == [True] * 6 + [False, False, True, False, True]


def test_quick_batches_need_no_thread(monkeypatch):
    monkeypatch.setattr(prefetch, "SLOW", 100)
    prefetcher = Prefetcher()
    assert {prefetcher.get(number, where)[1] for number in range(9)} == {threading.current_thread()}


def test_a_failure_waits_for_the_batch_that_has_it(all_slow):
    prefetcher = Prefetcher()
    assert [prefetcher.get(number, lambda n: 1 // (8 - n)) for number in range(8)] == [0] * 7 + [1]
    with pytest.raises(ZeroDivisionError):
        prefetcher.get(8, where)


def test_the_thread_ends_with_its_owner(all_slow):
    prefetcher = Prefetcher()
    thread = [prefetcher.get(number, where)[1] for number in range(8)][-1]
    del prefetcher
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_parent_and_child_both_go_on_after_a_fork(all_slow, tmp_path, backend):
    path = write_database(tmp_path / "db", raw_records(pixels(5, 1, 2, 2)), backend)
    layer = source(f'type: "Data" data_param {{ source: "{path}" batch_size: 1 }}')

    def labels(numbers):
        return [batch(layer, number)[1].item() for number in numbers]

    assert labels(range(9)) == [0, 1, 2, 3, 4, 0, 1, 2, 3]
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            os._exit(labels(range(9, 14)) != [4, 0, 1, 2, 3])
        finally:
            os._exit(2)
    assert labels(range(9, 14)) == [4, 0, 1, 2, 3]
    assert os.waitpid(child, 0)[1] == 0


FORK_DURING_A_BATCH = """
import os, threading, time
from minicaffe.data import prefetch
from minicaffe.backends.cpu import pictures

prefetch.SLOW, begun, prefetcher = 1e-12, threading.Event(), prefetch.Prefetcher()

def make(number):
    if threading.current_thread() is not threading.main_thread():
        begun.set()
        time.sleep(0.2)
    return pictures.empty((1 << 20,))

for number in range(99):
    prefetcher.get(number, make)
    if begun.wait(0.01):
        break
if not os.fork():
    os._exit(len(make(0)) != 1 << 20)
print(begun.is_set(), os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_fork_waits_for_a_batch_that_still_needs_memory():
    done = subprocess.run([sys.executable, "-c", FORK_DURING_A_BATCH], capture_output=True, timeout=60)
    assert done.stdout.split() == [b"True", b"0"]


def test_parallel_map_keeps_the_order(all_slow):
    assert parallel_map(str, range(50)) == list(map(str, range(50)))
