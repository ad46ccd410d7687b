"""Real ranks join one run, however they are started, and other child processes stay out of it."""

import socket
import subprocess
import sys
import textwrap

import pytest

from stepwatch.home import spool
from stepwatch.schema.summaries import Window
from support.workspace import wait_for

FORKS = pytest.mark.skipif(sys.platform != "linux", reason="torch is safe to fork only on Linux")
TORCHRUN = ["-m", "torch.distributed.run"]

COMMON = """
import multiprocessing, os, sys
from pathlib import Path
import torch, torch.distributed as dist, torch.multiprocessing as mp
from torch.utils.data import DataLoader, TensorDataset
import stepwatch
# Each forked child would otherwise import it for its optimizer.
import torch._dynamo

def is_watched(*_):
    return "stepwatch" in torch.nn.Module.__call__.__code__.co_filename

def train(steps=4, **options):
    model = torch.nn.Linear(4, 1)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for (x,) in DataLoader(TensorDataset(torch.rand(steps * 2, 4)), 2, **options):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

def join(rank, file="group"):
    dist.init_process_group("gloo", init_method=Path(file).absolute().as_uri(), rank=rank, world_size=2)
"""


@pytest.fixture
def script(workspace):
    return lambda body: workspace.write("train.py", COMMON + textwrap.dedent(body))


def succeeded(done):
    assert done.returncode == 0, done.stderr
    return done


def outline(workspace):
    """Each run's status and attempt, and the step that each of its ranks reached."""
    client = workspace.client()
    wait_for(lambda: not spool.files(workspace.home.spool))
    return [(run.status, run.attempt, [rank.step for rank in client.run(run.id).ranks]) for run in client.runs()]


def test_torchrun_with_watch_survives_a_restart_and_keeps_scoped_watches_apart(workspace, script):
    path = script("""
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        with stepwatch.watch():
            join(int(os.environ["RANK"]), attempt)
            train(2 + int(attempt))
            if attempt == "0":
                dist.barrier()
                raise KeyError("the first attempt")
        with stepwatch.watch():
            train(5)
        dist.barrier()
        dist.destroy_process_group()
        """)
    succeeded(workspace.python(*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1", path, children=4))
    assert [(status, steps) for status, _, steps in outline(workspace)] == [("finished", [3, 3]), ("finished", [5, 5])]
    assert workspace.runs()[0]["attempt"] == 1


def test_two_nodes_with_a_supervisor_each_are_one_run_that_fails_with_either(workspace, script):
    path = script("""
        dist.init_process_group("gloo")
        train()
        dist.barrier()
        if dist.get_rank() == 0:
            {}["on the first node"]
        """)
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    nodes = [
        workspace.start("run", *TORCHRUN, *place, f"--node-rank={node}", path, stderr=subprocess.DEVNULL)
        for node in (0, 1)
    ]
    assert [node.wait(240) for node in nodes] == [1, 0]
    assert outline(workspace) == [("failed", 0, [4, 4])]
    ((incident,), (run,)) = workspace.incidents(), workspace.runs()
    assert incident["run"] == run["id"]
    assert workspace.home.launch(run["id"]).command[-1] == str(path)


def test_spawned_ranks_join_their_parents_run_and_helpers_stay_unwatched(workspace, script):
    path = script("""
        def rank_main(index, run):
            join(1 - index)
            train()
            run.log(index=index)
            dist.barrier()
            if dist.get_rank() == 1:
                {}["in a spawned rank"]

        if __name__ == "__main__":
            os.environ["WORLD_SIZE"] = "2"
            run = stepwatch.watch()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(is_watched, [0]), [name for name in os.environ if name == "STEPWATCH_RUN"])
            mp.spawn(rank_main, args=(run,), nprocs=2)
        """)
    done = workspace.python(path, children=3)
    assert (done.returncode, done.stdout, done.stderr.count("fault[crash]")) == (1, "[False] []\n", 1)
    ((status, _, steps),) = outline(workspace)
    (incident,) = workspace.incidents()
    assert (status, steps[-1], incident["rank"]) == ("failed", 4, 1)
    assert "in a spawned rank" in incident["source"]
    (logged,) = workspace.client().series(incident["run"], "metrics", Window(rank=1, phase="eval")).stretches
    assert logged.values["index"].mean == 0


@FORKS
def test_forked_ranks_are_watched_and_forked_helpers_are_not(workspace, script):
    path = script("""
        def collate(rows):
            assert not is_watched()
            return torch.utils.data.default_collate(rows)

        def rank_main(rank):
            join(rank)
            train(num_workers=1, collate_fn=collate)
            dist.barrier()
            dist.destroy_process_group()

        def trains_unwatched(_):
            train(9)
            with stepwatch.watch(name="a task of its own"):
                train(7)
            return not is_watched()

        def fails_by_design():
            raise KeyError

        context = multiprocessing.get_context("fork")
        with context.Pool(1) as pool:
            assert pool.map(trains_unwatched, [0]) == [True]
        children = [context.Process(target=rank_main, args=(rank,)) for rank in (0, 1)]
        children.append(context.Process(target=fails_by_design))
        [child.start() for child in children]
        [child.join() for child in children]
        assert [child.exitcode for child in children] == [0, 0, 1]
        alone = context.Process(target=train, args=(6,))
        alone.start()
        alone.join()
        """)
    succeeded(workspace.stepwatch("run", path))
    assert (outline(workspace), workspace.incidents()) == ([("finished", 0, [6, 4]), ("finished", 0, [7])], [])


@FORKS
def test_workers_that_call_watch_themselves_form_one_run_for_each_launch(workspace, script):
    path = script("""
        def rank_main(rank, steps):
            stepwatch.watch()
            train(steps)
            if steps == 3 and rank == 1:
                multiprocessing.connection.wait([first_is_done])
                raise ValueError("after rank 0 has finished")

        import multiprocessing.connection
        mp.start_processes(rank_main, args=(2,), nprocs=2, start_method="fork")
        first_is_done, tell = multiprocessing.Pipe()
        ranks = mp.start_processes(rank_main, args=(3,), nprocs=2, start_method="fork", join=False).processes
        ranks[0].join()
        tell.send(True)
        ranks[1].join()
        """)
    succeeded(workspace.python(path))
    assert outline(workspace) == [("finished", 0, [2, 2]), ("failed", 0, [3, 3])]
    assert [(incident["rule"], incident["rank"]) for incident in workspace.incidents()] == [("crash", 1)]


@FORKS
def test_the_tasks_of_a_slurm_step_are_one_run_which_a_requeue_continues(workspace, script):
    path = script("""
        def task(rank, restarts):
            os.environ.update(SLURM_PROCID=str(rank), SLURM_RESTART_COUNT=str(restarts), SLURM_STEP_ID=str(restarts))
            with stepwatch.watch(name="job"):
                train(2 + restarts)

        for restarts in (0, 1):
            for rank in (1, 0):
                process = multiprocessing.get_context("fork").Process(target=task, args=(rank, restarts))
                process.start()
                process.join()
        """)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2", "STEPWATCH_PROJECT": "vision", "LOGNAME": "login"}
    succeeded(workspace.python(path, env=slurm))
    assert outline(workspace) == [("finished", 1, [3, 3])]
    assert [(run["owner"], run["project"]) for run in workspace.runs()] == [("login", "vision")]


LIGHTNING = """
    import pytorch_lightning as pl
    from stepwatch.integrations.lightning import StepwatchCallback

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 1)

        def training_step(self, batch, _):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    if __name__ == "__main__":
        if sys.argv[2] == "watch":
            stepwatch.watch()
        callbacks = [StepwatchCallback()] if sys.argv[2] == "callback" else []
        for epochs in (1, 2):
            trainer = pl.Trainer(
                accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=epochs, callbacks=callbacks, logger=False
            )
            batches = DataLoader(TensorDataset(torch.rand(12, 4)), 2)
            trainer.fit(Model(), batches, ckpt_path=None if epochs == 1 else "checkpoints/epoch=0-step=3.ckpt")
    """


@pytest.mark.parametrize(("strategy", "how"), [("ddp", "callback"), pytest.param("ddp_fork", "watch", marks=FORKS)])
def test_lightnings_ranks_are_one_run_which_a_resume_continues(workspace, script, strategy, how):
    succeeded(workspace.python(script(LIGHTNING), strategy, how, children=1))
    assert [(status, steps) for status, _, steps in outline(workspace)] == [("finished", [6, 6])]
    assert workspace.incidents() == []


LIGHTNING_WITH_A_NAN = """
    import pytorch_lightning as pl
    from stepwatch.integrations.lightning import StepwatchCallback

    class Model(pl.LightningModule):
        def training_step(self, batch, _):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for policy in ("skip", "stop"):
        model, rows, ending = Model(), torch.ones(16, 4), "finished"
        model.net, rows[11] = torch.nn.Linear(4, 1), torch.nan
        options = {"callbacks": [StepwatchCallback(on_fault=policy)], "logger": False, "enable_checkpointing": False}
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **options)
        try:
            trainer.fit(model, DataLoader(TensorDataset(rows), 2))
        except stepwatch.TrainingStopped:
            ending = "stopped"
        with open(f"{policy}{trainer.global_rank}", "w") as file:
            print(ending, bool(model.net.weight.isfinite().all()), model.net.weight.tolist(), file=file)
    """


def test_a_nan_on_one_of_lightnings_ranks_is_one_incident_that_both_act_on(workspace, script):
    succeeded(workspace.python(script(LIGHTNING_WITH_A_NAN), children=2))
    for policy, ending in (("skip", "finished"), ("stop", "stopped")):
        first, second = ((workspace.folder / f"{policy}{rank}").read_text() for rank in range(2))
        assert (first, first.split()[:2]) == (second, [ending, "True"])
    assert [(i["rule"], i["samples"]) for i in workspace.incidents()] == [("nonfinite-input", [11])] * 2


@pytest.mark.fresh_python
def test_a_framework_that_imports_torch_first_is_followed_and_its_ctrl_c_is_no_failure(workspace):
    path = workspace.write(
        "train.py",
        """
        import pytorch_lightning as pl
        import sys, torch

        class Model(pl.LightningModule):
            def training_step(self, batch, index):
                if self.current_epoch:
                    print([name for name in ("lightning", "ignite", "accelerate", "hydra") if name in sys.modules])
                    raise KeyboardInterrupt
                return self.net(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        model = Model()
        model.net = torch.nn.Linear(4, 1)
        trainer = pl.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
        trainer.fit(model, torch.utils.data.DataLoader(torch.rand(6, 4), 2))
        """,
    )
    done = workspace.stepwatch("run", path)
    assert (done.returncode, done.stdout, workspace.incidents()) == (1, "[]\n", [])
    assert [(run["status"], run["step"], run["epoch"]) for run in workspace.runs()] == [("interrupted", 3, 0)]
