"""Functions and data for the tests of transforms."""

import importlib
import itertools
import json
import sys
import textwrap

import pytest
from support.helpers import json_lines

_modules = itertools.count()


def functions(folder, source, name=None):
    """Write a module, import it afresh, and return it. Specs name it as `module.__name__`."""
    name = name or f"user_code_{next(_modules)}"
    (folder / f"{name}.py").write_text(textwrap.dedent(source))
    sys.modules.pop(name, None)
    sys.path.insert(0, str(folder))
    written, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        importlib.invalidate_caches()
        return importlib.import_module(name)
    finally:
        sys.dont_write_bytecode = written
        sys.path.remove(str(folder))


def mapping(module, name, **options):
    return {"type": "map", "fn": f"{module.__name__}:{name}", **options}


def python(module, name, *args):
    return {"type": "python", "target": f"{module.__name__}:{name}", "args": list(args)}


def jsonl(path, rows, **options):
    path.write_text(json_lines(rows))
    return {"type": "jsonl", "path": str(path), **options}


def batch(size):
    return {"type": "batch", "size": size}


def column(batches, name):
    return [value for each in batches for value in each[name]]


def tiny_tokenizer(folder, first=0, template=None):
    """Write a tokenizer with a token for each ASCII character, and return its stage."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    vocabulary = {chr(code): first + code for code in range(128)}
    vocabulary |= {"<s>": first + 128, "</s>": first + 129}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.add_special_tokens(["<s>", "</s>"])
    # Many real files ask for both, which must not reach the samples.
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": template, "bos_token": "<s>", "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return {"type": "tokenize", "tokenizer": str(folder)}


def from_hub(name):
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except Exception:
        pytest.skip(f"{name} cannot be downloaded")


def spelt(ids):
    """Return the text of ids from `tiny_tokenizer`."""
    return "".join({128: "<s>", 129: "</s>", -100: "_"}.get(each) or chr(each) for each in ids)
