"""What `record.py` records. Each case is stored with its spec, so add cases and change none."""

from support.helpers import chain


def stage(type, **options):
    return {"type": type, **options}


def batch(size, **options):
    return stage("batch", size=size, **options)


def table(name, **options):
    return stage("jsonl", path=name, **options)


def pipeline(*stages):
    return chain(*stages, seed=7)


def mixed(mixer, *later, names="abc"):
    """Return a spec in which a mixer of the small tables feeds the later stages."""
    spec = pipeline(mixer, *later)
    spec["stages"] |= {name: table(name, shuffle=True) for name in names}
    return spec


def edited(spec, name, **options):
    return {**spec, "stages": {**spec["stages"], name: {**spec["stages"][name], **options}}}


SOURCES = {
    **{name: stage(name, path=name) for name in ("arrays", "arrow", "csv", "image_folder")},
    **{name: stage(name, path=name) for name in ("mds", "megatron", "parquet", "text")},
    **{name: stage(name, path=name) for name in ("pickle_batches", "tensor_shards")},
    "jsonl": table("a"),
    "kaldi": stage("kaldi", path="kaldi", fields=["key", "text", "duration"]),
    "python": stage("python", target="released_code:dataset", args=[40]),
    "tokens": stage("tokens", path="tokens/*.bin", dtype="uint16", eos=0),
    "webdataset": stage("webdataset", path="webdataset", columns={"label": "cls"}),
}

ABC, WEIGHTS = ["a", "b", "c"], {"a": 0.5, "b": 0.3, "c": 0.2}
SCHEDULE = [
    {"at": 20, "weights": {"a": 1, "b": 1, "c": 6}},
    {"at": 55, "weights": {"a": 3, "b": 0, "c": 1}},
]
REPEAT = {"on_exhausted": "repeat", "max_passes": {"a": 1, "b": 2.5, "c": 2}}
WEIGHTED = {
    "": {"weights": WEIGHTS},
    "-continue": {"weights": WEIGHTS, "on_exhausted": "continue", "run_length": 3},
    "-repeat": {"weights": WEIGHTS, **REPEAT},
    "-temperature": {"inputs": ABC, "temperature": 2, **REPEAT},
    "-schedule": {"weights": WEIGHTS, "schedule": SCHEDULE, **REPEAT},
    "-linear": {"weights": WEIGHTS, "schedule": SCHEDULE, "linear": True, **REPEAT},
}
MIXERS = {
    "concat": stage("concat", inputs=ABC),
    "concat-repeat": stage("concat", inputs=ABC, **REPEAT),
    "round_robin": stage("round_robin", inputs=ABC),
    "round_robin-repeat": stage("round_robin", inputs=ABC, run_length=2, **REPEAT),
    **{f"random_mix{name}": stage("random_mix", **each) for name, each in WEIGHTED.items()},
    **{f"blend{name}": stage("blend", **each) for name, each in WEIGHTED.items()},
    "blend-tokens": stage("blend", unit="tokens", **WEIGHTED["-linear"]),
}

EQUAL = {"key": "label", "batch_size": 6, "mode": "equal"}
FITTED = {"length": 16, "method": "best_fit", "window": 30, "boundaries": "flat"}
BALANCE = stage("balance", run_length=2, window=6)
ON_SAMPLES = {
    "shuffle": stage("shuffle"),
    "shuffle-window": stage("shuffle", window=17),
    "stratify": stage("stratify", key="label", batch_size=6),
    "stratify-window": stage("stratify", key="label", window=17),
    "stratify-equal": stage("stratify", **EQUAL),
    "stratify-classes": stage("stratify", **EQUAL, shuffle_classes=True),
    "stratify-stop": stage("stratify", **EQUAL, on_exhausted="stop"),
    "stratify-repeat": stage("stratify", **EQUAL, on_exhausted="repeat"),
    "take": stage("take", count=33),
    "repeat": stage("repeat", times=2.5),
    "repeat-copies": stage("repeat", copies=2),
    "filter": stage("filter", field="input_ids", min=3, max=9),
    "pack": stage("pack", length=7),
    "pack-overlap": stage("pack", length=7, overlap=1, eos=0, boundaries="rows"),
    "pack-best_fit": stage("pack", length=16, method="best_fit", window=17),
    "pack-schedule": stage("pack", length=7, overlap=1, schedule=[{"at": 10, "length": 12}]),
    "pack-align": stage(
        "pack", **FITTED, align=4, carry=["id"], schedule=[{"at": 10, "length": 24}]
    ),
    "pack-split": stage("pack", length=8, method="best_fit", window="all", too_long="split"),
}
BATCHING = {
    "batch": batch(7, drop_last=True),
    "bucketize": stage("bucketize", budget=30, window=17),
    "bucketize-all": stage("bucketize", budget=40, window="all", pad_to_multiple=4, max_samples=5),
    "bucketize-clipping": stage("bucketize", budget=20, mode="clipping", shuffle_batches=False),
    "batch-schedule": batch(2, schedule=[{"at": 2, "size": 3}, {"at": 5, "size": 7}]),
    "bucketize-schedule": stage(
        "bucketize", budget=20, window=30, schedule=[{"at": 2, "budget": 40}]
    ),
    "group_batch": stage("group_batch", key="label", size=4),
    "group_batch-window": stage("group_batch", key="label", size=4, window=11, drop_last=True),
    "group_batch-runs": stage("group_batch", key="label", size=3, within_file=True, run_length=2),
}
SHUFFLES = {
    "shuffle": {"shuffle": True},
    "blocks": {"shuffle": {"blocks": 2}},
    "slice": {"slice": [0.05, 0.9], "shuffle": True},
    "slice_seed": {"slice": [0.05, 0.9], "slice_seed": 3},
    "slice_seed-shuffle": {"slice": [0.05, 0.9], "slice_seed": 3, "shuffle": True},
    "slice_seed-blocks": {"slice": [0.05, 0.9], "slice_seed": 3, "shuffle": {"blocks": 2}},
}

SMALL, LARGE = table("a", shuffle=True), table("large", shuffle=True)
IMAGES = stage("image_folder", path="image_folder", shuffle=True)
DECODE = stage("decode", field="image", **{"as": "image"})
TOKENIZE = stage("tokenize", tokenizer="tokenizer.json")
DRAW = stage("map", fn="released_code:draw")
DESCRIBE = stage("map", fn="released_code:describe", writes=["text"])
RANDOM = {
    "map-rng": pipeline(SMALL, stage("repeat", times=2), DRAW, batch(5)),
    "map-rng-packed": pipeline(SMALL, stage("pack", length=7), DRAW, batch(5)),
    "map-rng-copies": pipeline(SMALL, stage("repeat", copies=2), DRAW, batch(5)),
    "decode-flip": pipeline(IMAGES, {**DECODE, "flip": True}, batch(2)),
    "decode-crop": pipeline(IMAGES, {**DECODE, "random_resized_crop": 2}, batch(2)),
}

# Each runs on the small files, and is saved after three steps.
STREAM = {"stream": True, "block_bytes": 150, "shuffle": {"blocks": 2}}
IN_LANES = stage("repeat"), batch(2), stage("lanes", count=5), stage("take", count=40)
STREAMED = ("arrow", "csv", "jsonl", "mds", "parquet", "text", "webdataset")
RESUMED = {
    **{f"stream-{name}": pipeline(SOURCES[name] | STREAM, batch(2)) for name in STREAMED},
    **{f"lanes-{name}": pipeline(SOURCES[name] | STREAM, *IN_LANES) for name in STREAMED},
    "lanes-indexed": mixed(
        stage("blend", weights=WEIGHTS, schedule=SCHEDULE, on_exhausted="repeat"),
        stage("pack", length=7),
        stage("shuffle", window=5),
        *IN_LANES[1:],
    ),
    **{
        f"source-{name}": pipeline({**each, "shuffle": {"blocks": 2}}, batch(2))
        for name, each in SOURCES.items()
    },
    **{name: mixed(each, batch(9)) for name, each in MIXERS.items()},
    **{name: pipeline(SMALL, each, batch(3)) for name, each in ON_SAMPLES.items()},
    **{name: pipeline(SMALL, each) for name, each in BATCHING.items()},
    **RANDOM,
    "megatron-gpt": pipeline(
        SOURCES["megatron"] | {"gpt": {"length": 5, "rows": 30, "seed": 7}},
        stage("repeat", times=2),
        batch(3),
    ),
    "plain": pipeline(table("a")),
    "iterable": pipeline(
        stage("python", target="released_code:iterable"), stage("shuffle", window=7), batch(3)
    ),
    "shuffled-rows": mixed(
        MIXERS["blend-tokens"], stage("pack", length=7), stage("shuffle", window=11), batch(2)
    ),
    "balance": pipeline(SMALL, batch(2), BALANCE),
    "balance-lanes": pipeline(
        SMALL,
        stage("repeat"),
        stage("pack", **FITTED, schedule=[{"at": 20, "length": 24}]),
        batch(1),
        BALANCE,
        *IN_LANES[2:],
    ),
    "shuffled-batches": pipeline(SMALL, batch(3), stage("shuffle", window=5)),
    "cache": pipeline(
        table("a", shuffle=True, fields=["id", "label"]),
        DESCRIBE,
        TOKENIZE,
        stage("cache"),
        stage("bucketize", budget=12, window=17),
    ),
    "measure": pipeline(
        IMAGES,
        stage("measure", field="image", shapes=[[2, 2], [2, 4]]),
        stage("group_batch", key="shape", size=2),
        {**DECODE, "fit": "shape"},
    ),
    "join": {
        "seed": 7,
        "stages": {
            "rows": table("a", shuffle=True, fields=["id", "label"]),
            "tokens": table("a", slice=[0.2, 1], fields=["id", "input_ids"]),
            "both": stage("join", input="rows", other="tokens", key="id", missing="drop"),
            "batches": stage("bucketize", input="both", budget=30, window=17),
        },
    },
    "filter-where": pipeline(
        table("a", shuffle=True),
        stage("derive", fields={"draw": "hash(id, salt='split')"}),
        stage("filter", where="draw < 0.6 or (label in [0] and len(input_ids) > 2)"),
        batch(3),
    ),
    "filter-exclude": pipeline(
        table("a", shuffle=True),
        stage("filter", exclude="excluded.txt"),
        stage("shuffle", window=16),
        batch(3),
    ),
    "blend_by": pipeline(
        SMALL,
        stage("blend_by", key="label", temperature=2, on_exhausted="repeat", max_passes=2.5),
        batch(9),
    ),
    "blend_by-lanes": pipeline(
        table("a", shuffle={"blocks": 2}),
        stage("blend_by", key="label", unit="tokens", on_exhausted="repeat"),
        *IN_LANES[1:],
    ),
    "partitions": pipeline(
        table("partitioned", shuffle=True, partitions=True),
        stage("blend_by", key="lang", on_exhausted="continue"),
        batch(3),
    ),
    "map-seed_globals": pipeline(
        SMALL,
        stage("map", fn="released_globals:draw", reads=["id"], seed_globals=True, processes=1),
        batch(5),
    ),
    "cache-python": pipeline(SOURCES["python"], stage("cache"), batch(3)),
    "cache-decode": pipeline(IMAGES, DECODE, stage("cache"), batch(2)),
    "delivery": pipeline(
        SMALL,
        stage("rename", fields={"label": "class"}),
        batch(4),
        stage("collate", labels="shift", source_ids=True),
        stage("to_device", device="cpu"),
    ),
}

# Above 4,096 rows, shuffles work in another way.
ORDERS = {
    **RESUMED,
    **{f"small-{name}": pipeline(table("a", **o), batch(9)) for name, o in SHUFFLES.items()},
    **{f"large-{name}": pipeline(table("large", **o), batch(999)) for name, o in SHUFFLES.items()},
    **{f"large-then-{n}": pipeline(LARGE, each, batch(999)) for n, each in ON_SAMPLES.items()},
    "large-then-bucketize": pipeline(LARGE, stage("bucketize", budget=300)),
    "large-then-group_batch": pipeline(LARGE, stage("group_batch", key="label", size=64)),
    **{
        f"large-python-{rows}": pipeline(
            {**SOURCES["python"], "args": [rows], "shuffle": shuffle}, batch(999)
        )
        for rows, shuffle in [(4096, True), (4097, True), (5000, {"blocks": 2})]
    },
    **{
        f"large-{name}": mixed(
            stage(name, weights={"large": 0.9, "a": 0.1}, on_exhausted="repeat"),
            stage("take", count=6000),
            batch(999),
            names=["large", "a"],
        )
        for name in ("blend", "random_mix")
    },
}

WINDOWS = stage("pack", length=7), stage("shuffle", window=30), batch(2)
BEFORE = mixed(stage("blend", weights=WEIGHTS, on_exhausted="continue"), *WINDOWS)
WITHOUT_C = mixed(
    stage("blend", weights={"a": 1, "b": 2}, on_exhausted="continue"), *WINDOWS, names="ab"
)

# A state is made by following its specs in turn, each for some steps and perhaps a set_weights.
STATES = {
    **{name: [(spec, 3)] for name, spec in RESUMED.items()},
    "start": [(BEFORE, 0)],
    "last-batch": [(RESUMED["batch"], 5)],
    "next-epoch": [(BEFORE, None)],
    "edit-weights": [(BEFORE, 3), (edited(BEFORE, "s0", weights={"a": 1, "b": 0, "c": 5}), 2)],
    "set-weights": [(BEFORE, 3, "s0", {"a": 1, "b": 0, "c": 5})],
    "edit-sizes": [(BEFORE, 3), (edited(edited(BEFORE, "s2", window=8), "s3", size=3), 2)],
    "edit-length": [(BEFORE, 3), (edited(BEFORE, "s1", length=12), 2)],
    "edit-added-source": [(WITHOUT_C, 3), (BEFORE, 2)],
    "edit-removed-source": [(BEFORE, 3), (WITHOUT_C, 2)],
}

# The spec, the flags, and the source that reads the export.
EXPORTS = {
    "megatron": (pipeline(SMALL), ["--format=megatron", "--rows-per-file=25"], "megatron"),
    "parquet": (pipeline(SMALL), ["--format=parquet", "--rows-per-file=25"], "parquet"),
    "webdataset": (
        pipeline(SOURCES["csv"], stage("take", count=4)),
        ["--format=webdataset", "--rows-per-file=2"],
        "webdataset",
    ),
    "tensor_shards": (
        pipeline(SOURCES["tensor_shards"]),
        ["--format=tensor_shards", "--rows-per-file=6"],
        "tensor_shards",
    ),
    "paddle": (
        pipeline(IMAGES),
        ["--format=paddle", "--rows-per-file=5", "--image-size=4"],
        "pickle_batches",
    ),
    "streamed": (pipeline(table("a", stream=True)), ["--format=parquet"], "parquet"),
    "stopped": (
        pipeline(table("a"), stage("map", fn="released_code:stop_midway")),
        ["--format=megatron", "--rows-per-file=15"],
        "megatron",
    ),
}
