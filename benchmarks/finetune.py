"""Fine-tuning ResNet-18 from the command line, beside a plain PyTorch script. Each is timed whole.

    python benchmarks/finetune.py [--seeds 3] [FLAGS FOR minicaffe train]

The data is 1,000 of the bundled Fashion-MNIST images as folders of JPEGs, with one class then cut to 15, and
500 more to test on. It needs `minicaffe[pretrained]`, torch, torchvision and timm.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

SIZE, EPOCHS, BATCH = 96, 5, 32
RARE = "Shirt"


def write_data(folder):
    import numpy as np
    from PIL import Image

    from minicaffe.data.datasets import SAMPLE, open_dataset
    from minicaffe.proto.caffe_pb2 import TEST, TRAIN

    for split, phase, each in ("train", TRAIN, 100), ("val", TEST, 50):
        dataset = open_dataset(SAMPLE, phase, ["data", "label"])
        pixels, labels = dataset.read(np.arange(len(dataset)), dataset.shapes)
        for label, name in enumerate(dataset.names):
            place = folder / split / name.replace("/", "-")
            place.mkdir(parents=True)
            count = 15 if (split, name) == ("train", RARE) else each
            for number in np.flatnonzero(labels == label)[:count]:
                Image.fromarray(pixels[number, 0]).save(place / f"{number}.jpg", quality=95)


def pytorch(folder, seed):
    """As its tutorials would have it. Prints the accuracy."""
    import timm
    import torch
    from torchvision import datasets, transforms

    torch.manual_seed(seed)
    normal = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize((SIZE, SIZE)), transforms.ToTensor(), normal]
    train = datasets.ImageFolder(
        folder / "train", transforms.Compose([transforms.RandomHorizontalFlip(), *steps])
    )
    test = datasets.ImageFolder(folder / "val", transforms.Compose(steps))
    batches = torch.utils.data.DataLoader(train, BATCH, shuffle=True)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(train.classes))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=EPOCHS * len(batches))
    for _ in range(EPOCHS):
        model.train()
        for x, y in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            right = sum(
                (model(x).argmax(1) == y).sum().item() for x, y in torch.utils.data.DataLoader(test, BATCH)
            )
    torch.save(model.state_dict(), folder / "model.pt")
    print(right / len(test))


def timed(*command):
    """What a Python command prints, its seconds, and its seconds of CPU time."""
    began, before = time.perf_counter(), os.times()
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    after = os.times()
    return done.stdout, time.perf_counter() - began, sum(after[2:4]) - sum(before[2:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args, flags = parser.parse_known_args()
    if args.peer:
        return pytorch(Path(args.peer[0]), int(args.peer[1]))
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
        os.environ.pop(name, None)
    rows = {"minicaffe": [], "PyTorch": []}
    with tempfile.TemporaryDirectory() as scratch:
        data, run = Path(scratch, "photos"), Path(scratch, "run")
        write_data(data)
        train = (
            "-m",
            "minicaffe",
            "train",
            "resnet18",
            "--pretrained",
            "--data",
            data,
            "--size",
            SIZE,
            "--out",
            run,
        )
        timed(*train, "--iterations", 3, *flags)  # the download, and the compiling that a first run does
        for seed in range(1, args.seeds + 1):
            _, *seconds = timed(*train, "--epochs", EPOCHS, "--seed", seed, *flags)
            # The last test, as PyTorch's is: the best one was picked on these very images.
            last = max(run.glob("*[0-9].caffemodel"), key=os.path.getmtime)
            report = json.loads(timed("-m", "minicaffe", "test", run, "--weights", last, "--json")[0])
            rows["minicaffe"].append((report["accuracy"], *seconds))
            accuracy, *seconds = timed(__file__, "--peer", data, seed)
            rows["PyTorch"].append((float(accuracy), *seconds))
    print("| | Accuracy | Seconds | CPU seconds |\n|---|---|---|---|")
    for name, results in rows.items():
        accuracy, seconds, cpu = map(fmean, zip(*results))
        print(f"| {name} | {accuracy:.3f} | {seconds:.1f} | {cpu:.1f} |")
    return None


if __name__ == "__main__":
    main()
