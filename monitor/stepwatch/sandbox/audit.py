"""An audit hook that refuses the writes, programs and signals that Python reports. It cannot see into C libraries."""

from __future__ import annotations

import errno
import os
import re
import sys
import urllib.parse
from typing import Any

from stepwatch.sandbox.patching import unpatched
from stepwatch.sandbox.plan import VARIABLE, is_within
from stepwatch.sandbox.redirect import WRITE_FLAGS

_ENTRY_EVENTS: dict[str, list[tuple[int, int]]] = {
    # They change a folder's entry. For each path, its position among the arguments and that of its dir_fd.
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
}
_FILE_EVENTS = {"os.truncate", "os.chmod", "os.chown", "os.chflags", "os.utime", "os.setxattr", "os.removexattr"}
_PROGRAM_EVENTS = {
    "os.system": 0,
    "os.startfile": 0,
    "subprocess.Popen": 1,
    "os.exec": 1,
    "os.posix_spawn": 1,
    "os.spawn": 2,
}
_DEVICES = re.compile(r"(?i)\\\\\.\\|(nul|con|conout\$)$" if sys.platform == "win32" else r"/dev/(?!shm/)")
_HARMLESS_PROGRAMS = re.compile(
    # Python, which gets this hook too; what libraries ask about the machine; and what torch.compile builds with.
    r"(python[\d.]*|uname|ldconfig|lscpu|sysctl|nvidia-smi|rocm-smi|which|where"
    r"|cc|c\+\+|gcc|g\+\+|clang|clang\+\+|cl|nvcc|ptxas|ninja|openssl sha512"
    r"|git (rev-parse|describe|log|show|diff|status|version))(\.exe)?( |$)",
    re.IGNORECASE,
)


def install(scratch: str, refuse_programs: bool) -> None:
    scratch = os.path.normcase(scratch)

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & WRITE_FLAGS and not isinstance(args[0], int) and not _DEVICES.match(os.fsdecode(args[0])):
                _check_path(scratch, args[0])
        elif event in _ENTRY_EVENTS:
            for path, folder in _ENTRY_EVENTS[event]:
                _check_path(scratch, args[path], args[folder], follow=event == "os.link")
        elif event in _FILE_EVENTS:
            if not isinstance(args[0], int):
                _check_path(scratch, args[0])
        elif event == "sqlite3.connect":
            _check_database(scratch, os.fsdecode(args[0]))
        elif event in ("os.kill", "os.killpg"):
            _check_signal(*args)
        elif refuse_programs and event in _PROGRAM_EVENTS:
            _check_program(args[_PROGRAM_EVENTS[event]], through_shell=event == "os.system")

    sys.addaudithook(hook)


def _check_path(scratch: str, given: Any, folder: int | None = None, follow: bool = True) -> None:
    path = os.fsdecode(given)
    if folder is not None and folder >= 0:
        # Where there is no /proc the folder stays unknown, and so is refused.
        path = os.path.join(f"/proc/self/fd/{folder}", path)
    with unpatched():
        real = os.path.realpath(path if follow else os.path.dirname(path.rstrip(os.sep)))
    if not is_within(os.path.normcase(real), scratch, os.sep):
        raise PermissionError(errno.EACCES, "stepwatch's sandbox refuses to change this", os.fspath(given))


def _check_database(scratch: str, name: str) -> None:
    if name.startswith("file:"):
        uri = urllib.parse.urlsplit(name)
        name = "" if re.search(r"\b(mode=ro|mode=memory|immutable=1)\b", uri.query) else urllib.parse.unquote(uri.path)
    if name not in ("", ":memory:"):
        _check_path(scratch, name)


def _check_signal(pid: int, number: int) -> None:
    import psutil

    # On Windows even signal 0 is delivered.
    if pid == os.getpid() or (number == 0 and sys.platform != "win32"):
        return
    try:
        process = psutil.Process(abs(pid))
        is_ours = process.ppid() == os.getpid() or process.environ().get(VARIABLE) == os.environ.get(VARIABLE, "")
    except psutil.Error as error:
        is_ours = pid != 0 and isinstance(error, psutil.NoSuchProcess)
    if not is_ours:
        raise PermissionError(errno.EPERM, f"stepwatch's sandbox refuses to signal process {pid}")


def _check_program(command: Any, through_shell: bool) -> None:
    if isinstance(command, str | bytes | os.PathLike):
        line = os.fsdecode(command)
        words = [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line)]
        has_several = through_shell and bool(re.search(r"[;&|>`\n]|\$\(", line))
    else:
        words, has_several = [os.fsdecode(word) for word in command], False
        if words[:2] == ["/bin/sh", "-c"]:
            _check_program(words[2], through_shell=True)
            return
    line = " ".join([os.path.basename(words[0]), *words[1:]]) if words else ""
    if has_several or not _HARMLESS_PROGRAMS.match(line):
        print(f"stepwatch: did not run `{line[:200]}`, which could change your files", file=sys.stderr)
        raise PermissionError(errno.EACCES, "stepwatch's sandbox refuses to run this", line)
