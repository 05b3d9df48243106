"""These tests run on a GPU if there is one, and otherwise on four devices of JAX's CPU platform."""

import logging
import os

import pytest

from minicaffe.backends import devices
from minicaffe.log import logger

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # read when JAX is imported


@pytest.fixture(autouse=True)
def accelerator(tmp_path, monkeypatch):
    """Leaves the mode at CPU, with GPU mode on offer, in a folder of the test's own."""
    pytest.importorskip("jax")
    monkeypatch.chdir(tmp_path)
    if not devices.available():
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    vars(devices.choice).update(vars(devices.Choice()))
    yield
    vars(devices.choice).update(vars(devices.Choice()))


@pytest.fixture
def lines():
    """What is logged."""
    found, handler = [], logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    logger.addHandler(handler)
    yield found
    logger.removeHandler(handler)


@pytest.fixture
def compilations():
    """The names of the programs that are compiled, or fetched from the disk."""
    import jax

    found = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)
