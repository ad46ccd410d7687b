"""A saved batch as the templates are given it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Standing = Literal["guilty", "suspect", "normal"]


class Cell(NamedTuple):
    text: str
    bad: bool = False
    place: str = ""
    colour: str | None = None
    unusual: bool = False
    """It is valid, and far from the other samples' values."""


class Grid(NamedTuple):
    headers: list[str]
    rows: list[list[Cell]]


@dataclass
class Part:
    """One field of one sample, or several that belong together."""

    name: str
    kind: str
    caption: str = ""
    problem: str = ""
    picture: str | None = None
    cells: list[Cell] = field(default_factory=list)
    legend: list[Cell] = field(default_factory=list)
    words: list[Cell] = field(default_factory=list)
    grid: Grid | None = None


@dataclass
class Sample:
    position: int
    index: int | None
    standing: Standing
    place: str = ""
    """Where it lies in the batch."""
    name: str = ""
    parts: list[Part] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    picture: str | None = None

    @property
    def title(self) -> str:
        return f"sample {self.index}" if self.index is not None else self.place or f"item {self.position}"


@dataclass
class BatchView:
    size: int | None
    verdict: str
    """What is known of who is to blame."""
    hint: str = ""
    """What to look for."""
    has_blame: bool = False
    fields: list[tuple[str, str, str]] = field(default_factory=list)
    cards: list[Sample] = field(default_factory=list)
    thumbnails: list[Sample] = field(default_factory=list)
    headers: list[str] = field(default_factory=list)
    hidden_columns: int = 0
    table: list[Sample] = field(default_factory=list)
    shared: list[Part] = field(default_factory=list)
    """The fields that cannot be divided among the samples."""
    fetched: list[int] = field(default_factory=list)
    """The samples' indices in the order of fetching, where it is not known which row is which."""
