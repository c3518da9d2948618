"""Find a Hugging Face tokenizer's files. Nothing here runs code from a repository."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from feedline.errors import DataError
from feedline.storage import cache
from feedline.util.keys import digest

MAIN = "tokenizer.json"
CHAT = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CONVERT = "Save one with transformers: AutoTokenizer.from_pretrained(NAME).save_pretrained(DIR)."


class TokenizerFiles:
    """The files at a path, or else of a repository on the hub, which is asked only if it must be.

    `digest` stands for their content. It is noted in the cache, so that a run whose tokens are all
    cached needs neither the files nor the network.
    """

    def __init__(self, name: str, revision: str | None, folder: Path, chat: bool) -> None:
        self._name, self._revision = name, revision
        self._wanted = (MAIN, *CHAT) if chat else (MAIN,)
        self._files: Mapping[str, bytes] | None = None
        path, key = folder / Path(name).expanduser(), digest([name, revision, chat])
        if path.exists():
            self._files = _read(_beside(path, self._wanted))
        elif not _REPOSITORY.fullmatch(name) or name.lower().endswith(".json"):
            raise DataError(f"{path} does not exist")
        else:
            with suppress(ImportError):
                self._files = self._downloaded()
            if self._files is None and isinstance(noted := cache.recall("tokenizers", key), str):
                self.digest, self._key = noted, key
                return
            self._files = self._files or self._download(f"there is no {path}, and ")
        self.digest = _digest(self._files)
        if not path.exists() and cache.recall("tokenizers", key) != self.digest:
            cache.note("tokenizers", key, self.digest)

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
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        found: dict[str, Path] = {}
        for name in self._wanted:
            try:
                found[name] = Path(hf_hub_download(self._name, name, revision=self._revision))
            except Exception as error:
                unreached = isinstance(error, LocalEntryNotFoundError)
                if isinstance(error, EntryNotFoundError) and not unreached:
                    if name == MAIN:
                        raise DataError(f'"{self._name}" has no {MAIN}. {_CONVERT}') from None
                elif name == MAIN or not unreached:
                    why = "it cannot be reached" if unreached else type(error).__name__
                    raise DataError(
                        f'{before}the hub did not give "{self._name}" ({why}). Check the name, '
                        "and log in if the repository is private or gated."
                    ) from None
        return _read(found)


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
