"""The simulated device's streams. Every kernel runs at once, but a read that CUDA would not order is counted."""

import contextlib
import itertools
from collections import Counter


class Stream:
    races = 0
    """How often a stream has read what another may not have written yet."""

    def __init__(self, device=None):
        self.follows = Counter()
        """For each stream, the time of its latest kernel that is sure to run before this stream's next."""
        _all.append(self)

    def wait_stream(self, other):
        self.follows |= other.follows

    def finish(self):
        """The host has waited for it, so whatever is queued from now on comes later."""
        for other in _all:
            other.wait_stream(self)


_all, _clock = [], itertools.count(1)
_current = [Stream()]


def current_stream(device=None):
    return _current[-1]


@contextlib.contextmanager
def stream(chosen):
    _current.append(chosen)
    try:
        yield
    finally:
        _current.pop()


def finish_all():
    for each in _all:
        each.finish()


def written(tensor):
    if len(_all) > 1:
        writer = current_stream()
        writer.follows[writer] = time = next(_clock)
        tensor.untyped_storage().written = writer, time
    return tensor


def read(tensor):
    if len(_all) > 1:
        writer, time = getattr(tensor.untyped_storage(), "written", (None, 0))
        Stream.races += current_stream().follows[writer] < time
