import math
import random

import pytest

from stepwatch.rules.trends.overflow_forecast import LIMITS, OverflowForecast
from stepwatch.schema.records import Edge, Stats, Step


def first_warning(curve, dtype, steps=4000):
    noise, rule = random.Random(0), OverflowForecast()
    for number in range(1, steps):
        size = curve(number) * noise.lognormvariate(0, 0.1)
        if size > LIMITS[dtype].largest:
            break
        step = Step(sequence=number, step=number, phase="train", time=0, seconds=0, output=Stats(dtype, -size, 0, 0, 0))
        if (found := rule.observe(step)) is not None:
            return number, found
    return None


@pytest.mark.parametrize(
    ("dtype", "rate"), [("float16", 0.05), ("float16", 0.005), ("float32", 0.5), ("bfloat16", 0.05)]
)
def test_steady_growth_is_forecast_in_time_and_the_range_holds_the_truth(dtype, rate):
    step, forecast = first_warning(lambda n: 10 * math.exp(rate * max(0, n - 300)), dtype)
    left = 300 + math.log(LIMITS[dtype].largest / 10) / rate - step
    assert left >= 20
    assert forecast.steps_left[0] <= left <= forecast.steps_left[1]
    assert "the model's output" in forecast.summary and dtype in forecast.summary


@pytest.mark.parametrize(
    ("dtype", "curve"),
    [
        pytest.param("float16", lambda n: 30_000, id="large and stable"),
        pytest.param("float16", lambda n: 10 if n < 500 else 20_000, id="one jump"),
        pytest.param("float16", lambda n: 30_000 if n % 97 == 0 else 10, id="lone spikes"),
        pytest.param("float16", lambda n: 5000 * (1 - math.exp(-n / 200)), id="levels off"),
        pytest.param("float32", lambda n: min(1e-6 * 2.0 ** min(n, 99), 1e6), id="fast start"),
        pytest.param("float32", lambda n: 1e8 * n, id="linear"),
        pytest.param("float32", lambda n: math.nan if n % 2 else 0.0, id="nothing to follow"),
    ],
)
def test_look_alikes_stay_quiet(dtype, curve):
    assert first_warning(curve, dtype) is None


def test_a_probability_that_shrinks_ever_more_slowly_gets_advice_and_no_range():
    noise, found = random.Random(0), []
    for number in [*range(1, 1500, 3)] * 20:
        if number == 1:
            rule = OverflowForecast()
        edge = Edge("float32", math.exp(-8 * math.log(number) * noise.uniform(0.5, 1.1)), toward_zero=True)
        step = Step(sequence=number, step=number, phase="train", time=0, seconds=0, edges={"the argument of log": edge})
        found += [condition for condition in [rule.observe(step)] if condition and condition.summary]
    assert found and all(condition.steps_left is None and "log_softmax" in condition.fix for condition in found)


def test_growth_that_is_slowing_is_reported_without_a_range():
    _, forecast = first_warning(lambda n: n**3 / 10, "float16")
    assert forecast.steps_left is None and "slowing down" in forecast.summary
