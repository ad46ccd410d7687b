"""`stepwatch check`: starts the script in a sandbox, again if an error ends it, and says what it found."""

from __future__ import annotations

import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stepwatch import sandbox
from stepwatch.cli import rerunning
from stepwatch.cli.output import opened
from stepwatch.cli.supervise import launching
from stepwatch.errors import StepwatchError
from stepwatch.home.paths import Home, write_private
from stepwatch.schema.checks import (
    CONCLUDED_FILE,
    LEDGER_FILE,
    RESULT_FILE,
    BadSample,
    CheckedDataset,
    CheckOrder,
    CheckResult,
    Remark,
)
from stepwatch.schema.records import Phase, from_json, new_id
from stepwatch.settings import Settings, load_settings
from stepwatch.text import sample_list
from stepwatch.text.explanation import listed, percent, printable, say, short_path
from stepwatch.text.redaction import redact
from stepwatch.transport import services

_SHOWN = 10
_SHARE_OF_A_BUG = 0.05


def check_script(words: list[str], valid: str, *, ask: bool, batches: int | None) -> CheckResult:
    launched = launching.parse_target(words, _is_a_command(words)).command
    command, environment = rerunning.without_launcher(launched), services.unwatched_environment()
    environment |= rerunning.ONE_RANK if command != launched else {}
    return check(command, environment, str(Path.cwd()), load_settings(valid=valid), ask=ask, batches=batches)


def _is_a_command(words: list[str]) -> bool:
    """The `--` before a command has been taken away by now."""
    return not (words[0].startswith("-") or words[0].endswith(".py") or Path(words[0]).exists())


def check(
    command: list[str],
    environment: dict[str, str],
    directory: str,
    settings: Settings,
    *,
    ask: bool | None,
    batches: int | None = None,
    snapshot: Path | None = None,
) -> CheckResult:
    """`ask` is None where the user has already agreed to the sandbox."""
    # It is the purpose of a check to give indices.
    choices: dict[str, object] = {
        "capture": "full" if settings.capture == "full" else "indices",
        "rules": settings.rules,
    }
    choices["valid"] = ",".join(f"{field}={low}..{high}" for field, (low, high) in settings.valid.items())
    ledger: bytes | None = None
    result: CheckResult | None = None
    while True:
        # A new sandbox each time, or the script would meet the files of its last start.
        with sandbox.prepare(directory) as isolated:
            if ledger:
                (isolated.folder / LEDGER_FILE).write_bytes(ledger)
            elif ask is not None:
                rerunning.get_consent(isolated, ask)
            order = CheckOrder(
                folder=str(isolated.folder),
                batches=batches,
                choices=choices,
                snapshot=str(snapshot) if snapshot else None,
            )
            ours = {"STEPWATCH_CHECK": msgspec.json.encode(order).decode()}
            wrapped = isolated.wrap(command, launching.with_boot(environment | ours))
            # The script's output goes to stderr, so that the result stands alone on stdout.
            status = launching.run_child(*wrapped, directory, stdout=sys.stderr)
            if (isolated.folder / RESULT_FILE).exists():
                result = from_json((isolated.folder / RESULT_FILE).read_bytes(), CheckResult)
            if result is None:
                how = f"with status {status} " if status else ""
                raise StepwatchError(f"the script ended {how}before anything could be checked")
            if not (isolated.folder / CONCLUDED_FILE).exists():
                result.notes.append(f"the script ended with status {status}, and the check with it")
                return result
            if not (isolated.folder / LEDGER_FILE).exists():
                return result
            ledger = (isolated.folder / LEDGER_FILE).read_bytes()
        say("stepwatch: the script has ended early; starting it again for the samples that are left")


def write_list(result: CheckResult, home: Home, output: Path | None) -> None:
    """The file for `--exclude`. It also has the datasets with no bad sample, so that a run can tell its own."""
    listable = [defect for defect in result.defects if defect.dataset is not None]
    counts = Counter(defect.dataset for defect in listable)
    if any(0 < counts[number] == dataset.length for number, dataset in enumerate(result.datasets)):
        result.notes.append("every sample of a dataset is bad, so there is no list: look at how the data is prepared")
        return
    if not (listable or output):
        return
    lines = [sample_list.TITLE]
    for number, dataset in enumerate(result.datasets):
        # Training and evaluation may each have a part of it.
        phase: Phase = "eval" if dataset.phases == ["eval"] else "train"
        own = [defect for defect in listable if defect.dataset == number]
        phase = own[0].phase if own and not dataset.phases else phase
        lines.append(sample_list.heading(phase, sample_list.DatasetLabel(dataset.kind, dataset.length)))
        for defect in own:
            is_key = defect.sample is None
            sample = (defect.name or "") if defect.sample is None else defect.sample
            lines.append(sample_list.entry(sample, None if is_key else defect.name, defect.summary))
    path = output or home.excluded(f"check-{new_id()}")
    try:
        if output:
            with opened(output) as file:
                file.write("".join(lines).encode())
        else:
            home.prepare()
            path.parent.mkdir(mode=0o700, exist_ok=True)
            write_private(path, "".join(lines).encode())
        result.exclude_file = str(path)
    except StepwatchError as error:
        result.notes.append(f"the list was not written: {error}")
    except OSError as error:
        result.notes.append(f"the list was not written: cannot write {path}: {error.strerror}")


def describe(result: CheckResult, words: list[str]) -> str:
    """`words` are what followed the options of the command."""
    lines = [*_causes("defect", result.defects, result), *_causes("unusual", result.outliers, result)]
    for fault in result.faults:
        times = f" ({fault.count:,} times)" if fault.count > 1 else ""
        lines += [f"fault[{fault.rule}] with no sample to list{times}: {fault.summary}", *_place_and_fix(fault), ""]
    for warning in result.warnings:
        lines += [f"warning[{warning.rule}]: {warning.summary}", *_place_and_fix(warning), ""]
    lines += [*map(_coverage, result.datasets), *(f"note: {note}" for note in result.notes)]
    if not result.datasets:
        extent = f"only its first {result.batches:,} steps were" if result.batches else "no whole step was"
        lines.append(f"The script used no DataLoader, and {extent} checked.")
    count, checked = len(result.defects), sum(dataset.checked + dataset.only_loaded for dataset in result.datasets)
    unexplained = ", but there is a fault in the data or the script; see above" if result.faults and not count else ""
    if result.datasets and not (count or unexplained or any(dataset.checked for dataset in result.datasets)):
        lines.append("No sample was seen to reach the model, so this check cannot tell whether the data is good.")
    else:
        but = unexplained or (", but some are unusual; see above" if result.outliers and not count else "")
        lines.append(f"{count or 'No'} bad sample{'' if count == 1 else 's'} found{but}.")
    if count > _SHOWN and checked and count > _SHARE_OF_A_BUG * checked:
        lines.append(f"That is {percent(count / checked)} of the data, so look for a bug before you leave them out.")
    if result.exclude_file and count:
        command = ["stepwatch", "run", "--exclude", result.exclude_file, *["--"] * _is_a_command(words)]
        command += redact(words, {})[0]
        lines.append(f"To train without them:\n  {rerunning.as_typed(command)}")
    return printable("\n".join(lines))


def _causes(kind: str, found: list[BadSample], result: CheckResult) -> Iterator[str]:
    groups = defaultdict(list)
    for each in found:
        error = each.summary.partition(":")[0] if each.rule == "crash" else ""
        groups[each.dataset, each.phase, each.rule, each.field, each.file, each.line, error].append(each)
    for first, *others in groups.values():
        count, where = (
            1 + len(others),
            f" of {result.datasets[first.dataset].kind}" if first.dataset is not None else "",
        )
        yield f"{kind}[{first.rule}] in {count:,} {sample_list.PURPOSES[first.phase]} sample{'s' * (count > 1)}{where}"
        for each in itertools.islice([first, *others], _SHOWN):
            sample = each.name if each.sample is None else f"{each.sample} ({each.name})" if each.name else each.sample
            yield f"  sample {sample}: {each.summary}"
        if count > _SHOWN:
            yield f"  and {count - _SHOWN:,} more; --json lists them all"
        yield from (*_place_and_fix(first), "")


def _place_and_fix(remark: Remark) -> Iterator[str]:
    if remark.file:
        yield f"  at {short_path(remark.file)}:{remark.line}  {remark.source or ''}".rstrip()
    if remark.fix:
        yield "  fix: " + remark.fix.replace("\n", "\n       ")


def _coverage(dataset: CheckedDataset) -> str:
    purpose = f" ({' and '.join(map(sample_list.PURPOSES.__getitem__, dataset.phases))})" if dataset.phases else ""
    text = f"{dataset.kind}{purpose}: checked {dataset.checked:,}"
    text += " samples" if dataset.length is None else f" of {dataset.length:,} samples"
    if dataset.only_loaded:
        text += f"; {dataset.only_loaded:,} more were only loaded, and did not reach the model"
    if dataset.unresolved:
        text += f"; could not judge {listed('sample', dataset.unresolved)}"
    return text + "."
