import json

import pytest
from torch._utils import ExceptionWrapper

from stepwatch.probe.diagnosis.error_text import cause_of, message_of, wrapped_by
from stepwatch.probe.runtime import sites


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError("image file is truncated"), "OSError: image file is truncated"),
        (KeyError("label"), "KeyError: 'label'"),
        (AssertionError(), "AssertionError"),
        (ValueError("no decoder for:\n  a.avi\nsee the manual"), "ValueError: no decoder for"),
        (RuntimeError("\nfailed to open\nmore"), "RuntimeError: failed to open"),
        (json.JSONDecodeError("Expecting value", "", 0), "JSONDecodeError: Expecting value: line 1 column 1 (char 0)"),
    ],
)
def test_an_error_reads_the_same_from_a_worker(error, message):
    try:
        try:
            raise LookupError("an earlier error")
        except LookupError as earlier:
            raise error from earlier
    except Exception:
        sent = ExceptionWrapper(where="in DataLoader worker process 0")
    with pytest.raises(Exception, match="Original Traceback") as received:
        sent.reraise()
    assert message_of(error) == message_of(received.value) == message
    assert sites.site_of(error) == sites.site_of(received.value)


def wrapped_twice():
    try:
        try:
            try:
                {}["cached"]
            except KeyError:
                raise OSError("scan29.nii is cut short") from None
        except OSError as error:
            raise RuntimeError("applying transform Load") from error
    except RuntimeError as error:
        raise RuntimeError("applying transform Compose") from error


def after_a_handled_error():
    try:
        {}[__file__]
    except KeyError:
        open(__file__ + ".missing").close()  # noqa: PTH123


def repeating_its_cause():
    try:
        int("x")
    except ValueError as error:
        raise RuntimeError(f"cannot load: {error}") from error


@pytest.mark.parametrize(
    ("fail", "cause"),
    [(wrapped_twice, "OSError: scan29.nii is cut short"), (after_a_handled_error, None), (repeating_its_cause, None)],
)
def test_the_cause_of_a_wrapped_error_reads_the_same_from_a_worker(fail, cause):
    try:
        fail()
    except Exception as error:
        raised, sent = error, ExceptionWrapper(where="in DataLoader worker process 0")
    with pytest.raises(Exception, match="Original Traceback") as received:
        sent.reraise()
    assert bool([*wrapped_by(raised)]) == (fail is not after_a_handled_error)
    assert cause_of(raised) == cause_of(received.value) == cause
