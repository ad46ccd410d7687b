import time

from stepwatch.probe.runtime import sites


def test_c_code_can_import_when_it_is_called_as_if_from_the_users_line():
    # strptime imports its implementation from C on every call.
    assert sites.here().call(time.strptime, ("2001", "%Y"), {}).tm_year == 2001
