"""27,000 streamed files in one S3 prefix, and 64: a whole process to its first batch."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import stream
from commands import first_batch, written
from corpora import made
from serving import s3
from timing import in_turns, row, timed

FILES = 27_000


def measure(settings):
    def write(folder, rng):
        corpus = stream.files(settings.scale, "parquet")
        for name, count in ("many", max(settings.steps(FILES), len(corpus))), ("few", len(corpus)):
            (folder / name / "data").mkdir(parents=True)
            for at in range(count):
                (folder / name / f"data/{at:05}.parquet").hardlink_to(corpus[at % len(corpus)])

    with s3(made("many-files", settings.scale, write)) as env, tempfile.TemporaryDirectory() as top:
        env["FEEDLINE_CACHE"] = cache = f"{top}/cache"

        def start(name):
            spec = stream.spec("parquet", f"s3://{name}/data/*.parquet", 1, "tokenizers")
            shutil.rmtree(cache, ignore_errors=True)
            return timed(first_batch, written(spec, Path(top) / "spec.yaml"), env)

        # Kernels are compiled, and the server reads its folders, in a turn that does not count.
        start("many")
        found = in_turns(partial(start, "many"), partial(start, "few"), min(settings.pairs, 3))
    return [row("many files", "s", f"{stream.FILES} files, as whole processes", found, most=1.5)]
