"""Expressions in `derive` and `filter`, against Python computing them a row at a time."""

import json
import math
import operator
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.helpers import chain, json_lines, run, table

import feedline
from feedline.testing import check_stage

VECTORS = json.loads((Path(__file__).parents[1] / "vectors/hash.json").read_text("utf-8"))


def unit_hash(value, salt=""):
    data, x = value if isinstance(value, bytes) else str(value).encode(), 0xCBF29CE484222325
    for byte in f"{salt}\0".encode() + data:
        x = (x ^ byte) * 0x100000001B3 % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return ((x ^ x >> 31) >> 11) / 2**53


def rows_of(rng, count):
    def maybe(value):
        return None if rng.random() < 0.2 else value

    words = ["", "en", "de", "né", "日本語", "den"]
    return [
        {
            "n": rng.randint(-9, 9),
            "k": maybe(rng.randint(0, 4)),
            "x": rng.randint(-20, 20) / 4,
            "flag": rng.random() < 0.5,
            "word": maybe(rng.choice(words)),
            "ids": [rng.randint(0, 9) for _ in range(rng.randint(1, 4))],
            "meta": maybe(
                {"lang": maybe(rng.choice(words)), "size": [rng.choice([1, 2.5, 4]), 3]}
                | ({"year": rng.randint(1, 5)} if rng.random() < 0.7 else {})
            ),
        }
        for _ in range(count)
    ]


def inside(value, *steps):
    for step in steps:
        if value is not None:
            value = value.get(step) if isinstance(value, dict) else [*value, None, None][step]
    return value


def strict(function, otherwise=None):
    """Wrap a function so that a null, or a division by zero, gives `otherwise`."""

    def wrapped(*args):
        try:
            return otherwise if None in args else function(*args)
        except ZeroDivisionError:
            return otherwise

    return wrapped


COMPARE = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
SIGNS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"}
# For each kind: how a form is written, the kinds of its parts, and what it means.
LEAVES = {
    "number": [
        *((name, operator.itemgetter(name)) for name in ("n", "k", "x", "flag")),
        ("meta.year", lambda row: inside(row["meta"], "year")),
        ("meta['size'][0]", lambda row: inside(row["meta"], "size", 0)),
        ("ids[2]", lambda row: inside(row["ids"], 2)),
        ("ids[-1]", lambda row: row["ids"][-1]),
        ("len(ids)", lambda row: len(row["ids"])),
        ("hash(n, salt='a')", lambda row: unit_hash(row["n"], "a")),
        ("(n + 2)", lambda row: row["n"] + 2),
        ("(x * -0.5)", lambda row: row["x"] * -0.5),
    ],
    "text": [
        ("word", operator.itemgetter("word")),
        ("field('meta').lang", lambda row: inside(row["meta"], "lang")),
        ("(word if word else 'en')", lambda row: row["word"] or "en"),
    ],
    "test": [("flag", operator.itemgetter("flag"))],
}
N, T = "number", "text"
FORMS = {
    N: [
        *((f"({{}} {s} {{}})", (N, N), strict(getattr(operator, f))) for s, f in SIGNS.items()),
        ("(-{})", (N,), strict(operator.neg)),
        ("({} ** 2)", (N,), strict(lambda a: a**2)),
        ("abs({})", (N,), strict(abs)),
        ("round({})", (N,), strict(round)),
        ("min({}, {}, 3)", (N, N), strict(lambda a, b: min(a, b, 3))),
        ("max({}, {})", (N, N), strict(max)),
        ("len({})", (T,), strict(len)),
        ("hash({})", (T,), strict(unit_hash)),
        ("({} or {})", (N, N), lambda a, b: a or b),
        ("({} and {})", (N, N), lambda a, b: a and b),
        ("({} if {} else {})", (N, "test", N), lambda a, c, b: a if c else b),
        ("({} if {} else None)", (N, T), lambda a, c: a if c else None),
    ],
    T: [
        ("({} + {})", (T, T), strict(operator.add)),
        ("max({}, {})", (T, T), strict(max)),
        ("({} if {} else {})", (T, "test", T), lambda a, c, b: a if c else b),
    ],
    "test": [
        *(
            (f"({{}} {sign} {{}})", (kind, kind), strict(getattr(operator, name), False))
            for sign, name in COMPARE.items()
            for kind in (N, T)
        ),
        ("(0 < {} <= {})", (N, N), strict(lambda a, b: 0 < a <= b, False)),
        ("({} in [1, 2.5, -3])", (N,), strict(lambda a: a in [1, 2.5, -3], False)),
        ("({} not in ('en', 'né'))", (T,), strict(lambda a: a not in ("en", "né"), False)),
        ("({} in {})", (T, T), strict(lambda a, b: a in b, False)),
        ("matches({}, '^d.$|本')", (T,), strict(lambda a: bool(re.search("^d.$|本", a)), False)),
        ("({} is None)", (N,), lambda a: a is None),
        ("({} is not None)", (T,), lambda a: a is not None),
        ("(not {})", (T,), operator.not_),
        ("(not {})", ("test",), operator.not_),
        ("({} and {})", ("test", "test"), lambda a, b: a and b),
        ("({} or {})", ("test", "test"), lambda a, b: a or b),
    ],
}


def expression(rng, kind, depth):
    """Return a text, and a function of a row that means the same."""
    if not depth:
        return rng.choice(LEAVES[kind])
    form, kinds, meaning = rng.choice(FORMS[kind])
    texts, parts = zip(*(expression(rng, k, rng.randrange(depth)) for k in kinds), strict=True)
    return form.format(*texts), lambda row: meaning(*(part(row) for part in parts))


def written(folder, rows, kind="jsonl", **options):
    path = folder / f"rows.{kind}"
    rows = [{**row, "id": at} for at, row in enumerate(rows)]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=17)
    else:
        path.write_text(json_lines(rows))
    return {"type": kind, "path": str(path), **options}


def derived(source, text, *later):
    stages = {"type": "derive", "fields": {"out": text}}, *later
    return [each["out"] for each in run(chain(source, *stages))]


def kept(source, where, *before, **top):
    spec = chain(source, *before, {"type": "filter", "where": where}, **top)
    return [each["id"] for each in run(spec)]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("stream", [False, True])
def test_random_expressions_mean_what_they_do_in_python(tmp_path, kind, stream):
    rng = random.Random(f"{kind} {stream}")
    source = written(tmp_path, rows := rows_of(rng, 60), kind, stream=stream)
    made = [expression(rng, rng.choice([N, N, T, "test"]), 3) for _ in range(80)]
    fields = {f"out{at}": text for at, (text, _) in enumerate(made)}
    for size in 60, 7:
        spec = chain(source, {"type": "derive", "fields": fields}, {"type": "batch", "size": size})
        batches = run(spec)
        for at, (text, meaning) in enumerate(made):
            found = [value for batch in batches for value in batch[f"out{at}"]]
            assert found == [meaning(row) for row in rows], text
    # An output with nothing in it is an error.
    holds = {text: [at for at, row in enumerate(rows) if meaning(row)] for text, meaning in made}
    some = [(text, wanted) for text, wanted in holds.items() if wanted]
    for text, wanted in some[:15]:
        assert kept(source, text) == wanted, text
    for text, wanted in some[15:20]:
        assert kept(source, "out", {"type": "derive", "fields": {"out": text}}) == wanted, text


def test_the_hash_is_fixed_for_ever(tmp_path):
    for at, (value, salt, wanted) in enumerate(VECTORS["cases"]):
        source = table(tmp_path, f"case{at}", value=[value])
        assert (
            derived(source, f"hash(value, salt={salt!r})") == [wanted] == [unit_hash(value, salt)]
        )
    path = tmp_path / "typed.parquet"
    columns = {"raw": [b"12", b"\xff\0"], "wide": pa.array([12, 2**64 - 1], pa.uint64())}
    pq.write_table(pa.table(columns), path)
    source = {"type": "parquet", "path": str(path)}
    assert derived(source, "hash(raw)") == [unit_hash(12), unit_hash(b"\xff\0")]
    assert derived(source, "hash(wide)") == [unit_hash("12"), unit_hash(2**64 - 1)]
    assert derived(source, "wide % 1000") == [12, (2**64 - 1) % 1000]


def test_hashes_of_counted_ids_are_uniform_and_salts_are_independent(tmp_path):
    np.savez(tmp_path / "ids.npz", id=np.arange(40_000))
    fields = {"a": "hash(id)", "b": "hash(id, 'b')"}
    source = {"type": "arrays", "path": str(tmp_path / "ids.npz")}
    spec = chain(source, {"type": "derive", "fields": fields}, {"type": "batch", "size": 40_000})
    [batch] = run(spec)
    counts = np.histogram2d(batch["a"], batch["b"], 10, [[0, 1], [0, 1]])[0]
    assert ((counts - 400) ** 2 / 400).sum() < 150  # Chi-squared, with 99 degrees of freedom.


def test_numbers_that_cannot_be_null_are_tensors(tmp_path):
    source = table(tmp_path, "rows", n=[4, 6], k=[2, 0], maybe=[1, None])
    fields = {"a": "n // 2", "b": "n > 4", "c": "n / k", "d": "maybe or 0", "e": "maybe + 0.5"}
    spec = chain(source, {"type": "derive", "fields": fields}, {"type": "batch", "size": 1})
    for batch, (c, e) in zip(feedline.load(spec), [(2.0, 1.5), (None, None)], strict=True):
        assert [batch[name].dtype for name in "abd"] == [torch.int64, torch.bool, torch.int64]
        assert (batch["c"], batch["e"]) == ([c], [e])


def test_a_small_float_equals_the_number_that_it_was_written_as(tmp_path):
    np.savez(tmp_path / "a.npz", id=np.arange(3), score=np.array([0.6, 0.7, math.nan], "float32"))
    source = {"type": "arrays", "path": str(tmp_path / "a.npz")}
    for where in "score >= 0.7", "0.7 == score", "score in [0.7]", "0.6 < score <= 0.7":
        assert kept(source, where) == [1]


def test_the_plan_uses_derived_fields_with_no_warning(tmp_path):
    seconds = [1, 4, 1, 4, 4, 1]
    meta = [{"ms": 1000 * each, "lang": "ab"[each > 1]} for each in seconds]
    fields = {"seconds": "meta.ms / 1000", "lang": "meta.lang"}
    before = table(tmp_path, "clips", meta=meta), {"type": "derive", "fields": fields}
    bucketize = {"type": "bucketize", "length_field": "seconds", "budget": 4}
    mixed = {"type": "blend_by", "key": "lang", "weights": {"a": 1}, "others": "drop"}
    with warnings.catch_warnings():
        warnings.simplefilter("error", feedline.FeedlineWarning)
        batches = run(chain(*before, bucketize))
        assert [each["id"] for each in run(chain(*before, mixed))] == [0, 2, 5]
    assert sorted(each["seconds"] for each in batches) == [[1, 1, 1], [4], [4], [4]]


def test_a_state_knows_the_expressions_that_decide_the_order(tmp_path):
    def spec(text, where="out > 1"):
        made = {"type": "derive", "fields": {"out": text}}
        return chain(table(tmp_path, "rows", n=range(9)), made, {"type": "filter", "where": where})

    next(iter(loader := feedline.load(spec("n"))))
    for other in spec("n + 1"), spec("n", "out > 2"):
        with pytest.raises(feedline.StateError, match="is now"):
            feedline.load(other).load_state_dict(loader.state_dict(), allow_changes=True)


def test_a_derived_field_follows_what_a_transform_made(tmp_path):
    source = table(tmp_path, "rows", text=["a", "abc"])
    double = {"type": "map", "fn": "test_expressions_maps:double", "writes": ["text"]}
    (tmp_path / "test_expressions_maps.py").write_text(
        "def double(sample):\n    return {'text': sample['text'] * 2}\n"
    )
    spec = chain(
        source, double, {"type": "derive", "fields": {"n": "len(text)"}}, root=str(tmp_path)
    )
    assert [each["n"] for each in run(spec)] == [2, 6]
    with pytest.warns(feedline.FeedlineWarning, match="forced-transform"):
        assert kept(source, "len(text) == 2", double, root=str(tmp_path)) == [0]


def test_only_named_fields_are_read_and_nested_values_only_once(tmp_path):
    class Counting(feedline.FileSource):
        decoded = 0

        def samples(self, stream):
            return map(json.loads, stream)

        def decode(self, *args):
            Counting.decoded += 1
            return super().decode(*args)

    feedline.register("_counting")(Counting)
    rows = [{"meta": {"lang": "ab"[n % 2]}, "other": {"n": n}} for n in range(3000)]
    source = written(tmp_path, rows) | {"type": "_counting", "shuffle": True}
    only_ids = {"type": "batch", "size": 100}, {"type": "collate", "keep": ["id"]}
    spec = chain(source, {"type": "filter", "where": "meta.lang == 'b'"}, *only_ids)
    feedline.load(spec).close()
    assert Counting.decoded <= 4000  # And a look at the first thousand, for misspelt keys.
    with feedline.load(spec) as loader:
        Counting.decoded = 0
        assert sorted(n for batch in loader for n in batch["id"].tolist()) == [*range(1, 3000, 2)]
    assert Counting.decoded == 0


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ("meta.year > 2000", {"year": "2020"}, "`meta.year > 2000` compares text and a whole"),
        ("meta.year > 2000", "old", "holds text where it should hold the key 'year'"),
        ("meta.year * 4 > 0", {"year": 2**62}, "`meta.year \\* 4` is too large"),
        ("round(meta.year, -1) > 0", {"year": 2**63 - 1}, "is too large"),
        ("hash(meta.year) < 1", {"year": 1.5}, "is a number, which hash does not take"),
    ],
)
def test_a_value_that_does_not_fit_is_a_bad_sample(tmp_path, where, value, message):
    source = written(tmp_path, [{"meta": each} for each in ({"year": 2020}, value, {"year": 2021})])
    with pytest.raises(feedline.DataError, match=f"row 1 of .*rows.jsonl.*{message}"):
        kept(source, where)
    assert kept(source, where, runner={"on_error": "skip"}) == [0, 2]


def test_a_test_guards_what_follows_it(tmp_path):
    assert kept(table(tmp_path, "rows", n=[3, 2**62]), "n < 100 and n * n > 4") == [0]


@pytest.mark.parametrize(
    ("where", "marked", "words"),
    [
        ("n > 1 and scor > 2", "scor", 'did you mean "score"'),
        ("'é' in text and lenn(text)", "lenn", 'did you mean "len"'),
        ("n = 3", "= 3", "compare with =="),
        ("n > 1 && n < 3", "& n < 3", "write and, or and not as words"),
        ("(n > 1) & (n < 3)", "(n > 1) & (n < 3)", "write and, or and not as words"),
        ("text == 'a' or 'b'", "'b'", "is a fixed value"),
        ("text == None", "None", "is None"),
        ("n == true", "true", "write True"),
        ("n > 0 and text > 3", "text > 3", "compares text and a whole number"),
        ("len(n) > 3", "len(n)", "is the length of a whole number"),
        ("ids > 3", "ids", "pick from it"),
        ("text.lang == 'a'", "text.lang", 'looks inside "text"'),
        ("seg.png is None", "seg", "field('seg.png')"),
        ("text.startswith('a')", "text.startswith('a')", "calls a method"),
        ("matches(text, '(a')", "matches(text, '(a')", "bad pattern"),
        (r"matches(text, r'(a)\1')", r"matches(text, r'(a)\1')", "bad pattern"),
        (r"matches(text, '\ba')", r"'\ba'", "backspace"),
        ("matches(text, text)", "text", "a pattern in quotes"),
        ("__import__('os')", "__import__", "is not a function"),
        ("[n for n in ids]", "[n for n in ids]", "is not allowed"),
        ("(lambda: 1)", "lambda: 1", "is not allowed"),
        ("n is 3", "n is 3", "use == for values"),
        ("abs(n, 1) > 1", "abs(n, 1)", "write it like abs("),
        ("(n + 1).a", "(n + 1).a", "not a field"),
        ("round(score, 16) > 1", "16", "from -15 to 15"),
        ("ids[n] > 1", "n", "a whole number, or a key"),
    ],
)
def test_a_mistake_is_shown_at_its_column(tmp_path, write, findings, where, marked, words):
    source = table(tmp_path, "rows", n=[1], score=[1.5], text=["a"], ids=[[1]], **{"seg.png": [1]})
    line = f'  kept: {{type: filter, input: rows, where: "{where}"}}'
    line = (
        f"  kept:\n    type: filter\n    input: rows\n    where: {where}" if "\\" in where else line
    )
    spec = write(f"stages:\n  rows: {json.dumps(source)}\n{line}\n")
    [found] = findings(spec, "--data")
    assert words in found["message"] + found["help"]
    shown = Path(spec).read_text().splitlines()[found["line"] - 1]
    assert shown[found["column"] - 1 :].startswith(marked)
    assert shown.index(where) <= found["column"] - 1 < shown.index(where) + len(where)


@pytest.mark.parametrize(
    "where",
    ["(" * 5000 + "n" + ")" * 5000, "n+" * 5000 + "n", "not " * 60 + "n", "n or " * 5000 + "n", ""],
    ids=["brackets", "sum", "nots", "long", "empty"],
)
def test_what_is_too_large_is_refused_without_data(where):
    spec = chain({"type": "jsonl", "path": "absent"}, {"type": "filter", "where": where})
    assert [each.code for each in feedline.validate(spec)] == ["bad-expression"]


def test_a_pattern_that_backtracking_could_never_finish_is_answered(tmp_path):
    source = table(tmp_path, "rows", text=["a" * 5000 + "!", "aa"])
    assert kept(source, "matches(text, '^(a+)+$')") == [1]


def test_a_key_that_no_sample_has_is_warned_of(tmp_path):
    source = table(tmp_path, "rows", meta=[{"lang": "en"}] * 3)
    with pytest.warns(feedline.FeedlineWarning, match='(?s)absent-key.*did you mean "lang"'):
        assert kept(source, "meta.lng is None") == [0, 1, 2]


def test_derive_keeps_the_contract():
    check_stage("derive")


@pytest.mark.parametrize("digits", [2, 0, -1, -3])
def test_rounding_to_digits_is_pythons(tmp_path, digits):
    whole = [15, 25, -15, -26, 1500, 2**62 + 123, -1_700_000_000_123_456_789, None]
    real = [0.125, 0.375, -2.5, 15.0, 1234.567, 1e308, math.inf, None]
    rows = [{"n": n, "x": x} for n, x in zip(whole, real, strict=True)]
    for name, values in ("n", whole), ("x", real):
        found = derived(written(tmp_path, rows, "parquet"), f"round({name}, {digits})")
        assert found == [strict(round)(value, digits) for value in values]


def test_a_map_is_looked_into_by_key_and_a_negative_power_is_a_fraction(tmp_path):
    tags = pa.array([[("a", 1), ("b", 2)], [], None], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"tags": tags, "n": [2, -1, 0]}), tmp_path / "a.parquet")
    source = {"type": "parquet", "path": str(tmp_path / "a.parquet")}
    assert derived(source, "tags.b") == [2, None, None]
    assert derived(source, "2 ** n") == [4, 0.5, 1]
