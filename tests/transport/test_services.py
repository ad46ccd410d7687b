"""Starting and finding a home's processes."""

import sys

import psutil
import pytest

from stepwatch.home.paths import Home
from stepwatch.transport import services
from support.workspace import wait_for


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a start time is kept as it was")
def test_a_service_is_found_after_the_clock_has_been_set(tmp_path, monkeypatch):
    home, created = Home(tmp_path), psutil.Process().create_time()
    with services.announced(home, "daemon", "http://127.0.0.1:1"):
        monkeypatch.setattr(psutil.Process, "create_time", lambda self: created + 3600)
        assert services.find(home, "daemon")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps a process's first parent")
@pytest.mark.fresh_python
def test_a_service_is_no_child_of_the_script(workspace):
    service = "print('up')"
    code = f"""if True:
        import psutil
        from stepwatch.transport import services
        services.start_detached(services.Home.current().prepare(), "test", ["-c", {service!r}])
        print(psutil.Process().children(recursive=True))
    """
    assert workspace.python("-c", code).stdout == "[]\n"
    wait_for(lambda: "up" in workspace.home.service_file("test", "log").read_text())


def test_the_training_stands_still_while_its_watchdog_is_started(workspace):
    script = workspace.write(
        "train.py",
        """
        import sys, threading, traceback, torch, stepwatch
        from stepwatch.probe.runtime import background

        background.SECONDS_TO_A_PAUSE = background.LONGEST_PAUSE = 60
        main, places = threading.get_ident(), []

        def note(event, details):
            if event == "subprocess.Popen" and "stepwatch.watchdog" in details[1]:
                places.append([frame.name for frame in traceback.extract_stack(sys._current_frames()[main])])

        sys.addaudithook(note)
        with stepwatch.watch():
            model = torch.nn.Linear(1, 1)
            while not places:
                model(torch.ones(1)).backward()
        print("pause" in places[0])
        """,
    )
    assert workspace.python(script, env={"STEPWATCH_SPOOL_ONLY": "1"}).stdout == "True\n"
