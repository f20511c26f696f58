"""The dashboard, served as one page. Its policy lets only its own script and style run."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

# They are joined into one script, so each may use what those before it define.
_SCRIPTS = (
    *("formats", "elements", "api", "hold", "table", "charts", "dialogs", "explanation"),
    *("top_line", "traffic", "fleet", "tenants", "workers", "requests", "main"),
)


@cache
def load_page() -> tuple[str, dict[str, str]]:
    """Return the page's HTML, with its script and style inlined, and its response headers."""
    html, style = _read("page.html"), _read("page.css")
    script = "\n".join(['"use strict";', *(_read(f"script/{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    headers = {
        "content-security-policy": policy,
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }
    html = html.replace("<style></style>", f"<style>{style}</style>")
    return html.replace("<script></script>", f"<script>{script}</script>"), headers


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
