"""The trend rules take short cuts over many quiet steps. They must say what they would say step by step."""

import math
import random

import pytest

from stepwatch.records import Edge, Labels, Layer, Stats
from stepwatch.rules.watchers import Watchers
from support.records import a_step


def wandering(chance):
    """Mostly level, with spells of growth and a rare odd value."""
    level, rate = 1.0, 0.0
    while True:
        if chance.random() < (0.01 if rate else 0.0007):
            level, rate = 1.0, 0.0 if rate else chance.choice([0.03, 0.1, 0.3])
        level = min(level * math.exp(rate), 1e37)
        is_odd = chance.random() < 0.0005
        yield chance.choice([math.nan, 0.0, -1.0, 1e12]) if is_odd else level * chance.lognormvariate(0, 0.05)


@pytest.mark.parametrize("seed", range(6))
def test_many_steps_at_once_give_the_same_news(seed):
    chance, steps = random.Random(seed), []
    sources = zip(*(wandering(chance) for _ in range(6)), strict=True)
    for number, (loss, norm, *sizes) in zip(range(1, 5001), sources, strict=False):
        output, field, activation, ratio = (Stats("float16", -size, size, 0, 1) for size in sizes)
        step = a_step(number, loss=loss, gradient_norm=norm, output=output, fields={"x": field}, epoch=seed % 3)
        step.labels = Labels("classes", [0], [8], classes=4) if seed % 2 else None
        step.phase = "eval" if number % 500 < 20 else "train"
        if number % 3 == 0:
            step.layers, step.update_ratio = {"a": Layer(activation)}, ratio.max / 100
            step.edges = {"exp": Edge("float32", ratio.max, False)}
        steps.append(step)
    one_by_one, in_bulk = Watchers({}), Watchers({})
    expected = [(step.step, *news) for step in steps for news in one_by_one.observe(step)]
    found = [(s.step, *news) for at in range(0, 5000, 50) for s, *news in in_bulk.observe_all(steps[at : at + 50])]
    assert {rule.name for _, rule, _ in expected} >= {"divergence", "overflow-forecast"}
    assert found == expected
