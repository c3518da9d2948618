import pytest
import yaml
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from feedline.spec.read import read


@pytest.fixture
def resolvers(monkeypatch):
    monkeypatch.setenv("SPEC_SET", "12")
    monkeypatch.delenv("SPEC_UNSET", raising=False)
    own = {
        "t.times": lambda a, b: a * b,
        "t.sibling": lambda key, *, _parent_: _parent_[key],
        "t.pair": lambda a: {"k": [a, a]},
        "t.field": lambda mapping: mapping.x,
        "t.node": lambda key, *, _root_: _root_.vars._get_node(key),
    }
    for name, resolver in own.items():
        OmegaConf.register_new_resolver(name, resolver)
    yield
    for name in own:
        OmegaConf.clear_resolver(name)


@pytest.mark.parametrize(
    "text",
    [
        "${vars.n}", "${ vars.n }", "${vars.list}", "${vars.list.1}", "${vars.list[0]}",
        "${vars[map].x}", "${vars.alias.x}", "${vars.${vars.name}}", "${.near}", "${..vars.n}",
        "a${vars.n}b${vars.none}${vars.list}", "$${vars.n}", r"\${vars.n}", r"\\${vars.n}",
        r"c:\x${vars.n}", "${oc.env:SPEC_SET}", "${oc.env:SPEC_UNSET,5}/x",
        "${oc.env:SPEC_UNSET,null}", "${oc.env:SPEC_UNSET,'a,b'}", "${oc.env:SPEC_UNSET,${vars.n}}",
        "${oc.decode:${oc.env:SPEC_SET}}", "${oc.decode:'[1, ${vars.n}]'}", "${oc.select:vars.n,1}",
        "${oc.select:vars.gone,1}", "${oc.select:vars.gone}", "${oc.dict.keys:vars.map}",
        "${oc.dict.values:vars.map}", "${oc.create:{a: ${vars.n}}}", "${t.times:${vars.n},2}",
        "${oc.env:SPEC_UNSET, s3://b/c}/x", "${oc.env:SPEC_SET,a}", "${oc.env:SPEC_UNSET,NULL}",
        "${t.sibling:near}", "${t.pair:1}", "${t.field:${vars.map}}", "${t.times:'a${vars.n}',2}",
        r"${oc.decode:'\${vars.map}'}", "${oc.decode:null}", "${t.node:n}",
    ],
)  # fmt: skip
def test_interpolation_agrees_with_omegaconf(write, resolvers, text):
    values = {"n": 3, "name": "n", "none": None, "list": [1, 2], "map": {"x": "${..n}"}}
    data = {"vars": {**values, "alias": "${.map}"}, "in": {"near": 7, "value": text}}
    document = read(write(yaml.safe_dump(data)))
    assert document.diagnostics == ()
    assert document.data == OmegaConf.to_container(OmegaConf.create(data), resolve=True)


def test_hydras_resolvers_answer_alike_outside_its_programs(monkeypatch):
    ours = {name: each for name, each in BaseContainer._resolvers.items() if name.startswith("oc.")}
    monkeypatch.setattr(BaseContainer, "_resolvers", ours)
    data = {level: f"${{python_version:{level}}}" for level in ("", "major", "minor", "micro")}
    data["now"] = "${now:at %Y}"
    found = read(data).data
    setup_globals()
    assert found == OmegaConf.to_container(OmegaConf.create(data), resolve=True)


def test_a_reference_is_located_where_its_value_was_written(write):
    document = read(write("vars:\n  n: 12\n  m: ${.n}\na: ${vars.m}\nb: x${vars.n}\nc: ${ vars }"))
    at = document.locate(("a",), False)
    assert (at.line, at.column, at.width) == (2, 6, 2)
    assert document.locate(("a",), True).line == 4
    assert document.locate(("b",), False).line == 5
    assert document.locate(("c", "m"), False).line == 2


def test_every_unresolvable_value_keeps_its_text_and_is_reported(write, resolvers):
    data = {
        "a": "${vars.nmae}",
        "b": "???",
        "c": "${d}",
        "d": "x${c}",
        "e": "${oops",
        "f": "${nobody:1}",
        "g": "${t.times:1}",
        "h": "${oc.env:SPEC_UNSET}",
        "i": ["${i}"],
        "j": "${..vars.name}",
        "k": "${oc.dict.keys:vars.name}",
        "l": "${hydra:job.name}",
        "m": "a${i}",
        "vars": {"name": 1},
    }
    document = read(write(yaml.safe_dump(data)))
    assert document.data == data
    assert [(d.path[0], d.code) for d in document.diagnostics] == [
        ("a", "unknown-reference"),
        ("b", "missing-value"),
        ("c", "interpolation-cycle"),
        ("d", "interpolation-cycle"),
        ("e", "bad-interpolation"),
        ("f", "unknown-resolver"),
        ("g", "resolver-failed"),
        ("h", "unset-variable"),
        ("i", "interpolation-cycle"),
        ("j", "unknown-reference"),
        ("k", "bad-interpolation"),
        ("l", "resolver-failed"),
        ("m", "interpolation-cycle"),
    ]
    assert all(d.location and d.help for d in document.diagnostics)
    assert 'did you mean "name"' in document.diagnostics[0].help


@pytest.mark.parametrize("offline", [False, True])
def test_offline_only_the_place_of_data_may_be_unset(write, resolvers, offline):
    spec = write("""\
        vars:
          dir: ${oc.env:SPEC_UNSET}
          s3: {key: "${oc.env:SPEC_UNSET}"}
        root: ${vars.dir}
        stages:
          web: {path: ["${vars.dir}/web"], storage_options: "${vars.s3}"}
          path: {size: "${vars.dir}"}
        """)
    lenient = "warning" if offline else "error"
    assert [
        (d.path, d.severity, d.location.line) for d in read(spec, offline=offline).diagnostics
    ] == [
        (("root",), lenient, 2),
        (("stages", "web", "path", 0), lenient, 2),
        (("stages", "web", "storage_options", "key"), lenient, 3),
        (("stages", "path", "size"), "error", 2),
    ]


@pytest.mark.parametrize(
    ("link", "count", "code"),
    [
        ("'${vN}${vN}'", 40, "too-large"),
        ("['${vN}', '${vN}']", 40, "too-large"),
        ("'${oc.select:vN}${oc.select:vN}'", 40, "too-large"),
        ("'${vN}'", 2000, "too-deep"),
    ],
)
@pytest.mark.usefixtures("full_stack")
def test_huge_expansion_is_refused(write, faults, link, count, code):
    lines = [f"v{n}: {link.replace('N', str(n + 1))}\n" for n in range(count)]
    [found] = faults(write("".join(lines) + f"v{count}: text"))
    assert (found.code, found.location.file) == (code, "spec.yaml")


SECRETS = [
    ("s: {typ: x, storage_options: {key: hunter2}, path: a}", []),
    ("s:\n  storage_options:\n    nested:\n      key: hunter2\n      key: hunter2", []),
    ("s: {storage_option: {key: hunter2}}", []),
    ("s:\n  storage_options:\n    key: |\n      hunter2\n    other: 'hunter2${'", []),
    ("s:\n  storage_options:\n    key: hunter2: x", []),
    ("s:\n  storage_options:\n\tkey: hunter2", []),
    ("s: {storage_options: {key: hunter2]}", []),
    ("vars: {k: hunter2}\ns: {storage_options: {key: 'a${vars.k}'}}", []),
    ("vars: {k: &k hunter2}\ns: {storage_options: {key: *k}}", []),
    ("vars: {k: hunter2}\ns: {path: 'https://me:${vars.k}@host.invalid/a'}", []),
    ("s: {path: 'https://me:hunter2@host.invalid/a'}", []),
    ("s: {path: 'https://host.invalid/a?sig=hunter2&b=1'}", []),
    ("s: {a: 1}", ["s.storage_options.key=hunter2"]),
    ("s: {a: 1}", ["s.storage_options.key=hunter2,x"]),
    ("s: {a: 1}", ["s.storage_options.key:hunter2"]),
    ("s: {a: 1}", ["s={storage_options: {key: hunter2}}"]),
    ("s: {a: 1}", ["s.path=https://host.invalid/a?sig=hunter2"]),
    ("vars: {k: hunter2}\ns: {storage_options: {key: '${vars.k}'}}", ["vars.k=hunter2x"]),
]


@pytest.mark.parametrize(("text", "overrides"), SECRETS)
def test_secrets_are_never_shown(write, faults, text, overrides):
    def places(document, value, path=()):
        yield from (document.locate(path, on_key) for on_key in (False, True))
        for key in value if isinstance(value, dict) else ():
            yield from places(document, value[key], (*path, key))

    shown = list(faults(write(text), overrides))
    if not any(found.code in ("yaml-syntax", "tab-indent") for found in shown):
        document = read("spec.yaml", overrides)
        shown += places(document, document.data)
    assert "hunter2" not in repr(shown)
    assert "***" in repr(shown)


def test_masking_keeps_the_rest_of_the_line(write):
    document = read(write("s: {storage_options: {key: abc}, path: 's3://b/part-?.bin'}"))
    at = document.locate(("s", "path"), True)
    assert at.text == "s: {storage_options: {key: ***}, path: 's3://b/part-?.bin'}"
    assert at.text[at.column - 1 :][: at.width] == "path"
