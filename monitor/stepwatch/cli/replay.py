"""`stepwatch replay`: starts the script as it was started, and collects the verdict from it."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import typer

from stepwatch import sandbox
from stepwatch.cli.supervise import launching
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import MANIFEST_FILE, Home
from stepwatch.home.snapshots import find_snapshot, read_manifest
from stepwatch.schema.records import Incident, ReplayOrder, ReplayResult, from_json
from stepwatch.text.explanation import next_command, printable, say
from stepwatch.transport import services
from stepwatch.transport.client import NotFound, pick

_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "accelerate.commands.launch"),
    *("deepspeed", "srun", "mpirun", "mpiexec"),
}
_ONE_RANK = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "MASTER_PORT"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
    "MASTER_ADDR": "127.0.0.1",
}


def snapshot_of(home: Home, wanted: str, incidents: Callable[[], Sequence[Incident]]) -> Path:
    if not Path(wanted, MANIFEST_FILE).is_file():
        try:
            candidates = [i for i in incidents() if wanted != "last" or i.severity == "fault"]
            incident = pick(candidates, wanted, "incident")
        except NotFound:
            return find_snapshot(home, wanted)
        wanted = incident.caused_by or incident.id
        if incident.caused_by:
            say(f"stepwatch: replaying {wanted[:8]}, the fault that caused {incident.id[:8]}")
        elif not incident.snapshot:
            raise StepwatchError(f"incident {incident.id[:8]} ({incident.rule}) has no snapshot to replay")
    return find_snapshot(home, wanted)


def replay(
    home: Home, folder: Path, script: list[str] | None, *, ask: bool, pdb: bool, refetch: bool, scan: bool
) -> ReplayResult:
    # A snapshot never supplies a command. Only this home's own record of the run does.
    incident = read_manifest(folder).incident
    if incident.severity != "fault":
        raise StepwatchError(f"{incident.id[:8]} is a warning, and only a fault can be replayed")
    launch = home.launch(incident.run)
    if script:
        command, directory = launching.parse_target(script).command, str(Path.cwd())
    elif incident.interactive:
        raise StepwatchError(f"this fault happened in a notebook or at a prompt; open it with {next_command(incident)}")
    elif launch and launch.command:
        command, directory = launch.command, launch.directory
        if launch.redacted:
            say("stepwatch: a secret in the command was not stored. To give it: stepwatch replay ID -- train.py [args]")
    else:
        why = "did not come from a script file" if launch else "was made elsewhere"
        raise StepwatchError(f"this snapshot {why}; name the script yourself: stepwatch replay ID -- train.py [args]")
    command = without_launcher(command)
    say(
        printable(
            f"stepwatch: replay runs your script up to its training loop, in {directory}:\n  {shlex.join(command)}"
        )
    )
    environment = (launch.environment if launch else {}) | services.unwatched_environment()
    environment |= _ONE_RANK if incident.ranks else {}
    with sandbox.prepare(directory) as isolated:
        _get_consent(isolated, ask)
        result_file = isolated.folder / "result.json"
        order = ReplayOrder(
            snapshot=str(folder.absolute()), result_file=str(result_file), pdb=pdb, refetch=refetch, scan=scan
        )
        environment["STEPWATCH_REPLAY"] = msgspec.json.encode(order).decode()
        command, environment = isolated.wrap(command, launching.with_boot(environment))
        # The script's output goes to stderr, so that the verdict stands alone on stdout.
        status = launching.run_child(command, environment, directory, stdout=sys.stderr)
        if result_file.exists():
            return from_json(result_file.read_bytes(), ReplayResult)
    reason = f"the script ended {f'with status {status} ' if status else ''}without reaching the step"
    return ReplayResult(reproduced=False, verdict="could not reproduce", reason=reason)


def _get_consent(isolated: sandbox.Sandbox, ask: bool) -> None:
    say(f"stepwatch: {isolated.protection}")
    if ask and _is_at_a_terminal():
        if not typer.confirm("Go ahead?", err=True):
            raise StepwatchError("the replay was not started")
    elif ask and not isolated.is_enforced:
        raise StepwatchError("your files are not fully protected and there is no terminal to ask on; --yes goes ahead")


def _is_at_a_terminal() -> bool:
    if sys.stdin is None or not sys.stdin.isatty():
        return False
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        # NUL passes for a terminal too, but only a console has a mode.
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(sys.stdin.fileno()))
        return bool(ctypes.windll.kernel32.GetConsoleMode(handle, ctypes.byref(ctypes.c_ulong())))
    return True


def without_launcher(command: list[str]) -> list[str]:
    """The command that one of a launcher's workers ran."""
    through_python = command[1:2] == ["-m"] and len(command) > 2
    launcher = command[2] if through_python else Path(command[0]).stem
    if launcher not in _LAUNCHERS:
        return command
    words = command[3 if through_python else 1 :]
    start = next((at for at, word in enumerate(words) if word.endswith(".py") or word in ("-m", "--module")), None)
    if start is None:
        raise StepwatchError("cannot tell the script from its launcher; use stepwatch replay ID -- train.py [args]")
    python = command[0] if through_python else sys.executable
    return without_launcher([python, "-m" if words[start] == "--module" else words[start], *words[start + 1 :]])


def describe(result: ReplayResult) -> str:
    lines = [f"{result.verdict}: {result.reason}"]
    if scan := result.scan:
        lines.append(
            f"{len(scan.samples):,} of {scan.checked:,} samples have this defect: {' '.join(map(str, scan.samples))}"
        )
        if scan.unresolved:
            lines.append(f"{len(scan.unresolved):,} more could not be judged: {' '.join(map(str, scan.unresolved))}")
    return printable("\n".join(lines))
