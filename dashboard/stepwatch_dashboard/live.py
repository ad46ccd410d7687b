"""Keeps a page in step with the daemon, and says so while the daemon is away."""

from __future__ import annotations

import functools
from collections.abc import Callable

import streamlit as st

from stepwatch.client import Client, DaemonUnavailable, NotFound
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home
from stepwatch_dashboard import address, markup

REFRESH_SECONDS = 1


def live(draw: Callable[[Client], None]) -> Callable[[], None]:
    """Make a page of `draw`, which is called again every second."""

    @functools.wraps(draw)
    def refresh() -> None:
        try:
            draw(current_client())
        except DaemonUnavailable as error:
            markup.show("common.html", "away", str(error))
        except NotFound as error:
            markup.show("common.html", "missing", str(error))
        except StepwatchError as error:
            markup.notice(str(error))

    def page() -> None:
        address.arrive()
        st.fragment(refresh, run_every=REFRESH_SECONDS)()

    return page


def current_client() -> Client:
    home = Home.current()
    if client := Client.find(home):
        return client
    raise DaemonUnavailable(f"no daemon is running for {home.root}")
