"""The steps of a net in which some of the products are in int8."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping

from minicaffe.convert.draft import Draft, Step, Value, needed
from minicaffe.quantization.calibration import Calibration
from minicaffe.quantization.ranges import Grid
from minicaffe.quantization.wiring import is_max_pool


def place(
    calibration: Calibration,
    chosen: Collection[Step],
    for_onnx: Mapping[Step, Grid] | None = None,
    as_exported: bool = False,
) -> list[Step]:
    """One Quantize goes on each blob that a `chosen` product reads, and serves its other readers too.

    The steps `for_onnx` get an `onnx_rounding`; or, `as_exported`, a Quantize that does what ONNX will.
    """
    wiring, steps = calibration.wiring, []
    draft = Draft({each for x in wiring.steps for each in (x.spec.name, *(top.name for top in x.tops))})
    read = {step.bottoms[0] for step in chosen}
    rounded: dict[Value, Value] = {}
    for step in wiring.steps:
        if step in chosen:
            new = calibration.in_int8(step, rounded[step.bottoms[0]], step.tops[0])
        else:  # a product that stays in float32 gets exact values, and so does what reads the net's input
            exact = step.bottoms if step in wiring.products else wiring.inputs
            bottoms = [x if x in exact else rounded.get(x, x) for x in step.bottoms]
            new = Step(copy.deepcopy(step.spec), bottoms, step.tops, step.arrays)
        steps.append(new)
        if for_onnx and step in for_onnx:
            new.spec.onnx_rounding.scale, new.spec.onnx_rounding.zero_point = for_onnx[step]
            if as_exported:
                [top] = step.tops
                new.tops = [Value(top.shape, top.batched, top.name)]
                steps.append(Step(calibration.rounding(top, for_onnx[step]).spec, new.tops, [top]))
        for top in (top for top in step.tops if top in read):
            rounding = calibration.rounding(top)
            rounding.spec.name = draft.unique(f"{top.name}_int8")
            stays = any(x in wiring.products and x not in chosen for x in wiring.readers[top])
            if stays or top in wiring.inputs or top in wiring.outputs:
                rounding.tops[0].name = rounding.spec.name
            rounding.spec.bottom.append(top.name)
            rounding.spec.top.append(rounding.tops[0].name)
            rounded[top] = rounding.tops[0]
            steps.append(rounding)
    return steps


def onnx_roundings(calibration: Calibration, chosen: Collection[Step]) -> dict[Step, Grid]:
    """ONNX's integer convolution gives bytes. These are the grids for those that no Quantize follows.

    A convolution with no int8 layer after it gets none: its results are the net's, and deserve their digits.
    """
    wiring, grids = calibration.wiring, {}
    read = {step.bottoms[0] for step in chosen}
    upstream = set(needed(wiring.steps, read))
    for convolution, last in calibration.lasts.items():
        [value] = last.tops
        if convolution not in chosen or last not in upstream:
            continue
        if value in wiring.outputs or any(x in wiring.products for x in wiring.readers[value]):
            continue
        # Rounding commutes with these, so if a Quantize comes after them, its grid changes no result.
        later = value
        while (x := wiring.sole_reader(later)) and (is_max_pool(x) or x.spec.type == "Concat"):
            later = x.tops[0]
        is_free = later in read and all(
            x in chosen or x not in wiring.products for x in wiring.readers[later]
        )
        grid = calibration.grids[later if is_free else value]
        # A runtime drops a ReLU only where the grid clips as it does.
        grids[convolution if grid.zero_point and last.spec.type == "ReLU" else last] = grid
    return grids
