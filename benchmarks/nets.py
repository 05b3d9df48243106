"""The benchmark nets, described once as plain data from which every engine's model is built."""

import json


class Draft:
    """A net as a list of layers. Each method adds some, and gives the name of their top."""

    def __init__(self, *item_shape):
        self.item_shape = item_shape
        self.layers = []

    def add(self, kind, *bottoms, in_place=False, **settings):
        name = f"{kind.lower()}{len(self.layers)}"
        top = bottoms[0] if in_place else name
        self.layers.append({"name": name, "type": kind, "bottoms": bottoms, "top": top, **settings})
        return top

    def relu(self, x):
        return self.add("ReLU", x, in_place=True)

    def conv(self, x, outputs, kernel, stride=1, pad=None, group=1, norm=False, relu=True):
        pad = kernel // 2 if pad is None else pad
        settings = {"outputs": outputs, "kernel": kernel, "stride": stride, "pad": pad, "group": group}
        x = self.add("Convolution", x, bias=not norm, **settings)
        if norm:
            self.add("BatchNorm", x, in_place=True)
        return self.relu(x) if relu else x

    def pool(self, x, kernel, stride, pad=0, method="MAX"):
        return self.add("Pooling", x, kernel=kernel, stride=stride, pad=pad, method=method)

    def classifier(self, x, hidden=(), classes=1000, dropout=True):
        for outputs in hidden:
            x = self.relu(self.add("InnerProduct", x, outputs=outputs))
            if dropout:
                self.add("Dropout", x, in_place=True)
        self.add("InnerProduct", x, outputs=classes)
        return self

    def pooled_classifier(self, x, classes=1000):
        return self.classifier(self.add("GlobalPooling", x), classes=classes)

    def to_json(self, batch):
        return json.dumps({"shape": [batch, *self.item_shape], "layers": self.layers})

    def to_prototxt(self, batch, train):
        scores = self.layers[-1]["top"]
        lines = [_input("data", batch, *self.item_shape), *([_input("label", batch)] if train else [])]
        lines += map(_layer, self.layers)
        if train:
            lines.append(_text("loss", "SoftmaxWithLoss", [scores, "label"], "loss"))
        else:
            lines.append(_text("prob", "Softmax", [scores], "prob"))
        return "\n".join(lines) + "\n"


_FILLER = 'weight_filler { type: "xavier" }'
_SETTINGS = {
    "Convolution": "convolution_param {{ num_output: {outputs} kernel_size: {kernel} stride: {stride} "
    "pad: {pad} group: {group} bias_term: {bias} {filler} }}",
    "InnerProduct": "inner_product_param {{ num_output: {outputs} {filler} }}",
    "Pooling": "pooling_param {{ pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad} }}",
    "GlobalPooling": "pooling_param {{ pool: AVE global_pooling: true }}",
    "LRN": "lrn_param {{ local_size: 5 alpha: 0.0001 beta: 0.75 }}",
}


def _text(name, kind, bottoms, top, settings=""):
    wiring = " ".join([*(f'bottom: "{bottom}"' for bottom in bottoms), f'top: "{top}"'])
    return f'layer {{ name: "{name}" type: "{kind}" {wiring} {settings} }}'


def _input(name, *shape):
    return _text(name, "Input", [], name, f"input_param {{ shape {{ dim: {list(shape)} }} }}")


def _layer(layer):
    name, kind, top = layer["name"], layer["type"], layer["top"]
    settings = _SETTINGS.get(kind, "").format(filler=_FILLER, **layer)
    text = _text(name, kind.removeprefix("Global"), layer["bottoms"], top, settings)
    if kind == "BatchNorm":
        text += "\n" + _text(f"{name}_scale", "Scale", [top], top, "scale_param { bias_term: true }")
    return text


def head():
    return Draft(9216).classifier("data", (4096, 4096))


def lenet():
    n = Draft(1, 28, 28)
    x = n.pool(n.conv("data", 20, 5, pad=0, relu=False), 2, 2)
    x = n.pool(n.conv(x, 50, 5, pad=0, relu=False), 2, 2)
    return n.classifier(x, (500,), 10, dropout=False)


def alexnet():
    n = Draft(3, 227, 227)
    x = n.pool(n.add("LRN", n.conv("data", 96, 11, 4, 0)), 3, 2)
    x = n.pool(n.add("LRN", n.conv(x, 256, 5, group=2)), 3, 2)
    x = n.conv(n.conv(n.conv(x, 384, 3), 384, 3, group=2), 256, 3, group=2)
    return n.classifier(n.pool(x, 3, 2), (4096, 4096))


def vgg16():
    n, x = Draft(3, 224, 224), "data"
    for outputs, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            x = n.conv(x, outputs, 3)
        x = n.pool(x, 2, 2)
    return n.classifier(x, (4096, 4096))


def mobilenet():
    n, width = Draft(3, 224, 224), 32
    x = n.conv("data", width, 3, 2, norm=True)
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        x = n.conv(x, width, 3, 2 if outputs > max(width, 64) else 1, group=width, norm=True)
        x, width = n.conv(x, outputs, 1, norm=True), outputs
    return n.pooled_classifier(x)


def _residual(n, x, stages, bottleneck):
    for stage, (width, count) in enumerate(stages):
        outputs = 4 * width if bottleneck else width
        for unit in range(count):
            stride = 2 if stage and not unit else 1
            y = n.conv(x, width, 1 if bottleneck else 3, stride, norm=True)
            if bottleneck:
                y = n.conv(y, width, 3, norm=True)
            y = n.conv(y, outputs, 1 if bottleneck else 3, norm=True, relu=False)
            if not unit and (stage or bottleneck):
                x = n.conv(x, outputs, 1, stride, norm=True, relu=False)
            x = n.relu(n.add("Eltwise", x, y))
    return x


def resnet50():
    n = Draft(3, 224, 224)
    x = n.pool(n.conv("data", 64, 7, 2, norm=True), 3, 2)
    return n.pooled_classifier(_residual(n, x, ((64, 3), (128, 4), (256, 6), (512, 3)), True))


def resnet20():
    n = Draft(3, 32, 32)
    x = _residual(n, n.conv("data", 16, 3, norm=True), ((16, 3), (32, 3), (64, 3)), False)
    return n.pooled_classifier(x, 10)


def squeezenet():
    n = Draft(3, 227, 227)
    x = n.conv("data", 64, 3, 2, 0)
    for index, width in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        x = n.conv(n.pool(x, 3, 2) if index in (0, 2, 4) else x, width, 1)
        x = n.add("Concat", n.conv(x, 4 * width, 1), n.conv(x, 4 * width, 3))
    return n.pooled_classifier(x)


def googlenet():
    n = Draft(3, 224, 224)
    x = n.add("LRN", n.pool(n.conv("data", 64, 7, 2), 3, 2))
    x = n.add("LRN", n.conv(n.conv(x, 64, 1), 192, 3))
    stages = (
        ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
        (
            (192, 96, 208, 16, 48, 64),
            (160, 112, 224, 24, 64, 64),
            (128, 128, 256, 24, 64, 64),
            (112, 144, 288, 32, 64, 64),
            (256, 160, 320, 32, 128, 128),
        ),
        ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
    )
    for modules in stages:
        x = n.pool(x, 3, 2)
        for a, b1, b3, c1, c5, d in modules:
            wide = n.conv(n.conv(x, b1, 1), b3, 3), n.conv(n.conv(x, c1, 1), c5, 5)
            x = n.add("Concat", n.conv(x, a, 1), *wide, n.conv(n.pool(x, 3, 1, 1), d, 1))
    return n.pooled_classifier(x)


def cifar():
    n = Draft(3, 32, 32)
    x = n.pool(n.conv("data", 32, 5), 3, 2)
    x = n.pool(n.conv(x, 32, 5), 3, 2, method="AVE")
    return n.classifier(n.pool(n.conv(x, 64, 5), 3, 2, method="AVE"), (64,), 10, dropout=False)


def mobilenet2():
    n, width = Draft(3, 224, 224), 32
    x = n.conv("data", width, 3, 2, norm=True)
    for outputs, count, stride in (
        (16, 1, 1),
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ):
        for unit in range(count):
            wide = width if outputs == 16 else 6 * width
            y = x if outputs == 16 else n.conv(x, wide, 1, norm=True)
            y = n.conv(y, wide, 3, 1 if unit else stride, group=wide, norm=True)
            y = n.conv(y, outputs, 1, norm=True, relu=False)
            x, width = n.add("Eltwise", x, y) if unit else y, outputs
    return n.pooled_classifier(n.conv(x, 1280, 1, norm=True))


def resnext26():
    n = Draft(3, 224, 224)
    x = n.pool(n.conv("data", 64, 7, 2, norm=True), 3, 2)
    for width in 128, 256, 512, 1024:
        for unit in range(2):
            stride = 2 if width > 128 and not unit else 1
            y = n.conv(n.conv(x, width, 1, norm=True), width, 3, stride, group=32, norm=True)
            y = n.conv(y, 2 * width, 1, norm=True, relu=False)
            x = n.relu(
                n.add("Eltwise", x if unit else n.conv(x, 2 * width, 1, stride, norm=True, relu=False), y)
            )
    return n.pooled_classifier(x)


def nin():
    n, x = Draft(3, 32, 32), "data"
    for kernel, middle, last in (5, 160, 96), (5, 192, 192):
        x = n.conv(n.conv(n.conv(x, 192, kernel), middle, 1), last, 1)
        x = n.add("Dropout", n.pool(x, 3, 2), in_place=True)
    return n.pooled_classifier(n.conv(n.conv(x, 192, 3), 192, 1), 10)


def mlp():
    return Draft(784).classifier("data", (300, 100), 10, dropout=False)


# Each net, and the batch size that it trains at.
NETS = {
    "head": (head, 64),
    "lenet": (lenet, 64),
    "alexnet": (alexnet, 64),
    "vgg16": (vgg16, 4),
    "mobilenet": (mobilenet, 16),
    "resnet50": (resnet50, 8),
    "googlenet": (googlenet, 8),
    "squeezenet": (squeezenet, 16),
    "resnet20": (resnet20, 128),
    "cifar": (cifar, 100),
    "mobilenet2": (mobilenet2, 16),
    "resnext26": (resnext26, 8),
    "nin": (nin, 32),
    "mlp": (mlp, 100),
}
