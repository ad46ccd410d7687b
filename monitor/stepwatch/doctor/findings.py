"""What the doctor has found, and how it is printed."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Literal

from msgspec import Struct

from stepwatch.text.explanation import printable
from stepwatch.text.redaction import scrub

Result = Literal["passed", "failed", "not run", "measured"]


class Check(Struct):
    name: str
    result: Result
    figure: str

    def __post_init__(self) -> None:
        # It is meant to be pasted into a public bug report.
        self.figure = scrub(" ".join(self.figure.split()))
        if len(Path.home().parts) > 1:
            self.figure = self.figure.replace(str(Path.home()), "~")

    def __str__(self) -> str:
        return printable(f"{self.result:9} {self.name}: {self.figure}")


def is_ok(checks: list[Check]) -> bool:
    return all(check.result != "failed" for check in checks)


def summary(checks: list[Check]) -> str:
    counts = Counter(check.result for check in checks)
    return f"{counts['passed']} passed, {counts['failed']} failed, {counts['not run']} not run"
