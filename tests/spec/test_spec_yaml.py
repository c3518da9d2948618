import subprocess
import sys

import pytest
import yaml

from feedline.errors import Location, SpecError
from feedline.spec.read import read

TYPED = {
    "true": True, "False": False, "null": None, "no": "no", "yes": "yes", "on": "on", "Off": "Off",
    "3e-4": 3e-4, "1e9": 1e9, "1_000": 1000, "-7": -7, "0": 0, "0.5": 0.5, ".5": 0.5, "1_0.5": 10.5,
    "010": "010", "00.5": "00.5", "0x1F": "0x1F", "1:30": "1:30", "2024-01-02": "2024-01-02",
    "nan": "nan", "inf": "inf", "1e999": "1e999", "1_": "1_", "'12'": "12", '"true"': "true",
    "1.2.3": "1.2.3",
}  # fmt: skip


@pytest.mark.parametrize(("text", "expected"), TYPED.items())
def test_values_mean_what_was_typed_in_files_and_overrides(write, text, expected):
    data = read(write(f"a: {text}\n"), [f"b={text}", f"c=[{text}]", f"d={{k: {text}}}"]).data
    for value in (data["a"], data["b"], data["c"][0], data["d"]["k"]):
        assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    "text",
    [
        "a: [!!float 3, !!float 1_0, !!float .5, !!int '3', !!bool true, !!null '', !!str 3]",
        "&k a: 1\nb: *k",
        "a: &k x\n*k : 2",
    ],
)
def test_standard_tags_and_anchored_keys_mean_what_they_do_in_pyyaml(write, text):
    document = read(write(text))
    assert (repr(document.data), document.diagnostics) == (repr(yaml.safe_load(text)), ())


def test_keys_are_always_text(write):
    data = read(write("a: {no: 1, 010: 2, true: 3, 1.10: 4}"), ["b={no: 1, 1.10: 2, null: 3}"]).data
    assert list(data["a"]) == ["no", "010", "true", "1.10"]
    assert list(data["b"]) == ["no", "1.10", "null"]


def test_every_duplicate_key_is_reported_with_both_lines(write):
    document = read(write("seed: 1\nstages:\n  a: {x: 1,\n      x: 2}\nseed: 2\n"))
    assert [(d.code, d.path, d.location.line) for d in document.diagnostics] == [
        ("duplicate-key", ("stages", "a", "x"), 4),
        ("duplicate-key", ("seed",), 5),
    ]
    assert "lines 1 and 5" in document.diagnostics[1].message


def test_merge_keys_work_and_values_are_located_at_their_anchor(write):
    document = read(
        write("""\
        a: &a {x: 1, y: 1}
        b: &b {y: 2, z: 2}
        c: {x: 3, <<: [*a, *b]}
        d: *a
        """),
        ["d.x=9"],
    )
    assert document.diagnostics == ()
    assert document.data["c"] == {"x": 3, "y": 1, "z": 2}
    assert (document.data["a"]["x"], document.data["d"]["x"]) == (1, 9)
    assert document.locate(("c", "z"), False) == Location(
        "spec.yaml", 2, 17, 1, "b: &b {y: 2, z: 2}"
    )
    assert document.locate(("d",), True).line == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_neither_values_nor_places(write, encoding, newline):
    text = "---\né:\tü\nb: {ñ: word}\n---\n".replace("\n", newline)
    document = read(write(text.encode(encoding)))
    assert document.data == {"é": "ü", "b": {"ñ": "word"}}
    assert document.locate(("b", "ñ"), False) == Location("spec.yaml", 3, 8, 4, "b: {ñ: word}")


def test_a_missing_path_is_located_at_the_nearest_parents_key(write):
    document = read(write("stages:\n  web:\n    type: text\n"))
    assert document.locate(("stages", "web", "path", 0), False) == Location(
        "spec.yaml", 2, 3, 3, "  web:"
    )


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))


@pytest.mark.parametrize(
    ("text", "code", "line", "hint"),
    [
        (b"", "empty-spec", 1, "stages"),
        (b"# nothing\n", "empty-spec", 1, "stages"),
        (b"- a\n", "not-a-mapping", 1, "stages"),
        (b"a: 1\n---\nb: 2\n", "several-documents", 2, "one spec"),
        (b"a:\n\tb: 1\n", "tab-indent", 2, "spaces"),
        (b"a: 1\nb: {c: ${vars.x}}\n", "yaml-syntax", 2, "quotes around an interpolation"),
        (b"a: 1\nb: [1, 2\n", "yaml-syntax", 2, "brackets"),
        (b'a: "C:\\data"\n', "yaml-syntax", 1, "single quotes"),
        (b"a: 1\nb: caf\xe9\n", "bad-encoding", 2, "UTF-8"),
        (b"a:\xc2\xa01\nb: 2\n", "yaml-syntax", 2, "line 1 has a no-break space"),
        (b"```yaml\na: 1\n```\n", "yaml-syntax", 1, "Markdown"),
        (b"a: 1\nb: \x01\n", "yaml-syntax", 2, "delete"),
        (b"a: !!python/object/apply:os.mkdir [made]\n", "unsupported-tag", 1, "plain data"),
        (b"a: !!int 010\n", "unsupported-tag", 1, "remove the tag"),
        (b"!!int 1: a\n", "unsupported-tag", 1, "remove the tag"),
        (b"a: *.bin\n", "yaml-syntax", 1, "quotes"),
        (b"a: &x [*x]\n", "unknown-anchor", 1, "define it first"),
        (b"a: {<<: 1}\n", "bad-merge", 1, "ANCHOR"),
        (b"[a]: 1\n", "bad-key", 1, "quotes"),
        pytest.param(b"a: " + b"[" * 100_000, "too-deep", 1, "flatten", id="nesting"),
        pytest.param(b"a: " + b"[" * 70 + b"]" * 70, "too-deep", 1, "flatten", id="closed"),
        pytest.param(ALIASES.encode(), "too-large", 18, "aliases", id="aliases"),
    ],
)
def test_a_bad_file_gets_one_located_message(write, faults, text, code, line, hint, tmp_path):
    [found] = faults(write(text))
    assert (found.code, found.location.file, found.location.line) == (code, "spec.yaml", line)
    assert hint in found.help
    assert not (tmp_path / "made").exists()


def test_a_missing_file_suggests_its_neighbour(write, faults):
    write("a: 1", "train.yaml")
    with pytest.raises(SpecError, match=r'missing-file(.|\n)*did you mean "train.yaml"'):
        read("trian.yaml")
    assert [found.code for found in faults(".")] == ["unreadable-file"]


def test_common_specs_import_neither_hydra_nor_omegaconf(write):
    write("vars: {n: 1}\nseed: ${vars.n}\n")
    code = (
        "import sys; from feedline.spec.read import read;"
        "seed = read('spec.yaml', ['vars.n=2']).data['seed'];"
        "print(seed, {'hydra', 'omegaconf'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2 set()\n"
