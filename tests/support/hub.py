"""A stand-in for the Hub on loopback, which serves one folder and can be made to misbehave."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPO = "org/tiny"
COMMIT = "c0ffee" + "0" * 34


class StandInHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        """(method, path, Range) of every request."""
        self.fault = lambda method, path, ranged: None
        """Returns a status, "gated", "cut", "no range", "stall", or None to behave."""
        self.xet = False
        """Whether shards are said to lie in Xet storage. That is under /xet/, and holds nothing."""
        self.stalled, self.closing = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose once they have a header."""

    def replace_the_hub(self, monkeypatch, cache):
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries

    def whole_downloads(self):
        return [
            path
            for method, path, ranged in self.requests
            if (method, ranged) == ("GET", None) and path.endswith(".safetensors")
        ]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path, ranged = unquote(urlsplit(self.path).path), self.headers["Range"]
        self.server.requests.append((self.command, path, ranged))
        self.fault = self.server.fault(self.command, path, ranged)
        folder = self.server.folder
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        if self.fault == "stall":
            self.server.stalled.set()
            self.server.closing.wait()
        elif self.fault == "gated":
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        elif isinstance(self.fault, int):
            self.answer(self.fault, b"")
        elif path in (
            f"/api/models/{REPO}",
            *(f"/api/models/{REPO}/revision/{name}" for name in ("main", "v1", COMMIT)),
        ):
            self.answer(200, json.dumps({"id": REPO, "sha": COMMIT}).encode())
        elif path.startswith(f"/api/models/{REPO}/revision/"):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif path == f"/api/models/{REPO}/tree/{COMMIT}":
            tree = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": "0"}
                for name, file in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif path == "/token":
            access = {"X-Xet-Access-Token": "stand-in", "X-Xet-Token-Expiration": 2**32}
            self.answer(200, b"{}", access | {"X-Xet-Cas-Url": f"{self.server.url}/xet"})
        elif (name := path.removeprefix(f"/{REPO}/resolve/{COMMIT}/")) in files:
            self.send_file(files[name].read_bytes(), ranged)
        else:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def send_file(self, content, ranged):
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if self.server.xet and self.command == "HEAD" and self.path.endswith(".safetensors"):
            headers["X-Xet-Hash"] = hashlib.sha256(content).hexdigest()
            headers["X-Xet-Refresh-Route"] = f"{self.server.url}/token"
        if not ranged or self.fault == "no range":
            return self.answer(200, content, headers)
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", ranged).groups()
        part = content[int(first) : int(last) + 1 if last else None]
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return self.answer(206, part, headers)

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)
