import random

import pytest

from stepwatch.probe.capture.index_uses import index_uses


class Pops:
    def __getitem__(self, _):
        for _ in range(8):
            self.refill()
        return self.queue.pop()


class Draws:
    def __getitem__(self, index):
        index = random.randrange(8)
        return self.rows[index]


class DrawsInTraining:
    def __getitem__(self, index):
        if self.is_training:
            index = random.randrange(8)
        return self.rows[index]


class WrapsAround:
    def __getitem__(self, index):
        index %= 8
        return self.rows[index]


@pytest.mark.parametrize(
    ("kind", "is_ignored"), [(Pops, True), (Draws, True), (DrawsInTraining, False), (WrapsAround, False)]
)
def test_an_index_that_is_never_read_is_ignored(kind, is_ignored):
    assert index_uses(kind()).is_ignored == is_ignored
