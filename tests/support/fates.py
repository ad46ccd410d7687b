"""Starts tests/scripts/fates.py, and reads what a daemon makes of each fate."""

import subprocess
import sys
from pathlib import Path

from support.workspace import INTERNAL_ERROR, wait_for

SCRIPT = Path(__file__).parents[1] / "scripts" / "fates.py"


class Fates:
    def __init__(self, workspace, client, names, env=None):
        self.folder, self.client = workspace.folder, client
        self.log = self.folder / "fates.log"
        # A stall after 6 seconds.
        environment = workspace.environment({"STEPWATCH_RULES": "stalled=0.1"} | (env or {}))
        with self.log.open("a") as log:
            command = [sys.executable, SCRIPT, *names]
            workspace.adopt(subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log))

    def detail(self, name, until=lambda detail: True):
        def look():
            assert INTERNAL_ERROR not in self.log.read_text()
            run = next((run for run in self.client.runs() if run.name == name), None)
            return run and until(detail := self.client.run(run.id)) and detail

        return wait_for(look, 120)

    def ended(self, name):
        return self.detail(name, lambda detail: detail.verdict.run.status != "running")

    def incident(self, name, until=lambda incident: True):
        (incident,) = self.detail(name, lambda detail: any(map(until, detail.incidents))).incidents
        return incident

    def process(self, name, until):
        return self.detail(name, lambda detail: any(map(until, detail.processes)))

    def exit_status(self, name):
        path = self.folder / f"{name}.exit"
        return int(wait_for(lambda: path.exists() and path.read_text()))

    def tell(self, name):
        (self.folder / f"{name}.go").touch()
