"""Which random generators a loader's forked workers draw from, and with which seeds.

Each worker looks around its first two batches, and leaves a note in memory that it shares with the training process.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import mmap
import os
import random
import re
import zlib
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
import torch
from torch.utils.data import get_worker_info

from stepwatch.probe.runtime import sites, torch_compat
from stepwatch.probe.runtime.containment import contained
from stepwatch.probe.runtime.patches import Function, Patches
from stepwatch.probe.runtime.sites import Site
from stepwatch.rules.loop.pipeline_facts import Draws

WORKERS_COMPARED = 2
MOST_OBJECTS = 400
MOST_GENERATORS = 24
_LONGEST_SEARCHED = 64
_NOTE_BYTES = 2**14
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, np.ndarray, np.generic, torch.Tensor)
_LINES_SEARCHED = 500


class _Found(NamedTuple):
    name: str
    generator: Any
    path: str = ""
    """An expression for it."""
    file: str = ""
    line: int = 0
    """From here on, the script may assign it."""


class _Note(NamedTuple):
    name: str
    seeding: str
    file: str
    line: int
    seeds: tuple[int, int]
    indices: int


class WorkerNotes:
    _awaited: ClassVar[WorkerNotes | None] = None
    """Those that the workers which are forked next will write."""

    def __init__(self, dataset: object) -> None:
        self._dataset, self._memory = id(dataset), mmap.mmap(-1, WORKERS_COMPARED * _NOTE_BYTES)

    @classmethod
    def for_next_workers(cls, dataset: object) -> WorkerNotes:
        cls._awaited = cls(dataset)
        return cls._awaited

    def read(self, epoch: int) -> list[Draws]:
        draws = []
        for worker in range(WORKERS_COMPARED):
            start = worker * _NOTE_BYTES
            if size := int.from_bytes(self._memory[start : start + 2], "big"):
                for note in msgspec.msgpack.decode(self._memory[start + 2 : start + 2 + size], type=list[_Note]):
                    draws.append(Draws(note.name, note.seeding, _site(note), worker, epoch, note.seeds, note.indices))
        return draws

    @classmethod
    def after_fork(cls) -> None:
        notes, cls._awaited = cls._awaited, None
        if notes and torch_compat.MapFetcher:
            _Observer(notes)

    def write(self, worker: int, notes: list[_Note]) -> None:
        data, start = msgspec.msgpack.encode(notes), worker * _NOTE_BYTES
        if len(data) <= _NOTE_BYTES - 2:
            # The length comes last, so that a note is never read in part.
            self._memory[start + 2 : start + 2 + len(data)] = data
            self._memory[start : start + 2] = len(data).to_bytes(2, "big")

    def are_about(self, dataset: object) -> bool:
        return id(dataset) == self._dataset


class _Observer:
    """In a worker, until it has loaded two batches."""

    def __init__(self, notes: WorkerNotes) -> None:
        self._notes, self._patches = notes, Patches()
        self._found: list[_Found] = []
        self._states: list[list[tuple[int, int]]] = []
        self._indices = 0
        self._patches.around(torch_compat.MapFetcher, "fetch", self._fetch)

    def _fetch(self, fetch: Function, fetcher: Any, keys: object) -> Any:
        worker = get_worker_info()
        if worker is None or worker.id >= WORKERS_COMPARED or not self._notes.are_about(fetcher.dataset):
            self._patches.remove()
            return fetch(fetcher, keys)
        with contained("looking for a worker's random generators"):
            if not self._states:
                self._found = [*itertools.islice(_generators(fetcher.dataset, fetcher.collate_fn), MOST_GENERATORS)]
                self._states.append([_state_of(found.generator) for found in self._found])
        batch = fetch(fetcher, keys)
        with contained("looking for a worker's random generators"):
            self._states.append([_state_of(found.generator) for found in self._found])
            self._indices = zlib.crc32(ascii(keys).encode(), self._indices)
            if len(self._states) == 3:
                self._patches.remove()
                notes = [
                    _Note(found.name, _seeding(found), found.file, found.line, (first[0], second[0]), self._indices)
                    for found, before, first, second in zip(self._found, *self._states, strict=True)
                    if before != first != second
                ]
                self._notes.write(worker.id, notes)
        return batch


def _generators(dataset: object, collate: object) -> Iterator[_Found]:
    """Through attributes, short containers, and the variables that the script's own functions name."""
    shared = {"np.random": np.random, "random": random, "torch's generator": torch.default_generator}
    yield from itertools.starmap(_Found, shared.items())
    queue = deque([_Found("", dataset, "dataset"), _Found("", collate, "collate_fn")])
    seen = {id(torch.default_generator)}
    while queue and len(seen) < MOST_OBJECTS:
        found = queue.popleft()
        value, kind = found.generator, type(found.generator)
        if id(value) in seen or issubclass(kind, _OPAQUE):
            continue
        seen.add(id(value))
        if kind in (np.random.RandomState, np.random.Generator, random.Random, torch.Generator):
            if kind is not torch.Generator or value.device.type == "cpu":
                yield found
        elif kind in (list, tuple, dict):
            members = () if len(value) > _LONGEST_SEARCHED else value.items() if kind is dict else enumerate(value)
            queue.extend(found._replace(generator=each, path=f"{found.path}[{key!r}]") for key, each in members)
        elif kind is MethodType:
            queue.append(_Found("", value.__self__, f"{found.path}.__self__"))
        elif kind is FunctionType:
            code, known = value.__code__, value.__globals__
            names = [name for name in code.co_names if name in known] if sites.is_users(code.co_filename) else []
            queue.extend(_Found(name, known[name], name, code.co_filename, 1) for name in names)
            queue.extend(_enclosed(value, found.path))
        elif kind is functools.partial:
            queue.extend(_Found("", getattr(value, part), f"{found.path}.{part}") for part in ("func", "args"))
            queue.extend(_Found(key, each, f"{found.path}.keywords[{key!r}]") for key, each in value.keywords.items())
        else:
            queue.extend(_members(value, found.path))


def _enclosed(function: FunctionType, path: str) -> Iterator[_Found]:
    code = function.__code__
    for at, name in enumerate(code.co_freevars if sites.is_users(code.co_filename) else ()):
        with contextlib.suppress(ValueError):
            value = (function.__closure__ or ())[at].cell_contents
            yield _Found(name, value, f"{path}.__closure__[{at}].cell_contents", code.co_filename, 1)


def _members(value: object, path: str) -> Iterator[_Found]:
    kind = type(value)
    code = getattr(kind.__init__, "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code and sites.is_users(code.co_filename) else ("", 0)
    # Not getattr, which would run the `__getattr__` of an object that has no attributes of its own.
    own = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    inherited = (vars(base).items() for base in kind.__mro__ if _has_the_scripts_code(base))
    for name, member in itertools.chain(own.items(), *inherited):
        yield _Found(f"{kind.__name__}.{name}", member, f"{path}.{name}", *place)


def _has_the_scripts_code(kind: type) -> bool:
    return any(type(each) is FunctionType and sites.is_users(each.__code__.co_filename) for each in vars(kind).values())


def _seeding(found: _Found) -> str:
    if not found.path:
        return ""
    if isinstance(found.generator, np.random.Generator):
        kind = type(found.generator.bit_generator).__name__
        return f"{found.path}.bit_generator.state = np.random.{kind}(seed).state"
    return f"{found.path}.{'manual_seed' if isinstance(found.generator, torch.Generator) else 'seed'}(seed)"


def _state_of(generator: Any) -> tuple[int, int]:
    """A digest that drawing changes seldom or never, and one that each draw changes."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed() % 2**63, zlib.crc32(generator.get_state().numpy().tobytes())
    if generator is random or isinstance(generator, random.Random):
        words = generator.getstate()[1]
        return hash(words[:-1]), hash(words)
    is_legacy = not isinstance(generator, np.random.Generator)
    state = (generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)["state"]
    parts = {name: hash(tuple(np.ravel(part).tolist())) for name, part in state.items()}
    whole = hash(tuple(parts.values()))
    return parts.get("inc", parts.get("key", whole)), whole


def _site(note: _Note) -> Site | None:
    assignment = re.compile(rf"\b{re.escape(note.name.rpartition('.')[2])}\b.*=.*(Random|rng|Generator)")
    lines = linecache.getlines(note.file)[note.line - 1 : note.line + _LINES_SEARCHED] if note.file else []
    return next((Site(note.file, at) for at, text in enumerate(lines, note.line) if assignment.search(text)), None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WorkerNotes.after_fork)
