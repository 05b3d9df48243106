"""Choosing the mode, the devices and the precision."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from small_runs import net_file, solver_file

import minicaffe
from minicaffe import cli
from minicaffe.backends import devices
from minicaffe.backends.devices import Hardware, choice


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "available", list)
    devices._say_there_is_none.cache_clear()


def test_the_cpu_is_no_gpu_unless_it_is_named(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert all(device.platform != "cpu" for device in devices.available())


def test_the_flag_is_an_error_without_a_gpu(no_gpu, capsys):
    assert cli.main(["time", net_file(), "--gpu", "0"]) == 1
    assert 'pip install "minicaffe[cuda12]"' in capsys.readouterr().err


def test_a_file_or_script_that_asks_for_a_missing_gpu_is_told_once(no_gpu, lines):
    minicaffe.set_device(3)
    minicaffe.set_mode_gpu()
    assert cli.main(["train", solver_file("solver_mode: GPU device_id: 2 max_iter: 2")]) == 0
    assert sum("No GPU is available" in line for line in lines) == 1 and "Use CPU." in lines


def test_a_solver_file_chooses_its_gpu(lines):
    last = len(devices.available()) - 1
    file = solver_file(f"solver_mode: GPU device_id: {last} max_iter: 2 test_iter: 1 test_interval: 2")
    assert cli.main(["train", file]) == 0
    assert f"Using GPUs {last}" in lines and choice.gpu
    assert cli.main(["test", next(Path("runs").iterdir()).as_posix(), "--iterations", "1"]) == 0
    assert not choice.gpu


def test_time_and_device_query(lines):
    assert cli.main(["time", net_file(), "--gpu", "all", "--iterations", "1", "--precision", "tf32"]) == 0
    assert choice.numbers == (0,) and lines[:2] == ["Use GPU with device ID 0", "Computing in tf32 on cpu."]
    assert cli.main(["device-query"]) == 0
    assert sum(line.startswith("Device id:") for line in lines) == len(devices.available())


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--gpu 99", "there is no GPU 99"),
        ("--gpu 0,0", "each only once"),
        ("--gpu first", "--gpu must be a number"),
        ("--gpu 0 --precision half", "invalid choice"),
        ("--gpu 0 --rank 1", "need a coordinator"),
        ("--coordinator 127.0.0.1:1 --rank 2 --ranks 2", "from 0 to 1"),
        ("--coordinator 127.0.0.1 --rank 0 --ranks 2", "must be HOST:PORT"),
    ],
)
def test_bad_flags(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(devices, "launcher", lambda: None)
    assert cli.main(["train", solver_file("max_iter: 1"), *flags.split()]) == 1
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_training_on_a_real_gpu_defaults_to_tf32_and_says_so(monkeypatch, lines):
    card = type("Card", (), {"platform": "gpu", "device_kind": "Some Card"})
    monkeypatch.setattr(devices, "available", lambda: [card])
    Hardware("0").select(trains=True, precision="tf32")
    assert lines[-1].startswith("Computing in tf32 on Some Card (--precision float32")
    Hardware("0", "float32").select(trains=True, precision="tf32")
    assert (choice.precision, lines[-1]) == ("float32", "Computing in float32 on Some Card.")


@pytest.mark.parametrize(
    "precision, wanted", [("float32", "HIGHEST"), ("tf32", "HIGH"), ("bfloat16", "bf16")]
)
def test_every_product_has_the_chosen_precision(precision, wanted):
    minicaffe.set_mode_gpu()
    minicaffe.set_precision(precision)
    net = minicaffe.Net(net_file(), minicaffe.TRAIN)
    engine, executor = net.engine, net.engine.executor()
    plan = engine.forward_parts(0, len(net.layers) - 1)[-1].forward_plan(executor, True, engine.needs)
    inputs = [np.zeros(value.shape, value.dtype) for value in (*plan.copied, *plan.pinned)]
    text = plan.executable.function.lower(inputs).as_text()
    products = [
        line for line in text.splitlines() if "dot_general" in line or "stablehlo.convolution" in line
    ]
    assert len(products) >= 4 and all(wanted in line for line in products)
    assert ("HIGHEST" in text) == (precision == "float32")


def test_float64_is_refused():
    minicaffe.set_mode_gpu()
    with pytest.raises(minicaffe.CaffeError, match="cannot compute in float64"):
        minicaffe.Net(net_file(), minicaffe.TEST, dtype="float64").forward()


@pytest.mark.parametrize(
    "variables, method, gpus",
    [
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, "slurm", None),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, "slurm", []),
        (
            {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "CUDA_VISIBLE_DEVICES": "3"},
            "slurm",
            [],
        ),
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "ompi", None),
    ],
)
def test_a_launcher_is_named_to_jax_and_never_guessed(variables, method, gpus, monkeypatch):
    asked = {}

    def initialize(*_, **options):
        asked.update(options)
        raise RuntimeError("this is a stand-in")

    monkeypatch.setattr("jax.distributed.initialize", initialize)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Hardware("0", ranks=1).select(trains=True)
    assert not asked
    with pytest.raises(minicaffe.CaffeError, match="could not join"):
        Hardware("all").select(trains=True)
    assert (asked["cluster_detection_method"], asked["local_device_ids"]) == (method, gpus)


def test_programs_are_kept_on_disk_and_memory_is_not_seized(tmp_path):
    script = f"""if True:
        import os, jax, minicaffe
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
        minicaffe.set_mode_gpu()
        minicaffe.get_solver("{solver_file()}").step(1)
        print(sum(hits) > 0, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    environment |= {
        "XDG_CACHE_HOME": str(tmp_path),
        "PYTHONPATH": str(Path(minicaffe.__file__).parents[1]),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for wanted in "False false", "True false":
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        assert result.stdout.strip() == wanted, result.stderr
    assert any("step" in path.name for path in (tmp_path / "minicaffe" / "xla").iterdir())
