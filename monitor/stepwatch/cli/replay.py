"""`stepwatch replay`: starts the script as it was started, and collects the verdict from it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from stepwatch import sandbox
from stepwatch.cli.check import check
from stepwatch.cli.rerunning import ONE_RANK, as_typed, get_consent, without_launcher
from stepwatch.cli.supervise import launching
from stepwatch.client import NotFound, pick
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import MANIFEST_FILE, Home
from stepwatch.home.snapshots import find_snapshot, read_manifest
from stepwatch.rules.registry import rule_named
from stepwatch.schema.records import Incident, ReplayOrder, ReplayResult, Scan, from_json
from stepwatch.settings import Settings
from stepwatch.text.explanation import next_command, printable, say
from stepwatch.transport import services


def snapshot_of(home: Home, wanted: str, incidents: Callable[[], Sequence[Incident]]) -> Path:
    if not Path(wanted, MANIFEST_FILE).is_file():
        try:
            candidates = [i for i in incidents() if wanted != "last" or i.severity == "fault" or i.replayable]
            incident = pick(candidates, wanted, "incident")
        except NotFound:
            return find_snapshot(home, wanted)
        if wanted == "last":
            # A later run may have had none, and the user may think of that one.
            say(printable(f"stepwatch: the last incident is {incident.id[:8]}, {incident.rule} in {incident.run_name}"))
        wanted = incident.caused_by or incident.id
        if incident.caused_by:
            say(f"stepwatch: replaying {wanted[:8]}, the fault that may have caused {incident.id[:8]}")
        elif not incident.snapshot:
            raise StepwatchError(f"incident {incident.id[:8]} ({incident.rule}) has no snapshot to replay")
    return find_snapshot(home, wanted)


def replay(
    home: Home, folder: Path, script: list[str] | None, *, ask: bool, pdb: bool, refetch: bool, scan: bool
) -> ReplayResult:
    # A snapshot never supplies a command. Only this home's own record of the run does.
    incident = read_manifest(folder).incident
    if incident.severity != "fault" and not incident.replayable:
        raise StepwatchError(f"{incident.id[:8]} is a warning, and only a fault or a spike can be replayed")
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
        printable(f"stepwatch: replay runs your script up to its training loop, in {directory}:\n  {as_typed(command)}")
    )
    environment = (launch.environment if launch else {}) | services.unwatched_environment()
    environment |= ONE_RANK if incident.ranks else {}
    with sandbox.prepare(directory) as isolated:
        get_consent(isolated, ask)
        result_file = isolated.folder / "result.json"

        def run(*, waits: bool) -> ReplayResult:
            result_file.unlink(missing_ok=True)
            order = ReplayOrder(
                snapshot=str(folder.absolute()), result_file=str(result_file), pdb=pdb, refetch=refetch, waits=waits
            )
            ours = {"STEPWATCH_REPLAY": msgspec.json.encode(order).decode()}
            wrapped = isolated.wrap(command, launching.with_boot(environment | ours))
            # The script's output goes to stderr, so that the verdict stands alone on stdout.
            status = launching.run_child(*wrapped, directory, stdout=sys.stderr)
            if result_file.exists():
                return from_json(result_file.read_bytes(), ReplayResult)
            reason = f"the script ended {f'with status {status} ' if status else ''}without reaching the step"
            return ReplayResult(reproduced=False, verdict="could not reproduce", reason=reason)

        result = run(waits=False)
        if not result_file.exists():
            return result
        if result.had_other_rows and not result.reproduced:
            say("stepwatch: the failed batch had another size; starting the script again, to wait for such a batch")
            result = again if (again := run(waits=True)).reproduced else result
    if scan:
        result.scan = _scan(folder, command, environment, directory)
    return result


def _scan(folder: Path, command: list[str], environment: dict[str, str], directory: str) -> Scan | None:
    """A check with the snapshot's weights, cut down to the incident's dataset and rule."""
    manifest = read_manifest(folder)
    incident, defect, place = manifest.incident, manifest.defect, manifest.batch.fetched_at
    declared = defect if rule_named(incident.rule).needs_declared_range else None
    settings = Settings(valid={declared.field: (declared.low, declared.high)} if declared else {})
    weights = folder.absolute() if manifest.weights == "before-update" else None
    result = check(command, environment, directory, settings, ask=None, snapshot=weights)
    used = [at for at, each in enumerate(result.datasets) if each.length and incident.phase in each.phases]
    same = [each for each in result.defects if each.rule == incident.rule and each.dataset in used]
    used.sort(key=lambda at: place is None or result.datasets[at].length != place.dataset_size)
    if not used:
        say("stepwatch: cannot scan: the step has no loader with indices")
        return None
    dataset, samples = result.datasets[used[0]], [each.sample for each in same if each.dataset == used[0]]
    return Scan(checked=dataset.checked, samples=[s for s in samples if s is not None], unresolved=dataset.unresolved)


def describe(result: ReplayResult) -> str:
    lines = [f"{result.verdict}: {result.reason}"]
    if scan := result.scan:
        lines.append(
            f"{len(scan.samples):,} of {scan.checked:,} samples have this defect: {' '.join(map(str, scan.samples))}"
        )
        if scan.unresolved:
            lines.append(f"{len(scan.unresolved):,} more could not be judged: {' '.join(map(str, scan.unresolved))}")
    return printable("\n".join(lines))
