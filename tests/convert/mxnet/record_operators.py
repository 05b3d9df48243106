"""Records operators.npz: MXNet's own result for each case below.

Run it with `mxnet==1.9.1` and `numpy==1.23.5`, which the tests do not need, and with
`MXNET_MKLDNN_ENABLED=0 MXNET_SUBGRAPH_BACKEND=NONE`, since MKL-DNN refuses some of the cases.
"""

import tempfile
from pathlib import Path

import mxnet as mx
import numpy as np

s = mx.sym
x, w = s.var("data"), s.var("tied_weight")  # x is 3x4x6x5
flat, positive = s.Flatten(x), s.abs(x) + 0.5
line = s.Reshape(x, shape=(0, 0, -1))
pooled = s.Pooling(x, global_pool=True, pool_type="avg")
relu = s.relu(s.Convolution(x, kernel=(1, 1), num_filter=4))
parts = s.split(x, num_outputs=4, squeeze_axis=True)

CASES = {
    "convolution": [
        s.Convolution(x, kernel=(3, 2), stride=(2, 1), pad=(1, 0), dilate=(1, 2), num_filter=6, num_group=2),
        s.Convolution(line, kernel=(3,), stride=(2,), num_filter=2, no_bias=True),
        s.Convolution(s.expand_dims(x, axis=1), kernel=(2, 3, 3), num_filter=2),
    ],
    "deconvolution": [
        s.Deconvolution(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), adj=(1, 0), num_filter=2),
        s.Deconvolution(x, kernel=(3, 3), stride=(2, 2), target_shape=(12, 9), num_filter=4, no_bias=False),
    ],
    "up_sampling": [
        s.UpSampling(x, scale=2, sample_type="nearest"),
        s.UpSampling(x, s.var("a"), scale=2, sample_type="bilinear", num_filter=4, num_args=2),
        s.UpSampling(x, s.var("b"), scale=3, sample_type="bilinear", num_filter=4, num_args=2),
    ],
    "fully_connected": [
        s.FullyConnected(x, num_hidden=3, flatten=False),
        s.FullyConnected(s.FullyConnected(x, w, num_hidden=5, flatten=False), w, num_hidden=5, flatten=False),
        s.Embedding(s.clip(positive, 0, 2.5), input_dim=3, output_dim=2),
    ],
    "pooling": [
        s.Pooling(x, kernel=(3, 2), stride=(2, 2), pad=(1, 1), pool_type="avg", count_include_pad=False),
        s.Pooling(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), pool_type="avg", pooling_convention="full"),
        s.Pooling(x, kernel=(3, 3), stride=(2, 1), pad=(1, 1), pool_type="sum"),
        s.Pooling(x, global_pool=True, pool_type="sum"),
        s.Pooling(line, kernel=(4,), stride=(3,), pad=(1,)),
        s.contrib.AdaptiveAvgPooling2D(x, output_size=1),
        s.mean(x, axis=(2, 3)),
        s.mean(x, axis=(0, 1), exclude=True, keepdims=True),
    ],
    "normalization": [
        s.BatchNorm(flat, axis=-1, fix_gamma=False, momentum=0.99, use_global_stats=True),
        s.InstanceNorm(x * 0.05),
        s.L2Normalization(flat),
        s.L2Normalization(x),
        s.L2Normalization(x, mode="channel"),
        s.LRN(x * 30, nsize=3),
    ],
    "activation": [
        *(s.Activation(x, act_type=kind) for kind in ("sigmoid", "tanh", "softrelu", "softsign")),
        *(s.LeakyReLU(x, act_type=kind)[0] for kind in ("leaky", "prelu", "elu", "selu", "rrelu")),
        s.LeakyReLU(x, s.var("slope", shape=(1,)), act_type="prelu"),
        s.hard_sigmoid(x * 3),
    ],
    "softmax": [
        s.softmax(x),
        s.log_softmax(x, axis=1, temperature=2.0),
        s.SoftmaxOutput(x),
        s.SoftmaxOutput(x, multi_output=True),
        s.SoftmaxOutput(x, preserve_shape=True),
        s.SoftmaxActivation(line),
        s.SoftmaxActivation(x),
        s.SoftmaxActivation(x, mode="channel"),
        s.LogisticRegressionOutput(flat),
        s.LinearRegressionOutput(flat),
    ],
    "scalars": [
        *(
            x + 2,
            x - 2,
            2 - x,
            x * 2,
            x / 4,
            2 / positive,
            positive**1.5,
            s.maximum(x, 0.1),
            s.minimum(x, 0.1),
        ),
        *(f(positive) for f in (s.exp, s.log, s.sqrt, s.rsqrt, s.square, s.reciprocal, s.negative)),
    ],
    "pairs": [x + x, x - relu, x * relu, x / positive, s.maximum(x, relu), s.add_n(x, relu, x)],
    "broadcasting": [
        s.broadcast_mul(pooled, x),
        s.broadcast_sub(pooled, x),
        s.broadcast_div(x, s.slice_axis(positive, axis=1, begin=1, end=2)),
        s.broadcast_add(x, s.var("shift", shape=(1, 4, 1, 1))),
        s.broadcast_sub(x, s.var("image", shape=(1, 4, 6, 5))),
        s.broadcast_mul(x, s.var("row", shape=(5,))),
        s.broadcast_mul(x, s.var("one", shape=(1,))),
    ],
    "slicing": [
        s.concat(parts[2], parts[0], dim=-1),
        parts[3],
        s.slice_axis(x, axis=-1, begin=-3, end=None),
        s.Crop(x, h_w=(3, 2), center_crop=True),
        s.Crop(x, s.Pooling(x, kernel=(3, 3)), offset=(2, 1)),
    ],
    "padding": [
        s.pad(x, mode=mode, pad_width=(0, 0, 0, 0, 2, 1, 0, 3), constant_value=0.5)
        for mode in ("constant", "edge", "reflect")
    ],
    "reshaping": [
        s.Reshape(s.swapaxes(s.Reshape(x, shape=(0, -4, 2, -1, -2)), 1, 2), shape=(0, -3, -2)),
        s.Reshape(x, shape=(-3, -2)),
        s.Reshape(x, shape=(-1, 0), reverse=True),
        s.Reshape(x, target_shape=(0, 10, 0), keep_highest=True),
        s.transpose(x, axes=(0, 2, 3, 1)),
        s.transpose(x),
        s.squeeze(pooled, axis=(2, 3)),
        s.expand_dims(flat, axis=-1),
    ],
    "outputs_that_are_also_read": [x, relu, s.Dropout(relu), s.BlockGrad(relu), s.Cast(relu, "float32")],
    "one_name_for_all": [
        s.FullyConnected(s.relu(s.BatchNorm(x, name="f"), name="f"), num_hidden=2, name="f")
    ],
}

rng = np.random.RandomState(0)
record = {"data": rng.randn(3, 4, 6, 5).astype("f4")}
for name, outputs in CASES.items():
    symbol = s.Group(outputs)
    run = symbol.simple_bind(mx.cpu(), grad_req="null", data=record["data"].shape)
    params = {f"arg:{k}": v for k, v in run.arg_dict.items() if k != "data" and not k.endswith("label")}
    params.update({f"aux:{k}": v for k, v in run.aux_dict.items()})
    for key, array in params.items():
        array[:] = rng.uniform(0.1 if key.endswith("var") else -1, 1, array.shape)
    for index, output in enumerate(run.forward(data=mx.nd.array(record["data"]))):
        record[f"{name}/{index}"] = output.asnumpy()
    record[f"{name}/symbol"] = np.frombuffer(symbol.tojson().encode(), "u1")
    if params:
        with tempfile.NamedTemporaryFile() as file:
            mx.nd.save(file.name, params)
            record[f"{name}/params"] = np.fromfile(file.name, "u1")
np.savez_compressed(Path(__file__).with_name("operators.npz"), **record)
