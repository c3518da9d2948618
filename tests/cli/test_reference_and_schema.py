"""What is generated from the stages' declarations, and the docs that must keep up with them."""

import ast
import json
import re
from pathlib import Path

import jsonschema
import pytest
from support.helpers import cli

from feedline.spec import is_fragment, yaml_file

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


def test_the_docs_list_exactly_the_codes_that_are_raised():
    makers = {"Diagnostic", "Fault", "TooBig", "fault", "_fault", "warn", "_warning"}
    raised = {
        node.args[0].value
        for file in (REPO / "src").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in makers
        if node.args and isinstance(node.args[0], ast.Constant) and " " not in node.args[0].value
    }
    section = (REPO / "docs/reference/codes.md").read_text("utf-8")
    listed = re.findall(r"`([a-z-]+)`", " ".join(re.findall(r"(?m)^\|([^|]*)\|", section)))
    assert set(listed) == raised | {"missing-key"}  # That one is made from another.


def test_each_source_has_a_section_in_the_manual():
    lines = {line for page in PAGES for line in page.read_text("utf-8").splitlines()}
    sources = {path.stem for path in REPO.glob("src/feedline/stages/sources/[a-z]*.py")}
    told = {name for name in sources if f"## {name}" in lines} | {page.stem for page in PAGES}
    assert told >= sources > {"jsonl"}
