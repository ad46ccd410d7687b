"""This process's place: its run and its rank. Both may become clearer after the start."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

import torch.distributed as dist
from msgspec.structs import replace

from stepwatch.home import identity
from stepwatch.home.paths import Home
from stepwatch.probe.lifecycle import children, launch_record
from stepwatch.probe.runtime import torch_compat
from stepwatch.schema.records import Run, RunStatus
from stepwatch.settings import Settings
from stepwatch.system import launchers
from stepwatch.watchdog.status_dir import living


class RunAndRank:
    def __init__(self, home: Home, settings: Settings) -> None:
        self._home = home
        # A pool's worker that asks to be watched is a job of its own, as in a sweep.
        parent_run = None if children.is_helper() else children.inherited
        given = None if children.is_helper() else os.environ.get("STEPWATCH_RUN")
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._default_name = Path(script or "python").stem
        self.is_guest = bool(parent_run or given)
        """`stepwatch run`, or the parent process, has begun the run and will tell how it ends."""
        self.rank = parent_run.rank if parent_run and not launchers.is_spawned_rank() else launchers.rank()
        self.run = (
            replace(identity.latest(home, parent_run.run))
            if parent_run
            else identity.new_run(
                home,
                name=settings.name or self._default_name,
                script=script and str(Path(script).absolute()),
                command=sys.argv,
                owner=settings.owner,
                project=settings.project,
                part_of=given,
            )
        )
        self._first_id = given or (parent_run.run if parent_run else self.run).id
        self._has_group = False

    @property
    def is_provisional(self) -> bool:
        """Its process group, which has yet to form, may choose another run."""
        return not self._has_group and (launchers.world_size() > 1 or launchers.is_spawned_rank())

    def ending_to_tell(self, status: RunStatus) -> RunStatus | None:
        """Rank 0 often works on after the others, so it alone says that all went well."""
        if self.is_guest and status == "interrupted":
            identity.note_move(self._home, self._first_id, self.run, interrupted=True)
        return None if self.is_guest or (self.rank and status == "finished") else status

    def agreed_with_group(self) -> tuple[Run, int] | None:
        """The first rank to ask names the run. This is no collective: it never waits for another rank."""
        if not (dist.is_available() and dist.is_initialized()) or children.is_helper():
            return None
        self._has_group, run, rank = True, self.run, dist.get_rank()
        # MPI has no store, and the host of any other may have gone.
        with contextlib.suppress(RuntimeError, ValueError):
            if dist.get_world_size() > 1 and torch_compat.Feature.RANKS not in torch_compat.missing:
                store = torch_compat.default_store()
                # A store outlives a scoped watch, and may outlive an elastic restart.
                turn = store.add(f"stepwatch/turns/{rank}", 1)
                agreed, attempt = store.compare_set(f"stepwatch/runs/{turn}", "", f"{run.id} {run.attempt}").split()
                run = replace(run, id=agreed.decode(), attempt=int(attempt))
        return run, rank

    def continuing(self, checkpoint: identity.Checkpoint) -> Run | None:
        """The run that goes on from a checkpoint. A job with another name, or beside the original, is a branch."""
        run = self.run
        if run.name not in (checkpoint.name, self._default_name):
            return None
        if run.id == checkpoint.run and run.attempt > checkpoint.attempt:
            return run
        attempt = identity.next_attempt(self._home, checkpoint, run)
        if run.id != checkpoint.run:
            # The other ranks of this launch may have joined it already.
            is_alive = any(status.run.attempt != attempt for status in living(self._home, checkpoint.run))
            if identity.first_answer(self._home, ("is alive", checkpoint.run, attempt), is_alive):
                return None
        return replace(run, id=checkpoint.run, attempt=attempt, name=checkpoint.name)

    def move(self, run: Run, rank: int) -> None:
        before, self.run, self.rank = self.run, run, rank
        if (run.id, run.attempt) != (before.id, before.attempt):
            identity.note_move(self._home, self._first_id, run)
        if run.id != before.id:
            launch_record.copy(self._home, before, run, rank)

    def relabel(self, label: str, text: str) -> None:
        setattr(self.run, label, text)
