"""A server that speaks the Hugging Face Hub's API, which tests get through the fixture `hub`."""

import hashlib
import json
import re
import shutil
from urllib.parse import parse_qs, quote, unquote

import pytest
from support.servers import Handler, WebServer, serve_http

_REPOSITORY = r"(?P<name>[^/]+(?:/[^/]+)?)"
_API = re.compile(
    rf"/api/(?P<kind>dataset|model)s/{_REPOSITORY}/(?P<verb>revision|tree)"
    r"/(?P<revision>[^/]+)(?:/(?P<path>[^/]+))?"
)
_FILE = re.compile(
    rf"/(?:(?P<kind>dataset)s/)?{_REPOSITORY}/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)"
)


class _HubHandler(Handler):
    def answer(self, status, body=b"", **headers):
        return super().answer(status, body, **vars(self).pop("told", {}), **headers)

    def serve(self, request):
        hub, path = self.server, self.path.partition("?")[0]
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.answer(404)
        name = "datasets/" * (match["kind"] == "dataset") + match["name"]
        if name in hub.renamed:
            moved = self.path.replace(match["name"], hub.renamed[name].removeprefix("datasets/"))
            return self.answer(307, Location=moved)
        known = request.headers["Authorization"] == f"Bearer {hub.token}"
        if (hub.token or name not in hub.revisions) and not known:
            # As on the Hub, a stranger cannot tell a private repository from a missing one.
            return self.answer(401)
        commit = hub.revisions.get(name, {}).get(unquote(match["revision"]))
        inside = unquote(match["path"] or "")
        if commit is None:
            return self.answer(404)
        self.told = {"X-Repo-Commit": commit}
        if not (file := hub.folder / commit / inside).exists():
            return self.answer(404, **{"X-Error-Code": "EntryNotFound"})
        if match["verb"] == "revision":
            return self.answer(200, json.dumps({"id": match["name"], "sha": commit}).encode())
        if match["verb"] == "tree":
            return self.tree(hub.folder / commit, inside, parse_qs(request.query))
        if inside.endswith((".json", ".jinja")):
            return self.send_file(file)
        return self.answer(302, Location=f"{hub.cdn.url}/{commit}/{quote(inside)}?{hub.signature}")

    def tree(self, root, folder, query):
        hub, deep = self.server, query.get("recursive", [""])[0].lower() == "true"
        if not (root / folder).is_dir():
            return self.answer(404)
        paths = sorted((root / folder).glob("**/*" if deep else "*"))
        start, more = int(query.get("cursor", [0])[0]), {}
        if (stop := start + hub.page) < len(paths):
            address = f"{hub.links_to}{self.path.partition('?')[0]}?recursive={deep}&cursor={stop}"
            more["Link"] = f'<{address}>; rel="next"'
        entries = [
            {
                "type": "file" if each.is_file() else "directory",
                "path": str(each.relative_to(root)),
                "size": each.stat().st_size * each.is_file(),
                "oid": hashlib.sha1(each.read_bytes() if each.is_file() else b"").hexdigest(),
            }
            for each in paths[start:stop]
        ]
        return self.answer(200, json.dumps(entries).encode(), **more)


class Hub(WebServer):
    """Lists in pages, and sends all but JSON and templates on to `cdn`, at a signed address.

    `fault`, `requests` and `sent` are those of `WebServer`, here and on `cdn`.
    """

    handler = _HubHandler

    def __init__(self, folder):
        super().__init__(folder)
        self.revisions, self.renamed = {}, {}
        self.page, self.token, self.links_to = 3, None, self.url
        self.signature = "Policy=a%2Fb%3Ac%7E&Signature=1"

    def publish(self, folder, name="datasets/acme/corpus", branch="main"):
        """Commit a copy of a folder to `hf://{name}`, and return the commit."""
        commit = hashlib.sha1(str(len(list(self.folder.iterdir()))).encode()).hexdigest()
        shutil.copytree(folder, self.folder / commit)
        self.revisions.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit

    def asked(self, verb):
        """The requests for a `revision`, a `tree` or a file (`resolve`)."""
        return [each for each in self.requests if f"/{verb}/" in each.path]


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """What `hf://` paths reach. `hub.publish(folder)` makes `hf://datasets/acme/corpus`."""
    constants = pytest.importorskip("huggingface_hub.constants")
    folder, home = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("hub-home")
    with serve_http(folder, Hub) as server, serve_http(folder) as server.cdn:
        server.cdn.fault = lambda request: None if request.query == server.signature else 403
        # No real account's token is read, in this process or in its children.
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(home / "stored"), raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        downloads = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
