"""Repositories on the Hugging Face Hub, read at one commit through its web API."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any
from urllib.parse import quote, unquote, urljoin
from urllib.request import getproxies

from fsspec.utils import glob_translate

from feedline.errors import DataError
from feedline.storage import cache
from feedline.storage.files import File, Forbidden
from feedline.storage.remote.clients import FOLDER, Info, Refused, Reply
from feedline.storage.remote.filesystem import RemoteSystem
from feedline.storage.remote.http import Http
from feedline.storage.remote.retries import Link
from feedline.storage.remote.volley import Target
from feedline.storage.urls import Url, is_commit
from feedline.util.keys import digest

_PATH = re.compile(
    r"hf://(?P<written>(?:(?P<kind>dataset|space|model|kernel)s/)?(?P<name>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?)(?:/(?P<path>.*))?",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class Place:
    written: str
    """The repository and any revision, as the path has them."""
    kind: str
    name: str
    revision: str
    path: str

    @classmethod
    def parse(cls, text: str) -> Place:
        if not (match := _PATH.fullmatch(text)):
            raise DataError(
                f"{Url.parse(text)} is not a path on the Hub. Write "
                "hf://datasets/OWNER/NAME/PATH, or hf://datasets/OWNER/NAME@REVISION/PATH."
            )
        written, kind, name, revision, path = match.groups("")
        return cls(f"hf://{written}", kind or "model", name, unquote(revision), path.strip("/"))

    @property
    def url(self) -> Url:
        revision = self.revision and f"@{quote(self.revision, safe='')}"
        return Url(f"hf://{self.kind}s/{self.name}{revision}/{self.path}".rstrip("/"))


def endpoint_of(options: Mapping[str, Any]) -> str:
    chosen = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    return str(chosen).rstrip("/")


class Hub(Http):
    ranges = True
    advice = (
        "Check the repository's name. A private or gated one needs a token with access to it: "
        "run `hf auth login`, or set HF_TOKEN."
    )

    def __init__(self, url: Url, options: Mapping[str, Any], timeout: float) -> None:
        try:
            from huggingface_hub import constants, get_token
        except ImportError:
            raise DataError('the Hub needs an extra: pip install "feedline[hub]"') from None
        if constants.HF_HUB_OFFLINE:
            raise DataError("HF_HUB_OFFLINE is set. Unset it, or read a local copy.")
        token = options.get("token")
        if token is True or (token is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
            token = get_token()
        self._endpoint = endpoint_of(options)
        own: dict[str, Any] = {"headers": {"Authorization": f"Bearer {token}"} if token else {}}
        if getproxies().keys() & {"http", "https"}:
            own["client_kwargs"] = {"trust_env": True}
        super().__init__(url, {**own, "encoded": True}, timeout)

    def commit(self, url: Url) -> str:
        place = Place.parse(url.public)
        revision = quote(place.revision, safe="")
        found, _ = self._json(f"{self._api(place)}/revision/{revision}?expand=sha")
        if not (isinstance(found, dict) and is_commit(str(found.get("sha")))):
            raise DataError("the reply names no commit. Check HF_ENDPOINT.")
        return str(found["sha"])

    def page(self, url: Url, deep: bool, address: str) -> tuple[list[Any], str]:
        """Return a page of a folder's entries, and the next one's address. "" is the first."""
        place = Place.parse(url.public)
        folder = place.path and f"/{quote(place.path, safe='')}"
        first = f"{self._api(place)}/tree/{place.revision}{folder}?recursive={deep}&expand=False"
        found, after = self._json(address or first)
        try:
            entries = [
                [each["path"], each["size"], each["oid"]]
                if each["type"] == "file"
                else [each["path"], 0, None]
                for each in found
            ]
        except (KeyError, TypeError):
            raise DataError("the reply is no list of files. Check HF_ENDPOINT.") from None
        # A mirror's links name the Hub itself, which must not be sent the mirror's token.
        return entries, after and self._endpoint + after[after.index("/api/") :]

    def get(self, url: Url, start: int, end: int) -> Reply:
        address = self._address(url)
        # The Hub counts each redirect against its rate limit, so a target serves until it expires.
        if (target := self._targets.get(address)) and not target.startswith(f"{address.origin}/"):
            with suppress(Refused):
                span = f"bytes={start}-{end - 1}"
                return self._reply(*self._request("GET", target, {"Range": span}))
        return super().get(address, start, end)

    def target(self, url: Url) -> Target | None:
        return super().target(self._address(url))

    def _address(self, url: Url) -> Url:
        place = Place.parse(url.public)
        name = place.name if place.kind == "model" else f"{place.kind}s/{place.name}"
        return Url.parse(f"{self._endpoint}/{name}/resolve/{place.revision}/{quote(place.path)}")

    def _api(self, place: Place) -> str:
        return f"{self._endpoint}/api/{place.kind}s/{place.name}"

    def _json(self, address: str) -> tuple[Any, str]:
        response, data = self._ask("GET", Url.parse(address))
        body = self._whole(self._reply(response, data))
        try:
            found = json.loads(body)
        except ValueError:
            raise DataError("the reply is not JSON. Check HF_ENDPOINT, and any proxy.") from None
        link = re.search(r'<([^>]*)>\s*;\s*rel="?next', response.headers.get("Link", ""))
        return found, urljoin(address, link[1]) if link else ""


class HubSystem(RemoteSystem):
    """A file keeps its path as it was written, and is read at the commit that was listed."""

    def __init__(
        self,
        options: Mapping[str, Any],
        cache_limit: int | None,
        commits: dict[str, str],
        heads: dict[str, str],
    ) -> None:
        self._endpoint = endpoint_of(options)
        super().__init__(Link({**options, "endpoint": self._endpoint}, Hub), cache_limit)
        self._commits, self._heads = commits, heads
        self._listings: dict[tuple[Url, bool], dict[str, Info]] = {}

    def file(self, path: str) -> File | None:
        place, info = self._look_up(path)
        if info is None or info.folder:
            return None
        return self._file(f"{place.written}/{place.path}", place.url, info)

    def is_folder(self, path: str) -> bool:
        return self._look_up(path)[1] is FOLDER

    def walk(self, folder: str) -> list[File]:
        place = self._pinned(folder)
        return self._files(place, self._listing(place, deep=True), len(place.path))

    def matches(self, pattern: str) -> Sequence[File | str]:
        place = self._pinned(pattern)
        folder = re.split(r"[*?\[]", place.path)[0].rpartition("/")[0]
        rest = place.path[len(folder) :].lstrip("/")
        listed = self._listing(replace(place, path=folder), deep="/" in rest or "**" in rest)
        wanted = re.compile(glob_translate(place.path)).match
        found = {name: info for name, info in listed.items() if wanted(name)}
        folders = [name for name in self._shown(found, len(folder)) if found[name].folder]
        files = self._files(place, found, len(folder))
        return [*files, *(f"{place.written}/{name}" for name in folders)]

    def expect(self, paths: Sequence[str]) -> None:
        """One listing tells of all the files in a folder."""

    def _files(self, place: Place, found: Mapping[str, Info], fixed: int) -> list[File]:
        root = replace(place, path="").url.public
        return [
            self._file(f"{place.written}/{name}", Url(f"{root}/{name}"), found[name])
            for name in self._shown(found, fixed)
            if not found[name].folder
        ]

    def _look_up(self, path: str) -> tuple[Place, Info | None]:
        place = self._pinned(path)
        if not place.path:
            return place, FOLDER
        steps = place.path.split("/")
        above = [replace(place, path="/".join(steps[:count])) for count in range(len(steps))]
        for folder, inside in pairwise([*above, place]):
            if (listed := self._listings.get((folder.url, True))) is not None:
                return place, listed.get(place.path)
            if inside.path not in self._listings.get((folder.url, False), [inside.path]):
                return place, None
        return place, self._listing(above[-1], deep=False).get(place.path)

    def _pinned(self, path: str) -> Place:
        """Return a place whose revision is a commit."""
        place = Place.parse(path)
        if not place.revision and place.written not in self._commits and "/" in place.name:
            # The oldest repositories have no owner, so the second word may be part of the path.
            word, _, rest = place.name.partition("/")
            written = place.written.removesuffix(f"/{rest}")
            short = Place(written, place.kind, word, "", f"{rest}/{place.path}".rstrip("/"))
            try:
                if written not in self._commits:
                    self._resolve(place)
            except DataError as error:
                with suppress(DataError):
                    if isinstance(error, Forbidden) or not error.transient:
                        self._resolve(short)
                if written not in self._commits:
                    raise
            place = short if written in self._commits else place
        return replace(place, revision=self._resolve(place))

    def _resolve(self, place: Place) -> str:
        if place.written not in self._commits:
            url = replace(place, path="", revision=place.revision or "main").url
            key = f"{self._endpoint} {url}"
            commit = place.revision if is_commit(place.revision) else self._heads.get(key)
            if not (commit := commit or self.link.ask(url, Hub.commit)):
                raise DataError(
                    f"{place.written} is not on the Hub. Check the name and the revision; a "
                    "private repository also needs a token: run `hf auth login`, or set HF_TOKEN."
                )
            self._commits[place.written] = self._heads.setdefault(key, commit)
        return self._commits[place.written]

    def _listing(self, place: Place, deep: bool) -> dict[str, Info]:
        """Return a folder's entries. The Hub is asked once for all the processes of a machine."""
        if (place.url, deep) not in self._listings:
            key = digest([Url.parse(self._endpoint).public, place.url.public, deep])
            if (entries := cache.recall("listings", key)) is None:
                with cache.one_at_a_time(key):
                    entries = cache.recall("listings", key)
                    if entries is None and (entries := self._pages(place, deep)):
                        cache.note("listings", key, entries)
            self._listings[place.url, deep] = {
                name: Info(size, f"blob_id {blob}") if blob else FOLDER
                for name, size, blob in entries
            }
        return self._listings[place.url, deep]

    def _pages(self, place: Place, deep: bool) -> list[Any]:
        entries: list[Any] = []
        seen = [""]
        while page := self.link.ask(place.url, lambda hub, url: hub.page(url, deep, seen[-1])):
            entries += page[0]
            if not page[1]:
                return entries
            if page[1] in seen:
                break
            seen.append(page[1])
        if len(seen) > 1:
            raise DataError(
                f"the Hub's listing of {place.url} was interrupted. Try again.", transient=True
            )
        return []
