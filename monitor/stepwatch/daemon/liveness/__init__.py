"""Notices what a process cannot report itself: its death, a stall, a failing GPU."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from stepwatch.daemon.liveness import conclusions, stalls
from stepwatch.daemon.liveness.known_processes import KnownProcesses, newest_of_each_host, save
from stepwatch.daemon.liveness.local_watchdog import LocalWatchdogs
from stepwatch.daemon.storage import damage
from stepwatch.daemon.storage.merging import labelled_as
from stepwatch.daemon.storage.process_row import ProcessRow
from stepwatch.daemon.storage.store import Store
from stepwatch.home.paths import Home
from stepwatch.rules.process import killed
from stepwatch.schema.records import Envelope, Incident, RunSummary
from stepwatch.schema.summaries import Process
from stepwatch.schema.vitals import Ending, Machine
from stepwatch.watchdog import exit_cause
from stepwatch.watchdog.machine import Host
from stepwatch.watchdog.status_dir import status_dirs_of
from stepwatch.watchdog.watchdog import LONGEST_TICK

GRACE_SECONDS = 1
"""After a death, for the supervisor and the other ranks to have their say."""
RESTART_SECONDS = 60
"""A new daemon's extra allowance: a sender that nobody listened to has slowed down."""
SAVE_SECONDS = 5


@dataclass
class _Watched:
    """Times are on the liveness monitor's own clock, which stands still while the daemon is down or asleep."""

    known: KnownProcesses
    last_ending: float
    has_news: bool = True
    heard: dict[str, float] = field(default_factory=dict)
    saved: dict[str, float] = field(default_factory=dict)


class LivenessMonitor:
    def __init__(self, home: Home, store: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self._home, self._store, self._clock = home, store, clock
        self._host = Host()
        self._local = LocalWatchdogs(home, self._host)
        self._checked_at: float | None = None
        self._now = 0.0
        self._refused_at = 0.0
        """Silence counts only from here: on a full disk, a living process cannot write its heartbeats."""
        # Taken inside the store's lock, and so never held while asking the store.
        self._lock = threading.Lock()
        self._runs: dict[str, _Watched] = {}
        self._found: list[Envelope] = []
        """Kept over a check that fails, since a watchdog tells of a death only once."""

    def record(self, db: sqlite3.Connection, envelope: Envelope, new: Sequence[Incident]) -> None:
        if (vitals := envelope.vitals) is None:
            return
        with self._lock:
            run, process = envelope.run.id, envelope.process
            watched = self._runs.get(run) or self._runs.setdefault(
                run, _Watched(KnownProcesses.load(db, run), self._now)
            )
            before = watched.known.entries.get(process)
            if (entry := watched.known.note(envelope, vitals)) is None:
                return
            watched.heard[process] = self._now
            if before is None and not entry.outcome:
                self._leave_other_runs(db, entry)
            if entry.outcome and (before is None or not before.outcome):
                watched.last_ending = self._now
            has_changed = before is None or _state(before) != _state(entry)
            watched.has_news |= has_changed
            if has_changed or vitals.ending or self._now - watched.saved.get(process, 0) > SAVE_SECONDS:
                watched.saved[process] = self._now
                save(db, entry)

    def note_refused(self, envelope: Envelope) -> None:
        """A death or a stall must be noticed on a full disk too."""
        self._refused_at = self._now
        with contextlib.suppress(sqlite3.OperationalError), self._store.transaction() as db:
            self.record(db, envelope, [])

    def check(self) -> list[Envelope]:
        """Called twice a second, once the spool has been read. The envelopes are accepted like any other."""
        if self._checked_at is None:
            self._begin()
        checked_at, self._checked_at = self._checked_at, self._clock()
        seconds = 0 if checked_at is None else min(self._checked_at - checked_at, LONGEST_TICK)
        self._now += seconds
        self._found += self._local.look(seconds)
        with self._lock:
            runs = list(self._runs.values())
        for watched in runs:
            try:
                self._count_the_silent(watched)
                if watched.has_news:
                    self._found += self._review(watched)
            except sqlite3.OperationalError as error:
                # A write that fails for one run must not hide another's death.
                watched.has_news = True
                if damage.is_suspected(error):
                    raise
        envelopes, self._found = self._found, []
        return envelopes

    def is_waiting(self) -> bool:
        """Whether a process is still expected to report, so that the daemon must stay."""
        return bool(self._runs)

    def processes(self) -> list[Process]:
        """The training processes that are alive. Safe on any thread."""
        with self._lock:
            return [p for watched in self._runs.values() for p in watched.known.processes() if not p.outcome]

    def machines(self) -> list[Machine]:
        """This host, and each one with a living process. Safe on any thread."""
        with self._lock:
            others = [m for watched in self._runs.values() for m in watched.known.machines(only_of_the_living=True)]
        return newest_of_each_host([*others, *filter(None, [self._host.latest])])

    def forget(self, run: str) -> None:
        with self._lock:
            self._runs.pop(run, None)

    def close(self) -> None:
        self._host.close()

    def _begin(self) -> None:
        with self._store.transaction() as db, self._lock:
            for (run,) in db.execute("SELECT DISTINCT run FROM processes WHERE NOT settled").fetchall():
                self._runs.setdefault(run, _Watched(KnownProcesses.load(db, run), self._now))
            for watched in self._runs.values():
                watched.heard = dict.fromkeys(watched.known.entries, self._now + RESTART_SECONDS)
        self._host.start()

    def _leave_other_runs(self, db: sqlite3.Connection, entry: ProcessRow) -> None:
        """A rank may join another's run, and a resumed run the one that it continues."""
        for watched in self._runs.values():
            known = watched.known.entries.get(entry.process)
            if known and known is not entry and not known.outcome and known.vitals.time <= entry.vitals.time:
                save(db, watched.known.end(entry.process, Ending(time=entry.vitals.time, outcome="finished")))
                watched.has_news = True

    def _count_the_silent(self, watched: _Watched) -> None:
        with self._lock:
            silences = [(e, self._now - watched.heard.setdefault(e.process, self._now)) for e in watched.known.living]
        for entry, silence in silences:
            if min(silence, self._now - self._refused_at) > _silence_allowed(entry):
                ending = self._ending_in_a_shared_home(entry) or Ending(
                    time=entry.vitals.time, outcome="killed", silent_seconds=silence
                )
                with self._store.transaction() as db, self._lock:
                    if watched.known.entries.get(entry.process) is entry:
                        save(db, watched.known.end(entry.process, ending))
                        watched.has_news, watched.last_ending = True, self._now

    def _ending_in_a_shared_home(self, entry: ProcessRow) -> Ending | None:
        """A scheduler may end the watchdog together with its process."""
        for directory in status_dirs_of(self._home, entry.run.id, f"{entry.process}-"):
            if ending := directory.ending() or exit_cause.from_signals(directory, entry.vitals.time):
                return ending
        return None

    def _review(self, watched: _Watched) -> list[Envelope]:
        """Whatever the store lacks. It is asked again until it lacks nothing."""
        with self._lock:
            entries, waited = list(watched.known.entries.values()), self._now - watched.last_ending
            if waited < GRACE_SECONDS and any(entry.outcome for entry in entries):
                return []
            watched.has_news = False
        try:
            envelopes, is_settled = self._conclude(watched.known.run, entries, waited)
        except Exception:
            watched.has_news = True
            raise
        has_ended = all(entry.outcome for entry in entries)
        is_stalling = any(e.vitals.checkup and e.vitals.checkup.activity == "stalled" for e in entries if not e.outcome)
        if envelopes or is_stalling or (has_ended and not is_settled):
            watched.has_news = True
        elif has_ended:
            with self._store.transaction() as db, self._lock:
                if not watched.has_news:
                    db.execute("UPDATE processes SET settled = 1 WHERE run = ?", (watched.known.run,))
                    self._runs.pop(watched.known.run, None)
        return envelopes

    def _conclude(self, run_id: str, entries: list[ProcessRow], waited: float) -> tuple[list[Envelope], bool]:
        """What to tell the store, and whether the run's status is as it should be."""
        if not entries or run_id not in self._runs:
            return [], True
        # A run that began on a full disk is not stored yet.
        stored = self._store.run(run_id) or RunSummary(**asdict(entries[0].run))
        known = self._store.incidents_of(run_id)
        incidents = [*conclusions.resolved_incidents(known, entries), *conclusions.new_incidents(known, entries)]
        if stored.exit_code is not None and stored.status in ("preempted", "interrupted"):
            # The supervisor knows better what ended its processes.
            incidents = [i for i in incidents if i.rule != killed.RULE.name or i.resolved_at is not None]
        self._show_stalls(incidents, entries)
        # Under the stored labels, and with no count of its own.
        run = replace(
            labelled_as(stored, entries[0].run), status="running", ended=None, exit_code=None, dropped_steps=0
        )
        # A supervisor's word is final.
        is_open_to_doubt = stored.attempt == run.attempt and stored.exit_code is None
        if is_open_to_doubt and conclusions.was_ended_wrongly(stored, entries):
            self._store.reopen(run_id)
            stored.status = "running"
        ended = conclusions.ended_run(run, entries) if is_open_to_doubt else None
        # The other ranks of a dead one say for themselves that they failed, or were told to stop.
        overrules = ended and ended.status == "killed" != stored.status and any(entry.is_rank for entry in entries)
        is_due = ended is not None and (stored.status == "running" or bool(overrules))
        if ended and is_due and (ended.status != "finished" or waited > conclusions.FINISH_SECONDS):
            return [Envelope(run=ended, process=run_id, incidents=incidents)], False
        return [Envelope(run=run, process=run_id, incidents=incidents)] if incidents else [], not is_due

    def _show_stalls(self, incidents: Sequence[Incident], entries: Sequence[ProcessRow]) -> None:
        for incident in incidents:
            for entry in entries:
                if incident.resolved_at is None and incident.id == stalls.stall_id(entry):
                    for directory in status_dirs_of(self._home, entry.run.id, f"{entry.process}-"):
                        directory.leave_notice(incident)


def _state(entry: ProcessRow) -> object:
    """What an incident may depend on."""
    checkup = entry.vitals.checkup
    return entry.vitals.ending, checkup and (checkup.activity, checkup.gpu_errors)


def _silence_allowed(entry: ProcessRow) -> float:
    tuning, checkup = entry.rules.get(killed.RULE.name, 1.0), entry.vitals.checkup
    # A suspended job's watchdog is suspended too.
    least = 86400 if checkup and checkup.activity == "paused" else killed.SILENT_SECONDS
    return least * (1 if tuning == "off" else tuning)
