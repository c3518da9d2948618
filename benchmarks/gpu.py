"""Run the CUDA tests, the two GPU workloads, and a training loop that times its waits for data."""

import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import rows
import torch
from corpora import made
from results import Report, parser_for, start
from timing import epochs, fastest, in_turns, race, row
from torch import nn
from torch.utils.data import DataLoader, Dataset

import feedline
from feedline.util.cpus import usable_cpus

IMAGES, SHAPE, BATCH = 20_480, (3, 224, 224), 256
NORMALIZE = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
TESTS = Path(__file__).resolve().parents[1] / "tests"


def images_path(scale):
    def write(folder, rng):
        batches = max(round(IMAGES * scale / BATCH), 2)
        shape = batches * BATCH, *SHAPE
        np.save(folder / "image.npy", rng.integers(256, size=shape, dtype=np.uint8))

    return made("arrays", scale, write) / "image.npy"


def arrays_spec(scale=1.0, device="cuda", size=BATCH, **options):
    return {
        "stages": {
            "images": {"type": "arrays", "path": str(images_path(scale)), "shuffle": True},
            "batches": {"type": "batch", "input": "images", "size": size},
            "sent": {"type": "to_device", "input": "batches", "device": device, **options},
        }
    }


def rows_spec(scale=1.0, device="cuda"):
    sent = {"type": "to_device", "input": "batches", "device": device, "resident": "all"}
    return {"stages": {**rows.spec(scale)["stages"], "sent": sent}}


class Mapped(Dataset):
    def __init__(self, path):
        # Copy-on-write, since torch warns of arrays that cannot be written.
        self.values = torch.from_numpy(np.load(path, mmap_mode="c"))

    def __len__(self):
        return len(self.values)

    def __getitem__(self, at):
        return self.values[at]


def baseline(path, device, workers):
    options = {"pin_memory": device != "cpu", "num_workers": workers}
    if workers:
        options |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    for batch in epochs(DataLoader(Mapped(path), BATCH, shuffle=True, **options)):
        yield {path.stem: batch.to(device, non_blocking=True)}


def against_dataloader(spec, path, count, settings, device):
    cores, loop = usable_cpus(), partial(baseline, path, device)
    choices = sorted({0, cores // 4, cores // 2, cores})
    best, tried = fastest(loop, choices, count, settings.seconds(3))
    found = race(spec, loop(best), count, settings, seconds=3)
    return f"DataLoader, {best} workers", {**found, "tried": tried}


def arrays(settings, device):
    spec, path = arrays_spec(settings.scale, device), images_path(settings.scale)
    against, found = against_dataloader(spec, path, lambda b: b["image"].numel(), settings, device)
    checks = [("at least 20 GB/s", found["feedline"] >= 20e9)]
    return [row("GPU arrays", "bytes/s", against, found, least=10, checks=checks)]


def resident_rows(settings, device):
    spec, path = rows_spec(settings.scale, device), rows.path(settings.scale)
    against, found = against_dataloader(spec, path, rows.count, settings, device)
    checks = [("at least 20M rows/s", found["feedline"] >= 20e6)]
    return [row("GPU rows", rows.UNIT, against, found, least=100, checks=checks)]


def network(width):
    """Nine convolutions: a small model, which asks more of a loader than a large one."""
    layers, channels = [nn.Conv2d(3, width, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(2)], width
    for stage in range(4):
        for stride in (2 if stage else 1), 1:
            out = width << stage
            layers += [nn.Conv2d(channels, out, 3, stride, 1), nn.BatchNorm2d(out), nn.ReLU()]
            channels = out
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def training(settings, device):
    """Each step ends by reading its loss, so any time inside `next` leaves the device idle."""
    size, width = (8, 8) if device == "cpu" else (BATCH, 64)
    model = network(width).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    labels, steps, shares = torch.arange(size, device=device), settings.steps(240), []

    def train(take, waits):
        waited, begun = 0.0, perf_counter()
        for _ in range(steps):
            asked = perf_counter()
            pixels = take()["image"]
            waited += perf_counter() - asked
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(pixels), labels)
            loss.backward()
            optimizer.step()
            loss.item()
        waits.append(waited / (elapsed := perf_counter() - begun))
        return steps / elapsed

    spec = arrays_spec(settings.scale, device, size, normalize=NORMALIZE)
    with feedline.load(spec) as loader, closing(epochs(loader)) as batches:
        ready = next(batches)
        train(batches.__next__, [])
        turns = partial(train, batches.__next__, shares), partial(train, lambda: ready, [])
        found = in_turns(*turns, min(settings.pairs, 3))
    share = float(np.median(shares))
    checks = [(f"it waits for data {share:.2%} of its time, of at most 1%", share < 0.01)]
    return [row("GPU training", "steps/s", "no loader", found, checks=checks, waiting=share)]


def tests(report, device):
    chosen = ["-m", "cuda", TESTS]
    if device == "cpu":
        chosen = ["-m", "not cuda", TESTS / "stages/loaders/test_to_device.py"]
    line = [sys.executable, "-m", "pytest", "-q", *chosen]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stdout + done.stderr
    summary = done.stdout.splitlines()[-1]
    assert "passed" in summary, f"no test ran: {summary}"
    report.note("tests", f"tests on {device}: {summary}")
    return []


MEASURES = {"arrays": arrays, "rows": resident_rows, "training": training}


def main():
    parser, known = parser_for(__doc__), ["tests", *MEASURES]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these: {', '.join(known)}")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries out the logic"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"{unknown[0]} is not one of {', '.join(known)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no CUDA device, so nothing was measured. To try the "
            'logic without one: make bench-gpu ARGS="--device cpu --scale 0.05"'
        )
    settings = start(parser, args)
    if args.device == "cpu":
        print("On the CPU, these figures and targets say nothing about a GPU.")
        report = Report("gpu-logic-on-cpu", settings, args.json)
    else:
        report = Report("gpu", settings, args.json, gpu=torch.cuda.get_device_name())
    for name in args.names or known:
        job = partial(tests, report) if name == "tests" else partial(MEASURES[name], settings)
        report.run(name, partial(job, args.device))
    report.end()


if __name__ == "__main__":
    main()
