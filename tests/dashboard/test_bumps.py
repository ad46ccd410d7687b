"""Which places of a loss curve get a mark."""

import math
import random

import pytest

from stepwatch.schema.summaries import Spread, Stretch
from stepwatch_dashboard import bumps

NOISE = [random.Random(step).gauss(0, 0.05) for step in range(300)]


@pytest.mark.parametrize(
    ("loss", "marked"),
    [
        (lambda n: 2 * math.exp(-n / 50) + 0.3 + NOISE[n], []),
        (lambda n: 1 + 1e-6 * (n == 100), []),
        (lambda n: 1 + NOISE[n] + (n == 100) + 2 * (n == 200), [200, 100]),
        (lambda n: -5 + NOISE[n] + 4 * (n >= 150), [150]),
        (lambda n: 1 + NOISE[n] + (n == 99) + 300 * (n == 100), [100, 99]),
        (lambda n: 0.01 + 0.2 * (n % 3 == 0) + 9 * (n == 202), [202]),
    ],
    ids=["noise", "a flat line", "two spikes", "a rise that lasts", "a spike after a bump", "many bumps"],
)
def test_only_a_jump_far_above_the_points_before_it_is_marked(loss, marked):
    stretches = [Stretch(n, n, {"loss": Spread(*[loss(n)] * 3)}) for n in range(300)]
    assert [stretch.first for stretch in bumps.find(stretches, "loss")] == marked
