"""Crop offsets that follow from the net, as the forks of FCN and HED compute them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from minicaffe.errors import CaffeError
from minicaffe.graph.coordinates import CoordMap, footprint_of, map_of
from minicaffe.proto.caffe_pb2 import LayerParameter

HED = "s9xie/hed"  # the fork in which a Crop with no parameters computes its offsets

# The blob that a chain of mapped layers starts from, and the map from there.
Frame = tuple[Hashable, CoordMap]


def settle_offsets(layers: Sequence[LayerParameter], as_hed: bool = False) -> dict[int, CaffeError]:
    """Write the offsets into each Crop that asks for them, and give warnings by layer index.

    A Crop with no parameters has computed offsets in HED's fork and 0 in BVLC Caffe. `as_hed` chooses the
    first; otherwise it gets a warning if the two differ. A Crop whose offsets cannot be computed keeps
    `computed_offset`, for which the layer refuses to be built.
    """
    for spec in layers:
        if spec.type == "AutoCrop" and not spec.crop_param.offset:
            spec.crop_param.computed_offset = True
    if not any(map(_lacks_offsets, layers)):
        return {}
    frames: dict[str, Frame] = {}
    warnings = {}
    for index, spec in enumerate(layers):
        below = [frames.setdefault(name, (name, CoordMap())) for name in spec.bottom]
        offsets = _aligning(*below) if _lacks_offsets(spec) and len(below) == 2 else None
        if offsets and (as_hed or spec.crop_param.computed_offset):
            spec.crop_param.ClearField("computed_offset")
            spec.crop_param.offset[:] = offsets
        elif offsets and any(offsets):
            shown = " and ".join(map(str, offsets))
            message = f"with no crop_param the offset is 0, as in BVLC Caffe, but HED's fork computes {shown}"
            cure = "use --fork s9xie/hed or minicaffe upgrade --crop-offsets for that; else add crop_param {}"
            warnings[index] = CaffeError(message, help=cure, field=("type",))
        frame = _follow(spec, below[0], offsets) if below else None
        for place, name in enumerate(spec.top):
            frames[name] = frame or ((index, place), CoordMap())
    return warnings


def _lacks_offsets(spec: LayerParameter) -> bool:
    return spec.type in ("Crop", "AutoCrop") and (
        spec.crop_param.computed_offset or not spec.HasField("crop_param")
    )


def _follow(spec: LayerParameter, frame: Frame, offsets: list[int] | None) -> Frame | None:
    try:
        with np.errstate(all="raise"):
            step = CoordMap(None, 1, -np.array(offsets)) if offsets else map_of(footprint_of(spec))
            place = step and step.after(frame[1])
            return place and (frame[0], CoordMap(None, np.ones(2) * place.scale, np.ones(2) * place.shift))
    except (ValueError, FloatingPointError):  # not a window over two axes, or one that its layer refuses
        return None


def _aligning(cropped: Frame, reference: Frame) -> list[int] | None:
    """The offset that lines two blobs up: one number, or the height's and the width's."""
    (root, place), (other_root, other) = cropped, reference
    offsets = np.floor(np.ones(2) * place.shift - other.shift + 0.5)
    if root != other_root or not np.allclose(place.scale, other.scale):
        return None
    return list(dict.fromkeys(map(int, offsets))) if all(0 <= n < 1 << 31 for n in offsets) else None
