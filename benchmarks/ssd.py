"""The bundled SSD on generated pictures: its mAP from the command line, and its step beside PyTorch's.

    python benchmarks/ssd.py train [FLAGS FOR minicaffe train]
    python benchmarks/ssd.py step

There are 1,200 pictures, each with up to three Fashion-MNIST items of three classes, and 200 more to test on,
made of the sample's test items. `step` needs torch and torchvision.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from finetune import timed

SIDE, EPOCHS, BATCH = 128, 30, 16
CLASSES = {1: "trouser", 7: "sneaker", 8: "bag"}
STEPS, ROUNDS = 10, 5


def write_data(folder):
    """In YOLO's layout."""
    import numpy as np
    from PIL import Image

    from minicaffe.data.datasets import SAMPLE, open_dataset
    from minicaffe.proto.caffe_pb2 import TEST, TRAIN

    random = np.random.default_rng(0)
    for split, phase, count in ("train", TRAIN, 1200), ("val", TEST, 200):
        dataset = open_dataset(SAMPLE, phase, ["data", "label"])
        pixels, labels = dataset.read(np.arange(len(dataset)), dataset.shapes)
        wanted = np.flatnonzero(np.isin(labels, list(CLASSES)))
        (folder / split).mkdir(parents=True)
        for number in range(count):
            picture, lines = Image.fromarray(random.integers(0, 60, (SIDE, SIDE, 3), np.uint8)), []
            for index in random.choice(wanted, random.integers(1, 4)):
                item = Image.fromarray(pixels[index, 0]).resize([int(random.integers(24, 65))] * 2)
                item = item.crop(item.point(lambda value: value > 20).getbbox())
                x, y = (int(random.integers(SIDE - side + 1)) for side in item.size)
                picture.paste(tuple(random.integers(150, 256, 3).tolist()), (x, y), item)
                box = np.array([x + item.width / 2, y + item.height / 2, *item.size]) / SIDE
                lines.append(f"{list(CLASSES).index(labels[index])} {' '.join(map(str, box))}\n")
            picture.save(folder / split / f"{number}.jpg", quality=95)
            (folder / split / f"{number}.txt").write_text("".join(lines))
    (folder / "classes.txt").write_text("\n".join(CLASSES.values()))


def train(data, run, flags):
    command = "-m", "minicaffe", "train", "ssd", "--data", data, "--size", SIDE, "--epochs", EPOCHS
    _, seconds, cpu = timed(*command, "--out", run, *flags)
    # The last test: the best one was picked on these very images.
    last = max(run.glob("*[0-9].caffemodel"), key=os.path.getmtime)
    report = json.loads(timed("-m", "minicaffe", "test", run, "--weights", last, "--json")[0])
    print(f"mAP {report['mAP']:.3f} in {seconds:.0f} s, and {cpu:.0f} s of CPU time")


def torch_step(data, solver, channels_last):
    """The same layers, with torchvision's augmentation, matching and loss for SSD."""
    import torch
    from PIL import Image
    from torchvision import ops, tv_tensors
    from torchvision.models.detection import _utils, ssd
    from torchvision.transforms import v2

    from minicaffe.data.box_folders import contents

    nodes = [node for node in solver.net.graph.nodes if node.origin is not None and node.bottoms]
    modules, functions = torch.nn.ModuleDict(), {}
    for place, node in enumerate(nodes):
        channels, conv = node.bottom_shapes[0][1], node.spec.convolution_param
        if node.type == "Convolution":
            window = conv.kernel_size[0], [*conv.stride, 1][0], [*conv.pad, 0][0]
            module = torch.nn.Conv2d(channels, conv.num_output, *window, 1, conv.group, conv.bias_term)
        elif node.type == "BatchNorm":  # with the Scale after it
            module = torch.nn.BatchNorm2d(channels)
        elif node.type in ("ReLU", "ReLU6"):
            module = getattr(torch.nn, node.type)(inplace=True)
        else:
            continue
        functions[node.name] = modules[str(place)] = module
    others = {
        "Scale": lambda x: x,
        "Eltwise": torch.add,
        "Interp": lambda x, y: torch.nn.functional.interpolate(x, y.shape[2:], None, "bilinear", True),
        "Permute": lambda x: x.permute(0, 2, 3, 1),
        "Flatten": lambda x: x.flatten(1),
        "Concat": lambda *parts: torch.cat(parts, 1),
    }
    layers = [node for node in nodes[:-1] if not node.name.startswith("priors")]
    layers = [solver.net.graph.document.message.layer[node.origin] for node in layers]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    optimizer = torch.optim.AdamW(modules.to(memory_format=layout).parameters(), fused=True)

    priors = torch.tensor(solver.net.blobs["priors"].data[0, 0]).reshape(-1, 4) * SIDE
    judge = argparse.Namespace(box_coder=_utils.BoxCoder((10, 10, 5, 5)), neg_to_pos_ratio=3)
    matcher, (names, entries, _) = _utils.SSDMatcher(0.5), contents(data)
    augment = v2.Compose(
        [
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut(side_range=(1, 1.82)),
            v2.RandomIoUCrop(0.55, 1, 0.75, 1.33, trials=20),
            v2.Resize((SIDE, SIDE)),
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )

    def item(entry):
        corners = torch.tensor([box.corners for box in entry.boxes]) * SIDE
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(SIDE, SIDE))
        labels = torch.tensor([names.index(box.name) + 1 for box in entry.boxes])
        image, truth = augment(
            v2.functional.to_image(Image.open(entry.image)), {"boxes": boxes, "labels": labels}
        )
        return (image, truth) if len(truth["boxes"]) else item(entry)

    def step():
        images, truths = zip(*(item(entries[index]) for index in torch.randint(len(entries), [BATCH])))
        blobs = {"data": torch.stack(images).contiguous(memory_format=layout)}
        for layer in layers:
            function = functions.get(layer.name) or others[layer.type]
            blobs[layer.top[0]] = function(*(blobs[name] for name in layer.bottom))
        outputs = {
            "bbox_regression": blobs["loc"].view(BATCH, len(priors), 4),
            "cls_logits": blobs["conf"].view(BATCH, len(priors), -1),
        }
        matches = [matcher(ops.box_iou(truth["boxes"], priors)) for truth in truths]
        optimizer.zero_grad()
        sum(ssd.SSD.compute_loss(judge, truths, outputs, [priors] * BATCH, matches).values()).backward()
        optimizer.step()

    return step


def step(data, run):
    import minicaffe

    timed("-m", "minicaffe", "train", "ssd", "--data", data, "--size", SIDE, "--iterations", 1, "--out", run)
    solver = minicaffe.get_solver(str(run / "solver.prototxt"))
    solver.step(3)
    steps = {"minicaffe": lambda: solver.step(1)}
    steps |= {
        "PyTorch": torch_step(data, solver, False),
        "PyTorch, channels last": torch_step(data, solver, True),
    }
    times = {name: [] for name in steps}
    for _ in range(1 + ROUNDS):
        for name, function in steps.items():
            began = time.perf_counter(), time.process_time()
            for _ in range(STEPS):
                function()
            times[name].append((time.perf_counter() - began[0], time.process_time() - began[1]))
    print("| | Milliseconds | Of CPU time |\n|---|---|---|")
    for name, rounds in times.items():
        wall, cpu = (1000 * statistics.median(column) / STEPS for column in zip(*rounds[1:]))
        print(f"| {name} | {wall:.0f} | {cpu:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("train", "step"))
    args, flags = parser.parse_known_args()
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        data, run = Path(scratch, "pictures"), Path(scratch, "run")
        write_data(data)
        if args.what == "train":
            train(data, run, flags)
        else:
            step(data, run)


if __name__ == "__main__":
    main()
