"""Which classes count as new or gone."""

import pytest

from stepwatch.schema.summaries import Histogram
from stepwatch_dashboard.label_bins import Bins, changes


def histogram(counts, **fields):
    return Histogram(**{"first": 1, "last": 1, "kind": "classes", "width": 1} | fields, counts=counts)


@pytest.mark.parametrize(
    ("latest", "expected"),
    [
        ({0: 3}, {}),
        ({0: 100}, {1: "gone"}),
        ({0: 500, 1: 500}, {2: "gone"}),
        ({0: 5, 3: 1}, {3: "new"}),
    ],
)
def test_a_class_is_gone_only_where_chance_does_not_explain_it(latest, expected):
    epochs = histogram({0: 500, 1: 500, 2: 2}), histogram(latest)
    assert changes(*epochs, Bins.fitting(epochs)) == expected


def test_the_last_bin_of_tokens_ends_at_the_last_token():
    bins = Bins.fitting([histogram({0: 1, 63: 1}, width=786, classes=50257)], 24)
    assert bins.name(15) == "47,160 to 50,256"
