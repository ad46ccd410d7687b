"""Runs a user's command so that it changes none of their files.

    with sandbox.prepare(directory) as box:
        command, environment = box.wrap(command, environment)  # to be started in `directory`

The environment must put `boot/` on PYTHONPATH, which starts the part that lives in each Python process.
"""

from stepwatch.sandbox.scratch import Sandbox, prepare

__all__ = ["Sandbox", "prepare"]
