"""Import torchvision's and timm's architectures, and compare with PyTorch, also in real Caffe.

    python tests/oracle/architectures.py [--caffe PYTHON] [--dynamo] [NAME...]

It needs torch, torchvision and timm, and for --dynamo onnxscript. The weights are random, with BatchNorm's
statistics gathered from noise so that no signal dies on its way. An error is the largest difference, over the
largest output.
"""

import argparse
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision

import minicaffe
from minicaffe.convert.from_onnx import import_onnx

TORCHVISION = [
    "alexnet",
    "vgg11_bn",
    "squeezenet1_1",
    "googlenet",
    "inception_v3",
    "resnet18",
    "resnext50_32x4d",
    "densenet121",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "mnasnet0_5",
    "shufflenet_v2_x0_5",
    "efficientnet_b0",
    "efficientnet_v2_s",
    "regnet_y_400mf",
    "convnext_tiny",
    "fcn_resnet50",
    "deeplabv3_mobilenet_v3_large",
    "lraspp_mobilenet_v3_large",
]
TIMM = [
    "tf_efficientnet_lite0",
    "tf_mobilenetv3_small_075",
    "mobilenetv4_conv_small",
    "ghostnet_050",
    "mixnet_s",
    "rexnet_100",
    "seresnet18",
    "ecaresnet26t",
    "resnest14d",
    "res2net50_48w_2s",
    "skresnet18",
    "dla34",
    "hrnet_w18_small",
    "repvgg_a0",
    "cspdarknet53",
    "ese_vovnet19b_dw",
    "legacy_xception",
    "dpn68",
    "lcnet_050",
    "convnextv2_atto",
]
IN_CAFFE = """
import sys, numpy as np, caffe
stem = sys.argv[1]
net = caffe.Net(stem + ".prototxt", caffe.TEST, weights=stem + ".caffemodel")
np.save(stem + "_y.npy", net.forward(data=np.load(stem + "_x.npy"))["out"])
"""


class MainOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        y = self.model(x)
        return y["out"] if isinstance(y, dict) else y


def build(name):
    torch.manual_seed(0)
    if name in TORCHVISION:
        options = {"weights_backbone": None} if name in TORCHVISION[-3:] else {}
        options |= (
            {"init_weights": False, "aux_logits": False} if name in ("googlenet", "inception_v3") else {}
        )
        model = torchvision.models.get_model(name, **options)
    else:
        model = timm.create_model(name)
    side = {"alexnet": 224, "vgg11_bn": 224, "inception_v3": 139}.get(name, 128)
    with torch.no_grad():
        for label, values in model.named_parameters():
            if values.squeeze().ndim == 1:  # many start at 0, which would hide whole branches
                values.uniform_(*((0.2, 0.6) if label.endswith(("weight", "gamma", "scale")) else (0.0, 0.3)))
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(torch.randn(3, 3, side, side) * torch.tensor([0.5, 1, 2]).reshape(3, 1, 1, 1))
    return MainOutput(model).eval(), torch.randn(1, 3, side, side)


def measure(name, folder, caffe, dynamo):
    model, x = build(name)
    path, stem = folder / "model.onnx", str(folder / "net")
    names = {"input_names": ["data"], "output_names": ["out"]}
    torch.onnx.export(model, (x,), path, dynamo=dynamo, verbose=False, **names)
    wanted = model(x).detach().numpy()

    def error(found):
        return f"{np.abs(found - wanted).max() / np.abs(wanted).max():.0e}"

    imported = import_onnx(path, name)
    imported.model.save(stem)
    net = minicaffe.Net(f"{stem}.prototxt", minicaffe.TEST, weights=f"{stem}.caffemodel")
    row = [len(imported.model.net.layer), error(net.forward(data=x.numpy())["out"]), imported.any_batch]
    if caffe:
        stock = import_onnx(path, name, stock=True, check=False).model
        stock.save(stem)
        np.save(f"{stem}_x.npy", x.numpy())
        subprocess.run([caffe, "-c", IN_CAFFE, stem], check=True, capture_output=True)
        row += [len(stock.net.layer), error(np.load(f"{stem}_y.npy"))]
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=TORCHVISION + TIMM)
    parser.add_argument("--caffe", metavar="PYTHON", help="a Python that has real Caffe")
    parser.add_argument(
        "--dynamo", action="store_true", help="use the exporter that is built on torch.export"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    minicaffe.init_log(2)
    print("| Architecture | Layers | Error | Any batch | Stock layers | Error in Caffe |")
    failures = 0
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                row = measure(name, Path(folder), args.caffe, args.dynamo)
            except (minicaffe.CaffeError, subprocess.CalledProcessError) as error:
                row, failures = [getattr(error, "stderr", b"")[-600:].decode() or error], failures + 1
        print("|", " | ".join(map(str, [name, *row])), "|", flush=True)
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
