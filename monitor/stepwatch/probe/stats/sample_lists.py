"""A list with a tensor or a dict for each sample, as in detection, is recorded as one field and not one a sample."""

from __future__ import annotations

import math
from collections import defaultdict

from stepwatch.probe.stats.baseline import Outline
from stepwatch.schema.records import Stats


def with_lists_joined(fields: dict[str, Stats], batch: Outline, size: int) -> dict[str, Stats]:
    """`images.0` to `images.7` become `images`, and `targets.3.boxes` goes into `targets.boxes`."""
    shapes = {name: shape or () for name, shape in zip(batch.names, batch.shapes, strict=False)}
    if all(size in shape[:2] for shape in shapes.values()):
        return fields
    joined_name = _joined_names(shapes, size)
    parts: defaultdict[str, list[tuple[Stats, int]]] = defaultdict(list)
    for name, stats in fields.items():
        parts[joined_name.get(name, name)].append((stats, math.prod(shapes.get(name, ())) - stats.nan - stats.inf))
    return {name: own[0][0] if len(own) == 1 else _joined(own) for name, own in parts.items()}


def _joined_names(shapes: dict[str, tuple[int, ...]], size: int) -> dict[str, str]:
    lists: defaultdict[tuple[int, str], dict[int, str]] = defaultdict(dict)
    for name in shapes:
        keys = name.split(".")
        for depth, key in enumerate(keys):
            # The batch's own pair of inputs and labels is no list of two samples.
            if key.isdecimal() and (depth or size > 2):
                lists[depth, ".".join(keys[:depth] + keys[depth + 1 :]) or "0"][int(key)] = name
    names = {}
    for (depth, joined), members in sorted(lists.items()):
        own = [shapes[name] for name in members.values()]
        is_stacked = depth == 0 and all(size in shape[:2] for shape in own)
        if {*members} == {*range(size)} and len({*map(len, own)}) == 1 and not is_stacked:
            names.update(dict.fromkeys(members.values(), joined))
    return names


def _joined(parts: list[tuple[Stats, int]]) -> Stats:
    """Each with its number of finite elements."""
    filled = [(stats, count) for stats, count in parts if count > 0] or [(parts[0][0], 1)]
    total = sum(count for _, count in filled)
    mean = sum(stats.mean * (count / total) for stats, count in filled)
    std = math.hypot(*(math.hypot(stats.std, stats.mean - mean) * math.sqrt(count / total) for stats, count in filled))
    low, high = min(stats.min for stats, _ in filled), max(stats.max for stats, _ in filled)
    nan, inf = sum(stats.nan for stats, _ in parts), sum(stats.inf for stats, _ in parts)
    return Stats(filled[0][0].dtype, low, high, mean, std, nan, inf)
