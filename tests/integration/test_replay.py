"""`stepwatch replay`, on real scripts."""

import json
import os
import shutil
import subprocess

import pytest

SCRIPT = """
    import dataclasses, pathlib, shutil, sys
    import torch
    from torch import nn
    from torch.utils.data import DataLoader

    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        y: torch.Tensor
        def pair(self):
            return self.x, self.y

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(4, 8, bias=False), nn.Linear(8, 3)

        def forward(self, x):
            hidden = self.embed(x)
            length = hidden.square().sum(1, keepdim=True).sqrt()
            return self.head(hidden * length)

    shutil.rmtree("out", ignore_errors=True)
    pathlib.Path("out").mkdir()
    log = open("out/log.txt", "w")
    torch.manual_seed(0)
    x, y = torch.randn(100, 4), torch.arange(100) % 3
    bad = [int(word) for word in pathlib.Path("bad.txt").read_text().split()]
    if sys.argv[1] == "labels":
        y[bad] = 3
    else:
        x[bad] = 0
    loader = DataLoader(list(zip(x, y)), 8, collate_fn=lambda rows: Batch(*map(torch.stack, zip(*rows))))
    print("mean", sum(batch.x.mean() for batch in loader))
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    try:
        torch.save(model.state_dict(), "first.pt")
        for batch in loader:
            inputs, labels = batch.pair()
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(loss.item(), file=log, flush=True)
    finally:
        pathlib.Path("finally.txt").touch()
"""


def fail(workspace, kind, *options):
    workspace.write("train.py", SCRIPT)
    workspace.write("bad.txt", "42 43 77 99")
    workspace.stepwatch("run", *options, "train.py", kind)
    return workspace.incidents()[0]


def replay(workspace, *args):
    return json.loads(workspace.stepwatch("replay", "--json", *args).stdout)


def edit(workspace, old, new):
    path = workspace.folder / "train.py"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_it_reproduces_and_harms_nothing(workspace, receiver):
    incident = fail(workspace, "labels", "--webhook", receiver.url)
    (workspace.folder / "finally.txt").unlink()
    (workspace.folder / "first.pt").unlink()
    log = (workspace.folder / "out" / "log.txt").read_text()
    done = workspace.stepwatch("replay", incident["id"][:6])
    assert (done.returncode, done.stdout.partition(" at ")[0]) == (0, "reproduced: index-out-of-range")
    assert "train.py labels" in done.stderr
    assert (workspace.folder / "out" / "log.txt").read_text() == log != ""
    assert not (workspace.folder / "finally.txt").exists()
    assert not (workspace.folder / "first.pt").exists()
    assert (len(workspace.runs()), len(workspace.incidents()), len(receiver.received)) == (1, 1, 1)


def test_refetch_tests_a_data_fix_and_scan_lists_the_rest(workspace):
    fail(workspace, "labels")
    workspace.write("bad.txt", "77 99")
    kept = replay(workspace, "last", "--scan")
    assert (kept["reproduced"], kept["scan"]) == (True, {"checked": 100, "samples": [77, 99], "unresolved": []})
    fresh = replay(workspace, "last", "--refetch")
    assert (fresh["reproduced"], fresh["verdict"]) == (False, "could not reproduce")
    assert "either the data is fixed" in fresh["reason"]


def test_a_defect_that_only_running_shows_is_scanned_for_and_then_fixed(workspace):
    assert fail(workspace, "zeros")["samples"] == [42, 43]
    found = replay(workspace, "last", "--scan")
    assert (found["verdict"], found["scan"]["samples"], found["scan"]["unresolved"]) == (
        "reproduced",
        [42, 43, 77, 99],
        [],
    )
    edit(workspace, ".sqrt()", ".add(1e-6).sqrt()")
    fixed = replay(workspace, "last")
    assert (fixed["reproduced"], fixed["verdict"]) == (False, "no longer fails")


def test_pdb_stops_in_the_users_frame_at_the_guilty_op(workspace):
    fail(workspace, "zeros")
    done = workspace.stepwatch("replay", "last", "--pdb", input="p (hidden.abs().sum(1) == 0).nonzero().tolist()\nc\n")
    assert "-> length = hidden.square()" in done.stderr
    assert "[[2], [3]]" in done.stderr
    assert done.stdout.startswith("reproduced")


def test_a_snapshot_from_elsewhere_runs_only_a_script_that_the_user_names(workspace):
    copy = shutil.copytree(fail(workspace, "labels", "--capture", "indices")["snapshot"], workspace.folder / "sent")
    elsewhere = {"STEPWATCH_HOME": str(workspace.folder / "another home")}
    refused = workspace.stepwatch("replay", copy, env=elsewhere)
    assert (refused.returncode, "was made elsewhere" in refused.stderr, "mean" in refused.stderr) == (1, True, False)
    assert workspace.stepwatch("replay", copy, "--", "train.py", "labels", env=elsewhere).stdout.startswith(
        "reproduced"
    )


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_on_a_terminal_it_asks_first(workspace):
    fail(workspace, "labels")
    ours, theirs = os.openpty()
    process = workspace.start(
        "replay", "last", stdin=theirs, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    os.write(ours, b"n\n")
    said = process.communicate(timeout=60)[1]
    os.close(ours)
    os.close(theirs)
    assert (process.returncode, "Go ahead?" in said, "mean" in said) == (1, True, False)


def test_weights_random_state_and_changed_attributes_are_put_back(workspace):
    workspace.write(
        "train.py",
        """
        import torch

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(1, 1, bias=False)
                self.margin = 100.0

            def forward(self, x):
                return (self.margin - super().forward(x) + torch.rand(len(x), 1)).log()

        torch.manual_seed(0)
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for step in range(500):
            model.margin = 100.0 if step < 5 else 3.0
            optimizer.zero_grad()
            model(torch.ones(2, 1)).mean().backward()
            optimizer.step()
        """,
    )
    workspace.stepwatch("run", "train.py")
    assert [i["op"] for i in workspace.incidents() if i["severity"] == "fault"] == ["log"]
    assert replay(workspace, "last")["reproduced"]


def test_a_fault_that_hangs_on_the_scripts_own_variable_is_not_called_fixed(workspace):
    workspace.write(
        "train.py",
        """
        import torch
        model = torch.nn.Linear(2, 2)
        for step, x in enumerate(torch.utils.data.DataLoader(torch.rand(20, 2), 2)):
            (model(x).sum() / (5 - step)).backward()
            model.weight.data -= model.weight.grad
        """,
    )
    workspace.stepwatch("run", "train.py")
    done = workspace.stepwatch("replay", "last")
    assert (done.returncode, done.stdout.partition(";")[0]) == (
        1,
        "could not reproduce: the step passes with the same source",
    )
