"""Marks on the loss curve where it jumps. Choosing one lists the samples of its step."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

import msgspec
import streamlit as st

from stepwatch.report.wording import NO_SAMPLES
from stepwatch.schema.summaries import StepsWanted, Stretch
from stepwatch_dashboard import address, markup
from stepwatch_dashboard.axis import CHOICE, TIP, WARN, Rows, Spec, X, layer, quantity, steps_text
from stepwatch_dashboard.curves import Line
from stepwatch_dashboard.views.scope import Scope

EARLIER, FEWEST_EARLIER = 24, 8
"""A point is compared with this many before it."""
DEVIATIONS = 8
"""Median absolute deviations above their median. For normal noise that is 5.4 standard deviations."""
LEAST_RISE = 0.2
BUMPS_ARE_USUAL_FROM, TIMES_A_USUAL_BUMP = 3, 5
"""A loss near 0 has many small bumps. A height that this many earlier points have reached is a usual one."""
FURTHER_RISE = 10
"""Right after a high point, only one that rises this many times as far is a new jump."""
MOST_MARKS = 16
MOST_LISTED = 1024


def find(stretches: Sequence[Stretch], name: str) -> list[Stretch]:
    """Of a rise that lasts, only the beginning, whose batch may have caused it."""
    finite = [stretch for stretch in stretches if stretch.values[name].count]
    peaks, found, last_rise = [stretch.values[name].max for stretch in finite], [], 0.0
    for at in range(FEWEST_EARLIER, len(peaks)):
        earlier = peaks[max(0, at - EARLIER) : at]
        usual = statistics.median(earlier)
        deviation = statistics.median(abs(peak - usual) for peak in earlier)
        rise = peaks[at] - usual
        usual_bump = sorted(earlier)[-BUMPS_ARE_USUAL_FROM] - usual
        is_high = rise > max(DEVIATIONS * deviation, LEAST_RISE * abs(usual), TIMES_A_USUAL_BUMP * usual_bump)
        if is_high and rise > FURTHER_RISE * last_rise:
            found.append((rise, finite[at]))
        last_rise = rise if is_high else 0
    return [stretch for _, stretch in sorted(found, key=lambda each: -each[0])[:MOST_MARKS]]


def marks(line: Line, scope: Scope) -> tuple[Spec, Rows]:
    rows = [
        {
            "x": scope.axis.clamp((stretch.first + stretch.last) / 2),
            "peak": stretch.values[line.name].max,
            "steps": f"{stretch.first}-{stretch.last}",
            "tip": f"The loss jumps at step {steps_text(stretch.first, stretch.last)}. Click to list the samples.",
        }
        for stretch in find(line.stretches, line.name)
        # A new model begins with a high loss.
        if not any(stretch.first <= start <= stretch.last for start in scope.axis.trials)
    ]
    ring: Spec = {
        "type": "point",
        "size": 130,
        "stroke": WARN,
        "fill": "transparent",
        "opacity": 1,
        "cursor": "pointer",
        "ariaRoleDescription": "jump",
    }
    choice = {"name": CHOICE, "select": {"type": "point", "fields": ["steps"], "toggle": False}}
    return layer("extra", ring, x=X, y=quantity("peak"), tooltip=TIP) | {"params": [choice]}, rows


def show_samples(scope: Scope) -> None:
    """Of the step in the address. Of a range, the step with the highest loss."""
    hint = "Click a ring on the loss curve, or type a step"
    text = st.text_input("Samples of step", placeholder=hint, width=380, **address.text("at")).strip()
    if not text:
        return
    if not (match := re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text.replace(",", ""))):
        markup.notice("Type a step, such as 120, or a range, such as 100-150.")
        return
    first, last = sorted((int(match[1]), int(match[2] or match[1])))
    step = _highest(scope, first, last)
    if found := [*scope.client.samples(scope.run, StepsWanted(first=step, last=step))]:
        markup.show("run.html", "samples", scope.run, found, steps_text(first, last) * (first < last), MOST_LISTED)
    else:
        markup.notice(f"Step {step:,}: {NO_SAMPLES}.")


def _highest(scope: Scope, first: int, last: int) -> int:
    while first < last:
        series = scope.client.series(scope.run, "curves", msgspec.structs.replace(scope.window, first=first, last=last))
        known = [stretch for stretch in series.stretches if "loss" in stretch.values]
        top = max(
            known, key=lambda s: (s.values["loss"].nan + s.values["loss"].inf > 0, s.values["loss"].max), default=None
        )
        if top is None:
            break
        if top.first <= first and top.last >= last:
            # The steps were thinned, and the daemon has kept the highest ones.
            kept = scope.client.samples(scope.run, StepsWanted(first=first, last=last, rank=scope.window.rank))
            return next((each.step for each in kept if each.loss == top.values["loss"].max), first)
        first, last = max(first, top.first), min(last, top.last)
    return first
