"""Kill a torchrun job again and again, and compare all that it delivers with an unbroken run.

    PYTHONPATH=tests python -m support.distributed.kills --kills 200 --seed 0 [--streamed]

A round starts with an empty cache. The job is killed while it indexes, while it fills a `cache`
stage, and while it trains, each time coming back from its last checkpoint on another number of
ranks; then it runs to its end. The seed fixes the data, the world sizes and the points aimed at.
The instant that a kill lands is the system's choice, so its phase is read off afterwards.

With --streamed, the files are streamed in lanes from a server on loopback that often fails. There
is nothing to index or cache, so the job is killed while it starts and while it trains.
"""

import argparse
import contextlib
import gzip
import hashlib
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support.distributed.launcher import ENVIRONMENT, Job

os.environ.update(ENVIRONMENT)

import torch
import torch._dynamo  # DDP imports it; here that is done once, and not in every rank.
import torch.distributed as dist
from support.helpers import plain
from support.servers import serve_http

import feedline
from feedline.integrations import gather_state

FILES, ROWS, VOCABULARY, EPOCHS = 6, 60, 512, 2
AIMS = ("index", "index", "cache", "cache", "train", "train", "train", "train")
STREAMED_AIMS = ("start", "train", "train", "train")
FAULTS, FAULTY = (503, 429, "drop", "cut", "short"), 0.1
FUNCTION = """
import os

def encode(sample):
    with open(os.environ["KILLS_LOG"], "a") as log:
        log.write('["cache"]\\n')
    return {"input_ids": [int(word) for word in sample["text"].split()]}
"""


def prepare(folder, rng, url=None):
    """Write two sources and a spec that blends, shuffles, and packs or buckets them."""
    stages = {}
    for name in ("a", "b"):
        (folder / name).mkdir()
        for part in range(FILES):
            rows = rng.choice([0, 3, ROWS, 3 * ROWS]) if url and part else ROWS
            words = (rng.choices(range(1, VOCABULARY), k=rng.randint(1, 30)) for _ in range(rows))
            text = "".join(json.dumps({"text": " ".join(map(str, each))}) + "\n" for each in words)
            if url and name == "b":
                (folder / name / f"{part}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
            else:
                (folder / name / f"{part}.jsonl").write_text(text)
        stages[name] = {"type": "jsonl", "path": name, "shuffle": True}
        stages[f"{name}_ids"] = {"type": "map", "input": name, "fn": "kills_encoder:encode"}
        if url:
            streamed = {"stream": True, "shuffle": {"blocks": 2}, "block_bytes": 1000}
            stages[name] |= {"path": f"{url}/{name}/*.jsonl*", **streamed}
        else:
            stages[f"{name}_kept"] = {"type": "cache", "input": f"{name}_ids"}
    last, exhausted = ("ids", "repeat") if url else ("kept", "continue")
    weights = {f"a_{last}": 0.7, f"b_{last}": 0.3}
    stages["mix"] = {"type": "blend", "weights": weights, "on_exhausted": exhausted}
    stages["long"] = {"type": "filter", "input": "mix", "field": "input_ids", "min": 3}
    stages["mixed"] = {"type": "shuffle", "input": "long", "window": 70}
    if rng.random() < 0.5:
        stages["out"] = {"type": "bucketize", "input": "mixed", "budget": 160, "window": 90}
    else:
        stages["rows"] = {"type": "pack", "input": "mixed", "length": 37}
        stages["out"] = {"type": "batch", "input": "rows", "size": 4}
    if url:
        stages["lanes"] = {"type": "lanes", "input": "out", "count": rng.choice([2, 4, 6])}
        stages["epoch"] = {"type": "take", "input": "lanes", "count": rng.randint(40, 70)}
    spec = {"seed": rng.randrange(1000), "stages": stages, "runner": {"uneven": "pad"}}
    (folder / "spec.yaml").write_text(json.dumps(spec, indent=1))
    (folder / "kills_encoder.py").write_text(FUNCTION)


def note(*event):
    with Path(os.environ["KILLS_LOG"]).open("a") as log:
        log.write(json.dumps(event) + "\n")


def fingerprint(batch):
    return hashlib.sha256(json.dumps(plain(batch), sort_keys=True).encode()).hexdigest()[:16]


def train(folder):
    """One rank. The model's gradient is a count of tokens, so its weights tell all that it saw."""
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model = torch.nn.Embedding.from_pretrained(torch.zeros(VOCABULARY, 1).double(), freeze=False)
    note("index")
    loader = feedline.load(folder / "spec.yaml", [f"runner.workers={(rank + size) % 3}"])
    note("train")
    seen, checkpoint = 0, folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        seen = saved["seen"]
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    def save():
        state = {"model": model.state_dict(), "loader": gather_state(loader), "seen": seen}
        if rank == 0:
            torch.save(state, folder / "checkpoint.tmp")
            (folder / "checkpoint.tmp").replace(checkpoint)

    laned = "lane_0" in gather_state(loader)
    while loader.epoch < EPOCHS:
        begun = seen - loader.state_dict()["position"]
        for step, batch in enumerate(loader):
            real = torch.tensor(int(not batch["is_filler"].all()))
            if real:
                # Under lanes, a rank keeps to the batches whose number is its own, modulo the size.
                at = seen + ((rank - seen + begun) % size if laned else rank)
                note("batch", at, fingerprint(batch))
            (parallel(batch["input_ids"]).sum() * real * size).backward()
            model.weight.data += model.weight.grad.round()
            model.zero_grad()
            dist.all_reduce(real)
            seen += int(real)
            if step % 3 == 2:
                save()
        save()


def unbroken(folder):
    os.environ.update(FEEDLINE_CACHE=str(folder / "other"), KILLS_LOG=str(folder / "other.log"))
    with feedline.load(folder / "spec.yaml", ["runner.workers=0"]) as loader:
        batches = [batch for _ in range(EPOCHS) for batch in loader]
    tokens = torch.cat([batch["input_ids"].flatten() for batch in batches])
    return list(map(fingerprint, batches)), tokens.bincount(minlength=VOCABULARY)


class Attempt:
    """What one start of the job has done so far."""

    def __init__(self, folder, number, server):
        self.server = server
        if server:
            server.forget()
        self.cache, self.log = folder / "cache", folder / f"{number}.log"
        self.log.touch()
        os.environ.update(FEEDLINE_CACHE=str(self.cache), KILLS_LOG=str(self.log))
        self._before = self._indexes("*.lock")

    def events(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def progress(self, phase):
        if phase == "start":
            return len(self.server.requests)
        if phase == "index":
            return len(self._indexes("*.lock") - self._before)
        return self.log.read_text().count('"batch"' if phase == "train" else '"cache"')

    def phase(self):
        reached = {event[0] for event in self.events()}
        if self.server:
            return "train" if "batch" in reached else "start"
        return next(each for each in ("train", "cache", "index") if each in reached)

    def half_written(self):
        return bool(self._indexes("*.tmp"))

    def _indexes(self, pattern):
        return set(self.cache.glob(f"indexes*/*/{pattern}"))


def flaky(rng, counts):
    """Fail now and then, but not so often in a row that a client is right to give up."""
    in_a_row = Counter()

    def fault(request):
        key = request.method, request.path
        if in_a_row[key] >= 2 or rng.random() >= FAULTY:
            del in_a_row[key]
            return None
        in_a_row[key] += 1
        counts["faults of the server"] += 1
        return rng.choice(FAULTS)

    return fault


def run_round(folder, rng, aims, counts, server=None):
    prepare(folder, rng, server and server.url)
    expected, tokens = unbroken(folder)
    if server:
        server.fault = flaky(random.Random(rng.random()), counts)
    most = {"index": FILES // 2, "cache": FILES * ROWS * 2 // 3, "train": len(expected) // 3}
    most["start"] = 2 * FILES
    delivered, size = set(), 0
    for number, aim in enumerate([*aims, None]):
        size = rng.choice([each for each in (1, 2, 3, 4) if each != size])
        point, delay = rng.randint(1, most.get(aim, 1)), rng.uniform(0, 0.002)
        attempt = Attempt(folder, number, server)
        with Job("support.distributed.kills", "train", folder, size) as job:
            deadline = time.monotonic() + 240
            while job.running() and not (
                aim
                and (attempt.progress(aim) >= point or attempt.progress("train") > most["train"])
            ):
                assert time.monotonic() < deadline, f"the job hung on {size} ranks"
                time.sleep(0.002 if aim else 0.05)
            time.sleep(delay)
            job.kill()
            code = job.wait()
        assert code in (0, -signal.SIGKILL), f"the job failed by itself on {size} ranks"
        for _, at, found in (each for each in attempt.events() if each[0] == "batch"):
            assert found == expected[at], f"batch {at} differs on {size} ranks"
            delivered.add(at)
            counts["batches compared"] += 1
        if code == 0:
            break
        counts.update(["kills", f"kills in {attempt.phase()}"])
        counts["kills that left a half-written file"] += attempt.half_written()
    assert code == 0 and delivered == set(range(len(expected))), "batches were lost"
    saved = torch.load(folder / "checkpoint.pt")
    assert saved["seen"] == len(expected)
    assert torch.equal(saved["model"]["weight"].flatten().long(), tokens), "the model differs"
    assert not attempt.half_written(), "a half-written file was left in the cache"
    counts["rounds"] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--streamed", action="store_true")
    args, counts = parser.parse_args(), Counter()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for number in itertools.count():
        if (left := args.kills - counts["kills"]) <= 0:
            break
        rng, aims = random.Random(f"{args.seed}/{number}"), STREAMED_AIMS if args.streamed else AIMS
        with (
            tempfile.TemporaryDirectory() as folder,
            serve_http(folder) if args.streamed else contextlib.nullcontext() as server,
        ):
            run_round(Path(folder), rng, aims[:left], counts, server)
        print(json.dumps(counts, sort_keys=True), flush=True)


if __name__ == "__main__":
    main()
