"""Names for a batch's fields: in a list, and where its content is private, since a key may be data too."""

from __future__ import annotations

import functools
import linecache
import re
from collections import UserDict
from collections.abc import Collection, Iterator
from typing import Any

from stepwatch.probe.runtime import sites, trees

_USUAL = re.compile(
    r"(decoder_)?(input_ids|attention_mask)|token_type_ids|position_ids|(pixel|input)_(values|features|mask)"
    r"|(image|img|label|target|input|mask|feature|weight|length|id)s?|boxes|edge_(index|attr)|batch|data|[xy]"
)


@functools.lru_cache(maxsize=4096)
def names_for(field: str) -> frozenset[str]:
    """Its own, and those of the lists that it is in: `targets.3.boxes` is also a part of `targets.boxes`."""
    keys = field.split(".")
    lists = (".".join(keys[:at] + keys[at + 1 :]) for at, key in enumerate(keys) if key.isdecimal())
    return frozenset((field, *filter(None, lists)))


class Naming:
    """A key is used only if it is a usual one, or the script or the settings spell it out. Else its position is."""

    def __init__(self, declared: Collection[str]) -> None:
        self._declared = {part for name in declared for part in name.split(".")}

    def paths_in(self, skeleton: Any) -> list[tuple[Any, ...]]:
        return [*self._paths(skeleton, ())]

    def _paths(self, skeleton: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        if type(skeleton) is trees.Leaf:
            yield path
        elif type(skeleton) is trees.Branch:
            keys_are_data = issubclass(skeleton.kind, dict | UserDict)
            for position, (key, child) in enumerate(zip(skeleton.keys, skeleton.children, strict=True)):
                yield from self._paths(child, (*path, position if keys_are_data and not self._is_code(key) else key))

    def _is_code(self, key: object) -> bool:
        return isinstance(key, str) and (bool(_USUAL.fullmatch(key)) or key in self._declared or key in self._words)

    @functools.cached_property
    def _words(self) -> set[str]:
        sources = ("".join(linecache.getlines(path)) for path in sites.source_digests())
        return {word for source in sources for word in re.findall(r"\b[^\W\d]\w*", source)}
