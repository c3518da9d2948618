"""Text on a server with 20 ms of delay, tokenized and packed by one rank of 32."""

import itertools
import re
import statistics
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import tokens
from corpora import made
from serving import served
from timing import rate, row

import feedline

FILES, WORDS_IN_FILE, ROWS_IN_GROUP = 64, 1_040_000, 1000
DELAY, RANK, RANKS, SECONDS = 0.02, 5, 32, 1.2
SUFFIXES = {"parquet": "parquet", "jsonl": "jsonl.zst"}


def tokenizer():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("openai-community/gpt2", "tokenizer.json")


def files(scale, kind):
    """The tokenizer's own words by Zipf's law, a tenth of them joined to the word before."""

    def write(folder, rng):
        import pyarrow as pa
        import pyarrow.parquet as pq
        from tokenizers import Tokenizer

        known = Tokenizer.from_file(tokenizer()).get_vocab()
        words = [w[1:] for w in sorted(known, key=known.get) if re.fullmatch("Ġ[A-Za-z]+", w)]
        weights = 1 / (np.arange(len(words)) + 3)
        urn = rng.choice(len(words), 1 << 21, p=weights / weights.sum())
        urn += len(words) * rng.choice(3, len(urn), p=[0.85, 0.1, 0.05])
        forms = pa.array([form.format(word) for form in (" {}", "{}", " {}.") for word in words])
        count = max(int(WORDS_IN_FILE * scale), 2000)
        for name in SUFFIXES:
            (folder / name).mkdir()
        for at in range(FILES):
            _, bounds, data = forms.take(urn[rng.integers(len(urn), size=count)]).buffers()
            cuts = np.append(0, tokens.document_lengths(rng, count).cumsum())
            bounds = pa.py_buffer(np.frombuffer(bounds, np.int32)[cuts])
            texts = pa.StringArray.from_buffers(len(cuts) - 1, bounds, data)
            path = folder / f"parquet/{at:02}.parquet"
            pq.write_table(pa.table({"text": texts}), path, ROWS_IN_GROUP, use_dictionary=False)
            with pa.output_stream(folder / f"jsonl/{at:02}.jsonl.zst") as out:
                out.write("".join(f'{{"text": "{text}"}}\n' for text in texts.to_pylist()).encode())

    folder = made("stream", scale, write) / kind
    return [folder / f"{at:02}.{SUFFIXES[kind]}" for at in range(FILES)]


def spec(kind, path, lanes=RANKS, engine=None, **source):
    """With no engine, the batches hold text."""
    stages = {
        "text": {"type": kind, "path": path, "fields": ["text"], "stream": True, **source},
        "rows": {"type": "repeat", "input": "text"},
        "batches": {"type": "batch", "input": "rows", "size": 8},
        "train": {"type": "lanes", "input": "batches", "count": lanes},
    }
    if engine:
        stages |= {
            "again": stages["rows"],
            "ids": {"type": "tokenize", "input": "again", "tokenizer": tokenizer()},
            "rows": {"type": "pack", "input": "ids", "length": 2048, "eos": 50256},
        }
        stages["ids"]["engine"] = engine
    return {"stages": stages}


def load(kind, urls, engine="tokenizers", **runner):
    found = {**spec(kind, urls, engine=engine), "runner": runner}
    return feedline.load(found, rank=RANK, world_size=RANKS)


@contextmanager
def hosted(scale, kind):
    """Give the files' addresses, and a count of the bytes sent."""
    paths = files(scale, kind)
    with served(paths[0].parent, DELAY) as (url, sent):
        yield [f"{url}/{path.name}" for path in paths], sent


@contextmanager
def hugging_face(kind, urls, seconds):
    """Give the peer's version once it has its first batch, and what asks for its next answer."""
    from peers import PYTHON, peer_process

    assert PYTHON.exists(), "the peers are not installed: run make .venv-peers/installed"
    job = "stream_turns", kind, urls, tokenizer(), RANK, RANKS, seconds
    # Not the root of the server, or it would take the files for repositories on the Hub.
    offline = {"HF_ENDPOINT": urls[0].rpartition("/")[0] + "/hub"}
    with tempfile.TemporaryDirectory() as home, peer_process(*job, HF_HOME=home, **offline) as ask:
        yield f"datasets {ask()}", partial(ask, turn=True)


def tokenizer_alone(scale):
    """Texts from memory, a thousand at a time. Yield only how many tokens they have."""
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    encode = Tokenizer.from_file(tokenizer()).encode_batch_fast
    texts = pq.read_table(files(scale, "parquet")[:4])["text"].to_pylist()
    for at in itertools.cycle(range(0, len(texts), 1000)):
        yield sum(map(len, encode(texts[at : at + 1000])))


def measure(settings):
    seconds = settings.seconds(SECONDS)
    for kind in SUFFIXES:
        with ExitStack() as stack:
            urls, _ = stack.enter_context(hosted(settings.scale, kind))
            peer, ask = stack.enter_context(hugging_face(kind, urls, seconds))
            peer += f", {ask()} documents at once"
            turns = {"alone": partial(rate, tokenizer_alone(settings.scale), int, seconds)}
            for engine in "tokenizers", "gigatoken":
                batches = iter(stack.enter_context(load(kind, urls, engine)))
                assert next(batches)["input_ids"].shape == (8, 2048)
                turns[engine] = partial(rate, batches, tokens.count, seconds)
            turns["peer"] = ask
            # The first round does not count.
            rounds = [{n: turn() for n, turn in turns.items()} for _ in range(settings.pairs + 1)]
        for name, ours, theirs, against, least in (
            ("", "tokenizers", "peer", peer, 1),
            (", bare", "tokenizers", "alone", "the tokenizer alone", 0.85),
            (", giga", "gigatoken", "peer", peer, 4),
        ):
            ratios = [each[ours] / each[theirs] for each in rounds[1:]]
            found = {"ratios": ratios, "ratio": statistics.median(ratios)}
            for key, side in ("feedline", ours), ("baseline", theirs):
                found[key] = statistics.median(each[side] for each in rounds[1:])
            yield row(f"stream {kind}{name}", tokens.UNIT, against, found, least=least)
