"""Print docs/reference/codes.md, from the table in feedline.builder.codes."""

from feedline.builder.codes import TOPICS

HEAD = """\
# Codes of errors and warnings

<!-- Made by `make docs` from src/feedline/builder/codes.py. Do not edit. -->

Every finding has a code, as in `error[unknown-option]`. Codes stay the same from release to
release, but the wording of messages may change. `feedline.load` raises a `SpecError` whose
`diagnostics` have the same codes.

## Warnings

To turn a warning off in every command and in `feedline.load`, put `ignore: [CODE]` in the spec.
For one check, use `feedline validate --ignore CODE`. For a plugin's own warning, write
`plugin/CODE`. Errors cannot be turned off."""

if __name__ == "__main__":
    print(HEAD)
    for topic, codes in TOPICS.items():
        print(f"\n## {topic}\n\n| Code | Kind | Meaning |\n|---|---|---|")
        for code, about in codes.items():
            print(f"| `{code}` | {about.kind} | {about.meaning} |")
