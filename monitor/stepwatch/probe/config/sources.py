"""The user's own source files and configuration files, as they were when the training began."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from stepwatch.probe.runtime import sites
from stepwatch.schema.records import Config, SourceFile
from stepwatch.text import redaction

MOST_FILES = 1000
LARGEST_FILE = 200_000
LARGEST_TOTAL = 1_000_000
"""Characters. Files beyond these limits get only a digest, which still shows that they have changed."""
_OUR_PACKAGE = str(Path(__file__).parents[2]) + os.sep
# A JSON file is as likely to be the data.
_CONFIG_FILE = re.compile(r".*\.(ya?ml|toml|ini|cfg|gin)|.*(config|cfg|param|setting)[^/\\]*\.json", re.I)
_FILE_OF_SECRETS = re.compile(r"secret|credential|password|(^|[_.-])(keys?|tokens?|auth)[_.]", re.I)


def config_files(config: Config) -> list[Path]:
    """Those that the script's arguments name."""
    texts = (value for name, value in config.items() if name.startswith("args.") and isinstance(value, str))
    return [Path(text).absolute() for text in texts if _CONFIG_FILE.fullmatch(text)]


def read(script: str | None, loaded: Iterable[str], others: Iterable[Path]) -> dict[str, str]:
    """By their paths from the script's folder, nearest first."""
    modules = [Path(path) for path in loaded if not path.startswith(_OUR_PACKAGE)]
    main = [Path(script)] if script and sites.is_users(script) else []
    folder = main[0].parent if main else Path.cwd()
    texts = {path: "".join(linecache.getlines(str(path))) for path in main}
    for path in others:
        with contextlib.suppress(OSError, ValueError):
            if path.is_file() and path.stat().st_size <= LARGEST_FILE:
                texts[path] = path.read_text("utf-8-sig", "replace")
    for path in sorted(modules, key=lambda path: (not path.is_relative_to(folder), len(path.parts)))[:MOST_FILES]:
        texts[path] = "".join(linecache.getlines(str(path)))
    return {_name(path, folder): text for path, text in texts.items() if text}


def as_records(texts: dict[str, str], secrets: Sequence[str], *, with_text: bool) -> dict[str, SourceFile]:
    records, room = {}, LARGEST_TOTAL if with_text else 0
    for name, text in texts.items():
        record = records[name] = SourceFile(_digest(text))
        if len(text) <= min(room, LARGEST_FILE) and not _FILE_OF_SECRETS.search(Path(name).name):
            present = tuple(secret for secret in secrets if secret in text)
            record.text, room = _masked(text, present, is_code=name.endswith(".py")), room - len(text)
    return records


# Masking takes a third of a second for each megabyte, and a notebook or a sweep makes many runs of the same files.
_masked = functools.lru_cache(maxsize=MOST_FILES)(redaction.mask_file)


@functools.lru_cache(maxsize=MOST_FILES)
def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


def _name(path: Path, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:
        # It is on another drive.
        return path.as_posix()
