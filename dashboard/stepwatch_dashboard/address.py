"""Keeps the widgets' values in the page's address, so that a shared link, a reload and Back all show the same view.

Each function gives the arguments of a widget whose value is the query parameter `name`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import streamlit as st

Arguments = dict[str, Any]


def arrive() -> None:
    """The browser has come to an address. Widgets with new keys start from it, whatever the old ones held."""
    st.session_state["arrivals"] = st.session_state.get("arrivals", 0) + 1
    st.session_state["unset"] = {}


def put(name: str, value: str) -> None:
    """From a callback, for a widget's value that is chosen elsewhere on the page."""
    st.query_params[name] = value
    arrive()


def text(name: str) -> Arguments:
    return _bound(name, "", value=st.query_params.get(name, ""))


def switch(name: str) -> Arguments:
    return _bound(name, False, value=st.query_params.get(name) == "true")


def fraction(name: str, most: float) -> Arguments:
    """For a slider from 0 to `most`, in hundredths."""
    values = [hundredths / 100 for hundredths in range(round(most * 100) + 1)]
    return _bound(name, 0.0, min_value=0.0, max_value=most, value=values[_index(name, values)])


def one_of(name: str, options: Sequence[object]) -> Arguments:
    """The widget takes `options` itself, so that the type of its value is known."""
    return _bound(name, options[0], index=_index(name, options))


def segment_of(name: str, options: Sequence[str]) -> Arguments:
    return _bound(name, options[0], options=options, default=options[_index(name, options)])


def some_of(name: str, options: Sequence[str], most: int | None = None) -> Arguments:
    chosen = [value for value in dict.fromkeys(st.query_params.get_all(name)) if value in options]
    return _bound(name, [], options=options, default=chosen[:most], max_selections=most)


def _index(name: str, options: Sequence[object]) -> int:
    return next((index for index, option in enumerate(options) if str(option) == st.query_params.get(name)), 0)


def _key(name: str) -> str:
    return f"{name}-{st.session_state['arrivals']}"


def _bound(name: str, unset: object, **arguments: object) -> Arguments:
    st.session_state["unset"][name] = unset
    return {"key": _key(name), "on_change": _write, **arguments}


def _write() -> None:
    """Every widget's value: after two quick changes, the address that came with the second may lack the first."""
    query = {name: st.query_params.get_all(name) for name in st.query_params}
    for name, unset in st.session_state["unset"].items():
        value = st.session_state.get(_key(name))
        if value == unset:
            query.pop(name, None)
        elif value is not None:
            query[name] = value if isinstance(value, list) else ["true" if value is True else str(value)]
    # All at once, which makes one entry in the browser's history.
    st.query_params.from_dict(query)
