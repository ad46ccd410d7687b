"""The steps that all charts show. They live in the address, so a zoom survives updates and can be shared."""

from __future__ import annotations

import math
import re

import streamlit as st

SELECTION = "zoom"
_STEPS = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")


def current() -> tuple[int, int] | None:
    match = _STEPS.fullmatch(st.query_params.get("steps", ""))
    return (int(match[1]), int(match[2])) if match and int(match[1]) < int(match[2]) else None


def chart_key(name: str) -> str:
    """New after each zoom, which clears the rectangle that was dragged."""
    return f"chart-{name}-{st.session_state.get('zooms', 0)}"


def follow_drag(key: str) -> None:
    dragged = next(iter(st.session_state[key]["selection"].get(SELECTION, {}).values()), None)
    if dragged and min(dragged) < max(dragged):
        st.query_params["steps"] = f"{max(0, math.floor(min(dragged)))}-{math.ceil(max(dragged))}"
        renew_charts()


def reset() -> None:
    st.query_params.pop("steps", None)
    renew_charts()


def control() -> None:
    steps = current()
    label = "Reset zoom" if steps else "Drag to zoom"
    st.button(label, key="unzoom", on_click=reset, disabled=not steps, type="secondary" if steps else "tertiary")


def renew_charts() -> None:
    st.session_state["zooms"] = st.session_state.get("zooms", 0) + 1
