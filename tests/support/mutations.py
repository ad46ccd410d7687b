"""Hypothesis strategies that spoil a valid document a little, which reaches further into a reader than noise does."""

import copy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

EXTREMES = [
    0,
    -1,
    2**31,
    2**62,
    2**63 - 1,
    2**63,
    2**64,
    1e308,
    -1e308,
    5e-324,
    "nan",
    "inf",
    "-inf",
    "",
    "../..",
    [],
    {},
]
_PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
_ANY = st.recursive(_PLAIN, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)


def seeded(examples):
    checks = list(HealthCheck)
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=checks)


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _as_lists(value):
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return [*map(_as_lists, value)] if isinstance(value, list | tuple) else value


@st.composite
def mutated(draw, document):
    """With a part or two removed, or replaced by an extreme, by anything, or by another of its own parts."""
    document = _as_lists(document)
    for _ in range(draw(st.integers(1, 2))):
        places = list(_places(document))
        (holder, key), (other, others_key) = (places[draw(st.integers(0, len(places) - 1))] for _ in range(2))
        if draw(st.integers(0, 7)):
            holder[key] = copy.deepcopy(draw(st.sampled_from(EXTREMES) | _ANY | st.just(other[others_key])))
        else:
            del holder[key]
    return document


@st.composite
def damaged(draw, data):
    start = draw(st.integers(0, len(data)))
    patch = draw(st.binary(max_size=4))
    return data[:start] + patch + data[start + draw(st.sampled_from([len(patch), len(patch), 0, len(data)])) :]
