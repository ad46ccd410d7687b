"""The file that each sample of a dataset is read from, where the dataset lists them."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from stepwatch.probe.capture.sample_names import is_file
from stepwatch.probe.pipeline.setups import Setup, columns_of

MOST_FILES = 2**16


def files_of(setup: Setup) -> dict[Path, int] | None:
    """Each with its sample. Two folders may number their files alike, so a name must lead to a file that exists."""
    dataset, length = setup.base.get(), setup.base.length
    if dataset is None or not length or length > MOST_FILES:
        return None
    roots = [".", *(each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, str | Path))]
    for column in columns_of(dataset, length).values():
        if type(column) not in (list, tuple) or not is_file(first := _path(column[0])):
            continue
        folders = {path.resolve(): Path(root).resolve() for root in roots if _exists(path := Path(root, first))}
        if len(folders) == 1 and (indices := setup.indices()) is not None:
            (folder,) = folders.values()
            files = {folder / _path(column[at]): at for at in indices.tolist()}
            # Many samples may be cut from one file, as clips are from a video.
            return files if len(files) > 0.9 * len(indices) else None
    return None


def _exists(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file()
    return False


def _path(entry: Any) -> str:
    entry = entry[0] if type(entry) in (tuple, list) and entry else entry
    return os.fsdecode(entry) if isinstance(entry, str | os.PathLike) else ""
