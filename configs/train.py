"""Train a tiny language model from config.yaml. `feedline init demo` makes its data."""

from itertools import islice

import hydra
import torch
from torch import nn

import feedline


def loss_of(model, batch):
    logits = model.to(batch["input_ids"].device)(batch["input_ids"])
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg):
    torch.manual_seed(cfg.seed)
    tokens, width = cfg.model.vocab_size, cfg.model.width
    model = nn.Sequential(nn.Embedding(tokens, width), nn.GELU(), nn.Linear(width, tokens))
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr)
    with feedline.load(cfg.data) as loader:
        for step, batch in enumerate(islice(loader, cfg.steps), 1):
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step in (1, cfg.steps) or step % 20 == 0:
                print(f"step {step}: loss {loss.item():.3f}")
    with feedline.load(cfg.data, output="valid") as loader, torch.no_grad():
        losses = [loss_of(model, batch).item() for batch in loader]
    print(f"validation: loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main()
