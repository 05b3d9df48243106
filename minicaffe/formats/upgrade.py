"""Rewrites nets and solvers from Caffe's older syntaxes into the modern one, remembering what moved."""

from __future__ import annotations

from typing import Any

from minicaffe.errors import FieldPath, did_you_mean, quoted
from minicaffe.formats.document import Document
from minicaffe.formats.outline import is_repeated
from minicaffe.log import logger
from minicaffe.proto import caffe_pb2 as pb

_Moves = dict[FieldPath, FieldPath | None]

SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")  # by the old enum's number

_SPELLINGS = "AbsVal ArgMax BN BNLL HDF5Data HDF5Output Im2col LRN MVN ReLU ReLU6 TanH"
_IRREGULAR = {name.upper(): name for name in _SPELLINGS.split()} | {
    "SOFTMAXLOSS": "SoftmaxWithLoss",
    "NONE": "",
}
V1_TYPES = {
    number: _IRREGULAR.get(name.replace("_", ""), name.title().replace("_", ""))
    for name, number in pb.V1LayerParameter.LayerType.items()
}
V0_TYPES = {
    name.lower(): V1_TYPES[number] for name, number in pb.V1LayerParameter.LayerType.items() if number
}
V0_TYPES |= {"conv": "Convolution", "pool": "Pooling", "innerproduct": "InnerProduct", "images": "ImageData"}

# The message that takes a V0 layer's options.
_V0_HOMES = {
    "Concat": "concat_param",
    "Convolution": "convolution_param",
    "Data": "data_param",
    "Dropout": "dropout_param",
    "HDF5Data": "hdf5_data_param",
    "ImageData": "image_data_param",
    "InfogainLoss": "infogain_loss_param",
    "InnerProduct": "inner_product_param",
    "LRN": "lrn_param",
    "Pooling": "pooling_param",
    "WindowData": "window_data_param",
}
_V0_NAMES = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_TRANSFORMS = ("scale", "mean_file", "crop_size", "mirror")
_PER_BLOB = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


def upgrade_net(document: Document) -> Document:
    """Upgrade `document.message` in place. The result locates its fields in the old text."""
    return document.moved(document.message, _upgrade_net(document))


def upgrade_solver(document: Document) -> Document:
    """As `upgrade_net`, for a solver and the nets written inside it."""
    solver = document.message
    moves: _Moves = {}
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise document.error("both solver_type and type are given", "solver_type", help="keep only type")
        solver.type = SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")
        moves[("type",)] = ("solver_type",)
    inlined: list[FieldPath] = [(name,) for name in ("net_param", "train_net_param") if solver.HasField(name)]
    inlined += [("test_net_param", index) for index in range(len(solver.test_net_param))]
    for at in inlined:
        moves |= {at + new: old and at + old for new, old in _upgrade_net(document.child(*at)).items()}
    return document.moved(solver, moves)


def _upgrade_net(document: Document) -> _Moves:
    net = document.message
    if net.layer and net.layers:
        cure = (
            'write every layer as layer { type: "Convolution" }, or every one as layers { type: CONVOLUTION }'
        )
        raise document.error('the net mixes "layer" with the old "layers"', "layers", help=cure)
    moves: _Moves = {}
    if inputs := _input_layer(document, moves):
        moves |= {("layer", index + 1): ("layer", index) for index in range(len(net.layer))}
        net.layer.insert(0, inputs)
    for index, old in _without_padding(document):
        at: FieldPath = ("layer", len(net.layer))
        own = _upgrade_layer(document, index, old, net.layer.add())
        moves |= {at + new: ("layers", index, *was) for new, was in own.items()}
    for name in ("layers", "input", "input_shape", "input_dim"):
        net.ClearField(name)
    for layer in net.layer:
        if layer.convolution_param.HasField("hole") and not layer.convolution_param.dilation:
            layer.convolution_param.dilation.append(layer.convolution_param.hole)
            layer.convolution_param.ClearField("hole")
        has_scale = any(map(layer.batch_norm_param.HasField, ("scale_filler", "bias_filler")))
        if layer.type == "BatchNorm" and len(layer.param) == 3 and not has_scale:
            for param in layer.param:
                param.lr_mult = param.decay_mult = 0
    return moves


def _input_layer(document: Document, moves: _Moves) -> pb.LayerParameter | None:
    net = document.message
    if not (net.input and (net.input_shape or net.input_dim)):
        return None
    field, each = ("input_shape", 1) if net.input_shape else ("input_dim", 4)
    given, wanted = len(getattr(net, field)), each * len(net.input)
    if given != wanted:
        message = f"{given} {field} fields are given, where the inputs call for {wanted}"
        cure = "give each input one input_shape { dim: ... }, or four input_dim"
        fault = document.error(message, field, min(given - 1, wanted), help=cure)
        if given < wanted:
            raise fault
        logger.warning(fault.render("warning"))
    layer = pb.LayerParameter(name="input", type="Input", top=net.input)
    moves |= {
        ("layer", 0): ("input",),
        ("layer", 0, "top"): ("input",),
        ("layer", 0, "input_param"): (field,),
    }
    for index in range(len(net.input)):
        dims = net.input_shape[index].dim if net.input_shape else net.input_dim[4 * index : 4 * index + 4]
        layer.input_param.shape.add(dim=dims)
        moves["layer", 0, "input_param", "shape", index] = (field, each * index)
    return layer


def _without_padding(document: Document) -> list[tuple[int, pb.V1LayerParameter]]:
    """The old layers with their indices, V0's padding layers being folded into those that read them."""
    kept = []
    padders: dict[str, pb.V1LayerParameter] = {}
    for index, old in enumerate(document.message.layers):
        padded = [padders[bottom] for bottom in old.bottom if bottom in padders]
        if padded:
            if old.layer.type not in ("conv", "pool") or len(old.bottom) != 1:
                message = "only a conv or pool layer with one bottom may read a padding layer"
                raise document.error(message, "layers", index, "bottom")
            old.layer.pad, old.bottom[0] = padded[0].layer.pad, padded[0].bottom[0]
        for top in old.top:
            padders.pop(top, None)
        if old.layer.type != "padding":
            kept.append((index, old))
        elif len(old.bottom) == len(old.top) == 1:
            padders[old.top[0]] = old
        else:
            raise document.error("a padding layer takes one bottom and one top", "layers", index)
    return kept


def _upgrade_layer(
    document: Document, index: int, old: pb.V1LayerParameter, new: pb.LayerParameter
) -> dict[FieldPath, FieldPath]:
    moves: dict[FieldPath, FieldPath] = {(): ()}
    fields: list[tuple[FieldPath, Any]] = [((field.name,), value) for field, value in old.ListFields()]
    fields += [(("layer", field.name), value) for field, value in old.layer.ListFields()]
    if old.HasField("layer"):
        if old.layer.type not in V0_TYPES:
            message, cure = (
                f"unknown layer type {quoted(old.layer.type)}",
                did_you_mean(old.layer.type, V0_TYPES),
            )
            raise document.error(message, "layers", index, "layer", "type", help=cure)
        new.type = V0_TYPES[old.layer.type]
    elif old.HasField("type"):
        new.type = V1_TYPES[old.type]
    if new.type == "Crop":
        new.crop_param.computed_offset = True

    for was, value in fields:
        name = str(was[-1])
        if name in _PER_BLOB:
            for i, item in enumerate(value):
                setattr(new.param[i] if i < len(new.param) else new.param.add(), _PER_BLOB[name], item)
                moves["param", i, _PER_BLOB[name]] = (*was, i)
                moves.setdefault(("param", i), (*was, i))
        elif name in ("type", "layer"):
            moves[(name,)] = was
        elif name in new.DESCRIPTOR.fields_by_name:
            _assign(new, name, value)
            moves[(name,)] = was
        else:
            name = _V0_NAMES.get(name, name.removeprefix("det_"))
            home = "transform_param" if name in _TRANSFORMS else _V0_HOMES.get(new.type)
            if home and name in getattr(new, home).DESCRIPTOR.fields_by_name:
                _assign(getattr(new, home), name, value)
                moves[home, name] = was
            else:
                message = (
                    f"{was[-1]} means nothing to a layer of type {quoted(old.layer.type)}, and is dropped"
                )
                logger.warning(document.error(message, "layers", index, *was).render("warning"))

    if new.type in ("Data", "ImageData", "WindowData"):
        home = _V0_HOMES[new.type]
        for field, value in getattr(new, home).ListFields():
            if field.name in _TRANSFORMS:
                setattr(new.transform_param, field.name, value)
                getattr(new, home).ClearField(field.name)
                moves["transform_param", field.name] = (home, field.name)
    return moves


def _assign(message: Any, name: str, value: Any) -> None:
    field = message.DESCRIPTOR.fields_by_name[name]
    if is_repeated(field):
        getattr(message, name).extend([value] if isinstance(value, int) else value)
    elif field.message_type:
        getattr(message, name).SetInParent()
        getattr(message, name).MergeFrom(value)
    else:
        setattr(message, name, value)
