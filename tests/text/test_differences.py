"""Which settings stand first for each run in a list, where only a few fit."""

from stepwatch.schema.records import RunSummary
from stepwatch.text import differences


def test_a_run_shows_first_the_setting_in_which_it_is_unlike_the_others():
    usual = {"args.lr": 0.1, "args.epochs": 6, "args.wide": False, "args.data": "a"}
    changes = {"args.lr": 0.5, "args.epochs": 9, "args.wide": True, "args.data": "b"}
    runs = [
        RunSummary(id=f"00000{n}", name="train", host="", started=0, config=usual | {name: value, "git.commit": n})
        for n, (name, value) in enumerate(changes.items())
    ]
    found = differences.telling_apart(runs).values()
    assert [(names[0], names[-1]) for names in found] == [(name, "git.commit") for name in changes]
