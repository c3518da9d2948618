"""The data of the recorded cases, made with no random generator."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from support.exporting import write_tokenizer
from support.helpers import json_lines, write_megatron
from support.shards import members_of, tar_bytes
from support.tables import write, write_mds

GLOBAL_DRAW = """\
import random


def draw(sample):
    return {**sample, "draw": random.random()}
"""


def rows(ids):
    return [
        {
            "id": id,
            "label": (0, 1, 2, 1, 2, 2, 2)[id % 7],
            "input_ids": [id * 20 + at + 1 for at in range(1 + id * 5 % 13)],
        }
        for id in ids
    ]


def write_table(folder, first, sizes):
    for at, size in enumerate(sizes):
        write(folder / f"{at}.jsonl", json_lines(rows(range(first, first + size))))
        first += size


def write_large(folder):
    """Write the one table that is too large to keep in the repository."""
    write_table(folder / "large", 10_000, [2500, 300, 2200, 700])


def write_small(folder):
    write_table(folder / "a", 1000, [17, 9, 14])
    write_table(folder / "b", 2000, [23])
    write_table(folder / "c", 3000, [11])
    write(folder / "excluded.txt", "".join(f"a/{n % 3}.jsonl:{n}\n" for n in range(9)))
    write_table(folder / "partitioned/lang=en", 4000, [9, 4])
    write_table(folder / "partitioned/lang=pt%2FBR", 5000, [6])
    write(folder / "released_globals.py", GLOBAL_DRAW)
    write_tokenizer(folder / "tokenizer.json", 3)
    parts = [rows(range(first, last)) for first, last in [(0, 5), (5, 8), (8, 12)]]
    for at, part in enumerate(parts):
        write_part(folder, at, part)
    shards = [[{"text": b"row %d" % row["id"]} for row in part] for part in parts]
    write_mds(folder / "mds", {"text": ("str", None)}, shards)
    for name, value in {"wav.scp": "{}.wav", "text": "word {}", "utt2dur": "{}.5"}.items():
        write(folder / "kaldi" / name, "".join(f"u{n} {value.format(n)}\n" for n in range(9)))


def write_part(folder, at, part):
    def path(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    ids, labels = [row["id"] for row in part], [row["label"] for row in part]
    documents, table = [row["input_ids"] for row in part], pa.Table.from_pylist(part)
    write_megatron(path(f"megatron/{at}"), documents)
    np.concatenate([[*each, 0] for each in documents]).astype("<u2").tofile(
        path(f"tokens/{at}.bin")
    )
    np.save(path(f"arrays/id-{at}.npy"), np.array(ids))
    matrix = np.array([ids, ids, labels], np.float32).T.copy()
    np.save(path(f"tensor_shards/{'xxy'[at]}_{ids[0]}-{ids[-1]}.npy"), matrix)
    pq.write_table(table, path(f"parquet/{at}.parquet"), row_group_size=3)
    with pa.ipc.new_file(path(f"arrow/{at}.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    write(path(f"csv/{at}.csv"), "id,text\n" + "".join(f"{id},row {id}\n" for id in ids))
    write(path(f"text/{at}.txt"), "".join(f"row {id}\n" for id in ids))
    write(path(f"pickle_batches/data_batch_{at}"), pickle.dumps({"id": ids, "labels": labels}, 2))
    samples = [{"__key__": str(id), "cls": b"%d" % id} for id in ids]
    write(path(f"webdataset/{at}.tar"), tar_bytes(members_of(samples)))
    for id in ids[:3]:
        pixels = (np.arange(8 * 8).reshape(8, 8) * 3 + id).astype(np.uint8)
        Image.fromarray(pixels).save(path(f"image_folder/class{at}/{id}.png"))
