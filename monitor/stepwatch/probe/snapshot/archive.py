"""The zip file in which the dashboard hands a snapshot out."""

from __future__ import annotations

import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from stepwatch.errors import StepwatchError
from stepwatch.home.paths import BATCH_FILE, CONTEXT_FILE, MANIFEST_FILE, STATE_FILE


def unpack(archive: Path, folder: Path) -> None:
    """Only a snapshot's own files are taken, wherever in the archive they lie."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = {PurePosixPath(name): name for name in opened.namelist()}
            homes = [path.parent for path in members if path.name == MANIFEST_FILE]
            if len(homes) != 1:
                raise StepwatchError(f"{archive} holds {len(homes) or 'no'} snapshots, and must hold one")
            for name in (MANIFEST_FILE, BATCH_FILE, CONTEXT_FILE, STATE_FILE):
                if member := members.get(homes[0] / name):
                    with opened.open(member) as source, (folder / name).open("wb") as target:
                        shutil.copyfileobj(source, target)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise StepwatchError(f"{archive} is not a whole zip file ({error}); download it again") from None
    except (OSError, RuntimeError) as error:
        raise StepwatchError(f"cannot unpack {archive} into {folder}: {error}") from None
