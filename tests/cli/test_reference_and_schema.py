"""What is generated from the stages' declarations, and the docs that must keep up with them."""

import ast
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from release import surface
from support.helpers import cli

from feedline.spec import is_fragment, yaml_file
from feedline.spec.model import Runner, Spec

REPO = Path(__file__).parents[2]
PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]


@pytest.fixture(scope="module")
def validator():
    # In a process of its own, since other tests register stages.
    schema = json.loads(cli("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def written(path):
    return yaml_file.load(Path(path), str(path)).tree.plain()


def test_the_stage_reference_is_up_to_date():
    done = cli("stages", "--format", "markdown", encoding="utf-8")
    assert done.stderr == ""
    assert done.stdout == (REPO / "docs/reference/stages.md").read_text("utf-8"), "run `make docs`"
    assert not re.findall(r"(?m)^\| `.*\|  \|$", done.stdout), "these options need descriptions"


def test_the_stage_reference_has_the_top_level_keys_and_the_runner_options(command):
    page = command("stages", "--format", "markdown").out
    for title, model in (("Top-level keys", Spec), ("Runner options", Runner)):
        table = page.partition(f"## {title}")[2].partition("\n## ")[0]
        assert re.findall(r"(?m)^\| `(\S+)` \|", table) == list(model.model_fields)


def test_stages_lists_the_types_and_explains_one(command):
    assert re.search(r"\nBlenders\n  blend +Deterministic", command("stages").out)
    pack = command("stages", "pack").out
    assert "  method: concat, best_fit (default concat)\n      Cut documents anywhere" in pack
    assert "  input: text (required)" in pack
    done = command("stages", "pakc")
    assert done.code == 1
    assert 'did you mean "pack"?' in done.err


def test_every_spec_in_the_repository_fits_the_schema(validator, write, command):
    command("init", "demo")
    files = [*REPO.glob("configs/**/*.yaml"), *REPO.glob("examples/**/*.yaml")]
    files = ["demo/pipeline.yaml", *(file for file in files if not is_fragment(file))]
    for page in PAGES:
        blocks = re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text("utf-8"))
        specs = [block for block in blocks if re.search(r"(?m)^stages:", block)]
        files += [write(spec, f"{page.stem}-{at}.yaml") for at, spec in enumerate(specs)]
    assert len(files) > 5
    for file in files:
        if "plugins" not in written(file):
            assert not list(validator.iter_errors(written(file))), file


@pytest.mark.parametrize(
    ("batches", "top", "fits"),
    [
        ("type: batch, input: web, size: 1e3", "runner: {cache_limit: 2GB}", True),
        ("type: batch, input: web, size: '${vars.n}'", "vars: {n: 2}", True),
        ("type: blend, weights: {web: '${seed}'}", "seed: 3", True),
        ("size: 4", "defaults: [base, _self_]", True),
        ("type: batch, input: web", "", False),
        ("input: web, size: 4", "", False),
        ("type: btach, input: web, size: 4", "", False),
        ("type: batch, input: web, size: 0", "", False),
        ("type: batch, input: web, size: four", "", False),
        ("type: batch, input: web, size: 4, siez: 4", "", False),
        ("type: pack, input: web, length: 1e9", "", False),
        ("type: pack, input: web, length: 4, method: first_fit", "", False),
        ("type: blend, weights: {web: -1}", "", False),
        ("type: megatron, path: []", "", False),
        ("type: megatron, path: a, shuffle: {block: 1}", "", False),
        ("type: batch, input: web, size: 4", "runner: {wrokers: 1}", False),
        ("type: batch, input: web, size: 4", "sed: 1", False),
    ],
)
def test_the_schema_agrees_with_validate(validator, write, command, batches, top, fits):
    write("stages: {batches: {type: batch, input: web}}", "base.yaml")
    spec = write(f"stages:\n  web: {{type: megatron, path: a}}\n  batches: {{{batches}}}\n{top}")
    assert validator.is_valid(written(spec)) == fits
    assert (command("validate", spec).code == 0) == fits


@pytest.mark.parametrize("page", ["api", "codes"])
def test_the_page_that_a_script_makes_is_up_to_date(page):
    command = [sys.executable, REPO / f"scripts/{page}_page.py"]
    made = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    assert made == (REPO / f"docs/reference/{page}.md").read_text("utf-8"), "run `make docs`"


def test_the_api_page_has_every_public_name_and_member():
    page = (REPO / "docs/reference/api.md").read_text("utf-8")
    entries = dict(re.findall(r"(?ms)^### `([\w.]+)`$(.*?)(?=^##|\Z)", page))
    for module in map(importlib.import_module, surface.MODULES):
        assert {f"{module.__name__}.{name}" for name in module.__all__} <= set(entries)
    trainers = set(REPO.glob("src/feedline/integrations/[a-z]*.py"))
    public = {file.stem for file in trainers if "__all__" in file.read_text("utf-8")}
    assert public <= {name.split(".")[2] for name in entries if name.count(".") == 3}
    for owner, members in surface.MEMBERS.items():
        # An inherited member is listed with its base class.
        names = [each.__name__ for each in owner.__mro__]
        text = "".join(entries.get(f"feedline.{name}", entries.get(name, "")) for name in names)
        listed = {*re.findall(r"(?m)^- \*\*`(\w+)", text), "__init__", "__enter__", "__exit__"}
        assert set(members.split()) <= listed, owner


def raised_codes():
    """Return each code in the source, with the name of what it is given to."""
    files = [file for file in (REPO / "src").rglob("*.py") if file.name != "codes.py"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))]

    def takes_a_code(node):
        if isinstance(node, ast.FunctionDef):
            return [each.arg for each in node.args.args if each.arg != "self"][:1] == ["code"]
        fields = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
        made = [each for each in node.body if getattr(each, "name", "") == "__init__"]
        return fields[:1] == ["code"] or any(map(takes_a_code, made))

    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    makers = {node.name for node in classes + functions if takes_a_code(node)} - {"__init__"}
    makers |= {node.name for node in classes if makers & set(map(ast.unparse, node.bases))}

    def texts(node):
        if isinstance(node, ast.IfExp):
            return texts(node.body) + texts(node.orelse)
        if isinstance(node, ast.Tuple):
            return texts(node.elts[0])
        value = node.value if isinstance(node, ast.Constant) else None
        return [value] if isinstance(value, str) and " " not in value else []

    found = set()
    for node in nodes:
        if isinstance(node, ast.Call) and node.args:
            if (maker := ast.unparse(node.func).rpartition(".")[2]) in makers:
                found |= {(code, maker) for code in texts(node.args[0])}
        elif isinstance(node, ast.Assign) and re.match(r"\(?(\w+\.)?code\b", ast.unparse(node)):
            found |= {(code, "=") for code in texts(node.value) if "-" in code}
    return found


def test_the_docs_list_exactly_the_codes_that_are_raised():
    page = (REPO / "docs/reference/codes.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| `([a-z-]+)` \| ([a-z ]+) \|", page)
    raised = raised_codes()
    assert sorted(code for code, _ in rows) == sorted({code for code, _ in raised})
    # A warning that is listed as an error could not be ignored.
    warned = {code for code, maker in raised if maker in ("warn", "tell", "Doubt", "Finding")}
    assert warned > {"stalled"}
    assert warned & {code for code, kind in rows if kind == "error"} == set()


def test_each_source_has_a_section_in_the_manual():
    lines = {line for page in PAGES for line in page.read_text("utf-8").splitlines()}
    sources = {path.stem for path in REPO.glob("src/feedline/stages/sources/[a-z]*.py")}
    told = {name for name in sources if f"## {name}" in lines} | {page.stem for page in PAGES}
    assert told >= sources > {"jsonl"}
