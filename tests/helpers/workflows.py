"""Seven jobs, written as for Caffe. Each runs in the current folder and gives arrays to compare.

To record Caffe's results, run this with its Python:

    python tests/helpers/workflows.py tests/pycaffe/workflows.npz
"""

import os
import sys
import tempfile

import caffe
import h5py
import numpy as np
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from PIL import Image


def write(path, message):
    with open(path, "w") as f:
        f.write(str(message))
    return path


def randomize(net, seed=0):
    """Fillers draw other numbers than Caffe's, so the weights come from NumPy."""
    random = np.random.RandomState(seed)
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] = random.randn(*blob.data.shape) / np.sqrt(max(blob.data[0].size, 10))


def alexnet(shape, convolutional=False):
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": shape})
    n.conv1 = L.Convolution(n.data, num_output=8, kernel_size=5, stride=2)
    n.relu1 = L.ReLU(n.conv1, in_place=True)
    n.norm1 = L.LRN(n.relu1, local_size=3, alpha=1e-2, beta=0.75)
    n.pool1 = L.Pooling(n.norm1, pool=P.Pooling.MAX, kernel_size=3, stride=2)
    n.conv2 = L.Convolution(n.pool1, num_output=12, kernel_size=3, pad=1, group=2)
    n.relu2 = L.ReLU(n.conv2, in_place=True)
    n.pool5 = last = L.Pooling(n.relu2, pool=P.Pooling.MAX, kernel_size=3, stride=2)
    for name, outputs, kernel in ("6", 16, 3), ("7", 16, 1), ("8", 5, 1):
        if convolutional:
            n["fc" + name + "-conv"] = last = L.Convolution(last, num_output=outputs, kernel_size=kernel)
        else:
            n["fc" + name] = last = L.InnerProduct(last, num_output=outputs)
        if name != "8":
            n["relu" + name] = last = L.ReLU(last, in_place=True)
            n["drop" + name] = last = L.Dropout(last, in_place=True)
    n.prob = L.Softmax(last)
    return n.to_proto()


def pretrained():
    net = caffe.Net(write("deploy.prototxt", alexnet([2, 3, 31, 31])), caffe.TEST)
    randomize(net)
    net.save("alexnet.caffemodel")
    return "deploy.prototxt", "alexnet.caffemodel"


def lenet(last_name="score", classes=4, frozen=False):
    random = np.random.RandomState(1)
    with h5py.File("digits.h5", "w") as f:
        f["label"] = labels = random.randint(0, 3, 40).astype("f")
        f["data"] = (random.randn(40, 1, 16, 16) + labels.reshape(-1, 1, 1, 1) - 1).astype("f")
    n = caffe.NetSpec()
    n.data, n.label = L.HDF5Data(source=write("digits.txt", "digits.h5\n"), batch_size=8, ntop=2)
    n.conv1 = L.Convolution(n.data, kernel_size=5, num_output=4, param=[{"lr_mult": 1 - frozen}] * 2)
    n.pool1 = L.Pooling(n.conv1, kernel_size=2, stride=2, pool=P.Pooling.MAX)
    n.conv2 = L.Convolution(n.pool1, kernel_size=3, num_output=6)
    n.pool2 = L.Pooling(n.conv2, kernel_size=2, stride=2, pool=P.Pooling.MAX)
    n.fc1 = L.InnerProduct(n.pool2, num_output=20)
    n.relu1 = L.ReLU(n.fc1, in_place=True)
    n[last_name] = L.InnerProduct(n.relu1, num_output=classes, param=[{"lr_mult": 2}, {"decay_mult": 0}])
    n.loss = L.SoftmaxWithLoss(n[last_name], n.label)
    return write(last_name + ".prototxt", n.to_proto())


def solver_for(net, **settings):
    s = caffe_pb2.SolverParameter(train_net=net, lr_policy="inv", gamma=0.01, power=0.75, **settings)
    s.base_lr, s.momentum, s.weight_decay = 0.02, 0.9, 5e-4
    return write("solver.prototxt", s)


def classify():
    model, weights = pretrained()
    pixels = np.random.RandomState(2).randint(0, 256, (12, 16, 3)).astype("uint8")
    Image.fromarray(pixels.repeat(5, 0).repeat(5, 1)).save("cat.png")
    net = caffe.Net(model, weights, caffe.TEST)
    transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_mean("data", np.array([104.0, 117.0, 123.0]))
    transformer.set_raw_scale("data", 255)
    transformer.set_input_scale("data", 0.05)
    transformer.set_channel_swap("data", (2, 1, 0))
    net.blobs["data"].reshape(1, 3, 31, 31)
    image = caffe.io.load_image("cat.png")
    net.blobs["data"].data[...] = transformer.preprocess("data", image)
    results = {"prob": net.forward()["prob"].copy(), "fc7": net.blobs["fc7"].data.copy()}
    results["picture"] = transformer.deprocess("data", net.blobs["data"].data)[::4, ::4]
    classifier = caffe.Classifier(model, weights, (36, 40), np.array([1.0, 2.0, 3.0]), 2, 8, (2, 1, 0))
    results["centre"] = classifier.predict([image, image[::-1], image[:30]], oversample=False)
    return results


def train_lenet():
    net = lenet()
    solver = caffe.SGDSolver(solver_for(net, test_net=[net], test_iter=[2], test_interval=5))
    randomize(solver.net)
    losses = []
    for _ in range(12):
        solver.step(1)
        losses.append(float(solver.net.blobs["loss"].data))
    solver.test_nets[0].forward()
    return {
        "losses": losses,
        "test_scores": solver.test_nets[0].blobs["score"].data,
        "conv1": solver.net.params["conv1"][0].data,
        "last_update": solver.net.params["score"][0].diff,
        "fc1_diff": solver.net.blobs["fc1"].diff,
    }


def fine_tune():
    base = caffe.Net(lenet(), caffe.TRAIN)
    randomize(base)
    base.save("base.caffemodel")
    solver = caffe.get_solver(solver_for(lenet("score_new", 3, frozen=True), type="Nesterov", iter_size=2))
    solver.net.copy_from("base.caffemodel")
    solver.step(6)
    return {name: solver.net.params[name][0].data for name in ("conv1", "conv2", "score_new")}


def net_surgery():
    model, weights = pretrained()
    net = caffe.Net(model, weights, caffe.TEST)
    full = caffe.Net(write("full.prototxt", alexnet([1, 3, 47, 55], True)), weights, caffe.TEST)
    for name in "fc6", "fc7", "fc8":
        full.params[name + "-conv"][0].data.flat = net.params[name][0].data.flat
        full.params[name + "-conv"][1].data[...] = net.params[name][1].data
    full.save("full.caffemodel")
    again = caffe.Net("full.prototxt", caffe.TEST, weights="full.caffemodel")
    return again.forward_all(data=np.random.RandomState(3).randn(2, 3, 47, 55) * 5)


def deep_dream():
    weights = pretrained()[1]
    model = alexnet([1, 3, 31, 31])
    model.force_backward = True
    net = caffe.Classifier(write("dream.prototxt", model), weights, channel_swap=(2, 1, 0))
    src, dst = net.blobs["data"], net.blobs["conv2"]
    results = {}
    for size in (15, 19), (21, 25):
        src.reshape(1, 3, *size)
        src.data[0] = np.random.RandomState(4).randn(3, *size)
        for _ in range(3):
            net.forward(end="conv2")
            dst.diff[:] = dst.data
            net.backward(start="conv2")
            g = src.diff[0]
            src.data[:] += 0.1 / np.abs(g).mean() * g
        results["octave" + str(size[0])] = src.data[0, :, ::2, ::2].copy()
    return results


def hand_written_updates():
    net = caffe.Net(lenet(), caffe.TRAIN)
    randomize(net)
    views = [(blob.data, blob.diff) for layer in net.layers for blob in layer.blobs]
    losses = []
    for _ in range(8):
        losses.append(float(net.forward()["loss"]))
        net.backward()
        for data, diff in views:
            data -= 0.05 * diff
            diff[...] = 0
    return {"losses": losses, "conv2": net.params["conv2"][0].data}


class Lines(caffe.Layer):
    """Loads its sample in `reshape`, as FCN's data layers do, and with a new batch size each time."""

    def setup(self, bottom, top):
        self.random = np.random.RandomState(int(self.param_str))

    def reshape(self, bottom, top):
        self.x = self.random.randn(self.random.randint(3, 9), 4)
        top[0].reshape(*self.x.shape)
        top[1].reshape(len(self.x), 1)

    def forward(self, bottom, top):
        top[0].data[...] = self.x
        top[1].data[:, 0] = self.x.dot([1, -2, 3, 0]) + 1

    def backward(self, top, propagate_down, bottom):
        pass


class SquaredError(caffe.Layer):
    def reshape(self, bottom, top):
        self.error = np.zeros_like(bottom[0].data)
        top[0].reshape(1)

    def setup(self, bottom, top):
        assert len(bottom) == 2

    def forward(self, bottom, top):
        self.error[...] = bottom[0].data - bottom[1].data
        top[0].data[...] = np.sum(self.error**2) / bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        for i, sign in enumerate((1, -1)):
            if propagate_down[i]:
                bottom[i].diff[...] = sign * top[0].diff * self.error / bottom[i].num


def python_layers():
    n = caffe.NetSpec()
    n.x, n.y = L.Python(module=__name__, layer="Lines", param_str="5", ntop=2)
    n.fit = L.InnerProduct(n.x, num_output=1)
    n.loss = L.Python(n.fit, n.y, module=__name__, layer="SquaredError", loss_weight=2)
    solver = caffe.get_solver(solver_for(write("lines.prototxt", n.to_proto())))
    solver.step(15)
    return {"weights": solver.net.params["fit"][0].data, "loss": solver.net.blobs["loss"].data}


WORKFLOWS = classify, train_lenet, fine_tune, net_surgery, deep_dream, hand_written_updates, python_layers

if __name__ == "__main__":
    target = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        recorded = {
            job.__name__ + "/" + key: np.array(v, "f") for job in WORKFLOWS for key, v in job().items()
        }
    np.savez_compressed(target, **recorded)
