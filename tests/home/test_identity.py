"""Which processes share a run, by the variables that launchers set."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from stepwatch.home import identity
from stepwatch.home.paths import Home
from stepwatch.system import launchers

LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "OMPI_", "PMI_")


@pytest.fixture
def start(monkeypatch):
    """The run of a process that starts with these variables."""

    def begin(command="train.py", part_of=None, **variables):
        for name in [name for name in os.environ if name.startswith(LAUNCHERS)]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return identity.new_run(Home.current(), name="train", script=None, command=command.split(), part_of=part_of)

    return begin


def batch(job=7, **more):
    return {"SLURM_JOB_ID": job, "SLURM_NTASKS": 2, "SLURM_PROCID": 0} | more


def task(rank, step=0, tasks=2, **more):
    return batch(SLURM_STEP_ID=step, SLURM_STEP_NUM_TASKS=tasks, SLURM_PROCID=rank, **more)


def worker(rank, restarts=0):
    return {"RANK": rank, "WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": restarts}


def distinct(*runs):
    return len({run.id for run in runs})


def test_with_no_launcher_each_process_is_a_run_and_nothing_is_written(start):
    assert distinct(start(), start()) == 2
    assert not Home.current().root.exists()


def test_an_address_that_people_reuse_joins_nothing(start):
    by_hand = {"WORLD_SIZE": 2, "MASTER_ADDR": "node1", "MASTER_PORT": 29500}
    assert distinct(start(RANK=0, **by_hand), start(RANK=1, **by_hand)) == 2


def test_the_tasks_of_a_step_share_a_run_whatever_their_order(start):
    first, second, third = (start(**task(1, step)) for step in range(3))
    assert [start(**task(0, step)).id for step in (2, 0, 1)] == [third.id, first.id, second.id]
    assert distinct(first, second, third, start(**task(1, job=8))) == 4


def test_successive_watches_in_one_step_pair_up_across_ranks(start):
    ahead = [start(**task(0)).id for _ in range(3)]
    assert len(set(ahead)) == 3
    assert [start(**task(1)).id for _ in range(3)] == ahead


def test_a_smaller_step_does_not_shift_the_pairing(start):
    alone = start(**task(0, step=0, tasks=1))
    assert start(**task(1, step=1)).id == start(**task(0, step=1)).id != alone.id


def test_the_flags_that_place_a_node_do_not_set_it_apart(start):
    first = start("torchrun --node_rank 0 --rdzv-endpoint=a:1 train.py", **task(0))
    assert start("torchrun --node_rank 1 --rdzv-endpoint=a:1 train.py", **task(1)).id == first.id


def test_a_requeued_job_continues_each_of_its_runs(start):
    commands = ["train.py --lr 1", "train.py --lr 2", "train.py --lr 2"]
    before = [start(command, **batch()) for command in commands]
    # The first is done, and the batch script passes over it.
    after = [start(command, **batch(SLURM_RESTART_COUNT=1)) for command in commands[1:]]
    assert distinct(*before) == 3
    assert [(run.id, run.attempt) for run in after] == [(run.id, 1) for run in before[1:]]


def test_a_requeue_after_elastic_restarts_still_raises_the_attempt(start):
    runs = [start(**task(0) | worker(0, restarts)) for restarts in range(3)]
    runs += [start(**task(rank, step=5, SLURM_RESTART_COUNT=1) | worker(rank)) for rank in range(2)]
    assert (distinct(*runs), [run.attempt for run in runs]) == (1, [0, 1, 2, 3, 3])


def test_a_supervisor_follows_its_script(start):
    home, announced = Home.current(), start()
    restarted = start(part_of=announced.id, **worker(0, restarts=1))
    assert identity.endings(home, announced) == [replace(announced, attempt=1)]
    elsewhere = replace(restarted, id="abcdef")
    identity.note_move(home, announced.id, elsewhere, interrupted=True)
    left, joined = identity.endings(home, replace(announced, status="failed"))
    assert (left.id, left.merged_into, joined.id, joined.status) == (announced.id, "abcdef", "abcdef", "interrupted")
    assert start(part_of=announced.id, **worker(0, restarts=2)).id == "abcdef"


def test_ranks_that_resume_at_once_get_one_attempt_and_a_later_resume_the_next(start):
    home, saved, resuming = Home.current(), identity.Checkpoint("abcdef", 0, "train", 40), start()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: identity.next_attempt(home, saved, resuming), range(8))) == {1}
    assert identity.next_attempt(home, saved, start()) == 2


def test_a_checkpoint_is_known_by_its_path_and_its_step(tmp_path, monkeypatch):
    home, saved = Home.current(), identity.Checkpoint("abcdef", 0, "train", 40)
    monkeypatch.chdir(tmp_path)
    identity.note_checkpoint(home, "last.ckpt", 20, saved)
    assert identity.checkpoint_at(home, str(tmp_path / "last.ckpt"), 20) == saved
    assert identity.checkpoint_at(home, "last.ckpt", 21) is identity.checkpoint_at(home, "best.ckpt", 20) is None


@pytest.mark.parametrize(
    ("variables", "rank", "size"),
    [
        ({}, 0, 1),
        (batch(), 0, 1),
        (task(1), 1, 2),
        (task(1) | {"RANK": 5, "WORLD_SIZE": 8}, 5, 8),
        (batch(LOCAL_RANK=1, WORLD_SIZE=2), 1, 2),
        ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 3}, 2, 3),
        ({"RANK": "-1", "WORLD_SIZE": "many"}, 0, 1),
    ],
)
def test_the_rank_and_the_world_size(start, variables, rank, size):
    start(**variables)
    assert (launchers.rank(), launchers.world_size()) == (rank, size)


def test_the_owner_is_the_setting_or_else_the_login_name(start, monkeypatch):
    monkeypatch.setenv("LOGNAME", "login")
    given = identity.new_run(Home.current(), name="a", script=None, command=[], owner="team", project="vision")
    assert (start().owner, given.owner, given.project) == ("login", "team", "vision")


def test_an_unwritable_home_gives_a_run_all_the_same(start, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STEPWATCH_HOME", str(tmp_path / "file" / "home"))
    assert distinct(start(**task(0)), start(**task(0))) == 2
