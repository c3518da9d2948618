"""Print docs/reference/api.md, from signatures and docstrings.

The source is parsed and never imported, so no trainer library has to be installed.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

SRC = Path(__file__).parents[1] / "src"
HEAD = """\
# Python API

<!-- Made by `make docs` from the docstrings. Do not edit. -->

Most programs need only [`load`](#feedlineload) and the [`Loader`](#feedlineloader) that it returns.
The names on this page are [public](compatibility.md). Other modules and attributes may change.

| Type | Is |
|---|---|
| `SpecLike` | the path of a YAML file, a dict, or an OmegaConf `DictConfig` |
| `Ints`, `Array` | a NumPy array of int64; any NumPy array |
| `State` | a stage's state: a dict of JSON values, arrays and chunks |
| `Table` | a dict with a column of values for each field |
"""

# Each section has a module, and names from its `__all__`. No names means all that are left.
SECTIONS = {
    "Loading": [("feedline", "load Loader validate merge_states")],
    "Errors": [("feedline", "FeedlineError SpecError DataError StateError FeedlineWarning")],
    "Several ranks": [("feedline.integrations", "")],
    "Trainers": [
        (f"feedline.integrations.{name}", "") for name in ("lightning", "transformers", "megatron")
    ],
    "Plugins": [
        ("feedline", "register Stage Source FileSource Windowed Mixer Transform Writer"),
        ("feedline", ""),
        ("feedline.testing", ""),
    ],
}
# Objects that a caller is handed, and never has to import.
HANDED = {
    "feedline.errors": "Diagnostic",
    "feedline.contract.upstream": "Upstream",
    "feedline.plan.reader": "Reader",
    "feedline.plan.step": "Generator",
    "feedline.contract.writer": "Part",
}
# The public members. A loader's are all public.
MEMBERS = {
    "Loader": "__iter__ __len__ *",
    "Gathered": "state_dict load_state_dict",
    "Stage": "accepts editable describe asks open close start plan edit need path_of fault warn",
    "Source": "rows fields read_rows identity",
    "FileSource": "suffixes samples",
    "Windowed": "arrange",
    "Mixer": "choose record matched",
    "Transform": "apply reads writes removes fingerprint",
    "Writer": "keeps rows_per_file check encode write finish need",
    "Chunk": "take batched totals",
    "Step": "key generator drop",
    "Upstream": "sizes values",
    "Reader": "read peek",
    "Generator": "permutation uniform",
    "Part": "name",
}
CONSTRUCTED = {"Gathered", "DataModule", "Trainer"}


@functools.cache
def parsed(module: str) -> list[ast.stmt]:
    path = SRC.joinpath(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(file.read_text("utf-8")).body


def name_of(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return getattr(node, "name", "")


def definition(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """Follow imports to the module and statement that define a name."""
    for statement in parsed(module):
        if name_of(statement) == name:
            return module, statement
        for node in ast.walk(statement):
            ours = isinstance(node, ast.ImportFrom) and node.module.startswith("feedline")
            if ours and name in [each.name for each in node.names]:
                return definition(node.module, name)
    return None


def members(module: str, owner: ast.ClassDef) -> Iterator[tuple[ast.stmt, str | None]]:
    """Yield a class's members with their docstrings, and then those of its bases."""
    for node, following in pairwise([*owner.body, None]):
        if isinstance(node, ast.FunctionDef):
            yield node, ast.get_docstring(node)
        elif isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
            yield node, inspect.cleandoc(following.value.value)
    for base in owner.bases:
        found = definition(module, ast.unparse(base))
        if found and isinstance(found[1], ast.ClassDef):
            yield from members(*found)


def parameters(function: ast.FunctionDef) -> list[str]:
    given = function.args

    def shown(each: ast.arg, default: ast.expr | None = None, star: str = "") -> str:
        typed = f"{star}{each.arg}: {ast.unparse(each.annotation)}"
        return f"{typed} = {ast.unparse(default)}" if default else typed

    plain = [each for each in given.args if each.arg != "self"]
    defaults = [None] * (len(plain) - len(given.defaults)) + given.defaults
    found = list(map(shown, plain, defaults))
    if given.vararg or given.kwonlyargs:
        found.append(shown(given.vararg, star="*") if given.vararg else "*")
    found += map(shown, given.kwonlyargs, given.kw_defaults)
    return found + ([shown(given.kwarg, star="**")] if given.kwarg else [])


def signature(name: str, function: ast.FunctionDef, width: int = 1000) -> str:
    returns = ast.unparse(function.returns)
    end = "" if returns == "None" else f" -> {returns}"
    if any("property" in ast.unparse(each) for each in function.decorator_list):
        return f"{name}: {returns}"
    line = f"{name}({', '.join(parameters(function))}){end}"
    if len(line) <= width:
        return line
    return f"{name}(\n" + "".join(f"    {each},\n" for each in parameters(function)) + f"){end}"


def entry(title: str, module: str, name: str) -> Iterator[str]:
    module, node = definition(module, name)
    yield f"### `{title}`"
    if isinstance(node, ast.FunctionDef) or name in CONSTRUCTED:
        made = (each for each in node.body if name_of(each) == "__init__")
        yield f"```py\n{signature(name, next(made, node), width=90)}\n```"
    yield described(title, ast.get_docstring(node))
    wanted = MEMBERS.get(name, "").split()
    if "*" in wanted:
        own = [each for each in map(name_of, node.body) if each and each[0] != "_"]
        wanted = [*wanted[:-1], *own]
    for member in wanted:
        found = (each for each in members(module, node) if name_of(each[0]) == member and each[1])
        statement, text = next(found, (None, None))
        text = described(f"{name}.{member}", text)
        head = signature(member, statement) if isinstance(statement, ast.FunctionDef) else member
        yield f"- **`{head}`**\n\n{textwrap.indent(text, '  ')}"


def described(name: str, text: str | None) -> str:
    if not text:
        raise SystemExit(f"{name} is public, so it needs a docstring")
    return text


def blocks() -> Iterator[str]:
    done = set()
    for section, parts in SECTIONS.items():
        yield f"## {section}"
        for module, names in parts:
            for name in names.split() or ast.literal_eval(definition(module, "__all__")[1].value):
                if (title := f"{module}.{name}") not in done:
                    done.add(title)
                    yield from entry(title, module, name)
    yield "## Objects that you are given"
    for module, name in HANDED.items():
        yield from entry(name, module, name)


if __name__ == "__main__":
    print(HEAD + "\n" + "\n\n".join(blocks()))
