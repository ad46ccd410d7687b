"""What the other tests take on trust: a Python from the fork server behaves as a new one does."""

import sys

import pytest
import torch

from support.workspace import Workspace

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


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="every Python is started anew")
def test_the_script_of_a_run_is_forked_too_and_is_watched_from_its_import_of_torch(workspace):
    code = """if True:
        import sys
        print("stepwatch.probe" in sys.modules)
        import torch
        print("stepwatch.probe" in sys.modules, "torch._dynamo" in sys.modules)
    """
    assert workspace.stepwatch("run", "-c", code).stdout == "False\nTrue True\n"
