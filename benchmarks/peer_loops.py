"""The workloads as each peer would run them. This runs in the peers' environment.

A loop takes the scale and one setting, and gives batches without end.
"""

import random
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import chats
import images
import numpy as np
import peer_datasets
import ragged
import rows
import scores
import tar
import texts
import tokens
import torch
from corpora import home, read_megatron
from timing import epochs
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info


def in_workers(dataset, workers, **options):
    return epochs(
        DataLoader(dataset, num_workers=workers, persistent_workers=workers > 0, **options)
    )


class Corpus:
    """A Grain source. Each process maps the file itself, since a pickled map is a copy."""

    def __init__(self, prefix, documents):
        self.prefix, self.documents = prefix, documents
        tokens_, bounds = read_megatron(prefix, "uint16")
        self.size = len(bounds) - 1 if documents else (len(tokens_) - 1) // tokens.LENGTH

    @cached_property
    def opened(self):
        mapped, bounds = read_megatron(self.prefix, "uint16")
        return np.asarray(mapped), bounds.tolist()

    def __len__(self):
        return self.size

    def __getitem__(self, at):
        mapped, bounds = self.opened
        if self.documents:
            return {"input_ids": mapped[bounds[at] : bounds[at + 1]]}
        return mapped[at * tokens.LENGTH : (at + 1) * tokens.LENGTH + 1]


def stacked(samples):
    return np.stack([sample["input_ids"] for sample in samples])


def grain_tokens(scale, workers, documents):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    sources = [
        grain.MapDataset.source(Corpus(prefix, documents)).shuffle(seed=at).repeat()
        for at, prefix in enumerate(tokens.prefixes(scale))
    ]
    # Its reading threads only slow down what is already in memory.
    inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    data = grain.MapDataset.mix(sources, tokens.WEIGHTS)
    if documents:
        lengths = {"input_ids": tokens.LENGTH + 1}
        data = data.to_iter_dataset(inline)
        data = grain.experimental.ConcatThenSplitIterDataset(data, length_struct=lengths)
        data = data.batch(tokens.BATCH, batch_fn=stacked)
    else:
        # Batched first, so that its iterator takes a step for a batch and not for each row.
        data = data.batch(tokens.BATCH, batch_fn=np.array).to_iter_dataset(inline)
    if workers:
        data = data.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=8))
    batches = iter(data)
    try:
        for batch in batches:
            yield {"input_ids": torch.from_numpy(batch.astype(np.int64))}
    finally:
        batches.close()


def zephon_tokens(scale, runner):
    """It cannot read Megatron's files, so it gets views of them in its own in-memory shards."""
    import zephon

    sets = []
    for prefix in tokens.prefixes(scale):
        corpus = Corpus(prefix, documents=True)
        shard = zephon.InMemoryShard([corpus[at] for at in range(len(corpus))])
        sets.append(zephon.Dataset.from_dict(prefix.name, {0: shard}))
    shares = {each.name: weight for each, weight in zip(sets, tokens.WEIGHTS, strict=True)}
    # Its default, unless a trial's corpora are too small for that.
    chunk = min(16_384, len(corpus))
    work = zephon.StaticMixtureWorkSource(
        sets, shares, chunk, shuffle_within_shard=True, exhausted_policy="repeat"
    )
    pipeline = (
        zephon.Pipeline(work)
        .fetch(parallelism=1, max_batch=1024)
        .pack_flat(tokens.LENGTH + 1, algorithm="wrap", emit_positions=False)
        .batch(tokens.BATCH)
        .options(runner=runner)
    )
    with closing(iter(pipeline)) as batches:
        for batch in batches:
            ids = np.array([each.payload["input_ids"] for each in batch.records], np.int64)
            yield {"input_ids": torch.from_numpy(ids)}


def only_tokens(samples):
    return {"input_ids": torch.stack([sample["tokens"] for sample in samples])}


def megatron_dataset(scale, rows, seed=0, folder=None):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    # Links, since it writes its own indexes beside the files that it is given.
    links = (folder or home()) / f"megatron-x{scale:g}"
    links.mkdir(exist_ok=True)
    prefixes = [links / prefix.name for prefix in tokens.prefixes(scale)]
    for file in tokens.prefixes(scale)[0].parent.iterdir():
        (links / file.name).unlink(missing_ok=True)
        (links / file.name).symlink_to(file.resolve())
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=tokens.LENGTH,
        blend=([str(prefix) for prefix in prefixes], tokens.WEIGHTS),
        split="1,0,0",
        tokenizer=SimpleNamespace(vocab_size=50_000, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [rows, 0, 0], lambda: True, config).build()[0]


def megatron_tokens(scale, workers, rows=200_000):
    dataset = megatron_dataset(scale, rows)
    return in_workers(dataset, workers, batch_size=tokens.BATCH, collate_fn=only_tokens)


class Examples:
    def __init__(self, prefix, seed):
        self.prefix, self.seed = prefix, seed

    def __iter__(self):
        from lhotse.cut.text import TextExample

        sequences = ragged.shuffled(self.prefix, np.random.default_rng(self.seed))
        return (TextExample("", each) for each in sequences)


class Bucketed(IterableDataset):
    """Each worker runs a sampler of its own, since sampling is most of Lhotse's time."""

    def __init__(self, scale):
        self.scale = scale

    def __iter__(self):
        from lhotse import CutSet
        from lhotse.dataset import DynamicBucketingSampler
        from lhotse.dataset.sampling.base import TokenConstraint

        seed = getattr(get_worker_info(), "id", 0)
        sets = (CutSet(Examples(prefix, seed)) for prefix in ragged.prefixes(self.scale))
        sampler = DynamicBucketingSampler(
            CutSet.mux(*sets, weights=ragged.WEIGHTS, seed=seed),
            constraint=TokenConstraint(max_tokens=ragged.BUDGET),
            num_buckets=30,
            buffer_size=ragged.WINDOW,
            shuffle=True,
            seed=seed,
        )
        for batch in sampler:
            yield ragged.padded([example.tokens for example in batch])


def lhotse_ragged(scale, workers):
    return in_workers(Bucketed(scale), workers, batch_size=None)


def collated(samples, decode):
    """Batch pairs of a JPEG and a label's text. `decode` turns a list of JPEGs into a tensor."""
    jpgs, labels = zip(*samples, strict=True)
    jpgs = decode(jpgs) if decode else list(jpgs)
    return {"jpg": jpgs, "label": torch.tensor([int(label) for label in labels])}


def with_pillow(jpgs):
    return torch.stack([images.decoded(jpg) for jpg in jpgs])


def with_ffmpeg(jpgs):
    import spdl.io

    size = {"scale_width": images.SIDE, "scale_height": images.SIDE}
    scaling = spdl.io.get_video_filter_desc(**size, scale_algo="bilinear", scale_mode=None)
    pixels = spdl.io.load_image_batch(jpgs, width=None, height=None, filter_desc=scaling)
    return spdl.io.to_torch(pixels).permute(0, 3, 1, 2)


def webdataset_shards(scale, workers, decode):
    import webdataset

    shards = tar.shards(scale)
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False)
    batches = (
        samples.shuffle(1000)
        .to_tuple("jpg", "cls")
        .batched(tar.BATCH, collation_fn=partial(collated, decode=decode))
    )
    return in_workers(batches, workers, batch_size=None)


def spdl_shards(scale, threads, decode):
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def paths():
        while True:
            yield from random.sample(shards := tar.shards(scale), len(shards))

    def read(path):
        with Path(path).open("rb") as file:
            members = (data for _, data in spdl.io.iter_tarfile(file))
            samples = list(zip(members, members, strict=True))
        random.shuffle(samples)
        # Whole batches, since each item that passes between its stages has a cost.
        for at in range(0, len(samples), tar.BATCH):
            yield samples[at : at + tar.BATCH]

    readers = 1 if decode else threads
    pipeline = (
        PipelineBuilder()
        .add_source(paths())
        .pipe(read, concurrency=readers)
        .pipe(partial(collated, decode=decode), concurrency=threads)
        .add_sink(2)
        .build(num_threads=threads + readers, max_failures=0)
    )
    with pipeline.auto_stop():
        yield from pipeline


def torch_rows(scale, workers):
    """With its own batching off, the dataset is indexed once for a batch."""
    table = TensorDataset(torch.from_numpy(np.load(rows.path(scale))))
    picks = map(torch.from_numpy, peer_datasets.row_picks(len(table)))
    for (batch,) in in_workers(table, workers, batch_size=None, sampler=picks):
        yield {"x": batch}


def datasets_batches(scale, workers, job):
    table, picks, collate = job(scale)
    options = {"batch_size": None, "sampler": picks, "collate_fn": collate}
    return in_workers(table.with_format("arrow"), workers, **options)


def datasets_lines(scale, threads, workload):
    import pyarrow as pa
    from datasets import IterableDataset

    pa.set_cpu_count(threads)
    streamed = IterableDataset.from_json(str(workload.path(scale)))
    while True:
        yield from streamed.iter(workload.BATCH)


def datasets_scores(scale, threads):
    """Arrow filters the rows and hands over the batches. The NumPy and torch formats are slower."""
    import pyarrow as pa
    from datasets import IterableDataset

    pa.set_cpu_count(threads)
    files = sorted(map(str, scores.folder(scale).glob("*.parquet")))
    streamed = IterableDataset.from_parquet(files, filters=[("score", ">=", scores.LEAST)])
    while True:
        for table in streamed.with_format("arrow").iter(scores.BATCH):
            yield {name: torch.tensor(table[name].to_numpy()) for name in table.column_names}


@dataclass(frozen=True)
class Peer:
    title: str
    workload: ModuleType
    package: str
    loop: Callable
    setting: str = "workers"
    differs: str = ""
    """How its work differs from Feedline's."""


_NEAR = "shuffles only the shards, and 1,000 samples at a time"
_WINDOWS = "cuts fixed windows and ignores documents"
PEERS = {
    "grain-windows": Peer(
        "Grain, windows", tokens, "grain", partial(grain_tokens, documents=False), differs=_WINDOWS
    ),
    "grain-packing": Peer("Grain, packing", tokens, "grain", partial(grain_tokens, documents=True)),
    "megatron": Peer(
        "Megatron-core", tokens, "megatron-core", megatron_tokens,
        differs="also makes labels and a loss mask for each row, which are not batched",
    ),
    "zephon": Peer(
        "Zephon", tokens, "zephon", zephon_tokens, "runner",
        "is handed the documents in memory, and its rows do not overlap",
    ),
    "lhotse": Peer("Lhotse", ragged, "lhotse", lhotse_ragged, differs="uses 30 buckets"),
    "datasets-ragged": Peer(
        "Hugging Face datasets", ragged, "datasets",
        partial(datasets_batches, job=peer_datasets.sequences),
        differs="reads its own Arrow copy, and NumPy code of ours mixes and buckets for it",
    ),
    "dataloader": Peer(
        "DataLoader", rows, "torch", torch_rows, differs="holds the whole table in memory"
    ),
    "datasets-rows": Peer(
        "Hugging Face datasets", rows, "datasets",
        partial(datasets_batches, job=peer_datasets.table), differs="reads its own Arrow copy",
    ),
    "datasets-chats": Peer(
        "Hugging Face datasets", chats, "datasets", partial(datasets_lines, workload=chats),
        "threads", "parses with Arrow, which may reorder keys and turn integers into floats",
    ),
    "datasets-texts": Peer(
        "Hugging Face datasets", texts, "datasets", partial(datasets_lines, workload=texts),
        "threads",
    ),
    "datasets-scores": Peer(
        "Hugging Face datasets", scores, "datasets", datasets_scores, "threads", "does not shuffle"
    ),
    "webdataset-tar": Peer(
        "WebDataset", tar, "webdataset", partial(webdataset_shards, decode=None), differs=_NEAR
    ),
    "spdl-tar": Peer("SPDL", tar, "spdl", partial(spdl_shards, decode=None), "threads", _NEAR),
    "webdataset-images": Peer(
        "WebDataset", images, "webdataset", partial(webdataset_shards, decode=with_pillow),
        differs=_NEAR,
    ),
    "spdl-pillow": Peer(
        "SPDL, Pillow", images, "spdl", partial(spdl_shards, decode=with_pillow), "threads", _NEAR
    ),
    "spdl-ffmpeg": Peer(
        "SPDL, FFmpeg", images, "spdl", partial(spdl_shards, decode=with_ffmpeg), "threads", _NEAR
    ),
}  # fmt: skip
