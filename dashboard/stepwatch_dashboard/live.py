"""Keeps a page in step with the daemon, and says so while the daemon is away."""

from __future__ import annotations

import functools
from collections.abc import Callable

import streamlit as st

from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home
from stepwatch.transport.client import Client, DaemonUnavailable, NotFound
from stepwatch_dashboard import markup

REFRESH_SECONDS = 1
SETTINGS = ("search", "states", "compared", "tab", "rank", "log", "smoothing", "measure", "layers", "chosen-")
"""How the keys begin of the widgets whose values outlast the daemon's absence."""


def live(draw: Callable[[Client], None]) -> Callable[[], None]:
    """Make a page of `draw`, which is called again every second."""

    @functools.wraps(draw)
    def refresh() -> None:
        try:
            client = current_client()
            st.session_state.update(st.session_state.pop("set aside", {}))
            draw(client)
        except DaemonUnavailable as error:
            # Streamlit forgets the value of a widget that is not drawn.
            settings = {key: value for key, value in st.session_state.items() if str(key).startswith(SETTINGS)}
            st.session_state.setdefault("set aside", settings)
            markup.show("common.html", "away", str(error))
        except NotFound as error:
            markup.show("common.html", "missing", str(error))
        except StepwatchError as error:
            markup.notice(str(error))

    def page() -> None:
        st.fragment(refresh, run_every=REFRESH_SECONDS)()

    return page


def current_client() -> Client:
    home = Home.current()
    if client := Client.find(home):
        return client
    raise DaemonUnavailable(f"no daemon is running for {home.root}")
