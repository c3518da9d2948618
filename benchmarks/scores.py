"""Rows of three numbers, streamed from Parquet files and shuffled. A filter keeps a tenth."""

from corpora import made
from timing import Settings

FILES, ROWS, BATCH, OPEN, LEAST = 32, 200_000, 256, 8, 0.9
UNIT = "samples/s"


def count(batch):
    return len(batch["score"])


def folder(scale):
    def write(folder, rng):
        import pyarrow as pa
        import pyarrow.parquet as pq

        rows = Settings(scale).steps(ROWS)
        for file in range(FILES):
            columns = {name: rng.integers(0, 1000, rows) for name in ("user", "item")}
            table = pa.table({**columns, "score": rng.random(rows)})
            pq.write_table(table, folder / f"{file:02}.parquet", row_group_size=50_000)

    return made("streamed-scores", scale, write)


def spec(scale):
    source = {"type": "parquet", "path": str(folder(scale)), "stream": True}
    stages = {
        "rows": {**source, "shuffle": {"blocks": OPEN}},
        "kept": {"type": "filter", "input": "rows", "where": f"score >= {LEAST}"},
        "all": {"type": "batch", "input": "kept", "size": BATCH},
    }
    return {"stages": stages}
