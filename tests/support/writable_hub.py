"""A stand-in on loopback for the Hub's side of an upload: accounts, repositories, Git LFS and commits."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

USER = "ada"
WRITE_TOKEN, READ_TOKEN = "hf_" + "madeUpW" * 5, "hf_" + "madeUpR" * 5
SIGNATURE = "signature-of-the-storage"


@dataclass
class Repo:
    private: bool = True
    writable: bool = True
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.safetensors filter=lfs\n"})
    commits: int = 1
    history: dict = field(default_factory=dict)
    """The files of earlier commits, by their ids."""
    branches: dict = field(default_factory=dict)
    """The same, of commits that main does not lead to."""

    @property
    def sha(self):
        return f"{self.commits:040x}"


def is_large(file):
    return file.endswith((".safetensors", ".bin"))


def object_id(file, content):
    if is_large(file):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class WritableHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.storage = {}, {}
        self.requests, self.received = [], []
        """(method, path) of every request, and the id of each large file that arrived whole."""
        self.fault = lambda method, path: None
        """Returns a status, "cut", or None to behave."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        fault, length = hub.fault(self.command, path), int(self.headers["Content-Length"] or 0)
        self.body = self.rfile.read(length // 2 if fault == "cut" else length)
        self.token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        if fault == "cut":
            return
        status, content, *headers = (fault, {"error": "Out of order"}) if fault else self.route(path)
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in (("Content-Length", len(body)), ("Content-Type", "application/json"), *headers):
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_GET

    def route(self, path):
        hub = self.server
        if oid := path.partition("/storage/")[2]:
            assert hashlib.sha256(self.body).hexdigest() == oid
            hub.storage[oid] = self.body
            hub.received.append(oid)
            return 200, {}
        if self.token not in (WRITE_TOKEN, READ_TOKEN):
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/whoami-v2":
            role = "write" if self.token == WRITE_TOKEN else "read"
            return 200, {"name": USER, "orgs": [{"name": "lab"}], "auth": {"accessToken": {"role": role}}}
        if path == "/api/validate-yaml":
            if "license: mine" in json.loads(self.body)["content"]:
                return 400, {"errors": [{"message": '"license" must be one of [mit, other]'}]}
            return 200, {"errors": [], "warnings": []}
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        name, action = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+?)(?:(?:\.git)?/([\w-]+).*)?", path
        ).groups()
        if not (repo := hub.repos.get(name)):
            return 404, {"error": "Repository not found"}, ("X-Error-Code", "RepoNotFound")
        last = path.rpartition("/")[2]
        if action == "resolve":
            return 200, repo.files[path.partition(f"{repo.sha}/")[2]]
        if action == "refs":
            refs = [{"name": sha, "ref": sha, "targetCommit": sha} for sha in (repo.sha, *repo.branches)]
            return 200, {"branches": refs, "tags": [], "converts": [], "pullRequests": []}
        if action == "commits":
            about = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
            return 200, [{"id": sha} | about for sha in (last, *repo.history)]
        if action in (None, "revision"):
            return 200, {
                "id": name,
                "sha": repo.sha,
                "private": repo.private,
                "siblings": self.siblings((repo.history | repo.branches).get(last, repo.files)),
            }
        if not repo.writable:
            return 403, {"error": "You have read access but not the required permissions"}
        actions = {
            "preupload": self.modes,
            "info": self.batch,
            "commit": self.commit,
            "settings": self.settings,
        }
        return (200, {}) if action == "auth-check" else actions[action](name, repo)

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != USER:
            return 403, {"error": "You don't have the rights to create a model under this namespace"}
        self.server.repos[name] = Repo(private=asked.get("private") or asked.get("visibility") == "private")
        return 200, {"url": f"{self.server.url}/{name}"}

    def siblings(self, files):
        return [
            {"rfilename": file, "size": len(content)}
            | (
                {"lfs": {"sha256": object_id(file, content), "size": len(content), "pointerSize": 130}}
                if is_large(file)
                else {"blobId": object_id(file, content)}
            )
            for file, content in files.items()
        ]

    def modes(self, name, repo):
        files = [file["path"] for file in json.loads(self.body)["files"]]
        modes = [
            {"path": file, "uploadMode": "lfs" if is_large(file) else "regular", "shouldIgnore": False}
            | ({"oid": object_id(file, repo.files[file])} if file in repo.files else {})
            for file in files
        ]
        return 200, {"files": modes}

    def batch(self, name, repo):
        hub, objects = self.server, json.loads(self.body)["objects"]
        for wanted in objects:
            if wanted["oid"] not in hub.storage:
                wanted["actions"] = {"upload": {"href": f"{hub.url}/storage/{wanted['oid']}?key={SIGNATURE}"}}
        return 200, {"transfer": "basic", "objects": objects}

    def commit(self, name, repo):
        header, *changes = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", repo.sha) != repo.sha:
            return 412, {"error": "A commit has happened since"}
        repo.history[repo.sha] = dict(repo.files)
        for change in changes:
            kind, value = change["key"], change["value"]
            if kind == "deletedFile":
                del repo.files[value["path"]]
            elif kind == "lfsFile":
                repo.files[value["path"]] = self.server.storage[value["oid"]]
            else:
                repo.files[value["path"]] = base64.b64decode(value["content"])
        repo.commits += 1
        return 200, {"commitOid": repo.sha, "commitUrl": f"{self.server.url}/{name}/commit/{repo.sha}"}

    def settings(self, name, repo):
        asked = json.loads(self.body)
        repo.private = bool(asked.get("private") or asked.get("visibility") == "private")
        return 200, {}
