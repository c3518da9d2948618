"""Train a tiny language model on pretrain.yaml or stream.yaml, alone or under torchrun.

It reports the loss of each source, validates, and resumes from its checkpoint if there is one.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

# Imported after init_process_group, as torch would do, this keeps the group for good. Gloo's
# threads then outlive destroy_process_group, and still run while the interpreter shuts down.
import torch.distributed.nn
from torch import nn

import feedline
from feedline.integrations import Gathered, check_ranks

SPEC = Path(__file__).with_suffix(".yaml")
COLLATES = ("labelled", "valid_labelled")


class Model(nn.Module):
    """Predicts each token from the eight before it. Put your own model here."""

    def __init__(self, vocab_size, width=64):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.mix = nn.Sequential(nn.ZeroPad1d((7, 0)), nn.Conv1d(width, width, 8), nn.GELU())
        self.head = nn.Linear(width, vocab_size)

    def forward(self, input_ids):
        return self.head(self.mix(self.embed(input_ids).mT).mT)


class LossBySource:
    def __init__(self, loader, device):
        self.names = loader.sources
        self.totals = torch.zeros(2, len(self.names), device=device)

    def add(self, losses, batch):
        # Padding and filler have the label -100.
        counted = (batch["labels"] != -100).to(losses)
        sources = batch["source_id"].clamp(min=0).flatten()
        self.totals.index_add_(1, sources, torch.stack([losses.detach(), counted]).flatten(1))

    def report(self):
        """Return the means over all ranks since the last report."""
        if dist.is_initialized():
            dist.all_reduce(self.totals)
        means = (self.totals[0] / self.totals[1]).tolist()
        self.totals.zero_()
        return "  ".join(f"{name} {mean:.3f}" for name, mean in zip(self.names, means, strict=True))


def token_losses(model, batch):
    logits, labels = model(batch["input_ids"]), batch["labels"]
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return losses.view_as(labels)


@torch.no_grad()
def validate(model, loader, device):
    meter = LossBySource(loader, device)
    model.eval()
    for batch in loader:
        meter.add(token_losses(model, batch), batch)
    model.train()
    return meter.report()


def save(path, step, **parts):
    """All ranks call this, since under lanes each has a part of the loader's state."""
    states = {name: part.state_dict() for name, part in parts.items()}
    if dist.is_initialized() and dist.get_rank():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"step": step, **states}, path.with_suffix(".tmp"))
    path.with_suffix(".tmp").replace(path)  # A kill never leaves half a checkpoint.


def train(args, device):
    # A token that the model lacks is then an error that names its file and row.
    checks = [f"stages.{name}.vocab_size={args.vocab_size}" for name in COLLATES]
    overrides = [*checks, *args.overrides]
    loader = feedline.load(args.spec, overrides)
    valid = feedline.load(args.spec, overrides, output="valid")
    torch.manual_seed(0)
    model = Model(args.vocab_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    done = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu", weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"], allow_changes=args.allow_changes)
        done = saved["step"]
        if loader.rank == 0:
            print(f"Resuming after step {done}, from {args.checkpoint}")
    parallel = model
    if dist.is_initialized():
        check_ranks(loader)
        parallel = nn.parallel.DistributedDataParallel(model)

    meter = LossBySource(loader, device)
    # The steps come first in the zip, so that no batch is taken and left untrained.
    for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
        losses = token_losses(parallel, batch)
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        meter.add(losses, batch)
        if step % args.every == 0 or step == args.steps:
            line = f"step {step}  {meter.report()}  {validate(model, valid, device)}"
            if loader.rank == 0:
                print(line, flush=True)
            save(args.checkpoint, step, model=model, optimizer=optimizer, loader=Gathered(loader))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as stages.batches.size=16")
    parser.add_argument("--spec", type=Path, default=SPEC)
    parser.add_argument("--steps", type=int, default=200, help="the step to stop after")
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--vocab-size", type=int, default=260)
    parser.add_argument("--checkpoint", type=Path, default=Path("outputs/pretrain.pt"))
    parser.add_argument("--allow-changes", action="store_true", help="resume under an edited spec")
    args = parser.parse_intermixed_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, device)
    except feedline.FeedlineError as error:
        raise SystemExit(error) from None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
