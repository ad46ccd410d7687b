"""The examples in CONTRIBUTING.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "CONTRIBUTING.md"


def examples(heading):
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.S)
