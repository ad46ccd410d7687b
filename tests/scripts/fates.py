"""Small trainings that end badly, or only look as if they did. Each named one runs under `watch()`, in a process of
its own, forked so that torch and the probe are imported once. FATE.exit holds its exit status."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import types
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, Subset

import stepwatch
import stepwatch.probe.lifecycle.session
from stepwatch.home.paths import Home
from stepwatch.watchdog.status_dir import status_dirs_here


class Rows(Dataset):
    def __init__(self, at_sample_122):
        self.at_sample_122 = at_sample_122

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index == 122:
            self.at_sample_122()
        return torch.ones(4)


def train(in_step_6=lambda: None, at_sample_122=lambda: None, workers=0):
    """Step 6 has the samples 120 to 123, and ends the third update."""
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizer.zero_grad()
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    for step, x in enumerate(DataLoader(Subset(Rows(at_sample_122), range(100, 140)), 4, **options), 1):
        loss = model(x).sum()
        if step == 6:
            in_step_6()
        loss.backward()
        if step % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


def send(number):
    return lambda: (os.kill(os.getpid(), number), time.sleep(60))


def until_told():
    while not Path(f"{FATE}.go").exists():
        time.sleep(0.2)


def sigkill():
    train(send(signal.SIGKILL))


def sigkill_with_no_capture():
    stepwatch.watch(capture="none")
    sigkill()


def segfault_in_the_dataset():
    train(at_sample_122=lambda: ctypes.string_at(0))


def segfault_with_own_faulthandler():
    with Path("own.txt").open("w") as own:
        faulthandler.enable(own)
        segfault_in_the_dataset()


def sigterm():
    train(send(signal.SIGTERM))


def sigterm_in_c():
    threading.Timer(0.5, os.system, [f"(sleep 0.5; kill {os.getpid()}) &"]).start()
    train(lambda: (time.sleep(0.7), hold_the_gil()))


def sigterm_handled_then_sigkill():
    assert signal.signal(signal.SIGTERM, lambda *_: sigkill()) == signal.SIG_DFL
    sigterm()


def sigterm_answered_with_an_error():
    signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
    sigterm()


def sigterm_outlived():
    signal.signal(signal.SIGTERM, lambda *_: None)
    train(lambda: os.kill(os.getpid(), signal.SIGTERM))
    status = next(b for b in status_dirs_here(Home.current()) if (s := b.status()) and s.pid == os.getpid()).status_file
    # Until a whole beat has passed.
    for _ in range(3):
        before = status.read_bytes()
        while status.read_bytes() == before:
            time.sleep(0.05)
    train()
    train()


def error_long_after_sigterm():
    sigterm_outlived()
    train(lambda: 1 / 0)


def sigterm_after_a_framework():
    signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
    # Until the kernel has a handler again.
    while not ctypes.pythonapi.PyOS_getsig(signal.SIGTERM):
        time.sleep(0.05)
    sigterm()


def exit_without_atexit():
    train()
    os._exit(0)


def exit_with_an_error():
    train()
    os._exit(3)


def exec_another_program():
    train()
    os.execvp("true", ["true"])


def sigkill_after_the_watch():
    train()
    RUN.__exit__(None, None, None)
    assert not faulthandler.is_enabled()
    assert signal.set_wakeup_fd(-1) == -1
    send(signal.SIGKILL)()


def deadlock():
    lock = threading.Lock()
    lock.acquire()
    threading.Thread(target=lambda: (until_told(), lock.release()), name="holder").start()
    train(lambda: lock.acquire())


def stuck_worker():
    train(at_sample_122=until_told, workers=1)


def hold_the_gil():
    os.mkfifo(f"{FATE}.pipe")
    ctypes.PyDLL(None).open(f"{FATE}.pipe".encode(), os.O_RDONLY)


def gil():
    train(hold_the_gil)


def gil_after_training():
    train()
    hold_the_gil()


def busy_for_a_while():
    def compute():
        end = time.monotonic() + 9
        while time.monotonic() < end:
            pass

    train(compute)


def at_a_breakpoint():
    os.dup2(os.pipe()[0], 0)
    train(breakpoint)


def suspended():
    train(send(signal.SIGSTOP))


def idle_after_training():
    train()
    until_told()


def on_a_gpu():
    from stepwatch.probe.runtime import accelerators
    from stepwatch.probe.stats import memory

    memory.torch = types.SimpleNamespace(
        cuda=types.SimpleNamespace(
            is_initialized=lambda: True,
            device_count=lambda: 2,
            current_device=lambda: 1,
            # As with CUDA_VISIBLE_DEVICES=1,0.
            get_device_properties=lambda index: types.SimpleNamespace(uuid=f"aaaa-000{1 - index}", total_memory=1),
            memory_stats_as_nested_dict=lambda index: {"reserved_bytes": {"all": {"peak": index}}},
        )
    )
    memory.accelerators = types.SimpleNamespace(
        started=lambda: {"cuda": memory.torch.cuda}, current_index=accelerators.current_index
    )
    idle_after_training()


def sigkill_when_told():
    train(lambda: (until_told(), send(signal.SIGKILL)()))


def sigterm_when_told():
    train(lambda: (until_told(), send(signal.SIGTERM)()))


def fork_for_each(names):
    """Returns only in a child, so that its training does not stand within this loop."""
    children = {}
    for name in names:
        if not (pid := os.fork()):
            return name
        children[pid] = name
    while children:
        pid, status = os.wait()
        Path(f"{children.pop(pid)}.exit").write_text(str(os.waitstatus_to_exitcode(status)))
    sys.exit()


FATE = fork_for_each(sys.argv[1:])
RUN = stepwatch.watch(name=FATE)
globals()[FATE]()
