"""Does in a forked child what `python ARGUMENTS` does, from its start-up to its exit."""

import atexit
import builtins
import contextlib
import gc
import importlib.machinery
import io
import multiprocessing.process
import os
import runpy
import signal
import site
import sys
import tempfile
import threading
import types

from greenlet import greenlet

FORGOTTEN_PACKAGES = ("stepwatch", "support", "sitecustomize")
STANDARD_PATH = sys.path[1:]
# The parent's objects must never be finalized here: their descriptors are closed, and their buffers are not ours.
_parents_objects = []


def run(command, environment):
    """Never returns."""
    words, is_isolated = without_options(command[1:]), command[1] == "-I"
    while words[0] in ("-I", "-S"):
        del words[0]
    _forget_the_parent(environment, is_unbuffered=command[1] == "-u" or "PYTHONUNBUFFERED" in environment)
    sys.orig_argv = command
    sys.argv = [words[0], *words[2:]] if words[0] in ("-m", "-c") else words
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    added = [] if is_isolated else filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, added), *STANDARD_PATH])
    if not is_isolated:
        site.execsitecustomize()
        first = {"-m": os.getcwd(), "-c": ""}.get(words[0], os.path.dirname(os.path.realpath(words[0])))
        sys.path.insert(0, first)
    status = _status_of(_execute(words, main))
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()
    if status == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
    os._exit(status & 0xFF)


def without_options(words):
    """Less those that torchrun and multiprocessing add, which a fork can follow."""
    for option in (["-u"], ["-B"] * sys.dont_write_bytecode, ["-X", "utf8"]):
        if list(words[: len(option)]) == option:
            words = words[len(option) :]
    return words


def _forget_the_parent(environment, is_unbuffered):
    _parents_objects.extend([dict(sys.modules), sys.stdin, sys.stdout, sys.stderr])
    for name in [name for name in sys.modules if name.partition(".")[0] in FORGOTTEN_PACKAGES]:
        del sys.modules[name]
    sys.path_importer_cache.clear()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()
    sys.modules["numpy.random"].seed()
    gc.enable()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin = sys.__stdin__ = _stream(0, "rb", "surrogateescape", False)
    sys.stdout = sys.__stdout__ = _stream(1, "wb", "surrogateescape", is_unbuffered)
    sys.stderr = sys.__stderr__ = _stream(2, "wb", "backslashreplace", True)


def _stream(descriptor, mode, errors, by_line):
    by_line = by_line or os.isatty(descriptor)
    return io.TextIOWrapper(os.fdopen(descriptor, mode, closefd=False), "utf-8", errors, line_buffering=by_line)


def _execute(words, main):
    """The exception that ends the program, if any. A greenlet has none of the parent's frames on its stack."""
    try:
        if words[0] == "-m":
            greenlet(runpy._run_module_as_main).switch(words[1])
        elif words[0] == "-c":
            greenlet(exec).switch(compile(words[1], "<string>", "exec"), vars(main))
        else:
            path = main.__file__ = os.path.abspath(words[0])
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            greenlet(exec).switch(compile(main.__loader__.get_data(path), path, "exec"), vars(main))
    except BaseException as error:
        return error.with_traceback(error.__traceback__.tb_next)
    return None


def _status_of(error):
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        print(error.code, file=sys.stderr)
        return 1
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    sys.excepthook(type(error), error, error.__traceback__)
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
