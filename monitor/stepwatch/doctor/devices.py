"""Runs the doctor's trainings on each kind of device, and judges what they and the daemon have seen."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stepwatch.client import Client
from stepwatch.doctor import machine
from stepwatch.doctor.findings import Check, Result
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home
from stepwatch.schema.records import Incident, ReplayResult, RunSummary, from_json
from stepwatch.transport import services

CHILD_SECONDS = 300
DELIVERY_SECONDS = 20
_HEALTHY = ("a healthy run", "autocast with GradScaler", "a side-stream prefetcher", "torch.compile")
_COST = "the cost of a step"
_RULES = {"a NaN": "nonfinite-input", "a bad label": "index-out-of-range", "a bad index": "index-out-of-range"}
_REPLAYED = "a bad label"


class _Seen(msgspec.Struct):
    """A line from `trainings.py`."""

    name: str
    version: str = ""
    kinds: list[str] = []
    is_nvidia: bool = False
    unavailable: str | None = None
    error: str | None = None
    is_same: bool = False
    is_alive: bool = False
    sample: int = 0
    bare_seconds: float = 0
    seconds: float = 0


def examine(folder: Path, only: str | None) -> Iterator[Check]:
    """The trainings get a home and a daemon in `folder`, so they leave no run behind and send no alert."""
    with _own_home(folder) as home:
        try:
            client = Client.start(home)
        except StepwatchError as error:
            yield Check("a new daemon", "failed", str(error))
            return
        yield Check("a new daemon", "passed", "it starts and answers")
        try:
            shutil.copy(Path(__file__).with_name("trainings.py"), folder)
            first = _Examination(folder, client, only or "cpu")
            if (torch := first.seen.get("torch")) is None:
                yield Check("torch", "failed", first.ending)
                return
            if only and only not in torch.kinds:
                raise StepwatchError(f"torch has no device {only!r} here; it has {', '.join(torch.kinds)}")
            yield Check("torch", "passed", f"{torch.version}, with {', '.join(torch.kinds)}")
            yield machine.nvml_answers(torch.is_nvidia)
            yield from first.checks()
            for kind in [] if only else torch.kinds[1:]:
                yield from _Examination(folder, client, kind).checks()
        finally:
            if address := services.find(home, "daemon"):
                client.stop()
                services.wait_for_exit(address)


@contextlib.contextmanager
def _own_home(folder: Path) -> Iterator[Home]:
    """With none of the user's settings."""
    before = {name: os.environ.pop(name) for name in [*os.environ] if name.startswith("STEPWATCH_")}
    os.environ["STEPWATCH_HOME"] = str(folder / "home")
    (folder / "stepwatch.toml").touch()
    try:
        yield Home.current()
    finally:
        del os.environ["STEPWATCH_HOME"]
        os.environ.update(before)


class _Examination:
    """Of one kind of device."""

    def __init__(self, folder: Path, client: Client, kind: str) -> None:
        self._folder, self._client, self._kind = folder, client, kind
        self._script = str(folder / "trainings.py"), kind
        output, self._messages = self._python(*self._script)
        lines = [line for line in output.splitlines() if line.startswith('{"name"')]
        self.seen = {seen.name: seen for seen in (msgspec.convert(json.loads(line), _Seen) for line in lines)}
        self.ending = f"the process ended early: {_last_line(self._messages)}"

    def checks(self) -> Iterator[Check]:
        for name in (*_HEALTHY, _COST, *_RULES):
            yield Check(f"{self._kind}: {name}", *self._judge(name))
        yield Check(f"{self._kind}: replay", *self._replay())
        own_error = next((line for line in self._messages.splitlines() if "stepwatch: internal error" in line), None)
        yield Check(f"{self._kind}: internal errors", "failed" if own_error else "passed", own_error or "none")

    def _judge(self, name: str) -> tuple[Result, str]:
        if (seen := self.seen.get(name)) is None:
            return "failed", self.ending
        if seen.unavailable:
            return "not run", seen.unavailable
        if name in _RULES:
            return self._judge_fault(seen)
        if seen.error:
            return "failed", seen.error
        if not ((run := self._run(name)) and run.step):
            return "failed", "the daemon has none of its steps"
        if alarm := self._incident(name, only_faults=name == _COST):
            return "failed", f"a false alarm: {alarm.rule}: {alarm.summary}"
        if name == _COST:
            bare, watched = seen.bare_seconds * 1000, seen.seconds * 1000
            return "measured", f"{bare:.2f} ms bare and {watched:.2f} ms watched, for a tiny model"
        if not seen.is_same:
            return "failed", "the weights or the random numbers differ from those of a bare run"
        return "passed", f"the same weights and random numbers as bare, bit for bit, after {run.step} steps"

    def _judge_fault(self, seen: _Seen) -> tuple[Result, str]:
        if not seen.is_alive:
            return "failed", f"the device can no longer be used: {seen.error}"
        if (fault := self._incident(seen.name)) is None:
            return "failed", f"there is no incident ({seen.error or 'and no error'})"
        if (fault.rule, fault.samples) != (_RULES[seen.name], [seen.sample]):
            return "failed", f"sample {seen.sample} is at fault, but {fault.rule} names {fault.samples or 'none'}"
        if seen.error is None and fault.rule == "index-out-of-range":
            return "failed", "the training went on"
        return "passed", f"sample {seen.sample} is named ({fault.summary}), and the device still works"

    def _replay(self) -> tuple[Result, str]:
        if not ((fault := self._incident(_REPLAYED)) and fault.rule == _RULES[_REPLAYED]):
            return "not run", f"{_REPLAYED} gave no incident to replay"
        script = (*self._script, "--for-replay")
        output, messages = self._python("-m", "stepwatch", "replay", fault.id, "--yes", "--json", "--", *script)
        if not output:
            return "failed", _last_line(messages)
        result = from_json(output.encode(), ReplayResult)
        return "passed" if result.reproduced else "failed", f"{result.verdict}: {result.reason}"

    def _run(self, name: str) -> RunSummary | None:
        """On a busy machine its end may still be in the spool."""
        deadline = time.monotonic() + (DELIVERY_SECONDS if name in self.seen else 0)
        while True:
            run = next((run for run in self._client.runs() if run.name == f"{self._kind}: {name}"), None)
            if (run and run.ended) or time.monotonic() > deadline:
                return run
            time.sleep(0.1)

    def _incident(self, name: str, only_faults: bool = False) -> Incident | None:
        run = self._run(name)
        found = (incident for incident in self._client.incidents() if run and incident.run == run.id)
        return next((incident for incident in found if incident.severity == "fault" or not only_faults), None)

    def _python(self, *arguments: str) -> tuple[str, str]:
        """Its output and its messages."""
        try:
            done = subprocess.run(
                [sys.executable, *arguments],
                cwd=self._folder,
                env=services.unwatched_environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=CHILD_SECONDS,
            )
            output, messages = done.stdout, done.stderr or f"exit status {done.returncode}".encode()
        except subprocess.TimeoutExpired as late:
            output, messages = late.stdout or b"", f"it was stopped after {CHILD_SECONDS} seconds".encode()
        return output.decode(errors="replace"), messages.decode(errors="replace")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
