import tempfile
import time
from pathlib import Path

import stepwatch
from stepwatch.probe.runtime import sites


def test_c_code_can_import_when_it_is_called_as_if_from_the_users_line():
    # strptime imports its implementation from C on every call.
    assert sites.here().call(time.strptime, ("2001", "%Y"), {}).tm_year == 2001


def test_no_file_of_ours_is_the_users_but_the_trainings_that_we_ship():
    package = Path(stepwatch.__file__).parent
    folders = {path.relative_to(package).parts[0] for path in package.rglob("*.py") if sites.is_users(str(path))}
    assert folders == {"demo", "doctor"}


def test_a_file_that_a_library_generates_is_not_the_users(tmp_path):
    assert not sites.is_users(str(Path(tempfile.gettempdir(), "pytest.nn.conv_propagate_3k29.py")))
    assert sites.is_users(str(tmp_path / "pytest.baseline.v2.py"))
