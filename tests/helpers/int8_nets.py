"""Small nets to quantize."""

import numpy as np

import minicaffe
from minicaffe.convert import comparing
from minicaffe.formats.prototxt import parse_net


def layer(kind, name, bottoms, settings="", top=None):
    wiring = "".join(f'bottom: "{bottom}" ' for bottom in bottoms.split())
    return f'layer {{ name: "{name}" type: "{kind}" {wiring} top: "{top or name}" {settings} }}\n'


def conv(name, bottom, outputs=8, kernel=3, more="", then=""):
    fields = (
        f'num_output: {outputs} kernel_size: {kernel} pad: {kernel // 2} weight_filler {{ type: "msra" }}'
    )
    text = layer("Convolution", name, bottom, f"convolution_param {{ {fields} {more} }}")
    return text + "".join(layer(kind, f"{name}_{kind}", name, top=name) for kind in then.split())


def dense(name, bottom, outputs=5):
    fields = f'num_output: {outputs} weight_filler {{ type: "msra" }} bias_filler {{ type: "uniform" }}'
    return layer("InnerProduct", name, bottom, f"inner_product_param {{ {fields} }}")


def source(*shape):
    return layer("Input", "data", "", f"input_param {{ shape {{ dim: {[1, *shape]} }} }}")


# A residual block, a depthwise layer, and a Concat that is pooled.
MIXED = (
    source(3, 8, 8)
    + conv("stem", "data", more="bias_term: false", then="Scale ReLU")
    + conv("inner", "stem", then="ReLU")
    + conv("branch", "inner")
    + layer("Eltwise", "sum", "stem branch")
    + layer("ReLU", "sum_ReLU", "sum", top="sum")
    + conv("depthwise", "sum", more="group: 8", then="ReLU6")
    + conv("left", "depthwise", kernel=1, then="ReLU")
    + conv("right", "depthwise", kernel=1, then="HardSwish")
    + layer("Concat", "both", "left right")
    + layer("Pooling", "pool", "both", "pooling_param { kernel_size: 2 stride: 2 }")
    + dense("fc", "pool")
    + layer("Softmax", "prob", "fc")
)


def build(text):
    minicaffe.set_random_seed(1)
    return minicaffe.Net(parse_net(text), minicaffe.TEST)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def forward(net, x, blob):
    return comparing.forward(net, {"data": x}, [blob])[blob]


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
