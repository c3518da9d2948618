"""A training loop that keeps every core busy: fed by the loader, against batches made before."""

from functools import partial
from itertools import cycle, islice

import rows
import tokens
import torch
from timing import epochs, in_turns, rate, row
from torch import nn

import feedline

WIDTH = 1024


def trained(batches, field):
    """Take a step of a small model on each batch. 256 inputs a step, whatever its shape."""
    torch.manual_seed(0)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    model = nn.Sequential(nn.EmbeddingBag(1024, WIDTH), *hidden, nn.Linear(WIDTH, 16))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in batches:
        ids = (batch[field] % 1024).flatten()[: 256 * 32].view(256, 32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids), ids[:, 0] % 16).backward()
        optimizer.step()
        yield 1


def measure(settings):
    for workload, field in (tokens, "input_ids"), (rows, "x"):
        with feedline.load(workload.spec(settings.scale)) as loader:
            batches = epochs(loader)
            ready = list(islice(batches, 4))
            loops = trained(batches, field), trained(cycle(ready), field)
            turns = (partial(rate, each, int, settings.seconds(1.5)) for each in loops)
            found = in_turns(*turns, settings.pairs)
        yield row(f"busy {workload.__name__}", "steps/s", "no loader", found, least=0.95)
