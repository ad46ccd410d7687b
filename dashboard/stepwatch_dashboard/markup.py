"""HTML from templates. Users' text goes only here, into charts and into select boxes: the rest reads Markdown."""

from __future__ import annotations

import time
from importlib import resources
from typing import Literal

import streamlit as st

from stepwatch.home.paths import STATE_FILE
from stepwatch.report import html, pictures, wording
from stepwatch.text import differences
from stepwatch.text.explanation import duration, listed

_FILES = resources.files("stepwatch_dashboard")
_STYLE = html.style_sheet() + (_FILES / "templates" / "dashboard.css").read_text(encoding="utf-8")
_SCRIPT = (_FILES / "templates" / "links.js").read_text(encoding="utf-8")
_TEMPLATES = html.environment("stepwatch_dashboard")
_TEMPLATES.filters.update(pace=wording.pace, duration=duration, silence=wording.silence)
_TEMPLATES.filters.update(time_left=wording.time_left, parting=wording.parting)
_TEMPLATES.filters.update(setting=differences.value_text, source_text=differences.source_text)
_TEMPLATES.globals.update(now=time.time, listed=listed, state_file=STATE_FILE)
_TEMPLATES.globals.update(icon=pictures.data_uri("image/svg+xml", (_FILES / "icon.svg").read_bytes()))


def compile_templates() -> None:
    for name in _TEMPLATES.list_templates(["html"]):
        _TEMPLATES.get_template(name)


def begin_page() -> None:
    st.html(f"<style>{_STYLE}</style>")
    # The one place where scripts are allowed. No value of a user's goes into it.
    st.html(f"{render('common.html', 'masthead')}<script>{_SCRIPT}</script>", unsafe_allow_javascript=True)


def name_window(text: str) -> None:
    st.set_page_config(page_title=f"{text} · stepwatch")


def render(template: str, macro: str, *arguments: object) -> str:
    return str(getattr(_TEMPLATES.get_template(template).module, macro)(*arguments))


def show(template: str, macro: str, *arguments: object, width: Literal["stretch", "content"] = "stretch") -> None:
    st.html(render(template, macro, *arguments), width=width)


def notice(text: str) -> None:
    show("common.html", "notice", text)


def title(text: str, remark: str = "", problem: str = "") -> None:
    show("common.html", "title", text, remark, problem)
