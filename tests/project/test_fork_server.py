"""What the other tests take on trust: a Python from the fork server behaves as a new one does."""

import sys

import pytest
import torch

from stepwatch.client import Client
from support.workspace import Workspace, wait_for

FORKS = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="every Python is started anew")
SCRIPT = """
    import atexit, os, signal, sys, threading, traceback
    print(sys.argv, sys.orig_argv, sys.path, __name__, __file__, os.environ["GIVEN"], input(), len(os.listdir()))
    print([name for name in ("torch", "stepwatch") if name in sys.modules], traceback.format_stack())
    print(signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
    atexit.register(print, "at exit")
    threading.Thread(target=lambda: (threading.main_thread().join(), print("a thread outlives the script"))).start()
    exec(sys.argv[1])
"""


@pytest.mark.parametrize("how", [["tools/show.py"], ["-m", "tools.show"]])
@pytest.mark.parametrize("ending", ["pass", "sys.exit(7)", "sys.exit('why')", "1 / 0", "raise KeyboardInterrupt"])
def test_a_script_cannot_tell_the_difference(workspace, how, ending):
    workspace.write("tools/show.py", SCRIPT)
    forked, fresh = (
        vars(each.python(*how, ending, env={"GIVEN": "given"}, input="typed"))
        for each in (workspace, Workspace(workspace.folder, fresh=True))
    )
    assert "at exit" in fresh["stdout"]
    assert forked == fresh


@FORKS
def test_the_script_of_a_run_is_forked_too_and_is_watched_from_its_import_of_torch(workspace):
    code = """if True:
        import sys
        print("stepwatch.probe" in sys.modules)
        import torch
        print("stepwatch.probe" in sys.modules, "torch._dynamo" in sys.modules)
    """
    assert workspace.stepwatch("run", "-c", code).stdout == "False\nTrue True\n"


LAUNCHER = """
    import multiprocessing, os, subprocess, sys

    def show():
        print(os.getppid() == int(os.environ["PARENT"]), os.getsid(0) == os.getpid(), sys.argv, os.getcwd(), flush=True)
        # Only a fork has it already.
        print("numpy" in sys.modules, file=sys.stderr)
        sys.exit(3)

    if __name__ == "__main__" and sys.argv[1:]:
        show()
    elif __name__ == "__main__":
        os.environ["PARENT"] = str(os.getpid())
        rank = [sys.executable, "-u", __file__, "rank"]
        print(subprocess.run(rank, cwd="..", stdout=subprocess.PIPE, start_new_session=True), flush=True)
        spawned = multiprocessing.get_context("spawn").Process(target=show)
        spawned.start()
        spawned.join()
        print(spawned.exitcode)
"""


@FORKS
def test_a_launchers_children_cannot_tell_the_difference(workspace):
    path = workspace.write("launch.py", LAUNCHER)
    forked, fresh = workspace.python(path, children=3), Workspace(workspace.folder, fresh=True).python(path)
    assert (forked.stdout, forked.stderr, fresh.stderr) == (fresh.stdout, "True\n" * 2, "False\n" * 2)


@FORKS
def test_a_daemon_is_forked_unless_python_would_start_differently(workspace):
    for variables, is_forked in (({}, True), ({"PYTHONWARNINGS": "ignore"}, False)):
        workspace.stepwatch("run", "-c", "pass", env=variables)
        (daemon,) = wait_for(workspace.daemons)
        assert ("support.forkserver.daemons" in daemon.cmdline()) == is_forked
        Client.wait(workspace.home, 60)
        workspace.stop_daemon()
