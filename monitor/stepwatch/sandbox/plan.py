"""What the processes of a sandbox tell each other."""

from __future__ import annotations

import json
from typing import Literal, NamedTuple

VARIABLE = "STEPWATCH_SANDBOX"
Method = Literal["overlay", "landlock", "audit"]


class Plan(NamedTuple):
    method: Method
    scratch: str
    """The one folder in which writes are real."""
    directory: str
    pid_namespace: bool = False

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> Plan:
        return cls(*json.loads(text))


def is_within(path: str, folder: str, separator: str = "/") -> bool:
    return path == folder or path.startswith(folder.rstrip(separator) + separator)
