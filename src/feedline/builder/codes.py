"""The code of every error and warning. `make docs` writes the manual's page from this table."""

from __future__ import annotations

from functools import partial
from typing import Literal, NamedTuple

from feedline.errors import suggest


class Code(NamedTuple):
    kind: Literal["error", "warning", "error or warning"]
    meaning: str


_error = partial(Code, "error")
_warning = partial(Code, "warning")
_either = partial(Code, "error or warning")


_FILES = {
    "missing-file": _error("The file does not exist."),
    "unreadable-file": _error("The file cannot be read."),
    "no-specs": _error("A folder has nothing to check, or its specs are under another key."),
    "bad-encoding": _error("The file is neither UTF-8 nor UTF-16."),
    "yaml-syntax": _error("The file is not valid YAML."),
    "tab-indent": _error("The file is indented with tabs."),
    "empty-spec": _error("The spec is empty."),
    "not-a-mapping": _error("The spec is not a mapping."),
    "several-documents": _error("The file has more than one YAML document."),
    "duplicate-key": _error("A key is given twice."),
    "bad-key": _error("A key is not text, or a member of a set is a boolean."),
    "unknown-anchor": _error("An alias has no anchor."),
    "bad-merge": _error("The value of `<<` is not a mapping."),
    "unsupported-tag": _error("A value has a tag such as `!!python/object`."),
    "too-deep": _error("Nesting, or a chain of stages or references, is too deep."),
    "too-large": _error("Aliases, interpolations or a sweep expand to too many values."),
    "missing-key": _error("The config has nothing at `--key`."),
}
_COMPOSING = {
    "bad-defaults": _error("A defaults list is not valid, or is in the wrong place."),
    "defaults-cycle": _error("Files include each other."),
    "missing-config": _error("A defaults list or an override names a file that does not exist."),
    "missing-choice": _error("A group's choice is still `???`."),
    "unknown-group": _error("There is no such group."),
    "unused-group": _error("The defaults list does not have this group."),
    "bad-override": _error("An override does not follow Hydra's grammar."),
    "sweep-override": _error("An override is a sweep, where one value is needed."),
    "unknown-override": _error("An override changes or deletes a key that does not exist."),
    "override-exists": _error("`+KEY=VALUE` adds a key that already exists."),
    "override-mismatch": _error("`~KEY=VALUE` finds a different value."),
    "missing-value": _error("A value is still `???`."),
    "bad-interpolation": _error("A `${...}` is not valid."),
    "interpolation-cycle": _error("A `${...}` leads back to itself."),
    "unknown-reference": _error("A `${...}` names a key that does not exist."),
    "unknown-resolver": _error("A `${...}` names a resolver that does not exist."),
    "resolver-failed": _error("A resolver raised an error."),
    "bad-each": _error("A set is not valid, or a `<SET>` or `<SET.KEY>` has no value here."),
    "unset-variable": _either(
        "An environment variable is not set. In a path, without `--data`, this is a warning."
    ),
    "hydra-differs": _warning("With `--key`: Hydra would not read a file or its header."),
    "unused-var": _warning("Nothing reads an entry of `vars`, but one with a close name is read."),
}
_WIRING = {
    "unknown-option": _error("A key is misspelled or in the wrong place."),
    "missing-option": _error("A required option is missing."),
    "bad-value": _error("A value has the wrong type or range, or two options conflict."),
    "unknown-code": _error("`ignore` names something that is not the code of a warning."),
    "bad-stage": _error("A stage is not a mapping."),
    "missing-type": _error("A stage has no `type`."),
    "unknown-type": _error("A stage has a `type` that does not exist."),
    "bad-plugin": _error("A plugin cannot be imported, or fails in its own code."),
    "unknown-input": _error("An input names a stage that does not exist."),
    "unknown-output": _error("An output names a stage that does not exist."),
    "unknown-source": _error("`expect` names a source that does not exist."),
    "cycle": _error("Stages read from each other in a circle."),
    "shared-input": _error("Two stages of one output read from the same stage."),
    "wrong-level": _error("A stage gets the wrong one of samples, packed rows and batches."),
    "endless-input": _error("A stage needs all of an input that never ends."),
    "endless-output": _error("An export needs all of an output that never ends."),
    "finite-input": _error("A stage before `lanes` has an input that would end."),
    "too-many-items": _error(
        "A window or a batch would hold over 250 million items of an endless input, or over "
        "4 billion of any input."
    ),
    "unknown-field": _error("A field does not exist."),
    "bad-expression": _error("An expression is not valid, or does not fit its fields' types."),
    "bad-field": _error("A field has the wrong type for this stage."),
    "field-clash": _error("Inputs disagree about a field, or two fields would get one name."),
    "layout-clash": _error("Mixed inputs disagree about the shape of their rows."),
    "needs-rows": _error("A source that can only be read in order is asked for rows by number."),
    "not-resident": _error("`to_device` cannot keep these fields, or this order, on the device."),
    "random-before-cache": _error("A `cache` would store one result of a random transform."),
    "ambiguous-output": _either(
        "There are several outputs and none is chosen. In `validate`, this is a warning."
    ),
    "unused-stage": _warning(
        "No stage reads this one, and it is not batched, although another output is. If it is an "
        "output, name it under `runner.outputs`. A catalogue's unused sources get no warning."
    ),
    "shadowed-type": _warning(
        "A plugin has the name of a newer built-in stage or export format, and is used instead."
    ),
    "hidden-method": _warning(
        "A plugin's attribute or helper has the name of a method that Feedline may call."
    ),
    "wrong-size": _warning(
        "A plugin changes the number of items but describes the same size, so `len` is wrong."
    ),
    "early-output": _warning("`output` names a stage that comes before the batching."),
    "overlapping-slices": _warning(
        "Two outputs read splits that share rows, or the default output has the same split as "
        "another. You may be training on validation data."
    ),
    "undoes-blocks": _warning("A window over the whole input undoes `shuffle: {blocks: N}`."),
    "forced-transform": _warning(
        "The order depends on a computed field, so every rank computes it for every sample."
    ),
    "unpaired-mask": _warning(
        "Two `decode` stages crop or flip an image and its mask, so they will not match."
    ),
    "map-after-collate": _warning(
        "A `map` comes after `collate`, but runs before the batch is padded and labelled."
    ),
    "not-a-length": _warning(
        "`bucketize` or `filter` uses the length of a path, or of `{bytes, path}`, and not the "
        "length of the content."
    ),
    "dropped-media": _warning("`pack` leaves out images, audio or video."),
}
_DATA = {
    "bad-data": _error(
        "A file is missing or damaged, or a sample does not fit. `feedline.load` raises a "
        "`DataError` for this."
    ),
    "bad-list": _error("The list of `exclude` is missing, or has a line that is not valid."),
    "bad-import": _error("A `fn` or `target` cannot be imported or called."),
    "bad-target": _error("A `target` returns nothing that can be read."),
    "bad-tokenizer": _error("A tokenizer cannot be loaded, or does not work with the `engine`."),
    "missing-extra": _error("A stage needs an extra, such as `feedline[text]`."),
    "empty-input": _error("An input that has a weight is empty."),
    "never-yields": _error("An endless stage would never give anything."),
    "unknown-value": _error("`blend_by` has a weight for a value that no sample has."),
    "unweighted-value": _error("`blend_by` has no weight for a value that some samples have."),
    "expect-broken": _error("The plan breaks a bound in `expect`."),
    "expect-unknown": _error("A figure in `expect` cannot be known from the plan."),
    "no-match": _either(
        "No key of a `join`'s input is in its other source. For a stream, this is a warning "
        "about the first block."
    ),
    "unpinned": _warning("An `hf://` path names no commit, so ranks may list different files."),
    "large-download": _warning("Indexing will download over 1 GB, or unpack over 10 GB."),
    "mixed-splits": _warning("One source reads both training files and test files."),
    "unread-data": _warning(
        "A mix stops with its first input, and leaves over a tenth unread, or some rows of a "
        "stream under `lanes`."
    ),
    "rounded-bound": _warning("A filter's `min` or `max` is a whole number that floats round."),
    "unstable-iterable": _warning("A Python iterable begins with another sample each time."),
    "split-by-rank": _warning("`check_ranks` found that a `python` source differs between ranks."),
    "title-rows": _warning("Lines above the header of a CSV file are left out."),
    "doubtful-header": _warning("The header of a CSV file looks like a row of data."),
    "doubtful-quotes": _warning(
        "In a file separated by tabs or bars, quotes join rows or seem to be part of the text."
    ),
    "text-among-numbers": _warning("A few values, such as `NA`, turn a CSV column into text."),
    "table-in-one-row": _warning("A JSON file holds a whole pandas table in one object."),
    "table-log": _warning("The files belong to a Hudi table, whose log is not read."),
    "stale-index": _warning("A cached index holds values that an earlier release misread."),
    "stale-cache": _warning(
        "A `cache` holds values that an earlier release may have got wrong. Change its `version`."
    ),
    "same-copies": _warning(
        "Samples are chosen by a random transform, so `repeat`'s `copies` are alike."
    ),
    "useless-cache": _warning("A `cache` has no transform before it."),
    "packed-padding": _warning("`pack` packs tokens whose stored `attention_mask` is 0."),
    "dropped-mask": _warning(
        "`pack` or `keep` leaves out a mask, or labels, that keep tokens out of the loss."
    ),
    "uncut-segments": _warning(
        "A source lists segments, but `decode` does not get `offset`, `duration` or `channel`."
    ),
    "lost-depth": _warning("An image of 16 or 32 bits loses almost all its values in 8 bits."),
    "unfinished-audio": _warning("An Ogg file has no end mark, so it may be cut short."),
    "no-labels": _warning("`tokenize`, or truncating, leaves a sample no token to train on."),
    "unknown-role": _warning("A message has a role that `tokenize` does not know."),
    "unused-field": _warning("The tokens leave out a field that seems to belong in them."),
    "unwritten-content": _warning("The chat template leaves out part of a message."),
    "unused-weight": _warning("A message has a weight other than 0 or 1, which is taken as 1."),
    "double-token": _warning("A special token comes twice in a row."),
    "missing-token": _warning("The chat template needs a special token that is not set."),
    "messages-as-text": _warning("`tokenize` reads a list of messages as plain text."),
    "unused-option": _warning("`tokenize` cannot use one of its options."),
    "no-lanes": _warning("A stream has no `lanes`, so every rank reads all of it."),
    "uneven-lanes": _warning("The lanes cannot be shared equally among the ranks."),
    "few-files": _warning("A stream has too few files for its lanes, so data is read repeatedly."),
    "lane-memory": _warning("The lanes of each rank may need a lot of memory."),
}
_RUNNING = {
    "no-device": _error("`to_device` names a GPU that this machine does not have."),
    "stalled": _warning(
        "A transform, or other code of yours, has not returned for `runner.stall_seconds`. "
        "Compiled code that holds the GIL is noticed only with `processes`."
    ),
    "class-per-rank": _warning(
        "`stratify` has more classes than fit in a batch, so a rank may never see some of them. "
        "Set `shuffle_classes: true`."
    ),
    "absent-key": _warning("An expression asks for a key that none of the first samples has."),
    "weights-reset": _warning("A mixer was renamed, so it loses what `set_weights` gave it."),
    "unaligned-labels": _warning("`labels: shift` meets labels of another length than their ids."),
    "unmasked-labels": _warning("`collate` finds its `mask` for one side of a pair only."),
    "unlisted-file": _warning("The list of `exclude` names a file that no source has."),
    "unlisted-row": _warning("The list of `exclude` names a row past the end of its file."),
    "unknown-keys": _warning("A stream leaves out a key that its first block did not have."),
    "not-normalized": _warning("A batch has no tensor with the name that `normalize` gives."),
    "abandoned-epoch": _warning(
        "The loop starts again after a `DataError`, which skips the rest of the epoch."
    ),
    "launcher-ranks": _warning(
        "The rank comes from `srun` or `mpirun`, and there is no process group."
    ),
    "bare-loader": _warning("Lightning was given a loader instead of the `DataModule`."),
    "no-state": _warning(
        "A Lightning checkpoint has no state for this `DataModule`, so the data starts again."
    ),
    "shifted-labels": _warning(
        "The spec has `labels: shift`, and the Hugging Face model may shift them again."
    ),
    "source-restarts": _warning("An edit makes a source start again, which repeats data."),
    "ignored-edit": _warning("An edit has no effect on the resumed run."),
    "late-schedule": _warning(
        "A repeated stage gets a `schedule` in a later pass, so `at` counts from there."
    ),
    "replay-differs": _warning("A window that was open at the save may hold other samples now."),
}
TOPICS = {
    "Files": _FILES,
    "Defaults, overrides and interpolation": _COMPOSING,
    "Options and wiring": _WIRING,
    "With data": _DATA,
    "While training or resuming": _RUNNING,
}
CODES = {code: about for topic in TOPICS.values() for code, about in topic.items()}
WARNINGS = frozenset(code for code, about in CODES.items() if about.kind != "error")
"""What a spec's `ignore` and `validate --ignore` may name."""
PLUGIN = "plugin/"
"""Marks a plugin's own code, which cannot be known before the plugin gives the warning."""


def refusal(code: str) -> tuple[str, str] | None:
    """Return a message and help, if this is not the code of a warning."""
    if code in WARNINGS or code.startswith(PLUGIN):
        return None
    close = suggest(code, WARNINGS, "Codes").partition("Codes: ")[0]
    help = f"{close}Errors cannot be ignored. For a plugin's warning, write {PLUGIN}CODE"
    return f'no warning has the code "{code}"', help
