"""The net for prediction that matches a training net."""

from __future__ import annotations

from collections.abc import Mapping

from minicaffe.backends.ops import Shape
from minicaffe.proto.caffe_pb2 import LayerParameter, NetParameter, TransformationParameter
from minicaffe.training import nets

_PREDICTORS = {"SoftmaxWithLoss": "Softmax", "InfogainLoss": "Softmax", "SigmoidCrossEntropyLoss": "Sigmoid"}


def deploy_net(name: str, layers: list[LayerParameter], shapes: Mapping[str, Shape]) -> NetParameter:
    """Those of `layers` that give boxes, or else what the main losses judge, from an Input layer with a batch
    of one.
    """
    losses = [layer for layer in layers if nets.is_loss(layer) and layer.bottom]
    losses = [layer for layer in losses if nets.is_judge(layer) and len(layer.bottom) > 1] or losses
    heaviest = max(map(_weight, losses), default=0)
    main = [layer for layer in losses if _weight(layer) == heaviest]
    detections = {top for layer in layers if layer.type == "DetectionOutput" for top in layer.top}
    wanted = detections or {layer.bottom[0] for layer in main}
    wanted = wanted or {top for layer in layers[-1:] for top in layer.top}
    kept: list[LayerParameter] = []
    for layer in reversed(layers):
        if wanted.intersection(layer.top):
            kept.insert(0, layer)
            wanted.update(layer.bottom)

    net = NetParameter(name=name)
    sources = [layer for layer in kept if nets.is_source(layer) and not _is_constant(layer, kept)]
    tops = [top for layer in sources for top in layer.top if top in wanted]
    body = [layer for layer in kept if layer not in sources]
    if tops:
        source = net.layer.add(
            name=nets.unused_name(NetParameter(layer=body), "input"), type="Input", top=tops
        )
        for top in tops:
            source.input_param.shape.add(dim=shapes[top])
        transform = sources[0].transform_param
        if sources[0].HasField("transform_param") and _is_caffes(transform):
            # Only a note to Caffe, but our commands apply it to weights that have no record.
            source.transform_param.CopyFrom(transform)
            for setting, _ in transform.ListFields():
                if setting.name == "mirror" or setting.number >= 1000:  # those are not Caffe's
                    source.transform_param.ClearField(setting.name)
    net.layer.extend(body)
    for layer in net.layer:
        for field in "include", "exclude", "loss_weight", "propagate_down":
            layer.ClearField(field)
        if layer.detection_output_param.HasField("save_output_param"):  # it is for the test set
            layer.detection_output_param.ClearField("save_output_param")
    for loss in main:
        if loss.type in _PREDICTORS:
            prob = nets.unused_name(net, "prob")
            layer = net.layer.add(name=prob, type=_PREDICTORS[loss.type], bottom=loss.bottom[:1], top=[prob])
            if loss.HasField("softmax_param"):
                layer.softmax_param.CopyFrom(loss.softmax_param)
    return net


def _is_caffes(transform: TransformationParameter) -> bool:
    """Whether Caffe's own fields can say what it does, so that Caffe can still read the deploy net."""
    return not (transform.rgb or transform.std_value)


def _weight(loss: LayerParameter) -> float:
    return max(loss.loss_weight, default=1)


def _is_constant(source: LayerParameter, layers: list[LayerParameter]) -> bool:
    """DummyData beside a real source is part of the model, such as an initial state."""
    return source.type == "DummyData" and any(nets.is_source(x) and x.type != "DummyData" for x in layers)
