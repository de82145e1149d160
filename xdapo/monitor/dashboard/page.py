"""Builds the dashboard's HTML, either for the server or as one file with its data inside."""

import base64
import hashlib
import json
import time
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xdapo.checkpoint.folder import file_name, path_of
from xdapo.monitor.dashboard import samples
from xdapo.monitor.dashboard.overview import curves, states
from xdapo.monitor.dashboard.reader import Row, RunReader

_STATIC = Path(__file__).parent / "static"
_SCRIPTS = ("common.js", "charts.js", "samples.js", "app.js")
_MAX_BYTES = 14_000_000
_NEWEST_BYTES, _OLDER_BYTES = 2_000_000, 150_000  # of one file's samples
_RECENT_STEPS = 8


@cache
def _scripts() -> list[str]:
    """Returns the source of the dashboard's own script, and of Plotly's."""
    spec = find_spec("plotly")  # only its script is needed, and importing it is slow
    assert spec and spec.origin
    plotly = Path(spec.origin).parent / "package_data" / "plotly.min.js"
    dashboard = "".join((_STATIC / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return [dashboard, plotly.read_text(encoding="utf-8")]  # the server works while Plotly starts


def render(answers: dict[str, Any] | None = None) -> bytes:
    """Returns the page. A saved one holds `answers`: the server's JSON, by address.

    Its security policy lets only these scripts run, and lets a saved page make no request at all.
    """
    digests = [base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in _scripts()]
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; "
    policy += "script-src " + " ".join(f"'sha256-{digest}'" for digest in digests)
    if answers is None:
        policy += "; connect-src 'self'"
    head, body, tail = (_STATIC / "page.html").read_text(encoding="utf-8").split("<!-- cut -->")
    parts = [
        head,
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        f"<style>{(_STATIC / 'style.css').read_text(encoding='utf-8')}</style>",
        body,
        f'<script type="application/json" id="saved">{as_json(answers)}</script>',
        *(f"<script>{script}</script>" for script in _scripts()),
        tail,
    ]
    return "".join(parts).encode()


def as_json(value: Any) -> str:
    """Returns compact JSON that is safe to put inside a `<script>` element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def snapshot(reader: RunReader) -> bytes:
    """Returns a run's page as one file that needs no server.

    It holds as many samples as fit: first of the newest evaluation and step, then of older ones.
    """
    answers = {"time": time.time(), "states": states([reader]), "curves": curves([reader])}
    answers["grid/0"] = samples.grid(reader)
    evaluations, steps = samples.grid_steps(reader), reader.sample_steps()["step"][-_RECENT_STEPS:]
    newest = [("eval", step) for step in evaluations[-1:]] + [("step", step) for step in steps[-1:]]
    older = [("eval", step) for step in evaluations[:-1]] + [("step", step) for step in steps[:-1]]
    bytes_left = _MAX_BYTES - len(render(answers))
    files: dict[str, list[int]] = {"step": [], "eval": []}
    paths = set()
    for kind, step in newest + older:
        file = file_name(kind, step)
        path = path_of(file)
        paths.add(path)
        if (kind, step) in newest:
            excerpt = _excerpt(reader, file, min(bytes_left, _NEWEST_BYTES))
        else:
            excerpt = reader.cached(path, "excerpt", partial(_excerpt, reader, file, _OLDER_BYTES))
        if (size := len(as_json(excerpt))) <= bytes_left:
            answers |= excerpt
            bytes_left -= size
            files[kind] = sorted([*files[kind], step])
    reader.forget("excerpt", keep=paths)
    return render(answers | {"files/0": files})


def _excerpt(reader: RunReader, file: str, bytes_left: int) -> Row:
    """Returns the answers for as many of a file's first responses as fit in `bytes_left`."""
    excerpt, listing = {}, samples.listing(reader, file)
    for item in listing["rows"]:
        key = f"sample/0/{file}/{item['offset']}"
        whole = samples.sample(reader, file, item["offset"])
        bytes_left -= len(as_json([key, whole, item]))
        if bytes_left <= 0:
            break
        excerpt[key] = whole
    return excerpt | {f"samples/0/{file}": listing | {"rows": listing["rows"][: len(excerpt)]}}
