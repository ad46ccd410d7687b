import pytest

from stepwatch.rules.foretold import was_about
from stepwatch.rules.process import killed
from support.records import a_fault, a_run


@pytest.mark.parametrize(
    ("warning", "its", "fault", "own", "is_about"),
    [
        ("divergence", {}, "nonfinite-forward", {}, True),
        ("divergence", {"resolved_at": 20}, "nonfinite-forward", {}, False),
        ("divergence", {}, "nonfinite-forward", {"samples": [3]}, False),
        ("divergence", {}, "index-out-of-range", {}, False),
        ("frozen-parameter", {}, "nonfinite-forward", {}, False),
        ("overflow-forecast", {"module": "a"}, "nonfinite-forward", {"module": "a", "samples": [3]}, True),
        ("overflow-forecast", {"module": "a"}, "nonfinite-forward", {"module": "b"}, True),
        ("overflow-forecast", {"summary": "exp grew"}, "nonfinite-forward", {"op": "exp", "samples": [3]}, True),
        ("overflow-forecast", {"summary": "exp grew"}, "nonfinite-forward", {"op": "log", "samples": [3]}, False),
        ("bound-forecast", {"module": "a"}, "index-out-of-range", {"module": "a"}, True),
        ("bound-forecast", {"module": "a"}, "index-out-of-range", {"module": "b"}, False),
        ("bound-forecast", {"module": "a"}, "index-out-of-range", {"op": "cross_entropy"}, False),
        ("input-shift", {"field": "x"}, "input-out-of-range", {"field": "x"}, True),
        ("input-shift", {"field": "x"}, "index-out-of-range", {"field": "y"}, False),
        ("memory-forecast", {}, "out-of-memory", {}, True),
        ("memory-forecast", {}, "killed", {"fix": killed.OUT_OF_MEMORY}, True),
        ("memory-forecast", {}, "killed", {"fix": killed.NATIVE_CRASH}, False),
    ],
)
def test_whether_a_warning_was_about_a_fault(warning, its, fault, own, is_about):
    earlier = a_fault(a_run(), rule=warning, severity="warning", **its)
    assert was_about(earlier, a_fault(a_run(), rule=fault, step=50, **own)) is is_about
