"""The README and the manual: their links lead somewhere, and their examples work."""

import builtins
import functools
import json
import re
import subprocess
import symtable
import sys
from collections import Counter
from urllib.parse import unquote

import pytest
from support.commands import invoke
from support.manual import PAGES, blocks, commands, prose, specs
from support.recipes import REPO, prepared

from feedline.cli import COMMANDS

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# The python blocks that need a model, a file or a server: how many a page has, and their test.
TRAINING = "release/test_training_examples.py::test_the_examples_for_trainers_ranks_and_hydra_run"
RUN_ELSEWHERE = {
    "ci": (1, "cli/test_config_tree.py::test_the_manuals_walk_leads_from_an_empty_repo_to_that_ci"),
    "debugging": (2, "release/test_debugging_guide.py::test_a_spike_is_traced_and_left_out"),
    "distributed": (3, TRAINING),
    "migrating": (1, "integrations/test_megatron_loop.py::test_the_manual_moves_a_run_over"),
    "specs": (1, TRAINING),
    "streaming": (1, "release/test_guides.py::test_a_hub_path_is_streamed_and_resumed"),
    "trainers": (7, TRAINING),
    "tutorial": (2, "release/test_tutorial.py::test_the_tutorial_works_as_written"),
}

# Each block runs as a script would, in a process apart, since some of them register stages.
RUNNER = """
import json, os, sys, types
for folder, name, code in json.load(sys.stdin):
    os.chdir(folder)
    sys.modules["example"] = module = types.ModuleType("example")
    exec(compile(code, name, "exec"), vars(module))
"""


def links(text):
    text = re.sub(r"`[^`]*`", "code", text)
    return re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'\b(?:src|href)="([^"]+)"', text)


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    titles = re.findall(r"(?m)^#+ +(.*?) *$", prose(page))
    slugs = Counter(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


@functools.cache
def flags_of(name):
    """Return the flags in a command's help, each with its choices if it has any."""
    text = invoke(name, "--help").stdout
    found = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)(?: [<\[](\S+\|\S+)[>\]])?", text)
    return {flag: choices and choices.split("|") for flag, choices in found}


def stands_alone(block):
    """Whether a block uses no name, such as `model`, that the reader has to supply."""
    top = symtable.symtable(block.text, "example", "exec")
    defined = {each.get_name() for each in top.get_symbols() if each.is_local()}
    tables, used = [top], set()
    for table in tables:
        tables += table.get_children()
        used |= {each.get_name() for each in table.get_symbols() if each.is_global()}
    return used <= defined | set(dir(builtins))


def run_here(page):
    # On these pages, a block that stands alone still needs what the ones before it have made.
    alone = page.stem not in ("trainers", "tutorial")
    return [block for block in blocks(page, "python") if alone and stands_alone(block)]


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """Return a maker of folders that hold the demo, the recipes, and a page's first spec."""
    demo = tmp_path_factory.mktemp("docs") / "demo"
    assert invoke("init", demo).returncode == 0
    shared = {"demo": demo, "pipelines": prepared(tmp_path_factory), "configs": REPO / "configs"}

    def make(page):
        folder = tmp_path_factory.mktemp(page.stem)
        for name, target in shared.items():
            (folder / name).symlink_to(target)
        for block in specs(page)[:1]:
            (folder / "pipeline.yaml").write_text(block.text, "utf-8")
        return folder

    return make


@each_page
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in links(prose(page)):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_page_is_in_the_readmes_table():
    rows = [line for line in prose(PAGES[0]).splitlines() if line.startswith("|")]
    listed = {link.partition("#")[0] for link in links("\n".join(rows))}
    assert {str(page.relative_to(REPO)) for page in PAGES[1:]} - listed == set()


@pytest.mark.parametrize(
    "block",
    [pytest.param(each, id=f"{page.name}:{each.line}") for page in PAGES for each in specs(page)],
)
def test_every_whole_spec_validates_with_no_warning(block, tmp_path):
    (tmp_path / "spec.yaml").write_text(block.code, "utf-8")
    done = invoke("validate", tmp_path / "spec.yaml", "--strict")
    assert done.returncode == 0, done.stdout + done.stderr


@each_page
def test_every_command_and_flag_exists(page):
    for name, *words in commands(page, "feedline"):
        if name in ("COMMAND", "--help", "--version"):
            continue
        assert name in COMMANDS
        # What follows -- is another program's.
        words = words[: words.index("--")] if "--" in words else words
        for word, following in zip(words, [*words[1:], "VALUE"], strict=False):
            if word.startswith("--"):
                flag, _, value = word.partition("=")
                assert flag in flags_of(name), f"feedline {name}"
                if (choices := flags_of(name)[flag]) and not (value or following).isupper():
                    assert (value or following) in choices
    rules = re.findall(r"(?m)^([\w-]+):", (REPO / "Makefile").read_text("utf-8"))
    for words in commands(page, "make"):
        assert {word for word in words if "=" not in word} <= set(rules)


@pytest.mark.parametrize("name", ["planning", "recipes"])
def test_the_commands_on_the_demo_and_the_recipes_succeed(name, workplace, monkeypatch):
    page = REPO / f"docs/guides/{name}.md"
    monkeypatch.chdir(folder := workplace(page))
    found = commands(page, "feedline", inline=False)
    local = [words for words in found if not re.search("://|tokenizer=", " ".join(words))]
    assert len(local) >= 4
    for words in local:
        saved = words[-1] if ">" in words else None
        done = invoke(*(words[:-2] if saved else words))
        assert done.returncode == 0, (words, done.stderr)
        if saved:
            (folder / saved).write_text(done.stdout, "utf-8")


@each_page
def test_every_python_block_runs_here_or_in_a_named_test(page):
    lines = [block.line for block in blocks(page, "python") if block not in run_here(page)]
    count, test = RUN_ELSEWHERE.get(page.stem, (0, None))
    assert len(lines) == count, f"make the blocks at {lines} stand alone, or list their test"
    if test:
        file, name = test.split("::")
        source = (REPO / "tests" / file).read_text("utf-8")
        assert f"def {name}(" in source and re.search(rf'["/]{page.stem}(\.md)?"', source)


@pytest.mark.parametrize(
    "pages",
    [
        pytest.param([page for page in PAGES if page.stem != "plugins"], id="manual"),
        pytest.param([REPO / "docs/guides/plugins.md"], id="plugins", marks=pytest.mark.slow),
    ],
)
def test_python_blocks_that_stand_alone_run(pages, workplace, monkeypatch):
    jobs = [
        (str(workplace(page)), str(page), block.code) for page in pages for block in run_here(page)
    ]
    assert jobs
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, "-c", RUNNER]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
