"""Builds the dashboard's HTML, either for the server or as one file with its data inside."""

import base64
import hashlib
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_STATIC = Path(__file__).parent / "static"
# They become one script, so each sees the names of the others.
_SCRIPTS = (
    *("elements.js", "formats.js", "data.js", "view.js"),
    *("plots.js", "charts.js", "headline.js", "runs.js", "settings.js"),
    *("grid.js", "response.js", "compare.js", "samples.js", "app.js"),
)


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
