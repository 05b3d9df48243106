"""The helpers that SSD's scripts build their nets with: `from caffe.model_libs import *`.

Names, arguments and defaults are the fork's. Each function adds layers to a NetSpec, and names them as its
trained weights expect.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from minicaffe.net_spec import NetSpec, Top
from minicaffe.net_spec import layers as L
from minicaffe.net_spec import params as P
from minicaffe.proto import caffe_pb2

check_if_exist = os.path.exists


def make_if_not_exist(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def UnpackVariable(var: Any, num: int) -> list[Any]:
    """`num` values, from a list of that many, or from one."""
    values = _listed(var)
    if len(values) not in (1, num):
        raise ValueError(f"expected 1 or {num} values, got {values}")
    return values * (num // len(values))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _rates(*pairs: tuple[float, float]) -> list[dict[str, float]]:
    return [{"lr_mult": rate, "decay_mult": decay} for rate, decay in pairs]


def _constant(value: float) -> dict[str, Any]:
    return {"type": "constant", "value": value}


def _with_bias(rate: float = 1, decay: float = 1) -> dict[str, Any]:
    return {
        "param": _rates((rate, decay), (2 * rate, 0)),
        "weight_filler": {"type": "xavier"},
        "bias_filler": _constant(0),
    }


def ConvBNLayer(
    net: NetSpec,
    from_layer: str,
    out_layer: str,
    use_bn: bool,
    use_relu: bool,
    num_output: int,
    kernel_size: Any,
    pad: Any,
    stride: Any,
    dilation: int = 1,
    use_scale: bool = True,
    lr_mult: float = 1,
    conv_prefix: str = "",
    conv_postfix: str = "",
    bn_prefix: str = "",
    bn_postfix: str = "_bn",
    scale_prefix: str = "",
    scale_postfix: str = "_scale",
    bias_prefix: str = "",
    bias_postfix: str = "_bias",
    **bn_params: Any,
) -> None:
    """A convolution; if `use_bn`, BatchNorm and then Scale or Bias; if `use_relu`, a ReLU."""
    settings = _with_bias(lr_mult)
    if use_bn:
        settings = {
            "param": _rates((lr_mult, 1)),
            "weight_filler": {"type": "gaussian", "std": 0.01},
            "bias_term": False,
        }
    # Scripts for Python 2 compute these with "/".
    sizes = {
        name: list(map(int, UnpackVariable(value, 2)))
        for name, value in (("kernel", kernel_size), ("pad", pad), ("stride", stride))
    }
    if all(height == width for height, width in sizes.values()):
        settings |= {"kernel_size": sizes["kernel"][0], "pad": sizes["pad"][0], "stride": sizes["stride"][0]}
    else:
        settings |= {f"{name}_{side}": size for name, pair in sizes.items() for side, size in zip("hw", pair)}
    if dilation > 1:
        settings["dilation"] = dilation
    name = conv_prefix + out_layer + conv_postfix
    net[name] = L.Convolution(net[from_layer], num_output=num_output, **settings)
    if use_bn:
        is_frozen = bn_params.get("use_global_stats", False)
        mode = (
            {"use_global_stats": True}
            if is_frozen
            else {"moving_average_fraction": bn_params.get("moving_average_fraction", 0.999)}
        )
        normalized = L.BatchNorm(
            net[name], in_place=True, param=_rates(*[(0, 0)] * 3), eps=bn_params.get("eps", 0.001), **mode
        )
        net[bn_prefix + out_layer + bn_postfix], rate = normalized, (0 if is_frozen else lr_mult, 0)
        if use_scale:
            fillers = {"filler": _constant(1), "bias_filler": _constant(0)}
            net[scale_prefix + out_layer + scale_postfix] = L.Scale(
                normalized, in_place=True, bias_term=True, param=_rates(rate, rate), **fillers
            )
        else:
            net[bias_prefix + out_layer + bias_postfix] = L.Bias(
                normalized, in_place=True, param=_rates(rate), filler=_constant(0)
            )
    if use_relu:
        net[f"{name}_relu"] = L.ReLU(net[name], in_place=True)


def ResBody(
    net: NetSpec,
    from_layer: str,
    block_name: str,
    out2a: int,
    out2b: int,
    out2c: int,
    stride: int,
    use_branch1: bool,
    dilation: int = 1,
    **bn_param: Any,
) -> None:
    """A bottleneck block of ResNet, whose top is "res" and `block_name`."""
    names: dict[str, Any] = {
        f"{kind}_prefix": f"{word}{block_name}_"
        for kind, word in (("conv", "res"), ("bn", "bn"), ("scale", "scale"))
    }
    names |= {"bn_postfix": "", "scale_postfix": "", **bn_param}

    def branch(
        name: str, source: str, rectifies: bool, outputs: int, kernel: int, stride: int = 1, dilation: int = 1
    ) -> str:
        ConvBNLayer(
            net,
            source,
            name,
            True,
            rectifies,
            outputs,
            kernel,
            kernel // 2 * dilation,
            stride,
            dilation,
            **names,
        )
        return f"res{block_name}_{name}"

    shortcut = branch("branch1", from_layer, False, out2c, 1, stride) if use_branch1 else from_layer
    narrowed = branch(
        "branch2b", branch("branch2a", from_layer, True, out2a, 1, stride), True, out2b, 3, 1, dilation
    )
    total = net[f"res{block_name}"] = L.Eltwise(
        net[shortcut], net[branch("branch2c", narrowed, False, out2c, 1)]
    )
    net[f"res{block_name}_relu"] = L.ReLU(total, in_place=True)


def _resnet(
    net: NetSpec,
    from_layer: str,
    middle: tuple[int, int],
    pools: bool,
    dilates: bool,
    bn_param: Mapping[str, Any],
) -> NetSpec:
    names: dict[str, Any] = {
        "bn_prefix": "bn_",
        "bn_postfix": "",
        "scale_prefix": "scale_",
        "scale_postfix": "",
    }
    ConvBNLayer(net, from_layer, "conv1", True, True, 64, 7, 3, 2, **names, **bn_param)
    net["pool1"], source = _max_pool(net["conv1"], 3, 2), "pool1"
    later = [[f"b{index}" for index in range(1, count)] for count in middle]
    for stage, others in enumerate((["b", "c"], *later, ["b", "c"]), 2):
        width, dilation = 16 << stage, 2 if dilates and stage == 5 else 1
        for block in "a", *others:
            stride = 2 if block == "a" and stage > 2 and dilation == 1 else 1
            ResBody(
                net,
                source,
                f"{stage}{block}",
                width,
                width,
                4 * width,
                stride,
                block == "a",
                dilation,
                **bn_param,
            )
            source = f"res{stage}{block}"
    if pools:
        net["pool5"] = L.Pooling(net[source], pool=P.Pooling.AVE, global_pooling=True)
    return net


def ResNet101Body(
    net: NetSpec, from_layer: str, use_pool5: bool = True, use_dilation_conv5: bool = False, **bn_param: Any
) -> NetSpec:
    return _resnet(net, from_layer, (4, 23), use_pool5, use_dilation_conv5, bn_param)


def ResNet152Body(
    net: NetSpec, from_layer: str, use_pool5: bool = True, use_dilation_conv5: bool = False, **bn_param: Any
) -> NetSpec:
    return _resnet(net, from_layer, (8, 36), use_pool5, use_dilation_conv5, bn_param)


def InceptionTower(
    net: NetSpec, from_layer: str, tower_name: str, layer_params: Sequence[Mapping[str, Any]], **bn_param: Any
) -> Any:
    """A chain of layers. Those with "pool" in their `name` pool; the rest are ConvBNLayers with a Bias."""
    for settings in map(dict, layer_params):
        name = f"{tower_name}/{settings.pop('name')}"
        if "pool" in name:
            net[name] = L.Pooling(net[from_layer], **settings)
        else:
            ConvBNLayer(net, from_layer, name, True, True, use_scale=False, **(settings | bn_param))
        from_layer = name
    return net[from_layer]


def CreateAnnotatedDataLayer(
    source: str,
    batch_size: int = 32,
    backend: int = caffe_pb2.DataParameter.LMDB,
    output_label: bool = True,
    train: bool = True,
    label_map_file: str = "",
    anno_type: int | None = None,
    transform_param: Mapping[str, Any] | None = None,
    batch_sampler: Sequence[Mapping[str, Any]] = ({},),
) -> Any:
    own = {"label_map_file": label_map_file, "batch_sampler": list(batch_sampler)}
    return L.AnnotatedData(
        name="data",
        ntop=1 + bool(output_label),
        include={"phase": caffe_pb2.TRAIN if train else caffe_pb2.TEST},
        transform_param=transform_param or {},
        data_param={"batch_size": batch_size, "backend": backend, "source": source},
        annotated_data_param=own if anno_type is None else own | {"anno_type": anno_type},
    )


def _max_pool(x: Top, kernel: int, stride: int, **pad: int) -> Any:
    return L.Pooling(x, pool=P.Pooling.MAX, kernel_size=kernel, stride=stride, **pad)


def _convolved(x: Top, outputs: int, kernel: int, **others: int) -> Any:
    return L.Convolution(x, num_output=outputs, kernel_size=kernel, **others, **_with_bias())


def _rectified(net: NetSpec, kind: str, number: object, made: Top, drops: bool = False) -> Any:
    """Name a layer, and add its ReLU and perhaps a Dropout."""
    net[f"{kind}{number}"] = made
    top = net[f"relu{number}"] = L.ReLU(made, in_place=True)
    if drops:
        net[f"drop{number}"] = L.Dropout(top, dropout_ratio=0.5, in_place=True)
    return top


def _fc6_and_fc7(
    net: NetSpec, x: Top, window: Mapping[str, int] | None, reduced: bool, dropout: bool
) -> None:
    """As convolutions if fc6 has a `window`."""
    for number, shape in (6, window), (7, {"kernel": 1}):
        made = (
            _convolved(x, 1024 if reduced else 4096, **shape)
            if window and shape
            else L.InnerProduct(x, num_output=4096)
        )
        x = _rectified(net, "fc", number, made, dropout)


def _frozen(net: NetSpec, names: Sequence[str]) -> NetSpec:
    for name in filter(net.__contains__, names):
        net.update(name, _with_bias(0, 0))
    return net


def ZFNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    dropout: bool = True,
    need_fc8: bool = False,
    freeze_layers: Sequence[str] = (),
) -> NetSpec:
    x, local = net[from_layer], {"norm_region": P.LRN.WITHIN_CHANNEL, "engine": P.LRN.CAFFE}
    for number, outputs, kernel in (1, 96, 7), (2, 256, 5):
        x = _rectified(net, "conv", number, _convolved(x, outputs, kernel, pad=kernel // 2, stride=2))
        net[f"norm{number}"] = x = L.LRN(x, local_size=3, alpha=0.00005, beta=0.75, **local)
        net[f"pool{number}"] = x = _max_pool(x, 3, 2, pad=1)
    for number, outputs in (3, 384), (4, 384), (5, 256):
        x = _rectified(net, "conv", number, _convolved(x, outputs, 3, pad=1))
    if need_fc:
        net["pool5"] = _max_pool(x, 3, 1 if dilated else 2, pad=1)
        window, dilation = (
            {"kernel": 3 if reduced else 6, "pad": 5 if dilated else 2},
            ((1, 2), (2, 5))[dilated][reduced],
        )
        window |= {"dilation": dilation} if dilation > 1 else {}
        _fc6_and_fc7(net, net["pool5"], window if fully_conv else None, reduced, dropout)
    if need_fc8:
        x = net.vals()[-1]
        net["fc8"] = _convolved(x, 1000, 1) if fully_conv else L.InnerProduct(x, num_output=1000)
        net["prob"] = L.Softmax(net["fc8"])
    return _frozen(net, freeze_layers)


def VGGNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    nopool: bool = False,
    dropout: bool = True,
    freeze_layers: Sequence[str] = (),
    dilate_pool4: bool = False,
) -> NetSpec:
    """VGG-16. With `nopool`, strided convolutions stand in for its poolings."""
    x, dilation = net[from_layer], 2 if dilate_pool4 and not nopool else 1
    for stage, (outputs, depth) in enumerate(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)), 1):
        window = {"pad": dilation, "dilation": dilation} if stage == 5 else {"pad": 1}
        for index in range(1, depth + 1):
            x = _rectified(net, "conv", f"{stage}_{index}", _convolved(x, outputs, 3, **window))
        if stage == 5 and not need_fc:
            return _frozen(net, freeze_layers)
        keeps_size = dilated if stage == 5 else stage == 4 and dilation > 1
        if nopool:
            x = net[f"conv{stage}_{depth + 1}"] = _convolved(
                x, outputs, 3, pad=1, stride=1 if keeps_size else 2
            )
        else:
            x = net[f"pool{stage}"] = _max_pool(x, 3, 1, pad=1) if keeps_size else _max_pool(x, 2, 2)
    kernel, dilation = 3 if reduced else 7, dilation * (3 if reduced else 1) * (2 if dilated else 1)
    window = {"kernel": kernel, "pad": kernel // 2 * dilation, "dilation": dilation}
    _fc6_and_fc7(net, x, window if fully_conv else None, reduced, dropout)
    return _frozen(net, freeze_layers)


def CreateMultiBoxHead(
    net: NetSpec,
    data_layer: str = "data",
    num_classes: int = 0,
    from_layers: Sequence[str] = (),
    use_objectness: bool = False,
    normalizations: Sequence[float] = (),
    use_batchnorm: bool = True,
    lr_mult: float = 1,
    use_scale: bool = True,
    min_sizes: Sequence[Any] = (),
    max_sizes: Sequence[Any] = (),
    prior_variance: Sequence[float] = (0.1,),
    aspect_ratios: Sequence[Any] = (),
    steps: Sequence[float] = (),
    img_height: int = 0,
    img_width: int = 0,
    share_location: bool = True,
    flip: bool = True,
    clip: bool = True,
    offset: float = 0.5,
    inter_layer_depth: Sequence[int] = (),
    kernel_size: int = 1,
    pad: int = 0,
    conf_postfix: str = "",
    loc_postfix: str = "",
    **bn_param: Any,
) -> list[Top]:
    """Predict boxes from each of `from_layers`. Gives the offsets, scores, priors and any objectness."""
    if not num_classes or num_classes < 0:
        raise ValueError("num_classes must be above 0")
    lists = normalizations, max_sizes, aspect_ratios, steps, inter_layer_depth
    if len(min_sizes) != len(from_layers) or any(len(each) not in (0, len(from_layers)) for each in lists):
        raise ValueError("each list that is given needs an entry for each of from_layers")
    parts: dict[str, list[Top]] = {"loc": [], "conf": [], "priorbox": [], "objectness": []}

    def predict(source: str, kind: str, outputs: int, postfix: str = "") -> None:
        name = f"{source}_mbox_{kind}{postfix}"
        ConvBNLayer(
            net, source, name, use_batchnorm, False, outputs, kernel_size, pad, 1, lr_mult=lr_mult, **bn_param
        )
        net[f"{name}_perm"] = L.Permute(net[name], order=[0, 2, 3, 1])
        net[f"{name}_flat"] = L.Flatten(net[f"{name}_perm"], axis=1)
        parts[kind].append(net[f"{name}_flat"])

    for index, source in enumerate(from_layers):
        if normalizations and (norm := normalizations[index]) != -1:
            options = {"scale_filler": _constant(norm), "across_spatial": False, "channel_shared": False}
            net[f"{source}_norm"], source = L.Normalize(net[source], **options), f"{source}_norm"
        if inter_layer_depth and inter_layer_depth[index] > 0:
            ConvBNLayer(
                net,
                source,
                f"{source}_inter",
                use_batchnorm,
                True,
                inter_layer_depth[index],
                3,
                1,
                1,
                lr_mult=lr_mult,
                **bn_param,
            )
            source = f"{source}_inter"
        smallest, largest, ratios = (
            _listed(each[index]) if each else [] for each in (min_sizes, max_sizes, aspect_ratios)
        )
        count = len(smallest) * (1 + bool(largest) + len(ratios) * (1 + flip))
        predict(source, "loc", count * 4 * (1 if share_location else num_classes), loc_postfix)
        predict(source, "conf", count * num_classes, conf_postfix)
        priors: dict[str, Any] = {"min_size": smallest, "max_size": largest, "clip": clip, "offset": offset}
        priors |= ({"aspect_ratio": ratios, "flip": flip} if ratios else {}) | (
            {"step": steps[index]} if steps and steps[index] else {}
        )
        if img_height and img_width:
            priors |= (
                {"img_size": img_height}
                if img_height == img_width
                else {"img_h": img_height, "img_w": img_width}
            )
        made = net[f"{source}_mbox_priorbox"] = L.PriorBox(
            net[source], net[data_layer], variance=prior_variance, **priors
        )
        parts["priorbox"].append(made)
        if use_objectness:
            predict(source, "objectness", count * 2)
    for kind, tops in parts.items():
        if tops:
            net[f"mbox_{kind}"] = L.Concat(*tops, axis=2 if kind == "priorbox" else 1)
    return [net[f"mbox_{kind}"] for kind, tops in parts.items() if tops]
