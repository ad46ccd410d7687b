"""Imports torch in the server, and keeps it out of `sys.modules` until a child imports it.

So `stepwatch run` begins to watch at the script's `import torch`, as it does in a new Python, and never without one.
"""

import atexit
import copy
import importlib
import os
import sys

# Every optimizer imports torch._dynamo.
TORCH = ("torch", "torch._dynamo", "torch.distributed.run")
# First those whose exit handlers a child needs with or without torch.
OTHERS = ("logging", "multiprocessing.util", "msgspec", "psutil", "wrapt", "numpy.random")
# Those of the command line and of the probe.
OTHERS += ("typer", "rich.console", "rich.table", "filelock", "http.client", "numpy.typing", "safetensors")


def load():
    """Whether this process can be forked afterwards."""
    for name in OTHERS:
        importlib.import_module(name)
    exit_handlers, register = [], atexit.register

    def put_off(function, *args, **kwargs):
        exit_handlers.append((function, args, kwargs))
        return function

    atexit.register = put_off
    for name in TORCH:
        importlib.import_module(name)
    atexit.register = register
    if _has_cuda():
        return False
    names = [name for name in sys.modules if name.partition(".")[0] == "torch"]
    sys.meta_path.insert(0, Preloaded({name: sys.modules.pop(name) for name in names}, exit_handlers))
    return True


def _has_cuda():
    # Asked in a child: once a process has asked, torch takes all its forks for unsafe, even without a GPU.
    if not (child := os.fork()):
        os._exit(sys.modules["torch"].cuda.is_available())
    return os.waitpid(child, 0)[1] != 0


class Preloaded:
    """The finder and loader of torch."""

    def __init__(self, modules, exit_handlers):
        self._modules, self._exit_handlers = modules, exit_handlers
        self._spec = modules["torch"].__spec__

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = copy.copy(self._spec)
        spec.loader = self
        return spec

    def create_module(self, spec):
        return self._modules["torch"]

    def exec_module(self, torch):
        torch.__spec__ = self._spec
        sys.meta_path.remove(self)
        sys.modules.update(self._modules)
        torch.default_generator.seed()
        for function, args, kwargs in self._exit_handlers:
            atexit.register(function, *args, **kwargs)
        for module in self._modules.values():
            if module is not torch and isinstance(module, type(sys)):
                sys.modules["wrapt"].notify_module_loaded(module)
