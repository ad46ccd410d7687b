"""Makes a write that the sandbox refuses seem to succeed, so that the script still gets to its loop.

This protects nothing. Each of Python's file functions first tries the real call, and only after a refusal maps the path
into the scratch folder. An overlay refuses little: renaming an older folder, and changing another owner's files.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import glob
import io
import os
import pathlib
import shutil
import stat
import sys
from collections.abc import Iterator
from typing import Any

from stepwatch.sandbox.listing import Listing
from stepwatch.sandbox.patching import Function, patch, unpatched
from stepwatch.sandbox.path_map import PathMap, Place

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_REFUSALS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.EXDEV, errno.EOVERFLOW, errno.EOPNOTSUPP, errno.EBUSY}


def install(files: Files) -> None:
    read_link = functools.partial(files.read, follow=False)
    replacements: list[tuple[Any, str, Function]] = [
        (os, "stat access chdir statvfs listxattr getxattr", files.read),
        (os, "lstat readlink", read_link),
        # On Windows these do not go through os.stat.
        (os.path, "exists isdir isfile", files.read),
        (os.path, "lexists islink", read_link),
        (os, "listdir", files.listdir),
        (os, "scandir", files.scandir),
        (os, "open", files.open),
        (os, "truncate", files.truncate),
        (os, "mkdir mkfifo", files.create),
        (os, "remove unlink", files.remove),
        (os, "rmdir", files.rmdir),
        (shutil, "rmtree", files.rmtree),
        (os, "chmod chown lchown chflags utime setxattr removexattr", files.set_metadata),
    ]
    for module, names, replacement in replacements:
        for name in names.split():
            patch(module, name, functools.partial(_if_given_a_path, replacement))
    patch(os, "rename", files.rename)
    patch(os, "replace", files.rename)
    patch(os, "link", files.link)
    patch(os, "symlink", files.symlink)
    patch(os, "getcwd", lambda real: files.paths.working_directory())
    patch(os, "system", _system)
    patch(io, "open", files.open_stream)
    builtins.open = io.open
    # Python 3.10's pathlib holds on to the functions as they were when it was imported.
    if accessor := getattr(pathlib, "_normal_accessor", None):
        vars(accessor).update({name: getattr(os, name) for name in dir(accessor) if name in os.__all__}, open=io.open)
    # So does the glob module of Python 3.13.
    for name in ("lstat", "scandir") if sys.version_info[:2] == (3, 13) else ():
        setattr(vars(glob)["_StringGlobber"], name, staticmethod(getattr(os, name)))
    if sys.platform == "win32":
        # Without it, shutil.copy2 goes through `open`.
        vars(sys.modules["_winapi"]).pop("CopyFile2", None)


class Files:
    """Each method takes the real function, and then that function's arguments."""

    def __init__(self, paths: PathMap) -> None:
        self.paths = paths

    def locate(self, path: Any, follow: bool = True) -> Any:
        """The path itself unless it is mapped, so that links such as /dev/stdout keep their meaning."""
        if self.paths.is_empty():
            return path
        place = self.paths.find(path, follow)
        return place.location if place.is_mapped else path

    def read(self, real: Function, path: Any, *args: Any, follow: bool = True, **kwargs: Any) -> Any:
        return real(self.locate(path, follow and kwargs.get("follow_symlinks", True)), *args, **kwargs)

    def listdir(self, real: Function, path: Any) -> Any:
        place = self._if_changed(path)
        return [entry.name for entry in Listing(place, path)] if place else real(path)

    def scandir(self, real: Function, path: Any) -> Any:
        place = self._if_changed(path)
        return Listing(place, path) if place else real(path)

    def open(self, real: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(self.locate(path), flags, *args, **kwargs)
        except OSError as error:
            if error.errno not in _REFUSALS or not flags & WRITE_FLAGS:
                raise
            place = self.paths.find(path)
            if flags & os.O_CREAT and (flags & os.O_EXCL or not os.path.exists(place.location)):
                return real(self._make_room(place), flags, *args, **kwargs)
            if not stat.S_ISREG(os.stat(place.location).st_mode):
                raise
        copy = self.paths.vacate(place.path)
        shutil.copyfile(os.devnull if flags & os.O_TRUNC else place.location, copy)
        return real(copy, flags, *args, **kwargs)

    def open_stream(self, real: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not is_path(file):
            return real(file, mode, *args, **kwargs)
        name, own_opener = os.fspath(file), kwargs.pop("opener", None)

        def opener(_: str, flags: int) -> Any:
            with unpatched(False):
                return own_opener(name, flags) if own_opener else os.open(name, flags, 0o666)

        # With the real name, the audit hook would refuse before the opener could redirect.
        with _named(name):
            stream = real(os.devnull, mode, *args, opener=opener, **kwargs)
        buffer: Any = getattr(stream, "buffer", stream)
        getattr(buffer, "raw", buffer).name = name
        return stream

    def writable(self, path: Any, flags: int) -> Any:
        """A path that a C library can really open with these flags."""
        os.close(self.open(os.open, path, flags, 0o666))
        return self.locate(path)

    def truncate(self, real: Function, path: Any, length: int) -> None:
        with os.fdopen(self.open(os.open, path, os.O_WRONLY), "wb") as file:
            file.truncate(length)

    def create(self, real: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        with _unless_refused():
            real(self.locate(path, follow=False), *args, **kwargs)
            return
        real(self._make_room(self.paths.find(path, follow=False)), *args, **kwargs)

    def symlink(self, real: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        _if_given_a_path(self.create, functools.partial(real, src), dst, *args, **kwargs)

    def link(self, real: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        if _uses_descriptors(kwargs):
            real(src, dst, **kwargs)
            return
        with _unless_refused():
            real(self.locate(src), self.locate(dst, follow=False), **kwargs)
            return
        shutil.copyfile(self.locate(src), self._make_room(self.paths.find(dst, follow=False)))

    def remove(self, real: Function, path: Any, **kwargs: Any) -> None:
        with _unless_refused():
            real(self.locate(path, follow=False))
            return
        place = self.paths.find(path, follow=False)
        if _is_folder(place):
            raise _error(errno.EISDIR, path)
        self.paths.vacate(place.path)

    def rmdir(self, real: Function, path: Any, **kwargs: Any) -> None:
        place = self.paths.find(path, follow=False)
        if not _is_folder(place):
            raise _error(errno.ENOTDIR, path)
        if any(Listing(place, path)):
            raise _error(errno.ENOTEMPTY, path)
        with contextlib.suppress(OSError):
            real(place.location)
            return
        self.paths.vacate(place.path)

    def rmtree(self, real: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        place = self.paths.find(path, follow=False)
        if not (os.path.isdir(place.location) and _is_folder(place)):
            real(self.locate(path, follow=False), *args, **kwargs)
            return
        # Where a folder was renamed out of this one, its files are still here.
        if not place.has_mapped_contents:
            real(place.location, ignore_errors=True)
        if os.path.lexists(place.location):
            self.paths.vacate(place.path)

    def rename(self, real: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        if _uses_descriptors(kwargs):
            real(src, dst, **kwargs)
            return
        source, target = self.paths.find(src, follow=False), self.paths.find(dst, follow=False)
        if not (source.has_mapped_contents or target.has_mapped_contents):
            with _unless_refused():
                real(source.location, target.location)
                return
        is_folder = _is_folder(source)
        if source.path == target.path:
            return
        self._check_parent(target)
        if os.path.lexists(target.location) and _is_folder(target) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, dst)
        if is_folder and os.path.isdir(target.location) and any(Listing(target, dst)):
            raise _error(errno.ENOTEMPTY, dst)
        self.paths.move(source, target)

    def set_metadata(self, real: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        # `Path.touch` counts on an error for a missing file, which the seccomp filter does not give.
        os.lstat(self.locate(path, follow=False))
        with _unless_refused():
            self.read(real, path, *args, **kwargs)

    def _if_changed(self, folder: Any) -> Place | None:
        place = None if self.paths.is_empty() else self.paths.find(folder)
        return place if place and (place.is_mapped or place.has_mapped_contents) else None

    def _make_room(self, place: Place) -> str:
        if os.path.lexists(place.location):
            raise _error(errno.EEXIST, place.path)
        self._check_parent(place)
        return self.paths.vacate(place.path)

    def _check_parent(self, place: Place) -> None:
        if not os.path.isdir(self.locate(os.path.dirname(place.path))):
            raise _error(errno.ENOENT, place.path)


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and bool(os.fspath(value))


def _if_given_a_path(replacement: Function, real: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not args and "path" in kwargs:
        args = (kwargs.pop("path"),)
    elif not args and real.__name__ in ("listdir", "scandir"):
        args = (os.curdir,)
    if not args or not is_path(args[0]) or _uses_descriptors(kwargs):
        return real(*args, **kwargs)
    with _named(args[0]):
        return replacement(real, *args, **kwargs)


def _uses_descriptors(kwargs: dict[str, Any]) -> bool:
    return any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items())


def _system(real: Function, command: Any) -> Any:
    """Scripts expect a status from `os.system`, never an exception."""
    with _unless_refused():
        return real(command)
    return 1 if sys.platform == "win32" else 1 << 8


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise


@contextlib.contextmanager
def _named(path: Any) -> Iterator[None]:
    """An error names the path that the script gave, and not its location."""
    try:
        yield
    except OSError as error:
        if error.filename is not None:
            error.filename = os.fspath(path)
        raise


def _is_folder(place: Place) -> bool:
    return stat.S_ISDIR(os.lstat(place.location).st_mode)


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))
