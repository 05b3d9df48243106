"""The files that the workers read. Those of inference are slow to make, so a cache folder keeps them."""

import functools
import hashlib
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from nets import NETS

import minicaffe
from minicaffe import quantization

SOLVER = 'net: "train.prototxt" base_lr: 0.0001 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0005\n'
SAMPLES = 4  # for calibrating; a larger batch repeats them
# Our int8 model is named for the code that makes it, so that an outdated one is never timed.
_QUANTIZER = b"".join(map(Path.read_bytes, sorted(Path(quantization.__file__).parent.glob("*.py"))))
INT8 = f"int8-{hashlib.sha256(_QUANTIZER).hexdigest()[:8]}.caffemodel"


def write_training(folder, case):
    """Write a built-in net's solver and batch, and give the net."""
    name, _, batch = case.partition(":")
    draft, batch = NETS[name][0](), int(batch or NETS[name][1])
    (folder / "net.json").write_text(draft.to_json(batch))
    (folder / "solver.prototxt").write_text(SOLVER)
    (folder / "train.prototxt").write_text(draft.to_prototxt(batch, True))
    np.save(folder / "data.npy", _noise(batch, *draft.item_shape))
    return minicaffe.Net(folder / "train.prototxt", minicaffe.TRAIN)


def inference_folder(cache, name):
    """The folder of a built-in net or of a prototxt, with its deploy net, weights and samples."""
    draft = NETS[name][0]() if name in NETS else None
    text = draft.to_prototxt(1, False).encode() if draft else Path(name).read_bytes()
    trained = [] if draft else sorted(Path(name).resolve().parent.glob("*.caffemodel"))[:1]
    key = hashlib.sha256(text + repr([(path, path.stat().st_mtime) for path in trained]).encode())
    folder = cache / f"{Path(name).stem}-{key.hexdigest()[:8]}"
    if (folder / "flops.json").exists():  # written last
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "deploy.prototxt").write_bytes(text)
    net = minicaffe.Net(folder / "deploy.prototxt", minicaffe.TEST)
    if trained:
        net.copy_from(trained[0])
    else:
        _randomize(net)
    net.save(folder / "weights.caffemodel")
    if draft:
        (folder / "net.json").write_text(draft.to_json(1))
    batch, *item_shape = net.blobs[net.inputs[0]].shape
    np.save(folder / "data.npy", _noise(SAMPLES, *item_shape))
    (folder / "flops.json").write_text(json.dumps(direct_flops(net, False) / batch))
    return folder


def make_model(folder, name, python):
    """Make a model that a worker loads, unless the folder has it. `python` has ONNX Runtime."""
    if (folder / name).exists():
        return
    prototxt, weights = folder / "deploy.prototxt", folder / "weights.caffemodel"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that nothing half written is kept
        run = functools.partial(subprocess.run, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        if name == "model.onnx":
            run([sys.executable, "-m", "minicaffe", "export", prototxt, weights, "--no-check", "-o", name])
        elif name == INT8:
            net = minicaffe.Net(prototxt, minicaffe.TEST, weights=weights)
            batches = [{net.inputs[0]: np.load(folder / "data.npy")}]
            quantization.quantize_all(net, batches).save(Path(scratch, name).with_suffix(""))
        else:
            make_model(folder, "model.onnx", python)
            run([python, Path(__file__).resolve().with_name("onnx_peer.py"), folder, name])
        for path in Path(scratch).iterdir():
            path.replace(folder / path.name)


def direct_flops(net, train):
    """Of one pass, by direct convolution."""
    products = [node for node in net.graph.nodes if node.type in ("Convolution", "InnerProduct")]
    forward = [2 * math.prod(node.top_shapes[0]) * math.prod(node.params[0].shape[1:]) for node in products]
    return sum(flops * (1 + train * sum(node.needs[:2])) for flops, node in zip(forward, products))


def _noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _randomize(net):
    """Give weights under which values neither vanish nor overflow, and ReLU zeroes about half."""
    rng = np.random.default_rng(0)
    for name, blobs in net.params.items():
        if net.layer_dict[name].type == "BatchNorm":
            blobs[1].data[...] = blobs[2].data[...] = 1  # the variance, and the count that divides it
        elif len(blobs[0].shape) > 1:
            weights = blobs[0].data
            weights[...] = rng.standard_normal(weights.shape, np.float32) * math.sqrt(2 / weights[0].size)
