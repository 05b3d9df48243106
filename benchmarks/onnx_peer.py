"""Quantize with ONNX Runtime's own tools: `onnx_peer.py FOLDER NAME` writes NAME from FOLDER/model.onnx."""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

# Unsigned activations and signed weights are what the x86 dot instructions take.
SETTINGS = {
    "qdq.onnx": {"quant_format": QuantFormat.QDQ, "activation_type": QuantType.QUInt8},
    "qoperator.onnx": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, name, samples):
        self.feeds = ({name: sample[None]} for sample in samples)

    def get_next(self):
        return next(self.feeds, None)


def main():
    folder, name = Path(sys.argv[1]), sys.argv[2]
    logging.disable(logging.WARNING)
    model, samples = onnx.load(folder / "model.onnx"), np.load(folder / "data.npy")
    (data,) = model.graph.input
    for dim, size in zip(data.type.tensor_type.shape.dim[1:], samples.shape[1:]):
        if dim.dim_param:  # a fixed size lets the arithmetic on shapes fold away
            make_dim_param_fixed(model.graph, dim.dim_param, size)
    with tempfile.TemporaryDirectory() as scratch:
        fixed, folded = Path(scratch) / "fixed.onnx", Path(scratch) / "folded.onnx"
        onnx.save(model, fixed)
        quantization.quant_pre_process(fixed, folded, skip_symbolic_shape=True)
        reader = Samples(data.name, samples)
        quantization.quantize_static(
            folded, name, reader, per_channel=True, weight_type=QuantType.QInt8, **SETTINGS[name]
        )


if __name__ == "__main__":
    main()
