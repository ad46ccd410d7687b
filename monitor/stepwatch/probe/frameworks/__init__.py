"""One module for each framework. Its `ADAPTER` is made once the script has imported one of its `MODULES`.

No framework is imported here, and no trainer gains a callback.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType

from stepwatch.probe.frameworks.base import Host


def follow(host: Host) -> list[object]:
    """The adapters. The list grows as the script imports frameworks."""
    adapters: list[object] = []

    def adapt(adapter: Callable[[Host, ModuleType], object], framework: ModuleType) -> None:
        adapters.append(adapter(host, framework))

    for found in pkgutil.iter_modules(__path__, f"{__name__}."):
        module = importlib.import_module(found.name)
        for name in getattr(module, "MODULES", ()):
            host.patches.once_imported(name, functools.partial(adapt, module.ADAPTER))
    return adapters
