"""In a private mount namespace, makes every mount read-only and then lays writable overlays over the folders.

A folder that gets no overlay stays read-only, so a failure here can cost a write but never a file.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stepwatch.sandbox.plan import Plan, is_within
from stepwatch.sandbox.syscalls import call

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS = 0x2_0000, 0x1000_0000, 0x2000_0000
_NOSUID_NODEV_NOEXEC, _BIND, _RECURSIVE, _PRIVATE, _SLAVE = 0xE, 0x1000, 0x4000, 0x4_0000, 0x8_0000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_SHARED_MEMORY = "/dev/shm"
_WITHOUT_OVERLAY = ("/proc", "/sys", "/dev", "/run", "/var/lib/sss")
"""Devices and sockets, such as the one that looks up user names, do not work through an overlay."""
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay", "rootfs"}
_MOST_SIBLINGS = 200


def enter_namespaces(plan: Plan) -> None:
    """The PID namespace, which hides the live run from `kill` and `pkill`, begins with the next child."""
    flags = _NEW_MOUNTS | (_NEW_PIDS if plan.pid_namespace else 0)
    try:
        # In a user namespace, root would lose its access to other users' files.
        call("unshare", flags)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        call("unshare", flags | _NEW_USERS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def mount_all(plan: Plan, follow_automounts: bool) -> list[str]:
    """Returns the folders that now take writes. A later automount arrives writable, so it needs other protection."""
    _mount(None, "/", flags=_RECURSIVE | (_SLAVE if follow_automounts else _PRIVATE))
    important = [os.path.realpath(path) for path in (plan.directory, os.getenv("HOME", "/"), Path(plan.scratch).parent)]
    folders = list(_folders_to_cover(important))
    _mount(plan.scratch, plan.scratch, flags=_BIND)
    _set_read_only("/", True)
    _set_read_only(plan.scratch, False)
    if plan.pid_namespace:
        _mount("proc", "/proc", "proc", _NOSUID_NODEV_NOEXEC)
    else:
        _set_read_only("/proc", False)
    covered = []
    # By descriptor, because an overlay will hide the scratch folder.
    with _opened(plan.scratch) as scratch:
        layers = _place_for_layers(scratch)
        for folder in folders:
            with contextlib.suppress(OSError):
                _cover(folder, folder, layers, important)
                covered.append(folder)
        if Path(_SHARED_MEMORY).is_dir():
            _replace_shared_memory(layers, important)
            covered.append(_SHARED_MEMORY)
        _mount(scratch, plan.scratch, flags=_BIND)
    return covered


def _folders_to_cover(important: list[str]) -> Iterator[str]:
    """The largest folders that have no mount below them, since the kernel allows an overlay on no other."""
    mounts = _mounts()
    boundaries = [*mounts, *_WITHOUT_OVERLAY]

    def search(folder: str) -> Iterator[str]:
        if not any(point != folder and is_within(point, folder) for point in boundaries):
            yield folder
            return
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            inner = [e.path for e in entries if e.path not in boundaries and e.is_dir(follow_symlinks=False)]
            for path in inner:
                if len(inner) <= _MOST_SIBLINGS or any(is_within(each, path) for each in important):
                    yield from search(path)

    in_use = {max((point for point in mounts if is_within(path, point)), key=len, default="") for path in important}
    for point, (kind, is_writable) in mounts.items():
        is_special = any(is_within(point, folder) for folder in _WITHOUT_OVERLAY)
        # A network mount that the script may never use could hang at the first look.
        if is_writable and not is_special and (kind in _LOCAL_FILE_SYSTEMS or point in in_use):
            yield from search(point)


def _mounts() -> dict[str, tuple[str, bool]]:
    """Each mount point's file system, and whether it is writable."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), fields[4]))
        mounts[point] = os.fsdecode(fields[fields.index(b"-") + 1]), fields[5].startswith(b"rw")
    return mounts


def _place_for_layers(scratch: str) -> str:
    """On disk if its file system can hold an upper layer, which NFS and a container's root cannot, else in memory."""
    layers = tempfile.mkdtemp(dir=scratch)
    try:
        _try_overlay(layers)
    except OSError:
        _mount("tmpfs", layers, "tmpfs", options="size=10%")
        _try_overlay(layers)
    return layers


def _try_overlay(layers: str) -> None:
    """Without extended attributes an overlay mounts, but cannot replace a folder."""
    trial = tempfile.mkdtemp(dir=layers)
    inner = Path(trial, "inner")
    inner.mkdir()
    _cover(trial, trial, layers, [])
    try:
        inner.rmdir()
        inner.mkdir()
    finally:
        call("umount", trial)


def _cover(source: str, target: str, layers: str, important: list[str]) -> None:
    layer = tempfile.mkdtemp(dir=layers)
    upper, work = Path(layer, "upper"), Path(layer, "work")
    work.mkdir()
    # The kernel cannot copy up a folder whose owner or group is not ours, so those that matter most are made ahead.
    for path in (Path(), *(Path(each).relative_to(target) for each in important if is_within(each, target))):
        for part in (*reversed(path.parents), path):
            with contextlib.suppress(FileNotFoundError):
                mode = stat.S_IMODE(Path(source, part).stat().st_mode)
                (upper / part).mkdir(exist_ok=True)
                (upper / part).chmod(mode | stat.S_IRWXU)
    with _opened(source) as lower:
        _mount("overlay", target, "overlay", options=f"lowerdir={lower},upperdir={upper},workdir={work},userxattr")


def _replace_shared_memory(layers: str, important: list[str]) -> None:
    """Older C libraries insist on a true tmpfs. What it held stays readable, as people keep datasets there."""
    with _opened(_SHARED_MEMORY) as original:
        _mount("tmpfs", _SHARED_MEMORY, "tmpfs")
        for source in Path(original).iterdir():
            target = Path(_SHARED_MEMORY, source.name)
            with contextlib.suppress(OSError):
                if source.is_symlink():
                    shutil.copy(source, target, follow_symlinks=False)
                elif source.is_dir():
                    target.mkdir()
                    _cover(str(source), str(target), layers, important)
                elif not source.name.startswith(("torch_", "sem.", "nccl-")):
                    target.touch()
                    _mount(str(source), str(target), flags=_BIND)


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[str]:
    """A path that outlasts a mount on the folder, and has no comma or colon to upset a mount's options."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _mount(source: str | None, target: str, kind: str | None = None, flags: int = 0, options: str = "") -> None:
    call("mount", source, target, kind, flags, options or None)


def _set_read_only(point: str, read_only: bool) -> None:
    """Sets the flag on all mounts from here down, or clears it on this one."""
    change = struct.pack("QQQQ", _READ_ONLY if read_only else 0, 0 if read_only else _READ_ONLY, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_CWD, point, _AT_RECURSIVE if read_only else 0, change, len(change))
