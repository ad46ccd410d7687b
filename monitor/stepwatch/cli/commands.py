"""Each command's options, and a call to whatever does its work."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from stepwatch.access import links
from stepwatch.cli import dashboard_commands
from stepwatch.cli.alerts import alerts
from stepwatch.cli.daemon import daemon
from stepwatch.cli.diff import diff, trials
from stepwatch.cli.doctor import doctor
from stepwatch.cli.samples import samples
from stepwatch.cli.shared import RUN_HELP, AsJson, named, print_json, read_records
from stepwatch.cli.wait import wait
from stepwatch.errors import StepwatchError
from stepwatch.home import spool
from stepwatch.home.paths import Home
from stepwatch.text.explanation import explain, say

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Watch PyTorch training, and find the sample, operation and line that broke it.",
)
app.add_typer(daemon, name="daemon")
app.add_typer(alerts, name="alerts")

IncidentId = Annotated[
    str, typer.Argument(metavar="ID", help="An incident's id, the first characters of its id, or `last`.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"stepwatch {version('stepwatch')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(context: typer.Context) -> None:
    """Run a training script as `python` would, and watch it."""
    from stepwatch.cli.run import run

    run(context.args)


@app.command()
def replay(
    incident_id: Annotated[
        str,
        typer.Argument(
            metavar="ID", help="An incident's id, the first characters of its id, `last`, or a snapshot folder."
        ),
    ],
    script: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- SCRIPT [ARGS]]", help="Start this script instead of the command that was recorded."
        ),
    ] = None,
    as_json: AsJson = False,
    pdb: Annotated[
        bool, typer.Option("--pdb", help="Open the Python debugger just before the operation that failed.")
    ] = False,
    refetch: Annotated[
        bool, typer.Option("--refetch", help="Load the same samples from the dataset again, to test a fix to the data.")
    ] = False,
    scan: Annotated[
        bool, typer.Option("--scan", help="List every sample in the dataset that has the same defect.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before starting the script.")] = False,
) -> None:
    """Run the failed step again, to debug it or to test a fix."""
    from stepwatch.cli import replay as replaying

    home = Home.current()
    folder = replaying.snapshot_of(home, incident_id, lambda: read_records()[1])
    result = replaying.replay(home, folder, script, ask=not yes, pdb=pdb, refetch=refetch, scan=scan)
    print_json(result) if as_json else print(replaying.describe(result))
    raise typer.Exit(1 if result.verdict == "could not reproduce" else 0)


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def check(
    words: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]", help="Your script, with its arguments.")],
    as_json: AsJson = False,
    batches: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Stop after N batches of each dataset, as for an endless one."),
    ] = None,
    valid: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=LOW..HIGH", help="The valid range of a batch field.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the list for --exclude here.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before starting the script.")] = False,
) -> None:
    """Find the bad samples before you train. It runs your script over its data once, and changes no weight."""
    from stepwatch.cli import check as checking

    result = checking.check_script(words, ",".join(valid or ()), ask=not yes, batches=batches)
    checking.write_list(result, Home.current(), output)
    print_json(result) if as_json else print(checking.describe(result, words))
    raise typer.Exit(1 if result.defects or result.faults else 0)


@app.command()
def weights(
    incident_id: IncidentId,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The file to write. The default is weights-ID.pt.")
    ] = None,
) -> None:
    """Save the weights from just before a fault. The file is an ordinary state dict, for load_state_dict."""
    import subprocess

    from stepwatch.cli.replay import snapshot_of

    folder = snapshot_of(Home.current(), incident_id, lambda: read_records()[1])
    path = output or Path(f"weights-{folder.name[:8]}.pt")
    # In a process of its own, because the command line does without torch.
    command = [sys.executable, "-m", "stepwatch.probe.snapshot.state_dicts", str(folder), str(path)]
    raise typer.Exit(subprocess.run(command, check=False).returncode)


@app.command()
def stop(run: Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)]) -> None:
    """Stop a run that is in progress, before its next update."""
    from stepwatch.cli import stopping

    stopping.stop(run)


@app.command()
def rules() -> None:
    """List every rule, with what it finds and how to fix it."""
    from stepwatch.rules.registry import reference

    print(reference())


app.command()(dashboard_commands.demo)
app.command()(dashboard_commands.dashboard)
app.command()(doctor)
app.command()(samples)
app.command()(diff)
app.command()(trials)
app.command()(wait)


@app.command()
def runs(as_json: AsJson = False) -> None:
    """List the runs, oldest first."""
    from stepwatch.cli.tables import print_runs

    found = read_records()[0]
    print_json(found) if as_json else print_runs(found)
    if dropped := spool.dropped(home := Home.current()):
        say(f"stepwatch: dropped deliveries: {len(dropped):,}; see *.refused and *.expired under {home.spool}")


@app.command()
def incidents(as_json: AsJson = False) -> None:
    """List the faults and warnings, oldest first."""
    from stepwatch.cli.tables import print_incidents

    found = read_records()[1]
    print_json(found) if as_json else print_incidents(found)


@app.command()
def show(incident_id: IncidentId, as_json: AsJson = False) -> None:
    """Explain one incident (a fault or a warning)."""
    incident = named(read_records()[1], incident_id, "incident")
    if as_json:
        print_json(incident)
        return
    print(explain(incident, links.printed_link(Home.current(), incident.id, sys.stdout), is_shown=True))
    if incident.snapshot:
        print(f"  snapshot: {incident.snapshot}")


@app.command()
def report(
    incident_id: IncidentId,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The .html or .md file to write. Without it, Markdown is printed."),
    ] = None,
) -> None:
    """Write one incident as a web page or as Markdown."""
    from stepwatch.cli.report import write_report

    write_report(incident_id, output)


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="[RUN]", help=RUN_HELP, show_default=False)] = "last",
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The .csv or .json file to write. Without it, CSV is printed.")
    ] = None,
    chosen: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="csv|json", help="The output format. The default follows the file's extension."
        ),
    ] = None,
    only_incidents: Annotated[
        bool, typer.Option("--incidents", help="Write the incidents instead of the steps.")
    ] = False,
) -> None:
    """Export a run's steps as CSV, or the whole run as JSON. The default is the last run."""
    from stepwatch.cli import exporting

    exporting.export(run, output, chosen, only_incidents)


@app.command()
def prune(
    wanted: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help=RUN_HELP, show_default=False)] = None,
    days: Annotated[
        float | None,
        typer.Option(
            "--older-than", min=0, metavar="DAYS", help="Delete the runs that ended more than this many days ago."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the runs that would be deleted.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Also delete runs that have not ended.")] = False,
) -> None:
    """Delete runs and their snapshots. If you choose no runs, only the disk limits are applied."""
    from stepwatch.cli import pruning

    pruning.prune(wanted or [], days, dry_run, force)


@app.command()
def status(
    watch: Annotated[bool, typer.Option("--watch", help="Keep refreshing until you press Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the state of the runs in progress. If there are none, it shows the latest run."""
    from stepwatch.cli.status import current_verdicts, print_status, watch_status

    if watch and (as_json or not sys.stdout.isatty()):
        raise StepwatchError("--watch redraws a terminal, so it cannot go with --json or into a pipe")
    if as_json:
        print_json(current_verdicts())
    else:
        watch_status() if watch else print_status()
