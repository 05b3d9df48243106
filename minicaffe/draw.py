"""Pictures of nets, drawn by Graphviz: pycaffe's, with a node for each layer and blob, and a compact one."""

from __future__ import annotations

import html
import shutil
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

import pydot

from minicaffe.errors import CaffeError, printable, shape_text
from minicaffe.formats.paths import PathLike, atomic_write
from minicaffe.layers.base import Family
from minicaffe.layers.registry import known_class
from minicaffe.proto.caffe_pb2 import LayerParameter, NetParameter, PoolingParameter

if TYPE_CHECKING:
    from minicaffe.graph import Graph, Node


def render(picture: pydot.Dot, extension: str) -> bytes:
    """The picture in one of Graphviz's formats. Its DOT text ("dot", "gv" or "raw") needs no Graphviz."""
    text = picture.to_string().encode()
    if extension.lower() in ("dot", "gv", "raw"):
        return text
    if not shutil.which("dot"):
        cure = "install the package graphviz with apt, brew or conda; or write a .dot file"
        raise CaffeError("drawing needs Graphviz, whose `dot` program was not found", help=cure)
    done = subprocess.run(["dot", "-T", extension.lower()], input=text, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").partition("\n")[0].partition("Use one of")[0].strip()
        raise CaffeError(
            f"Graphviz failed: {printable(reason)}", help="name a file ending in .svg, .png or .dot"
        )
    return done.stdout


def save(picture: pydot.Dot, path: PathLike) -> None:
    """Write the picture in the format that the path's extension names."""
    content = render(picture, Path(path).suffix[1:])
    with atomic_write(Path(path)) as file:
        file.write(content)


# The compact picture


def overview(graph: Graph, rankdir: str = "TB") -> pydot.Dot:
    """A block for each layer with the in-place layers that follow it, and each blob's shape on its edges."""
    picture = pydot.Dot("net", graph_type="digraph", rankdir=rankdir, ranksep=0.25, nodesep=0.3)
    picture.set("label", _quoted(graph.name))
    picture.set("labelloc", "t")
    picture.set("fontname", "Helvetica")
    picture.set_node_defaults(shape="plain", fontname="Helvetica", fontsize=11)
    picture.set_edge_defaults(
        fontname="Helvetica", fontsize=9, color="gray40", fontcolor="gray25", arrowsize=0.6
    )
    blocks: list[list[Node]] = []
    makers: dict[str, int] = {}  # the block that each blob comes from

    def connect(blob: str, shape: tuple[int, ...] | None, target: str) -> None:
        if blob in makers:
            is_one_of_several = len(blocks[makers[blob]][0].tops) > 1
            words = [names.get(blob, blob)] * is_one_of_several + ([shape_text(shape)] if shape else [])
            picture.add_edge(pydot.Edge(f"b{makers[blob]}", target, label=_quoted(" " + " ".join(words))))

    names: dict[str, str] = {}  # the blob that each top of a Split stands for
    for node in graph.nodes:
        maker = makers.get(node.bottoms[0]) if node.bottoms else None
        if node.type == "Split" and maker is not None:
            makers |= dict.fromkeys(node.tops, maker)
            names |= dict.fromkeys(node.tops, node.bottoms[0])
        elif maker is not None and list(node.bottoms) == list(node.tops) == list(blocks[maker][-1].tops):
            blocks[maker].append(node)
        else:
            for blob, shape in zip(node.bottoms, node.bottom_shapes):
                connect(blob, shape, f"b{len(blocks)}")
            makers |= dict.fromkeys(node.tops, len(blocks))
            blocks.append([node])
    for number, block in enumerate(blocks):
        rows = "".join(_row(node.spec, is_first=node is block[0]) for node in block)
        style = 'border="1" color="gray40" cellborder="0" cellspacing="0" cellpadding="3"'
        picture.add_node(pydot.Node(f"b{number}", label=f"<<table {style}>{rows}</table>>"))
    for number, blob in enumerate(graph.outputs):
        picture.add_node(
            pydot.Node(f"o{number}", label=_quoted(blob), shape="oval", height=0.3, color="gray40")
        )
        connect(blob, graph.shapes.get(blob), f"o{number}")
    return picture


def _row(layer: LayerParameter, is_first: bool) -> str:
    cls = known_class(layer.type)
    description = " ".join([layer.type, *cls.details(layer)])
    name, about = (html.escape(printable(text)).replace("\\", "\\\\") for text in (layer.name, description))
    about = f'<font point-size="9">{about}</font>' if about else ""
    text = f"<b>{name or '-'}</b><br/>{about}" if is_first else f"{name} &nbsp;{about}"
    return f'<tr><td bgcolor="{cls.family.value}">{text}</td></tr>'


def _quoted(*lines: str, special: str = '"') -> str:
    """Lines as a DOT string in which nothing of the user's has a meaning."""
    escapes = {ord(c): f"\\{c}" for c in f"\\{special}"} | {ord("&"): "&amp;"}
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'


# pycaffe's picture


def get_pooling_types_dict() -> dict[int, str]:
    return {number: name for name, number in PoolingParameter.PoolMethod.items()}


def choose_color_by_layertype(layertype: str) -> str:
    colours = {
        "Convolution": "#FF5050",
        "Deconvolution": "#FF5050",
        "Pooling": "#FF9900",
        "InnerProduct": "#CC33FF",
    }
    return colours.get(layertype, "#6495ED")


def get_edge_label(layer: LayerParameter) -> str:
    if layer.type == "Data":
        return f"Batch {layer.data_param.batch_size}"
    if layer.type in ("Convolution", "Deconvolution"):
        return str(layer.convolution_param.num_output)
    return str(layer.inner_product_param.num_output) if layer.type == "InnerProduct" else '""'


def get_layer_lr_mult(layer: LayerParameter) -> tuple[float | str, float | str]:
    """The `lr_mult` of the weights and of the bias; "" for one that has no `param` entry."""
    first, second = (layer.param[i].lr_mult if i < len(layer.param) else "" for i in (0, 1))
    return first, second


def get_layer_label(layer: LayerParameter, rankdir: str, display_lrm: bool = False) -> str:
    method = f"{get_pooling_types_dict()[layer.pooling_param.pool]} " if layer.type == "Pooling" else ""
    lines = [layer.name, f"({method}{layer.type})"]
    cls = known_class(layer.type)
    if cls.family in (Family.CONVOLUTION, Family.POOLING) and (window := cls.footprint(layer)):
        parts = {"kernel size": window.kernel, "stride": window.stride, "pad": window.pad}
        lines += [f"{name}: {shape_text(value)}" for name, value in parts.items() if not window.whole]
    if display_lrm and layer.param:
        lines.append("lr mult: " + ", ".join(f"{rate:g}" for rate in get_layer_lr_mult(layer) if rate != ""))
    return _quoted(*([" ".join(lines)] if rankdir in ("TB", "BT") else lines), special='"{}|<>')


def get_pydot_graph(
    caffe_net: NetParameter,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> pydot.Dot:
    """The layers of `phase`, by default of both, and their blobs."""
    picture = pydot.Dot(_quoted(caffe_net.name or "Net"), graph_type="digraph", rankdir=rankdir)
    nodes = {}
    for layer in caffe_net.layer:
        if phase is not None and not _may_run_in(layer, phase):
            continue
        in_place = len(layer.top) == 1 and layer.top == layer.bottom
        colour = "#90EE90" if in_place else choose_color_by_layertype(layer.type)
        name = _quoted(f"{layer.name}_{layer.type}")
        nodes[name] = get_layer_label(layer, rankdir, display_lrm), "record", colour
        for blob in (*layer.bottom, *layer.top):
            nodes[_quoted(f"{blob}_blob")] = _quoted(blob), "octagon", "#E0E0E0"
        for blob in layer.bottom:
            picture.add_edge(pydot.Edge(_quoted(f"{blob}_blob"), name))
        for blob in layer.top:
            label = get_edge_label(layer) if label_edges else '""'
            picture.add_edge(pydot.Edge(name, _quoted(f"{blob}_blob"), label=label))
    for name, (label, shape, colour) in nodes.items():
        picture.add_node(pydot.Node(name, label=label, shape=shape, fillcolor=colour, style="filled"))
    return picture


def _may_run_in(layer: LayerParameter, phase: int) -> bool:
    """Whether the layer is in `phase` at some level and stage."""
    included = [not rule.HasField("phase") or rule.phase == phase for rule in layer.include]
    excluded = [rule == type(rule)(phase=phase) for rule in layer.exclude]  # type: ignore[arg-type]
    return any(included or [True]) and not any(excluded)


def draw_net(
    caffe_net: NetParameter,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """The net's picture in the format `ext`. `rankdir` is LR, RL, TB or BT."""
    return render(get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm), ext)


def draw_net_to_file(
    caffe_net: NetParameter,
    filename: PathLike,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Write the net's picture, in the format that the file's suffix names."""
    save(get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm), filename)
