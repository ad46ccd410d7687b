"""An exception in one line, which is the same whether a loader's worker raised it or this process did."""

from __future__ import annotations

import re

from stepwatch.probe.runtime import sites

_AFTER_A_FRAME = re.compile(r'^  File ".*\n(?:  .*\n)*(?:[\w<>]+\.)*(\w+):?(.*(?:\n.*)?)', re.M)


def message_of(error: BaseException) -> str:
    in_worker = _AFTER_A_FRAME.findall(sites.worker_traceback(error))
    name, text = in_worker[-1] if in_worker else (type(error).__name__, str(error))
    line = text.strip().partition("\n")[0].partition(" Hint:")[0].strip().removesuffix(":")
    return line if line.startswith(f"{name}:") else f"{name}: {line}".removesuffix(": ")
