"""Rounding must not change what a number says."""

import pytest

from stepwatch.text.explanation import number, percent, rounded, size_text


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (size_text, 999.4e6, "999 MB"),
        (size_text, 999.7e6, "1 GB"),
        (size_text, -1.234e9, "-1.23 GB"),
        (rounded, 999.7, "1,000"),
        (percent, 0, "0%"),
        (percent, 0.004, "under 1%"),
        (percent, 0.996, "over 99%"),
        (number, 1 + 1e-12, "1.000000000001"),
    ],
)
def test_numbers_at_a_boundary(write, value, text):
    assert write(value) == text
