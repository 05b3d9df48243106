"""One engine running one net: `worker.py ENGINE train|infer FOLDER THREADS`.

For each line of input it times a few passes and prints them. Real Caffe runs it under Python 3.6.
"""

import importlib
import json
import os
import sys
import time

import numpy as np


def pycaffe(engine, train, x, threads):
    caffe = importlib.import_module(engine)
    if not train:
        net = caffe.Net("deploy.prototxt", caffe.TEST, weights="weights.caffemodel")
        inputs = {net.inputs[0]: x}
        return lambda: net.forward(**inputs)
    solver = caffe.get_solver("solver.prototxt")
    solver.net.blobs["data"].data[...] = x
    solver.net.blobs["label"].data[...] = np.arange(len(x)) % 10
    return lambda: solver.step(1)


def pytorch(engine, train, x, threads):
    import torch
    from torch_peer import Model

    torch.set_num_threads(threads)
    with open("net.json") as file:
        model, x = Model(json.load(file)), torch.from_numpy(x)
    if engine != "torch" and x.ndim == 4:
        model, x = (item.to(memory_format=torch.channels_last) for item in (model, x))
    if not train:
        torch.set_grad_enabled(False)
        model = torch.jit.freeze(torch.jit.trace(model.eval(), x))  # folds BatchNorm
        return lambda: model(x).softmax(1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4, fused=True)
    labels = torch.arange(len(x)) % 10

    def loss():
        return torch.nn.functional.cross_entropy(model(x), labels)

    run = torch.compile(loss) if engine == "torch-compile" else loss

    def step():
        optimizer.zero_grad()
        run().backward()
        optimizer.step()

    return step


def onnx_runtime(engine, train, x, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession("model.onnx", options)
    inputs = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, inputs)


def opencv(engine, train, x, threads):
    import cv2

    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromCaffe("deploy.prototxt", "weights.caffemodel")

    def run():
        net.setInput(x)
        return net.forward()

    return run


def untuned_environment():
    """Without settings that would hold OpenBLAS back."""
    return {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}


def peak_megabytes():
    with open("/proc/self/status") as status:  # unlike getrusage, this does not count the parent's
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith("VmHWM"))


def main():
    engine, mode, folder, threads = sys.argv[1:]
    os.chdir(folder)
    builders = {
        "caffe": pycaffe,
        "minicaffe": pycaffe,
        "torch": pytorch,
        "ort": onnx_runtime,
        "opencv": opencv,
    }
    run = builders[engine.partition("-")[0]](engine, mode == "train", np.load("data.npy"), int(threads))
    for _ in range(3):
        run()
    print("ready", flush=True)
    for line in sys.stdin:
        times, end = [], time.perf_counter() + float(line)
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        memory = peak_megabytes() if os.path.exists("/proc/self/status") else 0
        print(json.dumps({"times": times, "memory": memory}), flush=True)


if __name__ == "__main__":
    main()
