import json
import random

import pytest
import torch
from support.helpers import chain, json_lines, run
from support.tables import SAVED, SKIP, batch, exactly, refusal, rows, stage, write

from feedline.formats import compressed

ROWS = [
    {"id": 1, "text": "Zoë\u2028went", "ids": [1, 2], "meta": {"a": 1}},
    {"id": 2, "text": 'a "b"\n', "ids": [3], "meta": {"b": [1, None]}},
]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(compressed, "CHUNK", 64)


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
    write(tmp_path / "my données" / "A B.JSONL", SAVED[saved](text))
    assert rows("jsonl", tmp_path / "my données") == ROWS
    assert rows("jsonl", tmp_path, fields=["text"]) == [{"text": row["text"]} for row in ROWS]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS * 9),
        json.dumps(ROWS * 9, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS * 9),
        ("\ufeff" + json_lines(ROWS)) * 9,
    ],
    ids=["array", "indented array", "indented objects", "joined files"],
)
def test_objects_need_not_lie_one_to_a_line(tmp_path, text, small_parts):
    assert rows("jsonl", write(tmp_path / "a.json", text)) == ROWS * 9


def test_an_array_on_each_line_is_not_taken_for_more_rows(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines([ROWS, ROWS]))
    assert "line 1: a row must be a JSON object, not an array" in refusal("jsonl", path)


def test_an_array_that_is_cut_anywhere_is_refused(tmp_path):
    text = json.dumps(ROWS, indent=1)
    for cut in range(1, len(text), 7):
        assert ", line " in refusal("jsonl", write(tmp_path / f"{cut}.json", text[:cut]))


@pytest.mark.parametrize(
    "values",
    [
        ["2024-01-02", "2024-01-02T03:04:05", "12"],
        [{"a": 1}, {"b": {"c": "2024-01-02"}}, {}, {"b": 1.0, "a": None}],
        [[{"role": "user"}], [{"role": "tool", "name": "x"}], []],
        [1, 2**63 - 1, -(2**63)],
        [1, 2**64 + 1, 10**40],
        [0.5, 2**53 + 1],
        [[0.5], [2**53 + 1]],
        [1, True, "1", None, [1], []],
        [[1], [True], [1, None]],
        [[], ["a"], []],
        ["a", []],
        *(["a", 1], [1, "1"], [0.5, "0.5"], [True, 1], [0.5, True], [[], [None]]),
        [None, None],
        ["half \ud83d a pair", "\0"],
        [{"half": "\ud83d", "nan": float("nan")}],
    ],
    ids=exactly,
)
def test_values_come_back_as_written_in_one_file_or_several(tmp_path, values):
    # The first rows of a block choose its parser, so each value also comes late.
    for name, column in {"short": values, "late": values[:1] * 20 + values}.items():
        written = [{"v": value} for value in column]
        assert exactly(rows("jsonl", write(tmp_path / name, json_lines(written)))) == exactly(
            written
        )
    files = [write(tmp_path / str(at), json_lines([{"v": v}])) for at, v in enumerate(values)]
    assert exactly(rows("jsonl", files)) == exactly([{"v": value} for value in values])


@pytest.mark.parametrize("split", ["rows", "parts", "files"])
def test_a_column_has_one_type_wherever_it_widens(tmp_path, split, monkeypatch):
    early = {"score": 1, "input_ids": [], "weights": [], "both": [1], "note": None}
    late = {"score": 2.5, "input_ids": [7, 8], "weights": [0.5], "both": [0.5], "note": "x", "n": 3}
    if split == "parts":
        monkeypatch.setattr(compressed, "CHUNK", 256)
    write(tmp_path / "1.jsonl", json_lines([early] * 30 + [late] * (split != "files")))
    write(tmp_path / "2.jsonl", json_lines([late] * (split == "files")))

    found = batch("jsonl", tmp_path)

    assert found["score"].tolist() == [1.0] * 30 + [2.5]
    assert found["input_ids"].dtype == torch.int64
    assert found["attention_mask"].sum(1).tolist() == [0] * 30 + [2]
    assert found["weights"].tolist() == [[0.0]] * 30 + [[0.5]]
    assert found["both"].tolist() == [[1.0]] * 30 + [[0.5]]
    assert (found["note"], found["n"]) == ([None] * 30 + ["x"], [None] * 30 + [3])
    assert exactly(rows("jsonl", tmp_path, fields=["score"])[0]) == '{"score": 1.0}'


def test_token_lists_can_be_packed(tmp_path):
    write(tmp_path / "a.jsonl", json_lines({"input_ids": list(range(n))} for n in (3, 0, 5)))
    packed = run(chain(stage("jsonl", tmp_path), {"type": "pack", "length": 4}))
    assert [row["input_ids"] for row in packed] == [[0, 1, 2, 0], [1, 2, 3, 4]]


@pytest.mark.parametrize("seed", range(12))
def test_random_rows_equal_what_pythons_parser_reads(tmp_path, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(compressed, "CHUNK", rng.choice([64, 2000, 1 << 20]))
    makers = [
        lambda: rng.randrange(-(2 ** rng.randrange(1, 70)), 2**40),
        lambda: rng.random() * 10 ** rng.randrange(-30, 12),
        lambda: "".join(rng.choices('a"\\\né😀{}', k=rng.randrange(5))),
        lambda: [rng.randrange(9) for _ in range(rng.randrange(3))],
        lambda: {rng.choice("xyz"): rng.choice([1, "a", None, [2.5]])},
        lambda: None,
    ]
    usual = {name: rng.choice(makers[:4]) for name in "abc"}
    written = [
        {
            name: (make if rng.random() > 0.005 else rng.choice(makers))()
            for name, make in usual.items()
            if rng.random() > 0.005
        }
        for _ in range(200)
    ]
    path = write(tmp_path / "a.jsonl", json_lines(written))
    assert rows("jsonl", path) == [{name: row.get(name) for name in usual} for row in written]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1', "not valid JSON"),
        (b'{"a": 1}{"a": 1}', "Extra data at column 9"),
        (b"[1, 2]", "must be a JSON object, not an array"),
        (b"null", "must be a JSON object, not null"),
        (b'{"a": 1, "b": "caf\xe9"}', "encoding: cp1252"),
        (b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "nested over 100 deep"),
        (b'{"a": ' + b"[" * 10**5 + b"}", "nested over 100 deep"),
        (b'{"a": ' + b"1" * 5000 + b"}", "too many digits"),
    ],
    ids=lambda value: str(value[:20]),
)
@pytest.mark.usefixtures("full_stack")
def test_a_bad_row_is_named_by_its_line_or_skipped_alone(tmp_path, line, cause):
    good = [{"a": at} for at in range(40)]
    text = json_lines(good[:30]).encode() + b"\n" + line + b"\n" + json_lines(good[30:]).encode()
    path = write(tmp_path / "a.jsonl", text)
    for fields in (None, ["a"]):
        message = refusal("jsonl", path, fields=fields)
        assert f"{path}, line 32: " in message
        assert cause in message
        assert rows("jsonl", path, SKIP, fields=fields) == good


def test_skipping_stops_at_max_errors_and_lines_are_counted_across_parts(tmp_path, small_parts):
    path = write(tmp_path / "a.jsonl", '{"a": 1}\n' * 50 + "oops\n" * 3)
    assert len(rows("jsonl", path, {"on_error": "skip", "max_errors": 3})) == 50
    message = refusal("jsonl", path, {"on_error": "skip", "max_errors": 2})
    assert "line 51" in message
    assert "max_errors" in message


def test_a_missing_field_lists_those_that_were_not_indexed(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines(ROWS))
    message = refusal("jsonl", path, fields=["id", "txet"])
    assert 'has no field "txet"' in message
    assert 'did you mean "text"? Fields: id, ids, meta, text' in message


def test_a_field_that_only_the_last_row_has_can_be_asked_for(tmp_path, small_parts):
    path = write(tmp_path / "a.jsonl", json_lines([{"a": 1}] * 40 + [{"b": "x"}]))
    assert rows("jsonl", path, fields=["b"]) == [{"b": None}] * 40 + [{"b": "x"}]


def test_a_folder_is_read_in_natural_order_without_what_is_not_data(tmp_path):
    for name, value in {"p10.jsonl": 10, "p2.ndjson": 2, "dataset_info.json": 0}.items():
        write(tmp_path / name, json_lines([{"a": value}]))
    write(tmp_path / "._p2.jsonl", b"\0\5\26\7")
    write(tmp_path / "empty.jsonl", "")
    write(tmp_path / "none.json", "[ ]")
    assert rows("jsonl", tmp_path) == [{"a": 2}, {"a": 10}]


SPELLED = [
    *("-0", "-0.0", "1E5", "1e999", "-1e-999", "0.1e-6", "1e16", "2.4703282292062328e-324"),
    *("9007199254740993.0000001", "18446744073709551616", "-" + "9" * 400, "NaN", "-Infinity"),
    *('"é😀"', r'"\ud83d\ude00"', r'"\ude00 \ud83d"', r'"\/\u0000"', '"\x7f\u2028"', "null"),
]


def spelled(rng, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice(SPELLED)
    inner = [spelled(rng, depth - 1) for _ in range(rng.randrange(4))]
    if rng.random() < 0.5:
        return f"[{', '.join(inner)}]"
    return "{" + ",".join(f'"{rng.choice("baé")}":\t{each}' for each in inner) + "}"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [None, ["b"]])
def test_any_spelling_of_nested_values_gives_what_pythons_parser_does(tmp_path, stream, fields):
    rng = random.Random(0)
    lines = [f'{{"a": {spelled(rng, 3)}, "b": {spelled(rng, 2)}}}' for _ in range(500)]
    expected = [{name: json.loads(line)[name] for name in fields or "ab"} for line in lines]
    path = write(tmp_path / "a.jsonl", "\n".join(lines))
    assert exactly(rows("jsonl", path, stream=stream, fields=fields)) == exactly(expected)


def test_a_sample_with_a_nested_nan_equals_what_pythons_parser_gives(tmp_path):
    line = '{"meta": {"score": NaN}}'
    assert rows("jsonl", write(tmp_path / "a.jsonl", line)) == [json.loads(line)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("odd", ["", "é😀", "a\0b", "\0", "half \ud83d", "long" * 999, None])
def test_a_large_batch_of_short_texts_has_each_as_written(tmp_path, odd, stream):
    texts = [odd if at in (0, 77, 78, 299) else f"ë{at}" * (at % 3) for at in range(300)]
    path = write(tmp_path / "a.jsonl", json_lines({"text": each} for each in texts))
    assert batch("jsonl", path, stream=stream)["text"] == texts
