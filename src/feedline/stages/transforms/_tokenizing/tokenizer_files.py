"""Find a Hugging Face tokenizer's files. Nothing here runs code from a repository."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.errors import DataError
from feedline.storage import cache
from feedline.util.keys import digest
from feedline.util.text import decoded

MAIN = "tokenizer.json"
CHAT = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
TOOL_USE = "additional_chat_templates/tool_use.jinja"

# GPT-2's and RoBERTa's files name no tokens: `transformers` has these as its classes' defaults.
_FAMILIES = (
    dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
    | {f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")},
)
_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_UNASKED = (
    'The hub cannot be reached, and this machine\'s copy of "%s" has no %s, so it is taken to have '
    "none. To be sure, run once with the network, or give a folder as the tokenizer."
)
_CONVERT = "Save one with transformers: AutoTokenizer.from_pretrained(NAME).save_pretrained(DIR)."


class TokenizerFiles:
    """The files at a path, or else of a repository on the hub, which is asked only if it must be.

    `digest` stands for their content. It is noted in the cache, so that a run whose tokens are all
    cached needs neither the files nor the network.
    """

    def __init__(
        self, name: str, revision: str | None, folder: Path, chat: bool, tools: bool
    ) -> None:
        self._name, self._revision = name, revision
        self._wanted = (MAIN, *CHAT * chat, *[TOOL_USE] * tools)
        self._files: Mapping[str, bytes] | None = None
        path = folder / Path(name).expanduser()
        self._key = key = digest([name, revision, chat, *["tools"] * tools])
        if path.exists():
            self._files = _read(_beside(path, self._wanted))
        elif not _REPOSITORY.fullmatch(name) or name.lower().endswith(".json"):
            raise DataError(f"{path} does not exist")
        else:
            with suppress(ImportError):
                self._files = self._downloaded()
            if self._files is None and isinstance(noted := cache.recall("tokenizers", key), str):
                self.digest = noted
                return
            self._files = self._files or self._download(f"there is no {path}, and ")
        self.digest = _digest(self._files)
        if not path.exists() and cache.recall("tokenizers", key) != self.digest:
            cache.note("tokenizers", key, self.digest)

    @property
    def at_hand(self) -> bool:
        return self._files is not None

    def read(self) -> Mapping[str, bytes]:
        if self._files is None:
            files = self._download("")
            if _digest(files) != self.digest:
                cache.note("tokenizers", self._key, _digest(files))
                raise DataError(
                    f'"{self._name}" has changed on the hub since it was last used. Run again to '
                    "use the new one, or set revision to the old."
                )
            self._files = files
        return self._files

    def _downloaded(self) -> dict[str, bytes] | None:
        from huggingface_hub import try_to_load_from_cache

        found = {
            name: try_to_load_from_cache(self._name, name, revision=self._revision)
            for name in self._wanted
        }
        # None is a file never asked for; one known to be absent has a marker of its own.
        if None in found.values() or not isinstance(found[MAIN], str):
            return None
        return _read({name: Path(path) for name, path in found.items() if isinstance(path, str)})

    def _download(self, before: str) -> dict[str, bytes]:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        found: dict[str, Path] = {}
        # A copy that another tool made has no marks for the files that the repository lacks.
        copied = isinstance(try_to_load_from_cache(self._name, MAIN, revision=self._revision), str)
        # The main file comes last, so that a broken download does not pass for such a copy.
        for name in reversed(self._wanted):
            try:
                found[name] = Path(hf_hub_download(self._name, name, revision=self._revision))
            except Exception as error:
                unreached = isinstance(error, LocalEntryNotFoundError)
                if isinstance(error, EntryNotFoundError) and not unreached:
                    if name == MAIN:
                        raise DataError(f'"{self._name}" has no {MAIN}. {_CONVERT}') from None
                elif unreached and copied and name != MAIN:
                    logging.getLogger("feedline").warning(_UNASKED, self._name, name)
                else:
                    why = "it cannot be reached" if unreached else type(error).__name__
                    raise DataError(
                        f'{before}the hub did not give "{self._name}" ({why}). Check the name, '
                        "and log in if the repository is private or gated."
                    ) from None
        return _read(dict(reversed(found.items())))


def templates(files: Mapping[str, bytes], tools: bool) -> list[str]:
    """Return the chat template, and then any other that is meant for samples with tools."""
    listed = _config(files).get("chat_template")
    named = {"default": listed}
    if isinstance(listed, list):
        named = {each["name"]: each["template"] for each in listed}
    default = decoded(files.get("chat_template.jinja", b"")) or named.get("default")
    if not isinstance(default, str):
        raise DataError("it has no chat template. Give one in chat_template.")
    other = tools and (decoded(files.get(TOOL_USE, b"")) or named.get("tool_use"))
    return [default, other] if other else [default]


def named_tokens(
    files: Mapping[str, bytes], specials: Collection[str]
) -> tuple[dict[str, str | None], dict[str, str]]:
    """Return `eos_token` and its like as the files name them, and the others that are known."""
    named = {}
    for name, token in _config(files).items():
        token = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(token, str | None):
            named[name] = token
    family = next((each for each in _FAMILIES if set(each.values()) == set(specials)), {})
    return named, {name: token for name, token in family.items() if name not in named}


def _config(files: Mapping[str, bytes]) -> dict[str, Any]:
    return {
        **json.loads(files.get("special_tokens_map.json", "{}")),
        **json.loads(files.get("tokenizer_config.json", "{}")),
    }


def _beside(path: Path, names: Sequence[str]) -> dict[str, Path]:
    folder, main = (path, path / MAIN) if path.is_dir() else (path.parent, path)
    if not main.is_file():
        raise DataError(f"{folder} has no {MAIN}. {_CONVERT}")
    return {**{name: folder / name for name in names if (folder / name).is_file()}, MAIN: main}


def _read(paths: Mapping[str, Path]) -> dict[str, bytes]:
    try:
        return {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}") from None


def _digest(files: Mapping[str, bytes]) -> str:
    return digest({name: hashlib.sha256(data).hexdigest() for name, data in files.items()})
