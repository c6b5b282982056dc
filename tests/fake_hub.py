"""A fake Hugging Face Hub on a loopback port, with the endpoints that the real client needs."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import constants

from tests.support import read_directory_contents

TOKEN = "hf_fake"
KNOWN_LICENSES = ("mit", "apache-2.0", "cc-by-4.0", "cc-by-nc-4.0", "other")
SHUTDOWN_POLL_SECONDS = 0.005


@dataclass
class Repository:
    """A model repository.

    Attributes:
        private: Whether requests need `TOKEN`.
        commits: The contents of each file by its name, for each commit hash, oldest first.
        tags: The commit hash of each tag.
    """

    private: bool
    commits: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)

    @property
    def head(self):
        """The hash of the latest commit, or None."""
        return next(reversed(self.commits), None)

    @property
    def files(self):
        """The files of the latest commit."""
        return self.commits.get(self.head, {})

    def add_commit(self, files):
        """Add or replace `files` in a new commit, and return its hash."""
        commit = hashlib.sha1(repr((self.head, files)).encode()).hexdigest()
        self.commits[commit] = self.files | files
        return commit


class FakeHub(ThreadingHTTPServer):
    """The server, with attributes that tests set to inject failures.

    Attributes:
        url: The value for `HF_ENDPOINT`.
        repositories: Each `Repository` by its "org/name".
        truncates_downloads: Whether responses for .safetensors files end after their headers.
        rejects_commits: Whether commits fail with HTTP 400.
        creation_error: The status and body with which repository creation fails, or None.
        error_statuses: The HTTP status for GET and HEAD requests, by a substring of their path.
        downloads: The revision and name of each file that has been served.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.truncates_downloads = False
        self.rejects_commits = False
        self.creation_error = None
        self.error_statuses = {}
        self.downloads = []


class RequestHandler(BaseHTTPRequestHandler):
    """The handler of one request to a `FakeHub`."""

    def log_message(self, *_):
        """Discard the access log."""

    def do_POST(self):
        """Validate a card, create a repository, or handle a step of an upload."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self._has_token():
            return self._send_reply(401, {"error": "Invalid credentials in Authorization header"})
        if self.path == "/api/validate-yaml":
            return self._validate_card(json.loads(body)["content"])
        if self.path == "/api/repos/create":
            return self._create_repository(json.loads(body))
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)/main", self.path).groups()
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            files = [file | mode for file in json.loads(body)["files"]]
            return self._send_reply(200, {"files": files})
        return self._create_commit(name, body)

    def do_GET(self):
        """Serve a repository's description or one of its files."""
        for substring, status in self.server.error_statuses.items():
            if substring in self.path:
                return self._send_reply(status, {"error": "Refused"})
        pattern = r"(?:/api/models)?/([^/]+/[^/?]+)(?:/resolve/([^/]+)/([^?]+))?"
        name, revision, file_name = re.match(pattern, self.path).groups()
        repository = self.server.repositories.get(name)
        if not repository or (repository.private and not self._has_token()):
            return self._send_not_found("RepoNotFound")
        if not file_name:
            return self._send_reply(200, {"id": name, "private": repository.private})
        commit = repository.head if revision == "main" else repository.tags.get(revision, revision)
        if commit not in repository.commits:
            return self._send_not_found("RevisionNotFound")
        if file_name not in repository.commits[commit]:
            return self._send_not_found("EntryNotFound", {"X-Repo-Commit": commit})
        content = repository.commits[commit][file_name]
        if self.command == "GET":
            self.server.downloads.append((revision, file_name))
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        return self._send_reply(200, content, {"ETag": etag, "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def _validate_card(self, content):
        match = re.search(r"^license: (.*)$", content, re.M)
        if not match or match[1] in KNOWN_LICENSES:
            return self._send_reply(200, {})
        message = f'"license" must be one of [{", ".join(KNOWN_LICENSES)}]'
        return self._send_reply(400, {"errors": [{"message": message}]})

    def _create_repository(self, request):
        if self.server.creation_error:
            return self._send_reply(*self.server.creation_error)
        name = f"{request['organization']}/{request['name']}"
        if name in self.server.repositories:
            return self._send_reply(409, {"error": "You already created this model repo"})
        is_private = request.get("private") or request.get("visibility") == "private"
        self.server.repositories[name] = Repository(is_private)
        return self._send_reply(200, {"url": f"{self.server.url}/{name}"})

    def _create_commit(self, name, body):
        if self.server.rejects_commits:
            return self._send_reply(400, {"error": "Storage is full"})
        entries = [line["value"] for line in map(json.loads, body.splitlines()[1:])]
        files = {entry["path"]: base64.b64decode(entry["content"]) for entry in entries}
        commit = self.server.repositories[name].add_commit(files)
        url = f"{self.server.url}/{name}/commit/{commit}"
        return self._send_reply(200, {"commitOid": commit, "commitUrl": url})

    def _has_token(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def _send_reply(self, status, body, headers=()):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        is_truncated = self.server.truncates_downloads and self.path.endswith(".safetensors")
        if self.command != "HEAD" and not is_truncated:
            self.wfile.write(content)

    def _send_not_found(self, error_code, headers=()):
        self._send_reply(404, {"error": error_code}, {"X-Error-Code": error_code, **dict(headers)})


@contextmanager
def serve_hub(directory, monkeypatch):
    """Start a `FakeHub`, point the client at it, and remove the delay between its retries.

    Args:
        directory: The parent of the client's new, empty cache, which is named "cache".
        monkeypatch: The `pytest.MonkeyPatch` that restores the client's settings.

    Yields:
        The server.
    """
    monkeypatch.setattr("time.sleep", lambda _: None)
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(SHUTDOWN_POLL_SECONDS,)).start()
        # The client reads these from the environment only when it is imported.
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(directory / "cache"),
            "HF_TOKEN_PATH": str(directory / "token"),
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        try:
            yield server
        finally:
            server.shutdown()


def enable_offline_mode():
    """Return a context manager in which the client behaves as with `HF_HUB_OFFLINE=1`."""
    return mock.patch.object(constants, "HF_HUB_OFFLINE", True)


def upload_directory(hub, name, directory):
    """Create the public repository `name` on `hub`, with the files in `directory`."""
    files = {path.name: content for path, content in read_directory_contents(directory).items()}
    hub.repositories[name] = Repository(private=False)
    hub.repositories[name].add_commit(files)
