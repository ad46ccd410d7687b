"""The user's own source files and configuration files, as they were when the script read them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import os
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple

from stepwatch.probe.runtime import sites
from stepwatch.probe.runtime.patches import Patches
from stepwatch.schema.records import SourceFile
from stepwatch.text import redaction

MOST_FILES = 1000
LARGEST_FILE = 200_000
LARGEST_TOTAL = 1_000_000
"""Characters. Files beyond these limits get only a digest, which still shows that they have changed."""
_OUR_PACKAGE = str(Path(__file__).parents[2]) + os.sep
# A JSON file is as likely to be the data.
_CONFIG_FILE = re.compile(
    r".*\.(ya?ml|toml|ini|cfg|gin)|.*((config|cfg|param|setting)|\b(conf|configs?|cfgs?)[/\\])[^/\\]*\.json", re.I
)
_OPENED_BY_NAME = re.compile(r"""#.*|(?:open|load|read|from_?file)\(\s*["']([\w./-]+)["'](,\s*(?:mode=)?["'][wax])?""")
_FILE_OF_SECRETS = re.compile(r"secret|credential|password|(^|[_./-])(keys?|tokens?|auth)[_.]", re.I)


class Files(NamedTuple):
    """By their paths from the script's folder, nearest first."""

    texts: dict[str, str]
    opened: dict[str, str]
    """Those that only the code names get no more than a digest, since people keep their passwords in such files."""


class Sources:
    """A script may load its data for minutes before the first step, while its files are edited for the next run."""

    def __init__(self) -> None:
        self._modules: dict[Path, str] = {}
        self._configs: dict[Path, str] = {}
        self._opened: dict[Path, str] = {}

    def follow(self, patches: Patches) -> None:
        for path in sites.source_files():
            self._imported(None, path)
        self._configs |= _read_configs(config_files(word.rpartition("=")[2] for word in map(str, sys.argv[1:])))
        patches.before(SourceFileLoader, "path_stats", self._imported)

    def read(self, script: str | None, loaded: Iterable[str], others: Iterable[Path]) -> Files:
        modules = [Path(path) for path in loaded if not path.startswith(_OUR_PACKAGE)]
        main = [Path(script)] if script and sites.is_users(script) else []
        folder = main[0].parent if main else Path.cwd()
        texts = {path: self._text_of(path) for path in main} | _read_configs(others) | self._configs
        for path in sorted(modules, key=lambda path: (not path.is_relative_to(folder), len(path.parts)))[:MOST_FILES]:
            texts[path] = self._text_of(path)
        opened = {_name(path, folder): text for path, text in self._opened.items() if path not in texts}
        return Files({_name(path, folder): text for path, text in texts.items() if text}, opened)

    def _imported(self, _: object, file: str) -> None:
        if (path := sites.users_source(file)) and not path.startswith(_OUR_PACKAGE) and len(self._modules) < MOST_FILES:
            linecache.checkcache(path)
            text = self._modules[Path(path)] = "".join(linecache.getlines(path))
            self._opened |= _read_configs(config_files(_read_by_name(text)))

    def _text_of(self, path: Path) -> str:
        return self._modules.get(path) or "".join(linecache.getlines(str(path)))


def config_files(words: Iterable[object]) -> list[Path]:
    return [Path(word).absolute() for word in words if isinstance(word, str) and _CONFIG_FILE.fullmatch(word)]


@functools.lru_cache(maxsize=MOST_FILES)
def _read_by_name(source: str) -> list[str]:
    opened = _OPENED_BY_NAME.findall(source)
    return sorted({name for name, _ in opened} - {name for name, is_written in opened if is_written})


def _read_configs(paths: Iterable[Path]) -> dict[Path, str]:
    texts = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if path.is_file() and path.stat().st_size <= LARGEST_FILE:
                texts[path] = path.read_text("utf-8-sig", "replace")
    return texts


def as_records(files: Files, secrets: Sequence[str], *, with_text: bool) -> dict[str, SourceFile]:
    records = {name: SourceFile(_digest(text)) for name, text in files.opened.items()}
    room = LARGEST_TOTAL if with_text else 0
    for name, text in files.texts.items():
        record = records[name] = SourceFile(_digest(text))
        if len(text) <= min(room, LARGEST_FILE) and not _FILE_OF_SECRETS.search(name):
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
