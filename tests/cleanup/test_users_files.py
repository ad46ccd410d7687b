"""stepwatch changes only the files that it made, also where its home is a folder in use."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from stepwatch.text.explanation import size_text
from support.records import envelope

RELEASED = Path(__file__).parents[1] / "fixtures" / "formats" / "1"
LIKE_AN_ID = "202401011200"
USERS_FILES = [
    *("train.log", "daemon-notes.log", "dashboard-2024.log", ".download.partial"),
    *("snapshots/resnet/best.pt", "snapshots/.resnet.partial/best.pt", f"snapshots/{LIKE_AN_ID}/state.safetensors"),
    *("snapshots/000100/snapshot.json", "snapshots/loose.pt"),
    *("spool/mail.refused", "spool/to-do/list.txt", "replies/reviewer-2.txt", "lease/1.pdf", "lease/7"),
    *("launches/plan.json", f"launches/{LIKE_AN_ID}.json", "processes/etl/clean.py"),
    *("identities/ann.jpg", f"identities/{LIKE_AN_ID}.json", f"identities/{LIKE_AN_ID}/face.jpg"),
]


def contents(paths):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in paths if path.exists()}


def test_a_home_in_use_keeps_everything_else_and_is_tidied(workspace):
    root = workspace.home.root
    theirs = [workspace.write(f"home/{name}", '{"theirs": 1}\n') for name in USERS_FILES]
    (root / "train.log").write_text("epoch 1 loss 0.123456789\n" * 300_000)
    if sys.version_info >= (3, 11):
        theirs.append(workspace.write("home/secrets.py", "raise SystemExit('not the standard module')"))
    (released,) = RELEASED.glob("snapshots/*")
    ours, copy = (shutil.copytree(released, root / "snapshots" / name) for name in (released.name, "abcdef012345"))
    theirs += [*copy.iterdir(), workspace.write(ours / "notes.txt", "the label is wrong")]
    if os.name == "posix":
        theirs.append(workspace.write("home/daemon-empty.log", ""))
        theirs[-1].chmod(0o644)
        for link, target in {"witness-node7.log": "train.log", "spool/to-0123456789ab": "snapshots/resnet"}.items():
            (root / link).symlink_to(root / target)
        theirs.append(root / "witness-node7.log")
    for path in root.rglob("*"):
        os.utime(path, (1, 1))
    (newest := root / "snapshots" / "0123456789ab").mkdir()
    manifest = (ours / "snapshot.json").read_bytes().replace(ours.name.encode(), newest.name.encode())
    (newest / "snapshot.json").write_bytes(manifest)
    before, limit = contents(theirs), {"STEPWATCH_SNAPSHOTS_MB": "0.000001"}

    assert workspace.stepwatch("run", "-c", "pass", env=limit).returncode == 0
    sent = envelope(faults=1)
    sent.run.id = sent.incidents[0].run = sent.incidents[0].id = LIKE_AN_ID
    workspace.client().deliver(sent)
    pruned = workspace.stepwatch("prune", "--force", LIKE_AN_ID, env=limit).stdout

    assert contents(theirs) == before
    assert [path.name for path in ours.iterdir()] == ["notes.txt"]
    assert pruned.endswith(f"snapshots {size_text(len(manifest))}\n")


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("command", "name"), [("export", "labels.csv"), ("report", "index.html")])
def test_at_a_terminal_only_an_earlier_output_is_replaced_without_asking(workspace, command, name):
    def answering(answer):
        keyboard, terminal = os.openpty()
        with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "r+b", buffering=0) as device:
            keys.write(answer)
            return workspace.start(command, "last", "--output", name, stdin=device, stderr=device).wait(60)

    workspace.client().deliver(envelope([1.0], faults=1))
    path = workspace.write(name, "a week of work")
    path.chmod(0o600)
    assert (answering(b"n\n"), path.read_text()) == (1, "a week of work")
    assert answering(b"y\n") == 0
    assert (b"a week of work" in path.read_bytes(), path.stat().st_mode & 0o777) == (False, 0o600)
    assert answering(b"n\n") == 0
