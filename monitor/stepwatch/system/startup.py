"""What was true when stepwatch was first imported."""

import contextlib
from pathlib import Path

folder: Path | None = None
"""The working folder. A script may leave it before it calls `watch()`, as Hydra does."""

# It may have been deleted.
with contextlib.suppress(OSError):
    folder = Path.cwd()
