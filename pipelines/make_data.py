"""Make up small data for every recipe, in `data` beside this file. It needs no network."""

import gzip
import io
import json
import random
import struct
import tarfile
import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

DATA = Path(__file__).parent / "data"
NOUNS = ["river", "garden", "engine", "letter", "window", "market", "bridge", "teacher"]
VERBS = ["follows", "hides", "finds", "carries", "crosses", "watches"]
COLOURS = ["red", "green", "blue", "yellow"]
SHAPES = ["circle", "square", "triangle"]
SPECIAL = [
    "<|end|>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|tool|>",
    "<|call|>",
    "<|image|>",
]
TEMPLATE = (
    "{% if tools %}<|system|>Tools: {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls %}<|call|>{{ call.function | tojson }}{% endfor %}"
    "<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
rng = random.Random(0)


def write(name, content):
    path = DATA / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_jsonl(name, rows):
    write(name, "".join(json.dumps(row) + "\n" for row in rows))


def sentence():
    return f"The {rng.choice(NOUNS)} {rng.choice(VERBS)} the {rng.choice(NOUNS)}."


def function():
    name, value = rng.choice(VERBS), rng.choice(NOUNS)
    return f"def {name}({value}):\n    return {value} * {rng.randrange(100)}\n"


def addition():
    a, b = rng.randrange(100), rng.randrange(100)
    return f"{a} + {b} = {a + b}"


def picture(shape, colour):
    """Return a JPEG, of no fixed size."""
    size = rng.randint(40, 64), rng.randint(40, 64)
    image = Image.new("RGB", size, "grey")
    circle = size[0] // 2, size[1] // 2, rng.randint(12, 18)
    sides = {"circle": 32, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(image).regular_polygon(circle, sides, rng.randrange(360), fill=colour)
    image.save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


def tone(frames):
    """Return a WAV file, at 8 kHz."""
    values = 8000 * np.sin(np.arange(frames) * rng.uniform(0.1, 0.5))
    with wave.open(stream := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, frames, "NONE", ""))
        sound.writeframes(values.astype("<i2").tobytes())
    return stream.getvalue()


def tokenizer():
    """A Hugging Face tokenizer in which each byte is a token, with seven special ones after."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": n, "content": s, "special": True, **flags} for n, s in enumerate(SPECIAL, 256)]
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    content = {"added_tokens": added, "model": model, "decoder": {"type": "ByteFallback"}}
    write("tokenizer/tokenizer.json", json.dumps(content))
    write("tokenizer/chat_template.jinja", TEMPLATE)
    write("tokenizer/tokenizer_config.json", json.dumps({"eos_token": SPECIAL[0]}))


def corpora():
    """Megatron .bin/.idx pairs, in that tokenizer's ids."""
    for name, line in {"web": sentence, "code": function, "math": addition}.items():
        texts = ["\n".join(line() for _ in range(rng.randint(1, 30))) for _ in range(1000)]
        lengths = np.array([len(text) for text in texts], "<i4")
        starts = (np.cumsum(lengths, dtype="<i8") - lengths) * 2
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(texts), len(texts) + 1)
        bounds = np.arange(len(texts) + 1, dtype="<i8")
        write(f"{name}.idx", header + lengths.tobytes() + starts.tobytes() + bounds.tobytes())
        write(f"{name}.bin", "".join(texts).encode("utf-16-le"))


def exchange():
    terms = [rng.randrange(100) for _ in range(rng.randint(2, 8))]
    question = " + ".join(map(str, terms))
    return [
        {"role": "user", "content": f"What is {question}?"},
        {"role": "assistant", "content": f"{question} is {sum(terms)}."},
    ]


def conversations():
    chats = [[turn for _ in range(rng.randint(1, 4)) for turn in exchange()] for _ in range(400)]
    write_jsonl("chats.jsonl", ({"messages": chat} for chat in chats))
    shrug = {"role": "assistant", "content": "It is a number."}
    good = [exchange() for _ in range(400)]
    write_jsonl("pairs.jsonl", ({"chosen": each, "rejected": [each[0], shrug]} for each in good))


def speech():
    """A NeMo manifest, and a tone in place of each recording."""
    rows = []
    for number in range(100):
        frames, name = rng.randint(2_000, 32_000), f"clips/{number}.wav"
        write(f"speech/{name}", tone(frames))
        rows.append({"audio_filepath": name, "duration": frames / 8000, "text": sentence()})
    write_jsonl("speech/manifest.jsonl", rows)


def images():
    """A folder for each class. The training classes are far from equal in size."""
    for split, counts in {"train": [160, 64, 16], "valid": [15, 15, 15]}.items():
        for shape, count in zip(SHAPES, counts, strict=True):
            for n in range(count):
                write(f"shapes/{split}/{shape}/{n}.jpg", picture(shape, rng.choice(COLOURS)))


def tasks():
    """GROUP_FIRST-LAST.npy matrices: 16 features, then a label that depends on four of them."""
    values = np.random.default_rng(0)
    for at, (task, files) in enumerate({"tagger": 4, "parser": 2, "lemmatizer": 1}.items()):
        for first in range(0, 512 * files, 512):
            features = values.normal(size=(512, 16))
            matrix = np.column_stack([features, features[:, 4 * at : 4 * at + 4].argmax(1)])
            np.save(stream := io.BytesIO(), matrix.astype("float32"))
            write(f"tasks/{task}_{first}-{first + 511}.npy", stream.getvalue())


def tars():
    """Two sets of WebDataset shards, of images with captions."""
    for name, shards in {"crawled": 6, "curated": 2}.items():
        for shard in range(shards):
            with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as tar:
                for number in range(40):
                    shape, colour = rng.choice(SHAPES), rng.choice(COLOURS)
                    members = {"jpg": picture(shape, colour), "txt": f"a {colour} {shape}".encode()}
                    for ending, content in members.items():
                        member = tarfile.TarInfo(f"{name}/{shard}-{number}.{ending}")
                        member.size = len(content)
                        tar.addfile(member, io.BytesIO(content))
            write(f"tars/{name}-{shard:03}.tar", stream.getvalue())


def tool_calls():
    """Conversations as OpenAI's API spells them, with each call's arguments as JSON text."""
    numbers = {"type": "object", "properties": {"terms": {"type": "array"}}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": numbers}}]
    rows = []
    for _ in range(200):
        terms = [rng.randrange(1000) for _ in range(rng.randint(2, 8))]
        call = {"name": "add", "arguments": json.dumps({"terms": terms})}
        messages = [
            {"role": "user", "content": f"What is {' + '.join(map(str, terms))}?"},
            {"role": "assistant", "content": None, "tool_calls": [{"function": call}]},
            {"role": "tool", "content": str(sum(terms))},
            {"role": "assistant", "content": f"It is {sum(terms)}."},
        ]
        rows.append({"system": "Use a tool for sums.", "tools": tools, "messages": messages})
    write_jsonl("calls.jsonl", rows)


def scenes():
    """Images with palette masks: 0 is the background, 1 to 3 are shapes, and 255 their outlines."""
    rows = []
    for number in range(48):
        size, label = (rng.randint(48, 64), rng.randint(48, 64)), rng.randint(1, 3)
        image, mask = Image.new("RGB", size, "black"), Image.new("P", size, 0)
        mask.putpalette([shade for level in range(256) for shade in (level * 80 % 256, 0, level)])
        shape = (rng.randint(16, 32), rng.randint(16, 32), 14), label + 2, rng.randrange(360)
        ImageDraw.Draw(image).regular_polygon(*shape, fill=COLOURS[label - 1])
        ImageDraw.Draw(mask).regular_polygon(*shape, fill=label, outline=255)
        rows.append({"image": f"images/{number}.jpg", "mask": f"masks/{number}.png"})
        for name, content, kind in (("image", image, "JPEG"), ("mask", mask, "PNG")):
            content.save(stream := io.BytesIO(), kind)
            write(f"scenes/{rows[-1][name]}", stream.getvalue())
    write_jsonl("scenes/train.jsonl", rows)


def crawl():
    """Scored pages, in languages of very different sizes."""
    languages = rng.choices(["en", "de", "fi", "sw"], [64, 16, 4, 2], k=2000)
    pages = ({"text": f"{name}: {sentence()}", "language": name} for name in languages)
    write_jsonl("crawl.jsonl", ({**page, "score": round(rng.uniform(0, 5), 2)} for page in pages))


def languages():
    """A NeMo manifest of ten languages, whose recordings lie in tars."""
    rows, names = [], ["en", "de", "es", "fr", "it", "nl", "pl", "pt", "fi", "sw"]
    for shard in range(4):
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as tar:
            for number, name in enumerate(names + rng.choices(names, range(10, 0, -1), k=30)):
                frames, member = (
                    rng.randint(2_000, 16_000),
                    tarfile.TarInfo(f"{shard}_{number}.wav"),
                )
                member.size = len(content := tone(frames))
                tar.addfile(member, io.BytesIO(content))
                facts = {"duration": frames / 8000, "text": sentence(), "lang": name}
                rows.append({"audio_filepath": member.name, **facts})
        write(f"languages/audio_{shard}.tar", stream.getvalue())
    write_jsonl("languages/manifest.jsonl", rows)


def raw_text():
    """Compressed JSON lines, as a crawl is published."""
    for name in [*(f"train-{number:02}" for number in range(24)), "valid"]:
        texts = [" ".join(sentence() for _ in range(rng.randint(1, 20))) for _ in range(40)]
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        write(f"crawl/{name}.jsonl.gz", gzip.compress(lines.encode(), mtime=0))


def pictured_chats():
    """Conversations as LLaVA lists them: most have an image, whose place <image> marks."""
    rows = []
    for number in range(120):
        shape, colour, name = rng.choice(SHAPES), rng.choice(COLOURS), f"images/{number}.jpg"
        messages = [
            {"role": "user", "content": "<image>What is this?"},
            {"role": "assistant", "content": f"A {colour} {shape}."},
        ]
        if number % 5:
            write(f"vision/{name}", picture(shape, colour))
        rows.append(
            {"image": name, "messages": messages}
            if number % 5
            else {"image": None, "messages": exchange()}
        )
    write_jsonl("vision/train.jsonl", rows)


if __name__ == "__main__":
    for make in (
        tokenizer,
        corpora,
        conversations,
        speech,
        images,
        tasks,
        tars,
        tool_calls,
        scenes,
        crawl,
        languages,
        raw_text,
        pictured_chats,
    ):
        make()
    print(f"Wrote {DATA}")
