"""Reads Python stacks: those that faulthandler writes, and what any stack says of the thread's doings."""

from __future__ import annotations

import linecache
import re
import sysconfig
from collections.abc import Sequence
from itertools import takewhile
from typing import Literal

from stepwatch.schema.records import valid_text
from stepwatch.schema.vitals import MOST_FRAMES, MOST_THREADS, Frame, Scene, Stack
from stepwatch.text.redaction import mask_source
from stepwatch.watchdog.status_dir import Loop

Region = Literal["step", "epoch", "outside"]
"""Within the loop over batches; within a loop around that; in neither."""

CONTEXT_LINES = 6
LONGEST_LINE = 300

_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_LIBRARY = re.compile(r"(site|dist)-packages/|/lib/python\d|/torch/|^<(?!string>|stdin>|ipython)")
_OURS = re.compile(r"/stepwatch/(probe/|integrations/|boot/|deaths/|__init__\.py)|^<stepwatch>")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib").replace("\\", "/") + "/"
_DEBUGGER = re.compile(r"/(bdb|i?pdb|pydevd\w*)\.py$|/(debugpy|ipdb|pudb)/")
_ASKING_FUNCTIONS = ("interact", "_input_request", "unix_getpass", "win_getpass", "mainloop", "start_main_loop")
_ASKING_CALL = re.compile(r"\b(input|waitKey|waitforbuttonpress|show)\(|\bstdin\b")
_STEP_MACHINERY = re.compile(r"/stepwatch/probe/events/|/torch/utils/data/dataloader\.py$|/torch/optim/")
_SAVING = re.compile(r"(^|_)(save|upload|push_to_hub)(_|$)")
_COLLECTIVE = re.compile(r"/torch/distributed/(distributed_c10d|_functional_collectives|algorithms/join)\.py$")
_SYNCHRONISES_RANKS = re.compile(r"/torch/(autograd/|nn/parallel/distributed|distributed/)")
_CALLS_A_GPU = re.compile(r"/torch/(?!_dynamo|_inductor|fx/|serialization)")


def from_dump(text: str, training_thread: int | None, *, current_first: bool) -> list[Stack]:
    """The threads in faulthandler's last dump. Ours are left out, unless one is to blame."""
    threads: dict[int, Stack] = {}
    current, stack = None, None
    for line in text.splitlines():
        if found := _THREAD.match(line):
            ident = int(found[2], 16)
            stack = threads[ident] = Stack(thread="training" if ident == training_thread else f"{ident:#x}", frames=[])
            current = ident if found[1] != "Thread" else current
        elif stack and (found := _FRAME.fullmatch(line)):
            stack.frames.append(Frame(_unescaped(found[1]), int(found[2]), _unescaped(found[3])))
    first = current if current_first and current else training_thread
    kept = [ident for ident, stack in threads.items() if ident == first or not _is_our_thread(stack.frames)]
    kept.sort(key=lambda ident: (ident != first, ident != training_thread))
    return [Stack(thread=threads[i].thread, frames=shortened(threads[i].frames)) for i in kept[:MOST_THREADS]]


def shortened(frames: list[Frame]) -> list[Frame]:
    """Both ends: the innermost frames say what it does, and the outermost say where in the script."""
    return frames if len(frames) <= MOST_FRAMES else [*frames[: MOST_FRAMES // 2], *frames[-MOST_FRAMES // 2 :]]


def scene(stacks: Sequence[Stack], webhook: str | None) -> Scene | None:
    """Reads the source, so it is for the process's own host."""
    shown = [Stack(thread=s.thread, frames=[f for f in s.frames if not _is_ours(f)]) for s in stacks]
    if not shown:
        return None
    site = next((frame for stack in shown[:2] for frame in stack.frames if is_users(frame.file)), None)
    if site is None:
        return Scene(stacks=shown)
    start = max(1, site.line - CONTEXT_LINES)
    lines = _lines(site.file)[start - 1 : site.line + CONTEXT_LINES]
    context = [mask_source(line.rstrip(), webhook)[:LONGEST_LINE] for line in lines]
    return Scene(stacks=shown, site=site, context=context, context_start=start if context else None)


def is_users(file: str) -> bool:
    file = _slashed(file)
    return "/stepwatch/demo/" in file or not (
        _LIBRARY.search(file) or _OURS.search(file) or file.startswith(_STANDARD_LIBRARY)
    )


def awaits_a_person(frames: Sequence[Frame]) -> bool:
    """In a debugger, at a prompt, or showing a window."""
    if any(_DEBUGGER.search(_slashed(frame.file)) for frame in frames):
        return True
    # Beyond the script or the cell lies the shell's own loop.
    called = takewhile(lambda frame: frame.function != "<module>", frames)
    if any(frame.function in _ASKING_FUNCTIONS and not is_users(frame.file) for frame in called):
        return True
    return bool(frames and is_users(frames[0].file) and _ASKING_CALL.search(_source(frames[0])))


def region(frames: Sequence[Frame], loops: Sequence[Loop]) -> Region:
    within = [loop for loop in loops for f in frames if f.file == loop.file and loop.first <= f.line <= loop.last]
    # A first checkpoint is as unfamiliar within an epoch as between two.
    if within and any(_SAVING.search(frame.function) for frame in frames):
        return "epoch"
    if any(loop.innermost for loop in within) or any(_STEP_MACHINERY.search(_slashed(f.file)) for f in frames):
        return "step"
    if is_in_collective(frames):
        return "epoch"
    # Sleeping between one round of training and the next is a choice.
    return "epoch" if within and not re.search(r"\bsleep\(", _source(frames[0])) else "outside"


def is_in_collective(frames: Sequence[Frame]) -> bool:
    return any(_COLLECTIVE.search(_slashed(frame.file)) for frame in frames[:4])


def may_wait_for_ranks(frames: Sequence[Frame]) -> bool:
    """DDP waits in the backward pass. On a GPU the wait shows later, where the probe reads its results."""
    return is_in_collective(frames) or any(
        _is_ours(f) or _SYNCHRONISES_RANKS.search(_slashed(f.file)) for f in frames[:1]
    )


def may_wait_for_a_gpu(frames: Sequence[Frame]) -> bool:
    return any(_is_ours(f) or _CALLS_A_GPU.search(_slashed(f.file)) for f in frames[:1])


def _is_ours(frame: Frame) -> bool:
    return bool(_OURS.search(_slashed(frame.file))) or frame.function == "<stepwatch>"


def _is_our_thread(frames: Sequence[Frame]) -> bool:
    outermost = next((frame for frame in reversed(frames) if not frame.file.endswith("threading.py")), None)
    return outermost is not None and _is_ours(outermost)


def _source(frame: Frame) -> str:
    return "".join(_lines(frame.file)[frame.line - 1 : frame.line])


def _lines(file: str) -> list[str]:
    # A daemon outlives many versions of a script.
    linecache.checkcache(file)
    return linecache.getlines(file)


def _slashed(file: str) -> str:
    return file.replace("\\", "/")


def _unescaped(text: str) -> str:
    """Spelt as in a decoded status file, with whose file names it is compared."""
    return valid_text(_ESCAPE.sub(lambda found: chr(min(int(found[1][1:], 16), 0x10FFFF)), text))
