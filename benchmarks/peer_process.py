"""The peers' side of `peers.py`: it takes a turn for each line read, and answers in JSON."""

import hashlib
import json
import os
import sys
from contextlib import closing
from functools import partial
from importlib.metadata import version


def take_turns(say, name, scale, cores, seconds):
    # Not at the top, where each of Grain's processes would import them again.
    import ragged
    import torch
    from peer_loops import PEERS
    from timing import fastest, form, rate

    # As in a DataLoader's workers: batches are too small to share among torch's threads.
    torch.set_num_threads(1)
    peer = PEERS[name]
    loop, count = partial(peer.loop, scale), peer.workload.count
    choices = {
        "workers": {0, cores // 2, cores},
        "threads": {1, cores, 2 * cores},
        "runner": {"inline", "threads"},
    }[peer.setting]
    best, tried = fastest(loop, sorted(choices), count, seconds)
    with closing(loop(best)) as batches:
        about = {
            "version": version(peer.package),
            "setting": {peer.setting: best},
            "tried": tried,
            "form": str(sorted(form(next(batches), varying=True).items())),
        }
        if peer.workload is ragged:
            about["padding"] = ragged.padding(batches, 200)
        say(about)
        for _ in sys.stdin:
            say(rate(batches, count, seconds))


def stream_turns(say, kind, urls, tokenizer, rank, ranks, seconds):
    """Say when the first batch is there. Then, once asked, find the best setting and take turns."""
    from peer_streaming import DOCUMENTS_AT_ONCE, batches
    from timing import fastest, rate

    loop = partial(batches, kind, urls, tokenizer, rank, ranks)
    next(loop(DOCUMENTS_AT_ONCE[0]))
    say(version("datasets"))
    if sys.stdin.readline():
        best, _ = fastest(loop, DOCUMENTS_AT_ONCE, lambda batch: batch.size, seconds)
        say(best)
        found = loop(best)
        for _ in sys.stdin:
            say(rate(found, lambda batch: batch.size, seconds))


def digest(sequences):
    total = hashlib.sha256()
    for each in sequences:
        total.update(len(each).to_bytes(8, "little") + each.astype("<i8").tobytes())
    return total.hexdigest()


def read_export(say, prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    corpus = IndexedDataset(prefix)
    sequences = (corpus[at] for at in range(len(corpus)))
    say([len(corpus), len(corpus.document_indices) - 1, digest(sequences)])


if __name__ == "__main__":
    # Whatever a peer prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    job, *args = json.loads(sys.argv[1])
    jobs = {"take_turns": take_turns, "read_export": read_export, "stream_turns": stream_turns}
    jobs[job](lambda value: print(json.dumps(value), file=answers, flush=True), *args)
