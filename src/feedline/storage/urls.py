"""Keep the secret parts of a URL apart from the name that is shown and stored."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")

# The second form is a password with a slash in it, as opposed to a port and a path with an @.
_LOGIN = re.compile(r"[^/?]*@|[^/:@\[]*:(?!\d*(?:[/?]|$))[^@]*@")
# In these schemes, a name before an @ is a container or a repository.
_NAMED = re.compile(r"(abfss?|adl|az|wasbs?|oci|hf)://[^/:@]*@", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?\[]")
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|se|st|sp|spr|sv|sr|sk[a-z]+)=.*",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Url:
    public: str
    """Without login and query."""
    login: str = field(default="", repr=False)
    """With its @."""
    query: str = field(default="", repr=False)
    """With its ?. Only web addresses have one: elsewhere that is a wildcard."""

    @classmethod
    def parse(cls, text: str) -> Url:
        if not (scheme := SCHEME.match(text)):
            return cls(text)
        rest = text[scheme.end() :]
        login = match[0] if (match := _LOGIN.match(rest)) and not _NAMED.match(text) else ""
        url = cls(scheme[0].lower() + rest[len(login) :], login)
        if not url.is_web:
            return url
        public, mark, query = url.public.partition("?")
        return cls(public, login, mark + query)

    def __str__(self) -> str:
        # What looks like a query may be a secret even where it is not taken for one.
        return re.sub(r"(://.*?)\?[^/=]*=.*", r"\1?...", self.public)

    @property
    def is_web(self) -> bool:
        return self.public.startswith(("http://", "https://"))

    @property
    def origin(self) -> str:
        return "/".join(self.public.split("/", 3)[:3])

    @property
    def fixed(self) -> int:
        """The number of characters before the first wildcard."""
        match = _WILDCARD.search(self.public, len(self.origin) if self.is_web else 0)
        return match.start() if match else len(self.public)

    @property
    def is_glob(self) -> bool:
        return self.fixed < len(self.public)

    @property
    def selector(self) -> list[str]:
        """The parts of the query that may choose the file, as a signature does not."""
        if not self.query:
            return [""]
        return [part for part in self.query[1:].split("&") if not _SIGNING.fullmatch(part)]

    def whole(self) -> str:
        return self.public.replace("://", f"://{self.login}", 1) + self.query


def public(path: str) -> str:
    """Return a path as it may be shown."""
    return str(Url.parse(path))


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def with_suffix(path: str, suffix: str) -> str:
    url = Url.parse(path)
    return Url(url.public + suffix, url.login, url.query).whole()


def scrub(text: str, url: Url, options: Mapping[str, Any]) -> str:
    """Return a library's or a server's words without anything that may be a credential."""
    text = re.sub(rf"{SCHEME.pattern}[^\s'\"]+", lambda match: public(match[0]), text)
    values = [part.partition("=")[2] or part for part in url.query[1:].split("&")]
    secrets = {*url.login[:-1].split(":"), *values, *_texts(options)}
    secrets |= {unquote(each) for each in secrets}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return text


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if public(value) != value or not SCHEME.match(value):
            yield from (value, *value.split())
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
