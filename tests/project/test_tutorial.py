"""The tutorial, followed from top to bottom."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")
SHOWN_ID = "5516a093"


def test_each_command_prints_what_the_tutorial_shows(workspace):
    script, printed, statuses = workspace.folder / "train.py", "", []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.S):
        if language == "python":
            script.write_text(text)
        elif language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            script.write_text(script.read_text().replace(old, new))
        elif language == "sh":
            for command in text.splitlines():
                words = [workspace.incidents()[0]["id"] if word == SHOWN_ID else word for word in command.split()[1:]]
                answer = ["--yes"] if words[0] in ("check", "replay") else []
                done = workspace.stepwatch(words[0], *answer, *words[1:])
                printed, statuses = done.stdout + done.stderr, [*statuses, done.returncode]
        else:
            assert re.search(".*".join(re.escape(part.strip()) for part in text.split("...")), printed, re.S), printed
    assert statuses == [1, 1, 0, 0, 0, 0, 0]
