"""The list of samples that `--exclude` takes, and that `check` and `recover` write."""

from __future__ import annotations

import contextlib
import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from stepwatch.errors import StepwatchError
from stepwatch.schema.records import Phase, valid_text
from stepwatch.text.explanation import printable

TITLE = "# Samples to leave out of a run: stepwatch run --exclude THIS_FILE train.py\n"
PURPOSES: dict[Phase, str] = {"train": "training", "eval": "evaluation"}
_HEADING = re.compile(r"# (training|evaluation) dataset: ([^,\s]+)(?:, (\d+) samples)?")
_COLUMN_TITLE = re.compile(r"((bad|sample|file)[ _]?)?(index|indices|idx|id|key|name|path|file|sample)s?", re.I)
_INDEX_TITLE = re.compile(r"(index|indices|idx)$", re.I)
_MOST_TITLE_LINES = 5
_COMMENT = re.compile(r"(?:^|\s)#(?:\s|$)|^#")
# The last form is that of `np.savetxt`.
_INDEX = re.compile(r"(0|[1-9][0-9]*)(\.0+)?|[0-9]\.[0-9]{18}e\+[01][0-9]")
_BETWEEN_INDICES = re.compile(r"[\s,;\[\]]+")


class DatasetLabel(NamedTuple):
    """All that tells one dataset from another between two runs. A stream has no length."""

    kind: str
    length: int | None

    def __str__(self) -> str:
        return self.kind if self.length is None else f"{self.kind}, {self.length} samples"


@dataclass
class Section:
    """The samples of one dataset. A list that was typed by hand does not say of which."""

    phase: Phase = "train"
    dataset: DatasetLabel | None = None
    indices: dict[int, str | None] = field(default_factory=dict)
    """With the name that each sample had when the list was made."""
    names: list[str] = field(default_factory=list)


def heading(phase: Phase, dataset: DatasetLabel) -> str:
    return f"# {PURPOSES[phase]} dataset: {dataset}\n"


def entry(sample: int | str, name: str | None, reason: str) -> str:
    """`sample` is an index, or a stream's key."""
    comment = " ".join(filter(None, [name and _quoted(name), *reason.split()]))
    return printable(valid_text(f"{sample if isinstance(sample, int) else _quoted(sample)}  # {comment}")) + "\n"


def source_of(text: str) -> str:
    """Indices as they are, or a file's absolute path, since the script may change its folder."""
    if _indices_in(text) is None:
        text = str(Path(text).expanduser().absolute())
    read([text])
    return text


def read(sources: Iterable[str]) -> list[Section]:
    sections = []
    for source in sources:
        indices = _indices_in(source)
        sections += _read_file(Path(source)) if indices is None else [Section(indices=dict.fromkeys(indices))]
    return sections


def _read_file(path: Path) -> list[Section]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise StepwatchError(f"exclude takes indices, as in 12,57, or a file, and there is no file {path}") from None
    except OSError as error:
        raise StepwatchError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise StepwatchError(f"{path} is not UTF-8 text; save it again with that encoding")
    if text.lstrip().startswith("[") and (listed := _indices_in(text)) is not None:
        return [Section(indices=dict.fromkeys(listed))]
    sections, lines = [Section()], [*_lines(_only_column(text))]
    entries = sum(bool(value) for _, value, _ in lines)
    for number, value, comment in lines:
        section = sections[-1]
        if not value and (found := _HEADING.match(comment)):
            label = DatasetLabel(found[2], int(found[3]) if found[3] else None)
            sections.append(Section("train" if found[1] == PURPOSES["train"] else "eval", label))
        elif not value or value.startswith("```"):
            continue
        elif (indices := _indices_in(value)) is None:
            section.names.append(value)
        elif len(indices) > 1 and entries > 1:
            # It may be a row number and an index, or one number with a separator of thousands.
            raise StepwatchError(f"{path}, line {number}: {value!r} is not one index; write one plain number on a line")
        else:
            section.indices |= dict.fromkeys(indices, _unquoted(comment[1:].strip()) if section.dataset else None)
    return [section for section in sections if section.dataset or section.indices or section.names]


def _only_column(text: str) -> str:
    """Of a table, the column whose title says that it holds samples. Anything else stays as it is."""
    lines = text.split("\n")
    for at, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in ",;\t" if not line.startswith("#") else ():
            titles = next(csv.reader([line], delimiter=delimiter), [])
            if columns := [n for n, title in enumerate(titles) if _COLUMN_TITLE.fullmatch(title.strip())]:
                # An id is often a number too, and must not be taken for the index if the table has both.
                columns.sort(key=lambda n: not _INDEX_TITLE.search(titles[n].strip()))
                rows = csv.reader(lines[at + 1 :], delimiter=delimiter)
                cells = lines[at + 1 :] if len(titles) == 1 else ["".join(row[columns[0] :][:1]) for row in rows]
                return "\n" * (at + 1) + "\n".join(cells)
        if _indices_in(line):
            break
    return text


def _lines(text: str) -> Iterator[tuple[int, str, str]]:
    """Each line's number, its value and its comment."""
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if line.startswith('"#'):
            # A spreadsheet has saved it again.
            line = line[1:]
        if (quoted := _unquoted(line)) is not None and "  # " in line:
            yield number, quoted, ""
            continue
        start = found.start() if (found := _COMMENT.search(line)) else len(line)
        yield number, line[:start].strip().rstrip(",;").strip("\"'").strip(), line[start:].strip()


def _indices_in(text: str) -> list[int] | None:
    words = [*filter(None, _BETWEEN_INDICES.split(text))]
    are_whole = all(_INDEX.fullmatch(word) and Decimal(word) == int(Decimal(word)) for word in words)
    return [int(Decimal(word)) for word in words] if are_whole else None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unquoted(text: str) -> str | None:
    """The quoted text that `text` begins with."""
    with contextlib.suppress(ValueError):
        return str(json.JSONDecoder().raw_decode(text)[0]) if text.startswith('"') else None
    return None
