"""Each row of the table for users of Hugging Face `datasets` does what its counterpart does."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from support.helpers import chain, json_lines, run
from support.media import photo, saved, wav
from support.recipes import REPO

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")

SECTION = (REPO / "docs/guides/migrating.md").read_text("utf-8").partition("| `datasets` |")[2]
ROWS = re.findall(r"(?m)^\| `(\w+)", SECTION.partition("\n## ")[0])
TABLE = pa.table({"n": range(40), "text": [f"Row {n}." for n in range(40)]})


def parquet(path, table=TABLE):
    pa.parquet.write_table(table, path, row_group_size=10)
    return {"type": "parquet", "path": str(path)}


def numbers(spec, **options):
    return [each["n"] for each in run(spec, **options)]


def test_every_row_has_a_test():
    assert {f"test_{row.lower()}" for row in ROWS} <= globals().keys() and len(ROWS) == 6


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_load_dataset(tmp_path, hub, kind):
    for split, rows in ("train", TABLE[:30]), ("test", TABLE[30:]):
        parquet(tmp_path / f"{split}-0.parquet", rows)
        pa.csv.write_csv(rows, tmp_path / f"{split}-0.csv")
        (tmp_path / f"{split}-0.jsonl").write_text(json_lines(rows.to_pylist()))
    hub.publish(tmp_path)
    source = {"type": kind, "path": f"hf://datasets/acme/corpus/train-*.{kind}"}
    assert run(chain(source)) == TABLE[:30].to_pylist()


def test_streaming(tmp_path):
    spec = chain(
        {**parquet(tmp_path / "a.parquet"), "stream": True},
        *({"type": "repeat"}, {"type": "batch", "size": 5}),
        *({"type": "lanes", "count": 2}, {"type": "take", "count": 8}),
    )
    ranks = [numbers(spec, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(n for rank in ranks for batch in rank for n in batch) == list(range(40))


def test_train_test_split(tmp_path):
    source = {**parquet(tmp_path / "a.parquet"), "slice_seed": 7}
    train, test = (numbers(chain({**source, "slice": each})) for each in ([0, 0.75], [0.75, 1]))
    assert len(test) == 10 and sorted(test) != list(range(30, 40))
    assert sorted(train + test) == list(range(40))


def test_interleave_datasets(tmp_path):
    stages = {
        "a": parquet(tmp_path / "a.pq", TABLE[:20]),
        "b": parquet(tmp_path / "b.pq", TABLE[20:]),
    }
    in_turn = {"type": "round_robin", "inputs": ["a", "b"]}
    assert numbers({"stages": {**stages, "mix": in_turn}})[:4] == [0, 20, 1, 21]
    for kind in "random_mix", "blend":
        mix = {"type": kind, "weights": {"a": 3, "b": 1}, "on_exhausted": "repeat"}
        more = {"mix": mix, "some": {"type": "take", "input": "mix", "count": 2000}}
        shares = Counter(n // 20 for n in numbers({"stages": stages | more}))
        assert shares[0] == pytest.approx(1500, abs=60)


def test_image(tmp_path):
    # As `datasets` stores its Image and Audio features.
    image = {"bytes": saved(photo(6, 4)), "path": "a.png"}
    audio = {"bytes": wav(np.full((80, 1), 8192)), "path": "a.wav"}
    source = parquet(tmp_path / "a.parquet", pa.table({"image": [image], "audio": [audio]}))
    decoded = ({"type": "decode", "field": name, "as": name} for name in ("image", "audio"))
    [sample] = run(chain(source, *decoded))
    assert np.shape(sample["image"]) == (3, 4, 6)
    assert sample["audio"] == [0.25] * 80


def test_map(tmp_path):
    calls = tmp_path / "calls"
    (tmp_path / "squaring.py").write_text(
        f"def square(row):\n    with open({str(calls)!r}, 'a') as log:\n        log.write('.')\n"
        "    return {'square': row['n'] ** 2}\n"
    )
    squared = {"type": "map", "fn": "squaring:square", "writes": ["square"]}
    spec = tmp_path / "spec.yaml"
    spec.write_text(
        json_lines([chain(parquet(tmp_path / "a.parquet"), squared, {"type": "cache"})])
    )
    assert run(spec) == [{**row, "square": row["n"] ** 2} for row in TABLE.to_pylist()]
    calls.unlink()
    assert len(run(spec)) == 40 and not calls.exists()
