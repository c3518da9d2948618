"""`partitions: true`, on folders that PyArrow and people write."""

import shutil
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from support.commands import invoke, saved
from support.helpers import chain, json_lines, run, write_megatron
from support.shards import members_of, tar_bytes
from support.tables import write

import feedline

LANGS = ["en", "a/b=c: 100%+é", None, "007", "en", "en"]
ROWS = [{"id": at, "lang": lang, "year": str(2020 + at % 2)} for at, lang in enumerate(LANGS)]
STREAMED = pytest.mark.parametrize("stream", [False, True])


def by_id(spec):
    return sorted(run(spec), key=lambda row: row["id"])


def jsonl(folder, files, **options):
    for name, rows in files.items():
        write(folder / "data" / name / "0.jsonl", json_lines(rows))
    return {"type": "jsonl", "path": str(folder / "data"), "partitions": True, **options}


@STREAMED
@pytest.mark.parametrize("kind", ["parquet", "arrow", "csv"])
def test_rows_come_back_as_pyarrow_was_given_them(tmp_path, kind, stream):
    options = {"partitioning": ["lang", "year"], "partitioning_flavor": "hive"}
    ds.write_dataset(pa.Table.from_pylist(ROWS), tmp_path / "data", format=kind, **options)
    source = {"type": kind, "path": str(tmp_path / "data"), "partitions": True, "stream": stream}
    assert by_id(chain(source)) == ROWS
    assert by_id(chain(source | {"fields": ["lang", "id"]})) == [
        {"lang": row["lang"], "id": row["id"]} for row in ROWS
    ]
    assert Counter(row["lang"] for row in run(chain(source | {"fields": ["lang"]}))) == Counter(
        LANGS
    )
    kept = by_id(chain(source, {"type": "filter", "field": "lang", "values": ["007", None]}))
    assert kept == ROWS[2:4]


@STREAMED
def test_json_lines_and_tars_get_them_too(tmp_path, stream):
    source = jsonl(tmp_path, {"lang=en": [{"id": 0}], "lang=": [{"id": 1}]}, stream=stream)
    expected = [{"id": 0, "lang": "en"}, {"id": 1, "lang": ""}]
    assert by_id(chain(source)) == by_id(chain(source | {"fields": ["id", "lang"]})) == expected
    write(tmp_path / "data/lang=fr/0.tar", tar_bytes(members_of([{"__key__": "a", "txt": b"b"}])))
    assert run(chain(source | {"type": "webdataset"})) == [
        {"__key__": "a", "txt": b"b", "lang": "fr"}
    ]


def test_token_files_are_blended_by_their_folders(tmp_path):
    for lang, token, count in ("en", 1, 9), ("fr", 2, 2):
        (folder := tmp_path / f"lang={lang}").mkdir()
        write_megatron(folder / "web", [[token] * 4] * count)
    source = {"type": "megatron", "path": "lang=*", "partitions": True, "shuffle": True}
    mix = {"type": "blend_by", "key": "lang", "weights": {"en": 1, "fr": 3}}
    path = saved(
        tmp_path, chain(source, mix | {"on_exhausted": "repeat"}, {"type": "pack", "length": 4})
    )
    assert invoke("validate", path).returncode == 0
    with feedline.load(path) as loader:
        assert Counter(int(row["input_ids"][0]) for row in islice(loader, 40)) == {1: 10, 2: 30}


def test_folders_above_the_spec_are_not_fields_but_those_in_path_are(tmp_path):
    jsonl(project := tmp_path / "lr=0.1", {"lang=en": [{"id": 0}]})
    spec = chain({"type": "jsonl", "path": "data/lang=en/0.jsonl", "partitions": True})
    assert run(saved(project, spec)) == [{"id": 0, "lang": "en"}]


@STREAMED
@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"id=1": [{"id": 0}]}, {}, 'field "id" both from its files and from their folders'),
        ({"id=1": [{"id": 0}]}, {"fields": ["id"]}, "both from its files"),
        ({"a=1/b=1": [{"id": 0}], "a=2": [{"id": 1}]}, {}, 'b=1 has "a", "b" and .*a=2 has "a"'),
        ({"a=1/a=2": [{"id": 0}]}, {}, 'partition "a" twice'),
        ({"en": [{"id": 0}]}, {}, "is in no folder with a name such as"),
        ({"lang=en": [{"id": 0}]}, {"fields": ["lagn"]}, 'did you mean "lang"'),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, files, options, message, stream):
    with pytest.raises(feedline.FeedlineError, match=message):
        run(chain(jsonl(tmp_path, files, stream=stream, **options)))


@STREAMED
def test_a_state_moves_with_its_data_but_refuses_other_values(tmp_path, stream):
    source = jsonl(tmp_path, {"lang=en": [{"id": 0}], "lang=fr": [{"id": 1}]}, stream=stream)
    with feedline.load(chain(source)) as loader:
        loader.seek(1)
        state = loader.state_dict()
    moved = chain(source | {"path": str(shutil.move(tmp_path / "data", tmp_path / "moved"))})
    with feedline.load(moved) as loader:
        loader.load_state_dict(state)
        assert [row["lang"] for row in loader] == ["fr"]
    (tmp_path / "moved/lang=fr").rename(tmp_path / "moved/lang=it")
    with feedline.load(moved) as loader, pytest.raises(feedline.StateError, match="other data"):
        loader.load_state_dict(state, allow_changes=True)


def test_a_cache_tells_equal_files_in_two_folders_apart(tmp_path):
    (tmp_path / "shouted.py").write_text("def shout(row):\n    return {'big': row['lang'].upper()}")
    source = jsonl(tmp_path, {"lang=en": [{"id": 0}], "lang=fr": [{"id": 0}]})
    shout = {"type": "map", "fn": "shouted:shout", "writes": ["big"]}
    path = saved(tmp_path, chain(source, shout, {"type": "cache"}))
    assert [row["big"] for row in run(path)] == ["EN", "FR"]
    (tmp_path / "data/lang=fr").rename(tmp_path / "data/lang=it")
    assert [row["big"] for row in run(path)] == ["EN", "IT"]


def test_a_plugins_own_option_of_that_name_is_left_to_it(tmp_path):
    @feedline.register("own_partitions")
    class Parts(feedline.FileSource):
        class Config(feedline.FileSource.Config):
            partitions: int = 1

        def samples(self, stream):
            return ({"id": at} for at in range(self.config.partitions))

    write(path := tmp_path / "data.txt", "a")
    for count in 2, 3:
        spec = chain({"type": "own_partitions", "path": str(path), "partitions": count})
        assert run(spec) == [{"id": at} for at in range(count)]


def test_a_web_address_escapes_a_folders_name_once_more(web):
    source = jsonl(web.folder, {"lang=pt%2FBR": [{"id": 0}]})
    path = f"{web.url}/data/lang%3Dpt%252FBR/0.jsonl"
    assert run(chain(source | {"path": path})) == [{"id": 0, "lang": "pt/BR"}]
