"""Run the experiments of dropout.md: print its tables, and draw its picture."""

from __future__ import annotations

import argparse
import gzip
import tempfile
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from matplotlib.figure import Figure

import minicaffe as caffe
from minicaffe.proto.caffe_pb2 import NetParameter

HERE = Path(__file__).parent
BATCH = 50
CHECKS = 6  # points on each curve
RECIPES = {  # label: the model, and the settings of its Dropout layers
    "no dropout": ("fc6_fc7", "dropout_ratio: 0"),
    "ratio 0.5": ("fc6_fc7", "dropout_ratio: 0.5"),
    "ratio 0.8": ("fc6_fc7", "dropout_ratio: 0.8"),
    "ratio 0.5, classic": ("fc6_fc7", "dropout_ratio: 0.5 scale_train: false"),
    "Network in Network": ("nin", ""),
    "ResNet": ("resnet", ""),
}
SAMPLED = "ratio 0.5"
SOLVER = """net: "{net}" max_iter: {steps} snapshot_after_train: false
base_lr: 0.02 momentum: 0.9 lr_policy: "poly" power: 0.5 weight_decay: 0.0005"""

Data = tuple[np.ndarray, np.ndarray]  # images, labels


@dataclass
class Result:
    """Rows of (error in percent, loss): at each check, and for each size of ensemble."""

    train: list[np.ndarray] = field(default_factory=list)
    test: list[np.ndarray] = field(default_factory=list)
    ensembles: dict[int, np.ndarray] = field(default_factory=dict)


def sample(part: str, start: int, count: int) -> Data:
    """Some of the bundled Fashion-MNIST images."""
    images, labels = (
        np.frombuffer(gzip.decompress((files(caffe) / f"data/sample/{part}-{name}").read_bytes()), np.uint8)
        for name in ("images-idx3-ubyte.gz", "labels-idx1-ubyte.gz")
    )
    chosen = np.arange(start, start + count) % len(labels[8:])
    return images[16:].reshape(-1, 1, 28, 28)[chosen] / np.float32(255), labels[8:][chosen]


def write_net(model: str, dropout: str, width: int, path: Path) -> Path:
    net = text_format.Parse((HERE.parent / "models" / model / "net.prototxt").read_text(), NetParameter())
    for layer in net.layer:
        for shape in layer.input_param.shape:
            shape.dim[0] = BATCH
        if layer.name in ("fc6", "fc7"):
            layer.inner_product_param.num_output = width
        if layer.name in ("fc7", "fc8"):  # fewer inputs, so larger weights
            layer.inner_product_param.weight_filler.std *= (4096 / width) ** 0.5
        if layer.type == "Dropout":
            text_format.Merge(dropout, layer.dropout_param)
    path.write_text(str(net))
    return path


def probabilities(net: caffe.Net, data: Data) -> np.ndarray:
    name = net.bottom_names["accuracy"][0]
    scores = net.forward_all([name], data=data[0], label=data[1])[name].reshape(len(data[1]), -1)
    powers = np.exp(scores.astype(float) - scores.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def score(chances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    right = chances[np.arange(len(labels)), labels]
    return np.array([100 * np.mean(chances.argmax(1) != labels), -np.log(right).mean()])


def run(label: str, seed: int, args: argparse.Namespace, folder: Path) -> Result:
    """Train one net. A seed picks the training images, their order, the first weights and the masks."""
    model, dropout = RECIPES[label]
    train, test = sample("train", seed * args.images, args.images), sample("t10k", 0, args.test_images)
    path = write_net(model, dropout, args.width, folder / "net.prototxt")
    (folder / "solver.prototxt").write_text(SOLVER.format(net=path.name, steps=args.steps))
    caffe.set_random_seed(seed)
    solver = caffe.get_solver(folder / "solver.prototxt")
    plain = caffe.Net(path, caffe.TEST)
    solver.share_weights(plain)

    result, random = Result(), np.random.default_rng(seed)
    for check in checks(args.steps):
        while solver.iter < check:
            chosen = random.choice(args.images, BATCH, replace=False)
            solver.net.blobs["data"].data[...] = train[0][chosen]
            solver.net.blobs["label"].data[...] = train[1][chosen]
            solver.step(1)
        result.train.append(score(probabilities(plain, train), train[1]))
        result.test.append(score(probabilities(plain, test), test[1]))

    if label == SAMPLED:
        write_net(model, f"{dropout} sample_weights_test: true", args.width, path)
        masked = caffe.Net(path, caffe.TEST)
        solver.share_weights(masked)
        passes = np.array([probabilities(masked, test) for _ in range(args.masks)])
        for size in (2**power for power in range(args.masks.bit_length())):
            groups = passes[: args.masks // size * size].reshape(-1, size, *passes.shape[1:])
            result.ensembles[size] = np.mean([score(group.mean(0), test[1]) for group in groups], 0)
    return result


def checks(steps: int) -> np.ndarray:
    return np.unique(np.ceil(np.linspace(0, steps, CHECKS + 1)[1:]).astype(int))


def cell(values: np.ndarray, style: str) -> str:
    """The mean over the seeds, and its standard error."""
    error = f" ± {values.std(ddof=1) / len(values) ** 0.5:{style.lstrip('+')}}" if len(values) > 1 else ""
    return f"{values.mean():{style}}{error}"


def print_table(title: str, rows: dict[str, np.ndarray]) -> None:
    """Each row is an array of seeds x (error, loss), and is compared with the first, seed by seed."""
    print(f"\n| {title} | Error, % | Change | Loss | Change |\n|---|---|---|---|---|")
    first = next(iter(rows.values()))
    for label, values in rows.items():
        cells = [label]
        for column, style in enumerate((".2f", ".3f")):
            change = "" if values is first else cell((values - first)[:, column], f"+{style}")
            cells += [cell(values[:, column], style), change]
        print(f"| {' | '.join(cells)} |")


def draw(results: dict[str, list[Result]], steps: int, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    labels = [label for label in results if RECIPES[label][0] == "fc6_fc7"]
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 2), ("error, %", "loss"))):
        for colour, label in enumerate(labels):
            for part, style in ("test", "o-"), ("train", "--"):
                curves = np.array([getattr(result, part) for result in results[label]])[..., column]
                look = {"color": f"C{colour}", "markersize": 3, "label": f"{label}: {part}"}
                axes.plot(checks(steps), curves.mean(0), style, **look)
                axes.fill_between(checks(steps), curves.min(0), curves.max(0), fc=f"C{colour}", alpha=0.12)
        axes.set(title=title, xlabel="step", ylim=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(labels), frameon=False, fontsize=9)
    figure.savefig(path, dpi=90)


def main(argv: list[str] | None = None) -> dict[str, list[Result]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="runs of each net")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--width", type=int, default=1024, help="of fc6 and fc7; AlexNet's is 4096")
    parser.add_argument("--images", type=int, default=500, help=f"to train on, from {BATCH} to 4000")
    parser.add_argument("--test-images", type=int, default=1000, help="up to 1000")
    parser.add_argument("--masks", type=int, default=64, help="in the largest ensemble")
    parser.add_argument("-o", type=Path, default=HERE / "dropout.png", help="the picture")
    args = parser.parse_args(argv)

    results: dict[str, list[Result]] = {label: [] for label in RECIPES}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(args.seeds):
            for label, runs in results.items():
                runs.append(run(label, seed, args, Path(folder)))
                print(f"seed {seed}, {label}: test error {runs[-1].test[-1][0]:.1f}%", flush=True)

    for part in "test", "train":
        ends = {label: np.array([getattr(r, part)[-1] for r in runs]) for label, runs in results.items()}
        print_table(f"On the {part} images", ends)
    runs = results[SAMPLED]
    rows = {f"N = {size}": np.array([r.ensembles[size] for r in runs]) for size in runs[0].ensembles}
    print_table("Masks", {"plain TEST pass": np.array([r.test[-1] for r in runs])} | rows)
    draw(results, args.steps, args.o)
    return results


if __name__ == "__main__":
    caffe.init_log(1)
    main()
