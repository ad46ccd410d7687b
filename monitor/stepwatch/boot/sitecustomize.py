"""`stepwatch run` puts this folder on PYTHONPATH, so that every Python it starts is watched once it imports torch."""

import gc
import importlib.machinery
import importlib.util
import os
import sys


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would add to every interpreter's start
    sys.path[:] = [path for path in sys.path if path != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start(torch: object) -> None:
    # Loading leaves no garbage, and a full collection of what torch has just made takes as long as the loading.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        from stepwatch.probe.lifecycle.boot import start

        start()
    except Exception as error:
        print(f"stepwatch: this process is not watched: {error}", file=sys.stderr)
    finally:
        if was_collecting:
            gc.enable()


def _enter_sandbox() -> None:
    try:
        # The script's own PYTHONPATH may lead to an older stepwatch, which has none.
        from stepwatch.sandbox import inside

        inside.start()
    except Exception as error:
        # Python would only print the error, and then run the script unprotected.
        print(f"stepwatch: refusing to run this Python without its sandbox: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def _wait_for_torch() -> None:
    if importlib.util.find_spec("stepwatch"):
        import wrapt

        if "STEPWATCH_SANDBOX" in os.environ:
            _enter_sandbox()
        wrapt.register_post_import_hook(_start, "torch")
    elif importlib.util.find_spec("torch"):
        print(f"stepwatch: {sys.executable} is not watched: stepwatch is not installed for it", file=sys.stderr)


try:
    _run_shadowed_sitecustomize()
finally:
    _wait_for_torch()
