"""One engine running one net: `worker.py JOB`, with the fields of a Job in JSON.

For each line of input it times a few passes and prints them. Real Caffe runs it under Python 3.6.
"""

import collections
import importlib
import json
import os
import sys
import time

import numpy as np

# `model` is the file in `folder` that inference loads.
Job = collections.namedtuple("Job", "engine train precision folder model batch threads")


def pycaffe(job, x):
    caffe = importlib.import_module(job.engine)
    if job.precision == "bfloat16":
        caffe.set_precision("bfloat16")
    if not job.train:
        stem = os.path.splitext(job.model)[0] if job.precision == "int8" else "deploy"
        net = caffe.Net(stem + ".prototxt", caffe.TEST, weights=job.model)
        net.blobs[net.inputs[0]].reshape(*x.shape)
        inputs = {net.inputs[0]: x}
        return lambda: net.forward(**inputs)
    solver = caffe.get_solver("solver.prototxt")
    solver.net.blobs["data"].data[...] = x
    solver.net.blobs["label"].data[...] = np.arange(len(x)) % 10
    return lambda: solver.step(1)


def pytorch(job, x):
    import torch
    from torch_peer import Model

    torch.set_num_threads(job.threads)
    with open("net.json") as file:
        model, x = Model(json.load(file)), torch.from_numpy(x)
    if job.engine != "torch" and x.ndim == 4:
        model, x = (item.to(memory_format=torch.channels_last) for item in (model, x))

    def autocast():
        return torch.autocast("cpu", torch.bfloat16, job.precision == "bfloat16", cache_enabled=False)

    if not job.train:
        torch.set_grad_enabled(False)
        torch._C._jit_set_autocast_mode(False)  # the trace holds the casts
        with autocast():  # freezing folds BatchNorm, and casts the weights once
            model = torch.jit.freeze(torch.jit.trace(model.eval(), x, check_trace=False))
        return lambda: model(x).softmax(1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4, fused=True)
    labels = torch.arange(len(x)) % 10

    def loss():
        return torch.nn.functional.cross_entropy(model(x), labels)

    run = torch.compile(loss) if job.engine == "torch-compile" else loss
    if job.precision == "bfloat16":
        run = autocast()(run)

    def step():
        optimizer.zero_grad()
        run().backward()
        optimizer.step()

    return step


def onnx_runtime(job, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    for name, size in zip(("batch", "channels", "height", "width"), x.shape):
        options.add_free_dimension_override_by_name(name, size)  # known sizes let it optimize more
    session = onnxruntime.InferenceSession(job.model, options)
    inputs = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, inputs)


def open_vino(job, x):
    import openvino

    core = openvino.Core()
    model = core.read_model(job.model)
    model.reshape(list(x.shape))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
        # Left to itself, it takes bfloat16 wherever the processor has it.
        "INFERENCE_PRECISION_HINT": "bf16" if job.precision == "bfloat16" else "f32",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(x, share_inputs=True, share_outputs=True)


def opencv(job, x):
    import cv2

    cv2.setNumThreads(job.threads)
    net = cv2.dnn.readNetFromCaffe("deploy.prototxt", job.model)
    outputs = net.getUnconnectedOutLayersNames()

    def run():
        net.setInput(x)
        return net.forward(outputs)

    return run


def untuned_environment():
    """Without settings that would hold OpenBLAS back."""
    return {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}


def peak_megabytes():
    with open("/proc/self/status") as status:  # unlike getrusage, this does not count the parent's
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith("VmHWM"))


def main():
    job = Job(**json.loads(sys.argv[1]))
    os.chdir(job.folder)
    builders = {
        "caffe": pycaffe,
        "minicaffe": pycaffe,
        "torch": pytorch,
        "ort": onnx_runtime,
        "openvino": open_vino,
        "opencv": opencv,
    }
    samples = np.load("data.npy")
    run = builders[job.engine.partition("-")[0]](job, np.resize(samples, (job.batch, *samples.shape[1:])))
    adapts = job.engine == "minicaffe" or (job.engine.startswith("torch") and not job.train)
    for _ in range(3 if adapts else 1):  # the others only allocate or compile, in their first pass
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
    os._exit(0)  # tidying up takes seconds


if __name__ == "__main__":
    main()
