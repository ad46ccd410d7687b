"""Many ranks, as real gloo processes."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stepwatch
from scripts.ranks import BAD, SCENARIOS
from stepwatch.cli.rerunning import without_launcher
from stepwatch.schema.records import new_id
from support.workspace import INTERNAL_ERROR, Workspace, wait_for

SCRIPT = Path(__file__).parents[1] / "scripts" / "ranks.py"
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="gloo's loopback set-up differs")
together = pytest.mark.xdist_group("ranks")

TRAINING = """
    import os, sys
    import torch, torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x.log())

    def train():
        torch.manual_seed(0)
        x, y = torch.rand(96, 6) + 0.1, torch.randint(4, (96,))
        if "label" in sys.argv:
            y[43] = 4
        else:
            x[43, 1] = -1
        data, model = TensorDataset(x, y), Net(6, 4)
        if "sharded" in sys.argv:
            from torch.distributed.fsdp import fully_shard
            fully_shard(model)
        else:
            model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    def spawned(rank, rendezvous):
        dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
        train()
        dist.destroy_process_group()

    if __name__ == "__main__" and "spawn" in sys.argv:
        torch.multiprocessing.spawn(spawned, (os.path.abspath(f"rendezvous{os.getpid()}"),), nprocs=2)
    elif __name__ == "__main__":
        dist.init_process_group("gloo")
        try:
            train()
        finally:
            dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """Gives each rank's outcome, and the incidents."""
    with Workspace(tmp_path_factory.mktemp("ranks")) as workspace:
        done = workspace.python(*TORCHRUN, SCRIPT, children=2)
        assert done.returncode == 0, done.stderr
        outcomes = [json.loads((workspace.folder / f"outcomes-{rank}.json").read_text()) for rank in (0, 1)]
        incidents, names = workspace.incidents(), [run["name"] for run in workspace.runs()]

    def of(name, policy):
        key = f"{name}/{policy}"
        assert names.count(key) == bool(policy)
        return outcomes[0][key], outcomes[1][key], [incident for incident in incidents if incident["run_name"] == key]

    return of


def cases(chosen):
    return [(name, policy) for name, case in SCENARIOS.items() for policy in case[-1] if policy and chosen(name, case)]


def is_finite(outcome):
    return all(map(math.isfinite, outcome["weights"]))


@together
@pytest.mark.parametrize(("name", "policy"), cases(lambda name, case: name.startswith("healthy")))
def test_a_healthy_run_is_untouched(scenario, name, policy):
    *bare, _ = scenario(name, None)
    *watched, incidents = scenario(name, policy)
    if name == "healthy-sharded" and policy != "report":
        bare = [outcome | {"collectives": outcome["collectives"] + outcome["updates"] - 1} for outcome in bare]
    assert (watched, incidents) == (bare, [])


SPECIAL = ("several", "evaluation", "saliency", "compiled")
SINGLE_FAULTS = cases(lambda name, case: case[1] and not name.startswith(("healthy", *SPECIAL)))
RULES = {
    "nan": "nonfinite-input",
    "zero": "nonfinite-gradient",
    "label": "index-out-of-range",
    "large": "input-out-of-range",
}


@together
@pytest.mark.parametrize(("name", "policy"), SINGLE_FAULTS)
def test_a_fault_is_one_incident_on_the_rank_where_it_began(scenario, name, policy):
    first, second, (fault,) = scenario(name, policy)
    assert (fault["rule"], fault["rank"], fault["ranks"]) == (RULES[SCENARIOS[name][1]], 1, [0, 1])
    assert (fault["step"], fault["samples"]) == (6, [BAD])
    if policy == "report":
        assert not is_finite(first)
        assert first["error"] is second["error"] is None
        return
    assert first == second
    assert is_finite(first)
    if policy == "stop":
        assert first["error"].startswith("TrainingStopped")
        assert "on rank 1" in first["error"]
        assert first["updates"] <= 5
    else:
        assert (first["error"], fault["skipped_samples"]) == (None, [BAD])
        assert first["updates"] == (4 if "accumulating" in name else 16 if "scaled" in name else 19)


@together
def test_a_sharded_rank_that_starts_late_hangs_no_one(scenario):
    first, second, incidents = scenario("late", "skip")
    assert (first, first["updates"], incidents) == (second, 20, [])


@together
def test_ranks_stop_together_after_one_has_run_a_backward_pass_of_its_own(scenario):
    first, second, (fault,) = scenario("saliency", "stop")
    assert (first, first["error"][:15], fault["samples"]) == (second, "TrainingStopped", [BAD])


@together
def test_gradients_are_not_spoilt_for_an_update_that_cannot_be_dropped(scenario):
    first, second, (fault,) = scenario("compiled", "skip")
    assert (first, is_finite(first), fault["skipped_samples"]) == (second, True, [])


@together
def test_skipped_samples_are_gathered_from_all_ranks(scenario):
    first, second, (fault,) = scenario("several", "skip")
    assert (fault["skipped_samples"], fault["ranks"]) == ([BAD, BAD + 8, BAD + 23], [0, 1])
    assert (first, first["updates"]) == (second, 17)


@together
def test_a_fault_in_one_ranks_evaluation_stops_all_at_the_next_update(scenario):
    first, second, (fault,) = scenario("evaluation", "stop")
    assert (fault["phase"], fault["rank"], fault["samples"]) == ("eval", 1, [BAD])
    assert (first, first["updates"], first["error"][:15]) == (second, 20, "TrainingStopped")


@together
@pytest.mark.parametrize(
    ("name", "rule"), [("diverging", "ranks-diverged"), ("uncleared", "gradients-not-cleared"), ("misshapen", "crash")]
)
def test_what_all_ranks_see_is_one_incident(scenario, name, rule):
    *_, incidents = scenario(name, "report")
    assert [incident["rule"] for incident in incidents] == [rule]


@pytest.mark.parametrize("how", ["label", "sharded", "spawn"])
def test_a_launched_job_is_one_run_whose_fault_replays_in_one_process(workspace, how):
    script = workspace.write("train.py", TRAINING)
    launcher = ("--", sys.executable, *TORCHRUN) if how != "spawn" else ()
    done = workspace.stepwatch("run", *launcher, script, how, children=2)
    assert (done.returncode != 0) == (how == "label"), done.stderr
    (run,), (fault,) = workspace.runs(), workspace.incidents()
    assert (fault["run"], fault["rank"], fault["step"]) == (run["id"], 1, 6)
    # One rank cannot run a sharded model again, so there it falls to the replay to name the op.
    assert fault["samples"] == ([] if how == "sharded" else [43])
    replayed = json.loads(workspace.stepwatch("replay", "last", "--json").stdout)
    assert replayed["reproduced"], replayed
    assert ("target 4" if how == "label" else "log") in replayed["reason"]


def test_a_rank_that_is_watched_alone_holds_no_one_up(workspace):
    script = TRAINING.replace(
        "        try:\n",
        '        if dist.get_rank() == 0:\n            __import__("stepwatch").watch(on_fault="stop")\n        try:\n',
    )
    done = workspace.python(*TORCHRUN, workspace.write("train.py", script), children=2)
    (fault,) = workspace.incidents()
    assert (fault["rule"], fault["rank"], fault["samples"]) == ("nonfinite-gradient", 0, [])
    assert any("another rank" in line for line in fault["evidence"])
    assert "TrainingStopped" in done.stderr


@pytest.mark.parametrize(
    ("command", "rest"),
    [
        ("torchrun --nproc-per-node 2 train.py --lr 1", "train.py --lr 1"),
        ("accelerate launch --num_processes 2 -m project.train x", "-m project.train x"),
        ("srun -n 2 torchrun --standalone train.py", "train.py"),
    ],
)
def test_a_replay_leaves_the_launcher_out(command, rest):
    assert without_launcher(command.split()) == [sys.executable, *rest.split()]


@pytest.fixture
def two_hosts(program):
    """Two network namespaces on one wire. Gives a function that makes a command run in one of them."""
    ip, names = program("ip"), [f"sw{new_id()[:8]}" for _ in range(2)]
    if os.geteuid() or subprocess.run([ip, "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("this user cannot make network namespaces")
    try:
        subprocess.run([ip, "netns", "add", names[1]], check=True)
        wire = ["wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1]]
        subprocess.run([ip, "link", "add", *wire], check=True)
        for number, name in enumerate(names, 1):
            for words in (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                subprocess.run([ip, "-n", name, *words.split()], check=True)
        yield lambda host, *command: [ip, "netns", "exec", names[host], sys.executable, *map(str, command)]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name], capture_output=True)


@pytest.mark.slow
def test_ranks_on_two_hosts_report_to_one_daemon_with_the_snapshot(two_hosts, workspace, tmp_path):
    script, secret = workspace.write("train.py", TRAINING), {"STEPWATCH_TOKEN": new_id() * 2}
    command = two_hosts(0, "-m", "stepwatch", "daemon", "--host", "10.77.0.1", "--port", 8470)
    daemon = workspace.adopt(subprocess.Popen(command, env=workspace.environment(secret)))
    remote = secret | {"STEPWATCH_URL": "http://10.77.0.1:8470", "GLOO_SOCKET_IFNAME": "wire"}

    def on(host, *command, **variables):
        environment = workspace.environment(remote | {"STEPWATCH_HOME": str(tmp_path / f"host{host}")} | variables)
        options = {"env": environment, "cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return workspace.adopt(subprocess.Popen(two_hosts(host, "-m", "stepwatch", *command), text=True, **options))

    wait_for(lambda: on(0, "daemon", "status").wait() == 0)
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500"}
    for rank in [on(host, "run", script, RANK=str(host), **group) for host in (0, 1)]:
        errors = rank.communicate(timeout=240)[1]
        assert rank.returncode == 0 and INTERNAL_ERROR not in errors, errors
    (run,), (fault,) = (json.loads(on(1, listing, "--json").communicate()[0]) for listing in ("runs", "incidents"))
    assert (fault["run"], fault["rank"], fault["samples"], fault["op"]) == (run["id"], 1, [43], "log")
    uploaded = workspace.home.snapshots / fault["id"]
    wait_for((uploaded / "batch.safetensors").exists)
    daemon.terminate()
    daemon.wait()
    shutil.rmtree(tmp_path / "host1")
    assert stepwatch.load_snapshot(uploaded).batch[0].min() == -1


@together
def test_ranks_that_read_the_same_batches_are_one_warning(scenario):
    *_, (warning,) = scenario("unsplit", "report")
    assert warning["summary"].startswith("rank 0 and rank 1 read the same batches")
    assert "DistributedSampler(dataset)" in warning["fix"]
