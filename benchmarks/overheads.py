"""What minicaffe costs beside its arithmetic: start-up, compiling, the Python API, data, files and memory.

python benchmarks/overheads.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from nets import NETS, Draft
from worker import peak_megabytes

import minicaffe
from minicaffe.formats.prototxt import parse_net, parse_solver

MODELS = Path(__file__).resolve().parent.parent / "models"
SOLVER = 'net: "-" base_lr: 0.001 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0005'


def medians(*functions, rounds=5, calls=1):
    """Each function's seconds for one call, taking turns."""
    times = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, taken in zip(functions, times):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            taken.append((time.perf_counter() - start) / calls)
    return [statistics.median(taken[1:]) for taken in times]


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)


def deploy(draft):
    return minicaffe.Net(parse_net(draft.to_prototxt(1, False)), minicaffe.TEST)


def start_up():
    Path("lenet.prototxt").write_text(NETS["lenet"][0]().to_prototxt(1, False))
    first = "import minicaffe; minicaffe.Net('lenet.prototxt', minicaffe.TEST).forward()"
    check = python("-m", "minicaffe", "check", MODELS / "alexnet/net.prototxt")
    seconds = medians(python("-m", "minicaffe", "--help"), check, python("-c", first))
    print("--help {:.2f} s; check AlexNet {:.2f} s; LeNet's first output {:.2f} s".format(*seconds))
    for name in ("fc6_fc7", "alexnet", "resnet"):
        train = ("train", MODELS / name / "net.prototxt", "--iterations", 1)
        run = python("-m", "minicaffe", *train, NUMBA_CACHE_DIR=os.path.abspath(f"cache-{name}"))
        start = time.perf_counter()
        run()
        middle = time.perf_counter()
        run()
        print(
            f"compiling, the first time that {name} trains: {2 * middle - start - time.perf_counter():.1f} s"
        )


def api():
    tiny, top = Draft(8), "data"
    for _ in range(50):
        top = tiny.add("InnerProduct", top, outputs=8)
    for name, net, calls in (
        ("AlexNet", deploy(NETS["alexnet"][0]()), 10),
        ("50 tiny layers", deploy(tiny), 200),
    ):
        x, last = np.ones(net.blobs["data"].shape, np.float32), len(net.layers) - 1
        net.forward(data=x)
        for blobs in net.params.values():
            blobs[0].data[...] *= 0.5
        passes = (lambda n=net, x=x: n.forward(data=x)), (lambda n=net, last=last: n.engine.forward(0, last))
        whole, bare = medians(*passes, rounds=15, calls=calls)
        print(f"{name}, after an edit: forward() {1e3 * whole:.3f} ms, the engine {1e3 * bare:.3f} ms")


def data():
    import lmdb

    images = np.random.default_rng(0).integers(256, size=(6400, 1, 28, 28), dtype=np.uint8)
    with lmdb.open("db", map_size=1 << 26) as database, database.begin(write=True) as writer:
        for i, image in enumerate(images):
            writer.put(b"%08d" % i, minicaffe.io.array_to_datum(image, i % 10).SerializeToString())
    scale = "transform_param { scale: 0.004 }"
    sources = (
        'type: "Data" data_param { source: "db" backend: LMDB batch_size: 64 } ' + scale,
        'type: "MemoryData" memory_data_param { batch_size: 64 channels: 1 height: 28 width: 28 }',
    )
    body = NETS["lenet"][0]().to_prototxt(64, True).split("\n", 2)[2]
    nets = (
        parse_net(f'layer {{ name: "in" top: "data" top: "label" {source} }}\n{body}') for source in sources
    )
    stored, held = (minicaffe.Solver(parse_solver(SOLVER), net) for net in nets)
    held.net.set_input_arrays(images * np.float32(0.004), np.arange(6400, dtype=np.float32) % 10)
    seconds = medians(lambda: stored.step(1), lambda: held.step(1), rounds=15, calls=20)
    print("a LeNet step from LMDB {:.2f} ms, from memory {:.2f} ms".format(*(1e3 * s for s in seconds)))
    before = peak_megabytes()
    stored.step(10_000)
    print(f"peak memory before 10,000 more steps {before:.0f} MB, after {peak_megabytes():.0f} MB")


def files():
    net = deploy(NETS["vgg16"][0]())
    seconds = medians(lambda: net.save("vgg"), lambda: net.copy_from("vgg"), rounds=3)
    size = os.path.getsize("vgg") / 2**20
    print(f"VGG-16's {size:.0f} MB: save and sync {seconds[0]:.2f} s, load {seconds[1]:.2f} s", end="; ")
    print(f"peak memory {peak_megabytes():.0f} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start_up, api, data, files)}
    if len(sys.argv) == 1:  # a process for each, so that each has its own peak memory
        sys.exit(any(subprocess.run([sys.executable, __file__, name]).returncode for name in parts))
    minicaffe.init_log(2)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        parts[sys.argv[1]]()
