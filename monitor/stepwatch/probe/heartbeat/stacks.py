"""This process's own stacks, and the loops in them that make up the training."""

from __future__ import annotations

import dis
import functools
import sys
import threading
import traceback
from collections.abc import Sequence
from types import CodeType

from stepwatch.probe.runtime import background, sites
from stepwatch.schema.vitals import MOST_THREADS, Frame, Stack
from stepwatch.watchdog.stacks import shortened
from stepwatch.watchdog.status_dir import Loop

# The exception is what `yield from` and `await` compile to.
_JUMPS = {*dis.hasjrel, *dis.hasjabs} - {dis.opmap.get("JUMP_BACKWARD_NO_INTERRUPT")}


def loops_here() -> list[Loop]:
    """The loop over batches and the one over epochs. Any further out may well wait for its next job."""
    found: list[Loop] = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        for first, last in () if sites.is_ours(code.co_filename) else _loops(code):
            if first <= (line or 0) <= last:
                found.append(Loop(code.co_filename, first, last, innermost=not found))
        if len(found) >= 2 or _is_top_level(code):
            break
    return found[:2]


def all_stacks(training_thread: int) -> list[Stack]:
    """The training thread's comes first, and is empty if that thread has ended."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = [Stack(thread="training", frames=[])]
    for ident, innermost in sys._current_frames().items():
        name = names.get(ident, f"{ident:#x}")
        if ident not in background.running:
            frames = [
                Frame(frame.f_code.co_filename[:1000], line or 0, frame.f_code.co_name[:200])
                for frame, line in traceback.walk_stack(innermost)
            ]
            stack = Stack(thread=name[:200], frames=shortened(frames))
            if ident == training_thread:
                stacks[0] = stack
            else:
                stacks.append(stack)
    return stacks[:MOST_THREADS]


def is_at_prompt() -> bool:
    """Whether a notebook or a shell runs none of the user's code just now."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = traceback.walk_stack(innermost) if innermost else ()
    return not any(_is_top_level(frame.f_code) and sites.is_users(frame.f_code.co_filename) for frame, _ in frames)


def _is_top_level(code: CodeType) -> bool:
    return code.co_name.startswith(("<module>", "<cell line"))


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> Sequence[tuple[int, int]]:
    """The first and last lines of each loop, shortest first. A loop is what a backward jump spans."""
    lines = {offset: line for start, end, line in code.co_lines() if line for offset in range(start, end, 2)}
    ends: dict[int, int] = {}
    for instruction in dis.get_instructions(code):
        # Since Python 3.12 the exception handlers stand at the end, and jump back without being loops.
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break
        start, end = instruction.argval, instruction.offset
        is_loop = instruction.opcode in _JUMPS and start < end
        if is_loop and (spanned := [line for offset in range(start, end + 1, 2) if (line := lines.get(offset))]):
            ends[min(spanned)] = max(ends.get(min(spanned), 0), *spanned)
    return sorted(ends.items(), key=lambda loop: loop[1] - loop[0])
