"""`stepwatch status`, and `stepwatch report` as Markdown."""

import json
import math
import os
import select
import sys

import pytest
from markdown_it import MarkdownIt

from support.workspace import wait_for


def test_status_gives_the_verdicts_on_the_runs_in_progress(site, feed):
    run = feed("[red]drifting\x1b[2J").steps(range(1, 21), epoch=1)
    warning = run.incident("divergence", "warning", step=20)
    ended = feed("long over").end("finished")
    printed = site.stepwatch("status").stdout
    assert "warned    [red]drifting\\x1b[2J  epoch 1, step 20, loss 0.04762" in printed
    assert "warning[divergence] step 20: the divergence summary" in printed
    assert f"stepwatch show {warning.id[:8]}" in printed
    states = {v["run"]["id"]: v["state"] for v in json.loads(site.stepwatch("status", "--json").stdout)}
    assert states[run.id] == "warned"
    assert ended.id not in states


def test_status_in_an_empty_home_starts_nothing(workspace):
    assert workspace.stepwatch("status").stdout == "no runs yet; start one with: stepwatch run train.py\n"
    assert not workspace.home.root.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_status_can_be_watched(site, feed):
    run, shown = feed("watched").steps([1]), bytearray()
    terminal, its_end = os.openpty()
    command = site.start("status", "--watch", stdout=its_end, env={"TERM": "xterm", "LINES": "999", "COLUMNS": "200"})

    def shows(text):
        if select.select([terminal], [], [], 0)[0]:
            shown.extend(os.read(terminal, 1 << 16))
        return text in shown

    try:
        wait_for(lambda: shows(b"watched"))
        run.steps([4321])
        assert wait_for(lambda: shows(b"step 4,321"))
    finally:
        command.kill()
        os.close(terminal)
        os.close(its_end)


def test_a_markdown_report_keeps_users_text_inside_code_blocks(site, feed, tmp_path):
    hostile = "```\n# <b>owned</b> ![x](/x.png)\n````"
    run = feed(hostile).steps(range(1, 101), loss=lambda n: math.nan if n == 100 else 2.5)
    run.incident("divergence", "warning", step=90, summary=hostile)
    fault = run.incident(step=100, summary=hostile, file="a.py", line=8, context=["a", "```", "c"], context_start=7)
    text = site.stepwatch("report", fault.id).stdout
    page = MarkdownIt().enable("table").render(text)
    assert page.count("<h1>") == 1
    assert "<img" not in page and "<b>" not in page
    assert ">    8  ```" in text
    assert "| 99 | 2.5 |  |  |\n| 100 | NaN |" in text
    assert "step 90: warning[divergence]" in text
    assert site.stepwatch("report", fault.id, "--output", tmp_path / "bug.md").returncode == 0
    assert (tmp_path / "bug.md").read_text("utf-8") == text


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["report", "zz"], "there is no incident 'zz'"),
        (["report", "last", "--output", "a.pdf"], "--output must end in .html or .md"),
        (["report", "last", "--output", "nowhere/a.html"], "cannot write nowhere"),
        (["status", "--watch"], "--watch redraws a terminal"),
    ],
)
def test_bad_input_is_one_line(site, feed, arguments, complaint):
    feed().incident()
    done = site.stepwatch(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith(f"stepwatch: {complaint}")
