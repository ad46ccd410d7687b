"""Stands in front of the programs that upload, delete remote files, submit jobs or stop the machine.

A folder at the front of PATH has a script for each of them. It starts this file, which runs the real program only if
the command reads. This file uses only the standard library, so that the command's environment cannot break it.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

_NEVER_READ = {
    *("sbatch", "scancel", "qsub", "qdel", "bsub", "bkill", "shutdown", "poweroff", "halt", "reboot"),
    *("dropdb", "pg_restore", "mysqlimport", "mongorestore", "mongoimport"),
}
_ONLY_COPY = {"scp", "rsync"}
_CLIENTS = {
    *("aws", "gsutil", "gcloud", "az", "azcopy", "rclone", "s5cmd", "s3cmd", "ossutil", "hdfs", "hadoop"),
    *("hf", "huggingface-cli", "kaggle", "dvc", "scontrol", "runpodctl", "vastai"),
}
_READING_VERB = re.compile(
    r"(get|download|list|describe|show|head)(-[a-z-]+)?|ls[dfl]?|cat|du|stat|pull|fetch|auth|login|whoami|configure"
    r"|-(get|copyToLocal|ls|cat|du|test)|(--)?version"
)
_COPYING_VERBS = {"cp", "copy", "copyto", "sync", "rsync"}
# As in s3://bucket, user@host:path and remote:path.
_REMOTE = re.compile(r"\w[\w.@+-]*:")


def shadow(environment: dict[str, str], folder: Path) -> dict[str, str]:
    """Fills the folder, and returns the PATH that puts it first."""
    path = environment.get("PATH", os.defpath)
    folder.mkdir(exist_ok=True)
    for name in {*_NEVER_READ, *_ONLY_COPY, *_CLIENTS, "git", "psql"}:
        if (real := shutil.which(name, path=path)) and Path(real).parent != folder:
            command = shlex.join([sys.executable, "-I", "-S", __file__, str(Path(real).absolute())])
            (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
            (folder / name).chmod(0o700)
    return {"PATH": f"{folder}{os.pathsep}{path}"}


def only_reads(program: str, words: Sequence[str]) -> bool:
    """Or changes only local files, which the sandbox protects. A command that is not known to do so does not count."""
    if program in _NEVER_READ:
        return False
    if program == "git":
        return "push" not in words
    if program in _ONLY_COPY:
        return _copies_to_here(words)
    verb = next((word for word in words if word in _COPYING_VERBS or _READING_VERB.fullmatch(word)), None)
    if verb not in _COPYING_VERBS:
        return verb is not None
    # Only azcopy names its files by a web address. For the others that is the server's, as the value of an option.
    return _copies_to_here([word for word in words if program == "azcopy" or not re.match("https?://", word)])


def _copies_to_here(words: Sequence[str]) -> bool:
    remote = [position for position, word in enumerate(words) if _REMOTE.match(word)]
    if not remote:
        return True
    destination = next(iter(words[remote[-1] + 1 :]), "--")
    return (destination == "-" or not destination.startswith("-")) and "--remove-source-files" not in words


def main(real: str, words: list[str]) -> None:
    program = Path(real).name
    if program == "psql":
        # Its statements may come from a file or a pipe, so the server has to refuse those that write.
        os.environ["PGOPTIONS"] = f"{os.environ.get('PGOPTIONS', '')} -c default_transaction_read_only=on"
    if program == "psql" or only_reads(program, words):
        os.execv(real, [real, *words])
    # Not its arguments, which may hold a key.
    print(f"stepwatch: did not run `{program}`, which could change something outside the sandbox", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
