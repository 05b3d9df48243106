"""Time each data layer and each of Caffe's commands, beside real Caffe, on generated photographs.

python benchmarks/data.py CAFFE/bin [PATTERN]
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from nets import NETS
from PIL import Image
from worker import untuned_environment

COUNT = {"photos": 1500, "digits": 30000}
CROP = "transform_param { crop_size: 227 mirror: true mean_value: [104, 117, 123] }"
MEAN = 'transform_param { crop_size: 227 mirror: true mean_file: "mean.binaryproto" }'
RESIZE = "--resize_height=256 --resize_width=256"


def database(name, backend="LMDB"):
    return f'type: "Data" data_param {{ source: "{name}" backend: {backend} batch_size: 64 }}'


def listed(name, settings=""):
    return f'type: "ImageData" image_data_param {{ source: "{name}.txt" batch_size: 64 {settings} }}'


LAYERS = {
    "Data, 28 x 28": database("digits.db") + " transform_param { scale: 0.004 }",
    "Data, 28 x 28, LevelDB": database("digits.level", "LEVELDB"),
    "Data, 256 x 256, cropped": f"{database('photos.db')} {MEAN}",
    "Data, JPEG, cropped": f"{database('encoded.db')} {CROP}",
    "ImageData, 28 x 28 PNG": listed("digits", "is_color: false"),
    "ImageData, JPEG, resized": f"{listed('photos', 'new_height: 256 new_width: 256')} {CROP}",
    "WindowData": f"""type: "WindowData" {CROP}
        window_data_param {{ source: "windows.txt" batch_size: 64 context_pad: 16 }}""",
    "HDF5Data": 'type: "HDF5Data" hdf5_data_param { source: "tables.txt" batch_size: 64 }',
    "HDF5Data, shuffled": """type: "HDF5Data"
        hdf5_data_param { source: "tables.txt" batch_size: 64 shuffle: true }""",
    "DummyData, gaussian": """type: "DummyData" dummy_data_param { data_filler { type: "gaussian" }
        shape { dim: [64, 3, 64, 64] } shape { dim: 64 } }""",
}
COMMANDS = {
    "convert_imageset, JPEG, resized": f"convert_imageset {RESIZE} ./ photos.txt out",
    "convert_imageset, encoded": "convert_imageset --encoded ./ photos.txt out",
    "convert_imageset, 28 x 28 PNG": "convert_imageset --gray ./ digits.txt out",
    "compute_image_mean, 256 x 256": "compute_image_mean photos.db out",
    "compute_image_mean, 28 x 28": "compute_image_mean digits.db out",
    "caffe train, LeNet": "caffe train -solver solver.prototxt",
    "caffe test, LeNet": "caffe test -model lenet.prototxt -weights lenet.caffemodel -iterations 400",
    "caffe time, LeNet": "caffe time -model lenet.prototxt -iterations 100",
    "extract_features, LeNet": "extract_features lenet.caffemodel lenet.prototxt {features} out 400 lmdb",
    "upgrade_net_proto_text": "upgrade_net_proto_text lenet.prototxt out",
}
PASSES = """
import importlib, sys, time
caffe = importlib.import_module(sys.argv[1])
net = caffe.Net("layer.prototxt", caffe.TRAIN)
for _ in range(2):  # the first round uses up what was fetched ahead
    start, count = time.perf_counter(), 0
    while count < 8 or time.perf_counter() < start + 1:
        net._forward(0, 0)
        count += 1
print((time.perf_counter() - start) / count)
"""


def run(*command):
    environment = untuned_environment()
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def write_inputs(caffe):
    """Gives the name of one of LeNet's blobs."""
    rng = np.random.default_rng(0)
    for i in range(100):
        coarse = Image.fromarray(rng.integers(256, size=(47, 63, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(f"photos{i}.jpg", quality=90)
        coarse.resize((28, 28)).convert("L").save(f"digits{i}.png")
    for name, kind in ("photos", "jpg"), ("digits", "png"):
        lines = (f"{name}{i % 100}.{kind} {i % 10}\n" for i in range(COUNT[name]))
        Path(f"{name}.txt").write_text("".join(lines))
    boxes = "2\n1 0.9 40 30 300 250\n0 0.1 200 100 420 330\n"
    Path("windows.txt").write_text("".join(f"# {i}\nphotos{i}.jpg\n3\n375\n500\n{boxes}" for i in range(100)))
    with h5py.File("table.h5", "w") as file:
        file["data"], file["label"] = rng.random((8000, 3, 32, 32), np.float32), np.zeros(8000, np.float32)
    Path("tables.txt").write_text("table.h5\n")
    for line in (
        f"convert_imageset {RESIZE} ./ photos.txt photos.db",
        "convert_imageset --encoded ./ photos.txt encoded.db",
        "convert_imageset --gray ./ digits.txt digits.db",
        "convert_imageset --gray --backend=leveldb ./ digits.txt digits.level",
        "compute_image_mean photos.db mean.binaryproto",
    ):
        run(caffe / line.split()[0], *line.split()[1:])
    layers = NETS["lenet"][0]().to_prototxt(64, True).split("\n", 2)[2]  # without its two inputs
    Path("lenet.prototxt").write_text(layer_text(LAYERS["Data, 28 x 28"]) + layers)
    settings = 'base_lr: 0.001 lr_policy: "fixed" max_iter: 400 snapshot_prefix: "lenet" solver_mode: CPU'
    Path("solver.prototxt").write_text(f'net: "lenet.prototxt" {settings}')
    run(caffe / "caffe", "train", "-solver", "solver.prototxt")
    os.rename("lenet_iter_400.caffemodel", "lenet.caffemodel")
    return re.findall(r'top: "(\w+)"', layers)[-2]


def layer_text(settings):
    return f'layer {{ name: "source" top: "data" top: "label" {settings} }}\n'


def time_layer(python, engine, settings):
    Path("layer.prototxt").write_text(layer_text(settings))
    return float(run(python, "-c", PASSES, engine))


def time_command(*command):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        start = time.perf_counter()
        run(*(f"{folder}/out" if word == "out" else word for word in command))
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("caffe", type=lambda path: Path(path).absolute(), help="the folder of its programs")
    parser.add_argument("pattern", nargs="?", default="")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        features = write_inputs(args.caffe)

        def turn(name):
            if name in LAYERS:
                engines = (sys.executable, "minicaffe"), (args.caffe / "python", "caffe")
                return [time_layer(*engine, LAYERS[name]) for engine in engines]
            tool, *words = COMMANDS[name].format(features=features).split()
            return [time_command(home / tool, *words) for home in (Path(sys.executable).parent, args.caffe)]

        print("| a batch of 64, or a command | minicaffe, ms | Caffe, ms | speed-up |\n|---|---|---|---|")
        for name in filter(re.compile(args.pattern).search, [*LAYERS, *COMMANDS]):
            ours, theirs = (1000 * statistics.median(times) for times in zip(*(turn(name) for _ in range(3))))
            print(f"| {name} | {ours:.4g} | {theirs:.4g} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
