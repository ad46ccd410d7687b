"""The processes of one run, as their heartbeats and their watchdogs describe them."""

from __future__ import annotations

import sqlite3
import time

import msgspec
from msgspec.structs import replace

from stepwatch.daemon.storage.process_row import ProcessRow
from stepwatch.schema.records import Envelope
from stepwatch.schema.summaries import Process
from stepwatch.schema.vitals import Ending, Machine, Vitals


class KnownProcesses:
    """Only the latest attempt. The processes of an earlier one are gone, however they went."""

    def __init__(self, run: str, entries: list[ProcessRow]) -> None:
        self.run = run
        self.attempt = max((entry.run.attempt for entry in entries), default=0)
        self.entries = {entry.process: entry for entry in entries if entry.run.attempt == self.attempt}

    @classmethod
    def load(cls, db: sqlite3.Connection, run: str) -> KnownProcesses:
        rows = db.execute("SELECT record FROM processes WHERE run = ?", (run,))
        return cls(run, [msgspec.msgpack.decode(record, type=ProcessRow) for (record,) in rows])

    @property
    def living(self) -> list[ProcessRow]:
        return [entry for entry in self.entries.values() if not entry.outcome]

    def note(self, envelope: Envelope, told: Vitals) -> ProcessRow | None:
        """The entry as it now stands, or None for news of an earlier attempt."""
        if envelope.run.attempt < self.attempt:
            return None
        if envelope.run.attempt > self.attempt:
            self.attempt, self.entries = envelope.run.attempt, {}
        known = self.entries.get(envelope.process)
        entry = self.entries[envelope.process] = ProcessRow(
            run=envelope.run,
            process=envelope.process,
            rank=envelope.rank,
            rules=envelope.rules,
            vitals=_merged(known.vitals, told) if known else told,
            heard=time.time(),
        )
        return entry

    def end(self, process: str, ending: Ending) -> ProcessRow:
        """For an ending that the daemon has concluded itself."""
        entry = self.entries[process]
        entry = self.entries[process] = replace(entry, vitals=replace(entry.vitals, ending=ending))
        return entry

    def processes(self) -> list[Process]:
        entries = [entry for entry in self.entries.values() if not entry.vitals.supervisor]
        return [_process(entry) for entry in sorted(entries, key=lambda entry: (entry.rank, entry.vitals.pid))]

    def machines(self, only_of_the_living: bool = False) -> list[Machine]:
        checkups = [entry.vitals.checkup for entry in (self.living if only_of_the_living else self.entries.values())]
        return newest_of_each_host([checkup.machine for checkup in checkups if checkup and checkup.machine])


def save(db: sqlite3.Connection, entry: ProcessRow) -> None:
    values = (entry.run.id, entry.process, msgspec.msgpack.encode(entry))
    db.execute("INSERT OR REPLACE INTO processes VALUES (?, ?, 0, ?)", values)


def newest_of_each_host(machines: list[Machine]) -> list[Machine]:
    newest = {machine.host: machine for machine in sorted(machines, key=lambda machine: machine.time)}
    return [newest[host] for host in sorted(newest)]


def _merged(known: Vitals, told: Vitals) -> Vitals:
    """The process and its watchdog each tell a part, and either may be heard late."""
    older, newer = (known, told) if told.time >= known.time else (told, known)
    position = max(filter(None, (newer.position, older.position)), key=lambda found: found.time, default=None)
    watchdoged = max(newer, older, key=lambda vitals: vitals.checkup.time if vitals.checkup else -1)
    checkup = watchdoged.checkup
    if checkup and checkup.activity not in ("training", "paused") and position != watchdoged.position:
        # It has moved on since the watchdog looked.
        checkup = replace(checkup, activity="training", quiet_seconds=0, scene=None)
    # A process that is heard after its ending has been cut off for a while, or has begun to be watched anew.
    ending = told.ending or (known.ending if told.time <= known.time else None)
    if known.ending and ending and ending.outcome == "finished" and not known.ending.silent_seconds:
        ending = known.ending
    return replace(newer, position=position, checkup=checkup, ending=ending)


def _process(entry: ProcessRow) -> Process:
    process = Process(run=entry.run.id, rank=entry.rank, host=entry.run.host, pid=entry.vitals.pid, heard=entry.heard)
    process.outcome = entry.outcome
    if checkup := entry.vitals.checkup:
        process.activity, process.quiet_seconds = checkup.activity, checkup.quiet_seconds
        process.usage, process.gpus = checkup.usage, checkup.gpus
    return process
