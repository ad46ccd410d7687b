"""Serves Streamlit's page and scripts so that a first visit is quick, also through a tunnel.

Left alone, the browser searches for the server, fetches each widget's scripts only once the widget has arrived, and
gets 4 MB uncompressed. Whatever is not recognised here goes on to Streamlit, so another release costs only speed.
"""

from __future__ import annotations

import gzip
import re
from pathlib import Path

import streamlit
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

_FILES = Path(streamlit.__file__).with_name("static")
_SCRIPTS = _FILES / "static" / "js"
_TEXT = ("Html", "Button")
_CHARTS = ("ButtonGroup", "Checkbox", "Slider", "ArrowVegaLiteChart")
_WIDGETS = {"/": _TEXT, "/incident": _TEXT, "/run": _TEXT + _CHARTS}
_IMPORT = re.compile(rb'(?:from|import) ?"\./([\w.-]+\.js)"')
_ENTRY = re.compile(r'<script type="module"[^>]* src="\./static/js/([\w.-]+)"></script>')
_VEGA = "embed."
# Streamlit asks in advance for 0.4 MB of icons. The browser still fetches them if a page should show one.
_SETUP = """<script>window.__streamlit = {
  BACKEND_BASE_URL: new URL(".", location).href,
  HOST_CONFIG: {allowedOrigins: [location.origin], useExternalAuthToken: false},
};
document.fonts.load = async () => [];</script>"""
# Has Chromium compile a script on another core while it arrives, and not piecemeal as its functions are first called.
_COMPILE_HINT = b"//# allFunctionsCalledOnLoad\n"
_SCRIPT_HEADERS = {
    "Content-Encoding": "gzip",
    "Vary": "Accept-Encoding",
    "Cache-Control": "private, immutable, max-age=31536000",
}


class Preloading:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._pages: dict[str, str] = {}
        self._scripts: dict[str, bytes] = {}
        index = (_FILES / "index.html").read_text(encoding="utf-8").replace(">Streamlit</title>", ">stepwatch</title>")
        if (entry := _ENTRY.search(index)) is None:
            return
        for path, widgets in _WIDGETS.items():
            names = _with_imports(
                [entry[1], *(file.name for name in widgets for file in _SCRIPTS.glob(f"{name}.*.js"))]
            )
            self._pages[path] = index.replace(entry[0], _SETUP + entry[0] + "".join(map(_tag, names[1:])))
            for name in names:
                if (address := f"/static/js/{name}") not in self._scripts:
                    hint = _COMPILE_HINT if name.startswith(_VEGA) else b""
                    self._scripts[address] = gzip.compress(hint + (_SCRIPTS / name).read_bytes(), 4)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and scope["method"] == "GET":
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if path in self._pages:
                answer = Response(self._pages[path], headers={"Cache-Control": "no-cache"}, media_type="text/html")
            elif path in self._scripts and "gzip" in Headers(scope=scope).get("accept-encoding", ""):
                answer = Response(self._scripts[path], headers=_SCRIPT_HEADERS, media_type="text/javascript")
        await answer(scope, receive, send)


def _tag(name: str) -> str:
    if name.startswith(_VEGA):
        # Run at once, while the browser has nothing to do but wait for Streamlit's own script.
        return f'<script type="module" async crossorigin src="./static/js/{name}"></script>'
    return f'<link rel="modulepreload" crossorigin href="./static/js/{name}">'


def _with_imports(names: list[str]) -> list[str]:
    found = list(names)
    for name in found:
        imported = dict.fromkeys(match.decode() for match in _IMPORT.findall((_SCRIPTS / name).read_bytes()))
        found += [other for other in imported if other not in found and (_SCRIPTS / other).is_file()]
    return found
