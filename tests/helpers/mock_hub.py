"""A stand-in for the Hugging Face hub on loopback, with an empty cache."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(f"{self.command} {path}")
        if hub.refuses(path):
            return self.answer(429, b"{}", {"RateLimit": '"api";r=0;t=7'})
        for prefix in ("/api", "/datasets", "/models", "/"):
            path = path.removeprefix(prefix)
        owner, name, action, revision, file = [*path.split("/", 4), "", "", "", ""][:5]
        commits = hub.repositories.get(f"{owner}/{name}", {})
        commit = next(reversed(commits), None) if revision in ("", "main") else revision
        files = commits.get(commit, {})
        if not files or (action == "resolve" and file not in files):
            return self.answer(404, b"{}", {})
        if action == "tree":
            listed = [{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files]
            body = json.dumps(listed).encode()
        else:
            body = files.get(file) or json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode()
        hub.fetched.add(file)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        return self.answer(200, body, headers)

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(repositories, folder, monkeypatch):
    """`repositories` holds files' bytes by name, commit and path. The last commit is `main`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repositories, hub.requests, hub.fetched = repositories, [], set()
        hub.refuses, address = lambda path: False, f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setenv("HF_ENDPOINT", address)
        for name, value in {
            "HF_HUB_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "datasets")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
