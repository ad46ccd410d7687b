"""`stepwatch stop`."""

import sys
import time

import pytest
import torch

from stepwatch import StepwatchError, TrainingStopped
from stepwatch.client import Client
from support.watching import classification, fit, loader_of, network, same_weights

TWO_RANKS = """
    import os, pathlib, sys, time
    import torch, torch.distributed as dist
    from stepwatch import TrainingStopped

    def train(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer, updates = torch.optim.SGD(model.parameters(), 0.01), 0
        try:
            while True:
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                updates += 1
                if updates == 5 and rank == 0:
                    os.system(f"{sys.executable} -m stepwatch stop last")
                time.sleep(0.02)
        finally:
            pathlib.Path(f"rank{rank}").write_text(f"{updates} {isinstance(sys.exc_info()[1], TrainingStopped)}")
            dist.barrier()

    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def test_a_run_stops_before_an_update_and_only_with_the_token(watch, daemon):
    model, before, name, began = network(), network(), [], time.time()

    def batches():
        for batch in [*loader_of(*classification())] * 250:
            if not name and (live := [run for run in daemon.runs() if run.step and run.started >= began]):
                name.append(live[0].id)
                with pytest.raises(StepwatchError, match="401"):
                    Client(daemon.url, "guessed").stop_run(name[0])
                daemon.stop_run(name[0])
            before.load_state_dict(model.state_dict())
            time.sleep(0.02)
            yield batch

    watched = watch(lambda: fit(model, batches()), raises=TrainingStopped)
    assert same_weights(model, before)
    assert (watched.run.status, watched.incidents) == ("interrupted", [])
    with pytest.raises(StepwatchError, match="has ended already"):
        daemon.stop_run(name[0])


def test_a_loop_with_no_optimizer_is_stopped_too(workspace):
    script = workspace.write(
        "train.py",
        """
        import subprocess, sys, time, torch
        subprocess.run([sys.executable, "-m", "stepwatch", "stop", "last"])
        model = torch.nn.Linear(4, 1)
        while True:
            model(torch.randn(8, 4)).mean().backward()
            time.sleep(0.02)
        """,
    )
    done = workspace.stepwatch("run", script)
    assert (done.returncode, "has been asked to stop" in done.stdout) == (1, True)
    assert ([run["status"] for run in workspace.runs()], workspace.incidents()) == (["interrupted"], [])
    assert "has ended already (interrupted)" in workspace.stepwatch("stop", "last").stderr


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_available(), reason="it forks gloo ranks")
def test_all_ranks_stop_at_one_update_with_no_daemon(workspace):
    done = workspace.stepwatch("run", workspace.write("train.py", TWO_RANKS), env={"STEPWATCH_SPOOL_ONLY": "1"})
    first, second = ((workspace.folder / f"rank{rank}").read_text() for rank in range(2))
    assert first == second and first.endswith("True"), done.stderr
    assert workspace.incidents() == []
