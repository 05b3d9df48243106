"""Compare minicaffe with real Caffe on random nets.

    python tests/oracle/compare.py /path/to/caffe/bin/python --nets 500

Caffe runs each net with nothing in place, since it gets some in-place layers wrong. minicaffe runs it both
ways. Values must agree to 1e-4, plus what Caffe's own results move by when its inputs are nudged.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in (".", "helpers")]

from oracle.record import record  # noqa: E402
from random_nets import RandomNet  # noqa: E402

from minicaffe import Net, log  # noqa: E402
from minicaffe.formats.prototxt import parse_net  # noqa: E402

TOLERANCE = 1e-4


class Caffe:
    """One process of real Caffe, which runs many nets."""

    def __init__(self, python):
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {"GLOG_minloglevel": "2"}
        command = [python, str(Path(__file__).with_name("record.py"))]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)

    def run(self, text, phase, fed):
        """The plain and the nudged results, or None if Caffe aborts, with its `last_words`."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "net.prototxt").write_text(text)
            np.savez(Path(folder, "fed.npz"), phase=phase, **fed)
            print(folder, file=self.process.stdin, flush=True)
            answer = self.process.stdout.readline().strip()
            if not answer:
                raise SystemExit("that Python cannot import caffe")
            if answer == "aborted":
                self.last_words = re.findall(r"^F.*? (\S+\] .*)", Path(folder, "caffe.log").read_text(), re.M)
                return None
            return [dict(np.load(Path(folder, name))) for name in ("caffe.npz", "nudged.npz") if fed]


def differences(found, wanted, nudged):
    for key, expected in wanted.items():
        if found[key].shape != expected.shape:
            yield f"{key}: shape {found[key].shape}, but Caffe has {expected.shape}"
            continue
        arrays = found[key] - expected, expected, nudged[key] - expected
        error, size, noise = (np.linalg.norm(array.astype(float).ravel()) for array in arrays)
        if not error <= TOLERANCE * max(size, 0.1) + 5 * noise:
            yield f"{key}: off by {error:.3g} in {size:.3g}, where a nudge gives {noise:.3g}"


def compare(caffe, net, seed):
    """What became of one net, and the differences."""
    fed = net.values(np.random.default_rng(seed))
    results = caffe.run(net.text(), net.phase, fed)
    if results is None:
        return "abort in Caffe", caffe.last_words[:1]
    if not all(abs(values).max(initial=0) < 1e30 for values in results[0].values()):
        return "give NaN or -FLT_MAX in Caffe", []  # empty pooling windows, mostly
    problems = []
    for in_place in False, True:
        found = record(Net(parse_net(net.text(in_place)), net.phase), fed, net.names(in_place))
        problems += [f"in place: {line}" if in_place else line for line in differences(found, *results)]
    return "differ" if problems else "agree", problems


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="a Python that can import real Caffe")
    parser.add_argument("--nets", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first net")
    args = parser.parse_args(argv)
    caffe, tally = Caffe(args.python), Counter()
    with caffe.process:
        for seed in range(args.seed, args.seed + args.nets):
            net = RandomNet(random.Random(seed))
            try:
                outcome, problems = compare(caffe, net, seed)
            except Exception:
                outcome, problems = "differ", [traceback.format_exc()]
            tally[outcome] += 1
            if outcome == "abort in Caffe":
                print(f"seed {seed}: Caffe aborts:", *problems)
            elif problems:
                print(f"seed {seed}, phase {net.phase}", net.text(), *problems, "", sep="\n")
            for text, why in net.refused:
                runs = caffe.run(text, net.phase, {}) is not None
                tally["are refused, but run in Caffe" if runs else "are refused by both"] += 1
                if runs:
                    print(f"seed {seed}: Caffe runs what we refuse: {why}\n{text.splitlines()[-1]}\n")
    print("; ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    return int(tally["differ"] > 0 or not tally["agree"])


if __name__ == "__main__":
    log.set_level(2)
    sys.exit(main())
