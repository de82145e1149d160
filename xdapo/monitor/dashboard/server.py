"""Serves the live page on loopback. No part of an address is ever used as a path."""

import gzip
import re
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

from xdapo.monitor.dashboard import samples
from xdapo.monitor.dashboard.grid import grid
from xdapo.monitor.dashboard.overview import curves, states
from xdapo.monitor.dashboard.page import as_json, render
from xdapo.monitor.dashboard.reader import SAMPLE_FILE, RunReader
from xdapo.monitor.dashboard.search import index_of
from xdapo.monitor.dashboard.settings import describe

# Any port, as an SSH tunnel may change it. Under another name, another site could read the page.
_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_RUN_ADDRESS = re.compile(
    rf"/api/(?P<what>\w+)/(?P<run>\d{{1,6}})(/(?P<file>{SAMPLE_FILE.pattern})(/(?P<at>\d{{1,15}}))?)?"
)


class Dashboard(ThreadingHTTPServer):
    """The HTTP server of the page, and of the JSON that the page polls."""

    def __init__(self, readers: list[RunReader], port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.readers = readers

    def answer(self, address: str) -> Any:
        """Returns the JSON value for an `/api/` address, or None if there is none."""
        address, _, query = address.partition("?")
        options = dict(parse_qsl(query))
        if address == "/api/states":
            return states(self.readers)
        if address == "/api/curves":
            return curves(self.readers, seeds_apart=options.get("seeds") == "apart")
        parts = _RUN_ADDRESS.fullmatch(address)
        if not parts or int(parts["run"]) >= len(self.readers):
            return None
        reader = self.readers[int(parts["run"])]
        match parts["what"], parts["file"], parts["at"]:
            case "files", None, None:
                return reader.sample_steps()
            case "settings", None, None:
                return describe(reader)
            case "grid", None, None:
                return grid(reader)
            case "grid", str(file), None if file.startswith("eval-"):
                return grid(reader, steps=[int(file.removeprefix("eval-"))])
            case "samples", str(file), None:
                return index_of(reader, file).listing(options.get("problem"))
            case "search", str(file), None:
                return index_of(reader, file).search(options.get("text", ""))
            case "sample", str(file), str(offset):
                return samples.sample(reader, file, int(offset))
        return None


class _Handler(BaseHTTPRequestHandler):
    """Serves one GET request, if it was addressed to localhost."""

    server: Dashboard

    def do_GET(self) -> None:
        with suppress(ConnectionError):
            address = self.path.partition("?")[0]
            if not _LOCAL_HOST.fullmatch(self.headers.get("Host", "")):
                self.send_error(HTTPStatus.FORBIDDEN, "open it as localhost")
            elif address == "/":
                self._send(render(), "text/html")
            elif (answer := self.server.answer(self.path)) is not None:
                self._send(as_json(answer).encode(), "application/json")
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

    def _send(self, body: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        if "gzip" in self.headers.get("Accept-Encoding", ""):  # it is often read through a tunnel
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        """Logs nothing, since the page polls every two seconds."""
