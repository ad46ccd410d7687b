"""A program that writes a snapshot's models as ordinary state dicts, for `stepwatch weights`."""

from __future__ import annotations

import re
import sys
from pathlib import Path

import torch
from torch import Tensor

from stepwatch.errors import StepwatchError
from stepwatch.probe.snapshot.reading import Contents
from stepwatch.probe.stats.transfers import is_spoilt
from stepwatch.text.explanation import printable, say


def write_state_dicts(folder: Path, output: Path) -> list[Path]:
    """Of several models, each gets a file with its name."""
    found = _state_dicts(Contents(folder))
    stems = {name: re.sub(r"\W+", "-", name).strip("-") for name in found}
    paths = {n: output if len(found) == 1 else output.with_stem(f"{output.stem}-{stem}") for n, stem in stems.items()}
    if taken := next((path for path in paths.values() if path.exists()), None):
        raise StepwatchError(f"{taken} exists already; choose another name with --output")
    for name, path in paths.items():
        try:
            with path.open("xb") as file:
                torch.save(found[name], file)
        except OSError as error:
            raise StepwatchError(f"cannot write {path}: {error.strerror}") from None
    return [*paths.values()]


def _state_dicts(contents: Contents) -> dict[str, dict[str, Tensor]]:
    state, manifest, found = contents.state, contents.manifest, {}
    for position, model in enumerate(manifest.models):
        paths = {key: key for key in model.keys if key not in model.transient} | model.aliases
        keys = {key: f"models.{position}.{path}" for key, path in paths.items()}
        found[model.name] = {key: state[saved] for key, saved in keys.items() if saved in state}
    found["parameters"] = {key.removeprefix("loose."): state[key] for key in state if key.startswith("loose.")}
    found = {name: tensors for name, tensors in found.items() if tensors}
    if not found:
        raise StepwatchError("this snapshot holds no weights; `stepwatch show` says why")
    if manifest.weights == "as-found" and any(
        is_spoilt(each) for tensors in found.values() for each in tensors.values()
    ):
        raise StepwatchError("this snapshot's weights were saved after the harm, and hold NaN or Inf")
    return found


if __name__ == "__main__":
    try:
        print(*write_state_dicts(*map(Path, sys.argv[1:])), sep="\n")
    except StepwatchError as error:
        say(f"stepwatch: {printable(str(error))}")
        sys.exit(1)
