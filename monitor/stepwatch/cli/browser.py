"""Opens a link that holds a pass, without putting it on a command line, which other users can read."""

from __future__ import annotations

import html
import os
import sys
import webbrowser

from stepwatch.home.paths import Home, write_private
from stepwatch.text.explanation import say

_REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={link}">
<title>stepwatch</title>
<a href="{link}">Open the dashboard</a>
"""


def open_privately(home: Home, link: str) -> None:
    # With no display, Python would open a text browser in this terminal.
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        return
    # It stays, since the browser may read it after this process has ended. Its pass soon expires.
    page = home.service_file("dashboard", "html")
    try:
        write_private(page, _REDIRECT.format(link=html.escape(link)).encode())
    except OSError:
        return
    # A browser in a Snap or a Flatpak, or on the Windows side of WSL, may have no access to the home.
    say("stepwatch: if the browser cannot open its page, use the link above")
    webbrowser.open(page.as_uri())
