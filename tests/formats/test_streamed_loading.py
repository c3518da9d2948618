"""Every format gives the same batches streamed as indexed, also after a resume and under lanes."""

import itertools
import struct

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support.helpers import chain, json_lines, plain, run, through_json
from support.shards import tar_bytes
from support.tables import PACKERS, mds_shard, stage, write

import feedline


def _table(save):
    def made(rows):
        save(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
        return sink.getvalue().to_pybytes()

    return made


FORMATS = {
    "parquet": _table(lambda table, sink: pq.write_table(table, sink, row_group_size=7)),
    "arrow": _table(lambda table, sink: pyarrow.feather.write_feather(table, sink, chunksize=7)),
    "csv": _table(pyarrow.csv.write_csv),
    "jsonl": lambda rows: json_lines(rows).encode(),
    "text": lambda rows: "\n".join(row["text"] for row in rows).encode(),
    "mds": lambda rows: mds_shard(
        {"id": ("int", 8), "text": ("str", None)},
        [{"id": struct.pack("<q", row["id"]), "text": row["text"].encode()} for row in rows],
    ),
    "webdataset": lambda rows: tar_bytes([(f"{r['id']}.text", r["text"].encode()) for r in rows]),
}


@pytest.mark.filterwarnings("ignore:.*few-files")
@pytest.mark.parametrize("kind", FORMATS)
def test_remote_files_plain_and_packed(web, cache, kind):
    for at, pack in enumerate([bytes, PACKERS["zst"]]):
        rows = [{"id": n, "text": f"row {'é' * (n % 4)}{n}"} for n in range(20 * at, 20 * at + 20)]
        write(web.folder / f"{at}.mds", pack(FORMATS[kind](rows)))
    indexed = stage(kind, [f"{web.url}/{at}.mds" for at in range(2)])
    streamed = {**indexed, "stream": True, "block_bytes": 3000 if kind == "webdataset" else 60}
    batch = {"type": "batch", "size": 4}

    whole = run(chain(streamed, batch))
    with feedline.load(chain(streamed, batch)) as loader:
        states = [through_json(loader.state_dict()) for _ in itertools.islice(loader, 7)]
        for done in (3, 7):
            loader.load_state_dict(states[done - 1])
            assert list(map(plain, loader)) == whole[done:]
    lanes = chain(streamed, {"type": "repeat"}, batch, {"type": "lanes", "count": 3})
    with feedline.load(lanes) as loader:
        shared = {text for each in itertools.islice(loader, 30) for text in each["text"]}
    assert shared == {text for each in whole for text in each["text"]}
    assert not [each for each in cache.rglob("*") if each.is_file()]
    assert whole == run(chain(indexed, batch))
    assert len(shared) == 40
