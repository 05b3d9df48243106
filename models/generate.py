"""Write the nets that have pretrained weights: `python models/generate.py [FOLDER]`.

A layer has the name of its module in timm, which is how `minicaffe.training.pretrained` finds its weights.
"""

import sys
from pathlib import Path


class Writer:
    def __init__(self, name: str, about: str, batch: int = 32, side: int = 224) -> None:
        self.name = name
        self.lines = [
            f"# {about}",
            "# Written by models/generate.py. `--pretrained` gives it weights from ImageNet.",
            f'name: "{name}"\n',
        ]
        shape = f"input_param {{ shape {{ dim: {batch} dim: 3 dim: {side} dim: {side} }} }}"
        self.lines.append(f'layer {{\n  name: "input" type: "Input" top: "data"\n  {shape}\n}}\n')

    def layer(self, name: str, kind: str, bottoms: list[str], *settings: str, top: str = "") -> str:
        wiring = "".join(f' bottom: "{bottom}"' for bottom in bottoms)
        parts = [f'name: "{name}" type: "{kind}"{wiring} top: "{top or name}"', *settings]
        line = f"layer {{ {' '.join(parts)} }}"
        self.lines.append(line if len(line) <= 110 else "layer {\n  " + "\n  ".join(parts) + "\n}")
        return top or name

    def gap(self) -> None:
        self.lines.append("")

    def conv(
        self, name: str, x: str, width: int, kernel: int, stride: int = 1, group: int = 1, bias: bool = False
    ) -> str:
        fields = f"num_output: {width} kernel_size: {kernel}"
        fields += f" pad: {kernel // 2}" * (kernel > 1) + f" stride: {stride}" * (stride > 1)
        fields += f" group: {group}" * (group > 1) + " bias_term: false" * (not bias)
        settings = f'convolution_param {{\n    {fields}\n    weight_filler {{ type: "msra" }}\n  }}'
        return self.layer(name, "Convolution", [x], settings)

    def norm(self, name: str, x: str, activation: str = "") -> str:
        self.layer(name, "BatchNorm", [x], "batch_norm_param { moving_average_fraction: 0.9 }", top=x)
        self.layer(f"{name}.scale", "Scale", [x], "scale_param { bias_term: true }", top=x)
        return self.activate(x, activation) if activation else x

    def activate(self, x: str, kind: str) -> str:
        return self.layer(f"{x}.act", kind, [x], top=x)

    def average(self, name: str, x: str) -> str:
        return self.layer(name, "Pooling", [x], "pooling_param { pool: AVE global_pooling: true }")

    def classify(self, name: str, x: str) -> None:
        settings = 'inner_product_param { num_output: 1000 weight_filler { type: "gaussian" std: 0.01 } }'
        self.layer("prob", "Softmax", [self.layer(name, "InnerProduct", [x], settings)])


def resnet(depth: int, counts: list[int], bottleneck: bool) -> Writer:
    net = Writer(f"resnet{depth}", f"ResNet-{depth} (He, Zhang, Ren and Sun, 2015), in torchvision's form.")
    x, channels = net.norm("bn1", net.conv("conv1", "data", 64, 7, 2), "ReLU"), 64
    pool = "pooling_param { pool: MAX kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR }"
    x = net.layer("maxpool", "Pooling", [x], pool)
    for stage, count in enumerate(counts):
        for index in range(count):
            net.gap()
            block, width, stride = f"layer{stage + 1}.{index}", 64 << stage, 2 if stage and not index else 1
            convs = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y, width = x, convs[-1][0]
            for number, conv in enumerate(convs, 1):
                y = net.conv(f"{block}.conv{number}", y, *conv)
                net.norm(f"{block}.bn{number}", y, "ReLU" if number < len(convs) else "")
            if width != channels:
                x = net.norm(f"{block}.downsample.1", net.conv(f"{block}.downsample.0", x, width, 1, stride))
            x, channels = net.activate(net.layer(block, "Eltwise", [x, y]), "ReLU"), width
    net.gap()
    net.classify("fc", net.average("global_pool", x))
    return net


# Channels inside, channels out, kernel, stride, activation, and channels of squeeze-and-excitation.
Block = tuple[int, int, int, int, str, int]


def inverted_residuals(net: Writer, x: str, channels: int, stages: list[list[Block]]) -> str:
    for stage, blocks in enumerate(stages):
        for index, (inner, width, kernel, stride, activation, squeezed) in enumerate(blocks):
            net.gap()
            block, y, expands = f"blocks.{stage}.{index}", x, inner != channels
            if expands:
                y = net.norm(f"{block}.bn1", net.conv(f"{block}.conv_pw", y, inner, 1), activation)
            y = net.conv(f"{block}.conv_dw", y, inner, kernel, stride, inner)
            net.norm(f"{block}.bn{1 + expands}", y, activation)
            if squeezed:
                gate = net.average(f"{block}.se.pool", y)
                gate = net.activate(net.conv(f"{block}.se.conv_reduce", gate, squeezed, 1, bias=True), "ReLU")
                gate = net.conv(f"{block}.se.conv_expand", gate, inner, 1, bias=True)
                gate = net.layer(f"{block}.se.gate", "Flatten", [net.activate(gate, "HardSigmoid")])
                y = net.layer(f"{block}.se", "Scale", [y, gate], "scale_param { axis: 0 }")
            y = net.conv(f"{block}.conv_pw{'l' * expands}", y, width, 1)
            net.norm(f"{block}.bn{2 + expands}", y)
            x = net.layer(block, "Eltwise", [x, y]) if (stride, width) == (1, channels) else y
            channels = width
    net.gap()
    return x


def mobilenet_v2_body(net: Writer, stage_count: int) -> str:
    x = net.norm("bn1", net.conv("conv_stem", "data", 32, 3, 2), "ReLU6")
    stages: list[list[Block]] = [[(32, 16, 3, 1, "ReLU6", 0)]]
    for width, count, stride in (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        first = (6 * stages[-1][-1][1], width, 3, stride, "ReLU6", 0)
        stages.append([first] + [(6 * width, width, 3, 1, "ReLU6", 0)] * (count - 1))
    return inverted_residuals(net, x, 32, stages[:stage_count])


def mobilenet_v2() -> Writer:
    net = Writer("mobilenet_v2", "MobileNetV2 (Sandler, Howard, Zhu, Zhmoginov and Chen, 2018).")
    x = net.norm("bn2", net.conv("conv_head", mobilenet_v2_body(net, 7), 1280, 1), "ReLU6")
    net.classify("classifier", net.average("global_pool", x))
    return net


def ssd(side: int = 256, classes: int = 21, width: int = 64) -> Writer:
    about = "SSD (Liu and others, 2016), on a feature pyramid over five stages of MobileNetV2."
    net = Writer("ssd", about, 16, side)

    def separable(name: str, x: str, stride: int = 1) -> str:
        x = net.norm(f"{name}.bn1", net.conv(f"{name}.dw", x, width, 3, stride, width))
        return net.norm(f"{name}.bn2", net.conv(name, x, width, 1), "ReLU")

    def narrowed(name: str, x: str) -> str:
        return net.norm(f"{name}.bn", net.conv(name, x, width, 1))

    # Each map is named by its stride.
    coarse = narrowed("lateral16", mobilenet_v2_body(net, 5))
    maps = {16: separable("map16", coarse)}
    maps |= {32: separable("map32", maps[16], 2)}
    maps |= {64: separable("map64", maps[32], 2)}
    fine = narrowed("lateral8", "blocks.2.2")
    enlarged = net.layer("enlarged", "Interp", [coarse, fine])
    maps |= {8: separable("map8", net.layer("merged", "Eltwise", [fine, enlarged]))}

    parts: dict[str, list[str]] = {"loc": [], "conf": [], "priors": []}
    for stride, least, most in (8, 0.1, 0.2), (16, 0.2, 0.4), (32, 0.4, 0.7), (64, 0.7, 1):
        net.gap()
        for part, values in ("loc", 4), ("conf", classes):
            name, filler = f"{part}{stride}", 'weight_filler { type: "gaussian" std: 0.01 }'
            settings = f"convolution_param {{ num_output: {4 * values} kernel_size: 3 pad: 1 {filler} }}"
            x = net.layer(name, "Convolution", [maps[stride]], settings)
            x = net.layer(
                f"{name}.last", "Permute", [x], "permute_param { order: 0 order: 2 order: 3 order: 1 }"
            )
            parts[part].append(net.layer(f"{name}.flat", "Flatten", [x]))
        settings = f"min_size: {round(least * side)} max_size: {round(most * side)} aspect_ratio: 2"
        settings = f"prior_box_param {{ {settings} variance: [0.1, 0.1, 0.2, 0.2] }}"
        parts["priors"].append(net.layer(f"priors{stride}", "PriorBox", [maps[stride], "data"], settings))
    net.gap()
    loc, conf = (net.layer(part, "Concat", parts[part]) for part in ("loc", "conf"))
    priors = net.layer("priors", "Concat", parts["priors"], "concat_param { axis: 2 }")
    x = net.layer(
        "scores", "Reshape", [conf], f"reshape_param {{ shape {{ dim: 0 dim: -1 dim: {classes} }} }}"
    )
    x = net.layer("prob.flat", "Flatten", [net.layer("prob", "Softmax", [x], "softmax_param { axis: 2 }")])
    settings = f"num_classes: {classes} code_type: CENTER_SIZE confidence_threshold: 0.01 keep_top_k: 100"
    settings = (
        f"detection_output_param {{\n    {settings}\n    nms_param {{ nms_threshold: 0.45 top_k: 100 }}\n  }}"
    )
    net.layer("detection_out", "DetectionOutput", [loc, x, priors], settings)
    return net


def mobilenet_v3_small() -> Writer:
    net = Writer("mobilenet_v3_small", "MobileNetV3-Small (Howard and others, 2019).")
    x = net.norm("bn1", net.conv("conv_stem", "data", 16, 3, 2), "HardSwish")
    stages: list[list[Block]] = [
        [(16, 16, 3, 2, "ReLU", 8)],
        [(72, 24, 3, 2, "ReLU", 0), (88, 24, 3, 1, "ReLU", 0)],
        [(96, 40, 5, 2, "HardSwish", 24)] + [(240, 40, 5, 1, "HardSwish", 64)] * 2,
        [(120, 48, 5, 1, "HardSwish", 32), (144, 48, 5, 1, "HardSwish", 40)],
        [(288, 96, 5, 2, "HardSwish", 72)] + [(576, 96, 5, 1, "HardSwish", 144)] * 2,
    ]
    x = net.conv("blocks.5.0.conv", inverted_residuals(net, x, 16, stages), 576, 1)
    x = net.average("global_pool", net.norm("blocks.5.0.bn1", x, "HardSwish"))
    net.classify("classifier", net.activate(net.conv("conv_head", x, 1024, 1, bias=True), "HardSwish"))
    return net


def generate(folder: Path) -> None:
    for net in (
        resnet(18, [2] * 4, False),
        resnet(50, [3, 4, 6, 3], True),
        mobilenet_v2(),
        mobilenet_v3_small(),
        ssd(),
    ):
        (folder / net.name).mkdir(exist_ok=True)
        (folder / net.name / "net.prototxt").write_text("\n".join(net.lines) + "\n", newline="\n")


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
