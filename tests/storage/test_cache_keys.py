"""The part of a cache's key that stands for users' code."""

import pytest
from support.transforming import functions

from feedline.util.code import code_digest

CODE = """
WORDS = {}
OTHERS = []
WORDS.update(a=1)
OTHERS.append(2)
print("loaded")

def look_up(sample):
    return {"n": WORDS[sample["word"]]}
"""
# Released versions have stored caches under this key.
KEY = "9b237e6a6109355c7aa6fbeed07af3d2"


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("a=1)", "a = 1)  # The first word.", True),
        ("append(2)", "append(3)", True),
        ("loaded", "ready", True),
        ("a=1", "a=2", False),
        ("WORDS.update(a=1)", "", False),
    ],
)
def test_a_stored_key_holds_until_a_call_fills_a_used_table_otherwise(tmp_path, old, new, same):
    module = functions(tmp_path, CODE.replace(old, new))
    assert (code_digest(f"{module.__name__}:look_up", module.look_up) == KEY) == same
