"""Run a net through the pycaffe API and record all that it gives.

As a script it runs under real Caffe's Python: for each case folder named on standard input it writes
caffe.npz and nudged.npz, and answers with one line. It needs only numpy and caffe.
"""

import os
import sys

import numpy as np

PASSES = 2  # the second shows state that carries over
NUDGE = 4e-6


def record(net, fed, names=None):
    """`fed` has "param/LAYER/I", "PASS/data/BLOB" and "PASS/diff/BLOB". `names` renames its blobs."""

    def blobs_under(prefix):
        found = [(key, key[len(prefix) :]) for key in fed if key.startswith(prefix)]
        return [(key, net.blobs[names[name] if names else name]) for key, name in found]

    params = {f"param/{name}/{i}": blob for name, blobs in net.params.items() for i, blob in enumerate(blobs)}
    for key, blob in params.items():
        blob.data[...] = fed[key]
    results = {}
    for n in range(PASSES):
        for key, blob in blobs_under(f"{n}/data/"):
            blob.data[...] = fed[key]
        net.clear_param_diffs()
        net.forward()
        for key, blob in blobs_under(f"{n}/diff/"):
            results[key.replace("/diff/", "/data/")] = np.array(blob.data)
            if blob.data.shape == fed[key].shape:  # Filter's top may have shrunk
                blob.diff[...] = fed[key]
        net.backward()
        for key, blob in blobs_under(f"{n}/data/"):
            results[key.replace("/data/", "/diff/")] = np.array(blob.diff)
        for key, blob in params.items():
            results[f"{n}/{key}/data"], results[f"{n}/{key}/diff"] = np.array(blob.data), np.array(blob.diff)
    return results


def _nudged(values, rng):
    """Changed by a few units in the last place. Labels and indices stay as they are."""
    return np.where(values == np.trunc(values), values, values * (1 + NUDGE * rng.normal(size=values.shape)))


def _run_case(caffe, folder):
    os.chdir(folder)
    os.dup2(os.open("caffe.log", os.O_WRONLY | os.O_CREAT), 2)
    fed, rng = dict(np.load("fed.npz")), np.random.RandomState(0)
    phase = int(fed.pop("phase"))
    if not fed:  # only whether Caffe accepts the net
        caffe.Net("net.prototxt", phase).forward()
        return
    np.savez("caffe.npz", **record(caffe.Net("net.prototxt", phase), fed))
    nudged = {key: _nudged(values, rng) for key, values in fed.items()}
    np.savez("nudged.npz", **record(caffe.Net("net.prototxt", phase), nudged))


def serve():
    import caffe

    for line in sys.stdin:
        if os.fork() == 0:  # Caffe aborts on whatever it dislikes
            _run_case(caffe, line.rstrip("\n"))
            os._exit(0)
        print("aborted" if os.wait()[1] else "ran", flush=True)


if __name__ == "__main__":
    serve()
