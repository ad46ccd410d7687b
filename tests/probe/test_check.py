"""`stepwatch check`, on a real script in the real sandbox."""

import json
import shlex
import textwrap
from pathlib import Path

import msgspec
import pytest

from stepwatch.cli.check import describe
from stepwatch.schema.checks import CheckResult

SCRIPT = Path(__file__).parents[1] / "scripts" / "flawed_data.py"


def check(workspace, *flaws, options=()):
    done = workspace.stepwatch("check", "--json", "--yes", *options, SCRIPT, *flaws)
    return done, json.loads(done.stdout)


def listed(found):
    return [(each["phase"], each["sample"], each["rule"]) for each in found]


def test_every_kind_of_bad_sample_is_listed_in_one_go(workspace):
    checkpoint = workspace.write("checkpoint.pt", "old")
    done, result = check(workspace, "mixed", "workers")
    assert listed(result["defects"]) == [
        ("train", 7, "crash"),
        ("train", 8, "crash"),
        ("train", 12, "nonfinite-input"),
        ("train", 13, "index-out-of-range"),
        ("train", 30, "crash"),
        ("train", 50, "no-labels"),
        ("train", 89, "index-out-of-range"),
        ("eval", 3, "index-out-of-range"),
    ]
    assert listed(result["outliers"]) == [("train", 60, "outlier")]
    first = result["defects"][0]
    assert (first["name"], first["summary"]) == ("train/007.npy", "OSError: the file is cut short")
    assert [(each["checked"], each["length"]) for each in result["datasets"]] == [(90, 90), (24, 24)]
    assert (done.returncode, result["complete"], result["faults"]) == (1, True, [])
    assert "weights unchanged: True" in done.stderr and "weights unchanged: False" not in done.stderr
    assert (checkpoint.read_text(), workspace.runs()) == ("old", [])


def test_workers_that_are_spawned_as_on_windows_are_checked_too(workspace):
    script = workspace.write(
        "train.py",
        """
        import torch

        class Rows(torch.utils.data.TensorDataset):
            def __getitem__(self, index):
                return super().__getitem__(99 if index == 7 else index)

        if __name__ == "__main__":
            model, rows = torch.nn.Linear(2, 2), Rows(torch.ones(16, 2), torch.arange(16) // 15 * 2)
            for x, y in torch.utils.data.DataLoader(rows, 4, num_workers=1, multiprocessing_context="spawn"):
                torch.nn.functional.cross_entropy(model(x), y).backward()
        """,
    )
    done = workspace.stepwatch("check", "--json", "--yes", script)
    assert listed(json.loads(done.stdout)["defects"]) == [("train", 7, "crash"), ("train", 15, "index-out-of-range")]
    assert "leaked" not in done.stderr


def test_a_sample_that_only_got_a_bad_partner_is_not_listed(workspace):
    script = workspace.write(
        "train.py",
        """
        import torch

        class Pairs(torch.utils.data.TensorDataset):
            def __getitem__(self, index):
                return self.tensors[0][index], self.tensors[0][int(torch.randint(6, ()))]

        torch.manual_seed(0)
        model, rows = torch.nn.Linear(2, 2), torch.rand(48, 2)
        rows[3] = torch.nan
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for first, second in torch.utils.data.DataLoader(Pairs(rows), 4):
            (model(first) - model(second)).square().mean().backward()
            optimizer.step()
        """,
    )
    result = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)
    assert listed(result["defects"]) == [("train", 3, "nonfinite-input")]


def test_the_command_that_it_ends_with_trains_without_a_fault(workspace):
    report = workspace.stepwatch("check", "--yes", SCRIPT, "mixed").stdout
    assert "defect[crash] in 2 training samples of Readings\n  sample 7 (train/007.npy): OSError" in report
    done = workspace.stepwatch(*shlex.split(report.splitlines()[-1].replace("\\", "/"))[1:])
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "validation True")
    assert "8 samples were left out" in done.stderr
    assert [each["rule"] for each in workspace.incidents() if each["severity"] == "fault"] == []


@pytest.mark.parametrize(
    ("flaw", "defects", "faults"),
    [
        ("missing", [], []),
        ("chance", [], ["nonfinite-forward"]),
        ("buckets", [("train", 5, "index-out-of-range"), ("train", 70, "index-out-of-range")], []),
        ("ready-made", [("train", 11, "index-out-of-range")], []),
        ("opaque", [("train", 41, "crash")], []),
    ],
)
def test_only_what_is_proved_is_listed(workspace, flaw, defects, faults):
    done, result = check(workspace, flaw)
    assert (listed(result["defects"]), [fault["rule"] for fault in result["faults"]]) == (defects, faults)
    assert done.returncode == bool(defects or faults)
    text = describe(msgspec.convert(result, CheckResult), ["train.py"])
    assert ("No bad samples found." in text) == (not (defects or faults))


def test_a_check_in_which_no_sample_reached_the_model_does_not_call_the_data_good():
    result = msgspec.convert({"datasets": [{"kind": "Prompts", "length": 40, "only_loaded": 18}]}, CheckResult)
    assert "cannot tell" in describe(result, ["train.py"]).splitlines()[-1]


def test_an_endless_stream_is_checked_for_some_batches_and_listed_by_key(workspace):
    _, result = check(workspace, "stream", options=["--batches", "15", "--output", "bad.txt"])
    assert [(each["sample"], each["name"]) for each in result["defects"]] == [(None, "row-20"), (None, "row-110")]
    assert (result["datasets"][0]["checked"], result["complete"]) == (120, False)
    assert '\n"row-110"  # ' in (workspace.folder / "bad.txt").read_text()


def test_a_mistake_in_the_pipeline_is_a_warning_and_no_defect(workspace):
    done, result = check(workspace, "leak")
    assert ([warning["rule"] for warning in result["warnings"]], result["defects"]) == (["data-leak"], [])
    assert done.returncode == 0


@pytest.mark.parametrize("kind", ["by-hand", "own-optimizer"])
def test_an_update_that_is_not_torchs_does_not_disturb_the_check(workspace, kind):
    done, result = check(workspace, kind)
    assert (listed(result["defects"]), result["faults"]) == ([("train", 12, "nonfinite-input")], [])
    assert any("put them back" in note for note in result["notes"]) == (kind == "by-hand")
    assert "on_fault" not in done.stderr and "starting it again" not in done.stderr


@pytest.mark.parametrize(("settings", "flaws"), [('capture = "none"', []), ("", ["private"])], ids=["file", "watch"])
def test_a_range_given_to_watch_counts_and_private_data_is_listed_by_index_alone(workspace, settings, flaws):
    workspace.write("stepwatch.toml", settings)
    done, result = check(workspace, "declared", *flaws)
    assert (listed(result["defects"]), result["defects"][0]["name"]) == ([("train", 41, "input-out-of-range")], None)
    assert "041.npy" not in done.stdout + Path(result["exclude_file"]).read_text()


def test_a_script_that_never_trains_is_no_all_clear(workspace):
    done = workspace.stepwatch("check", "--yes", workspace.write("empty.py", "import torch"))
    assert (done.returncode, done.stdout) == (1, "") and "before anything could be checked" in done.stderr


def test_samples_of_one_batch_are_each_listed_with_their_own_value(workspace):
    script = workspace.write(
        "train.py",
        """
        import torch

        x, y = torch.ones(32, 2), torch.zeros(32, dtype=torch.long)
        x[1], x[2, 0], y[9], y[10], y[25], y[26] = torch.nan, torch.inf, 5, 6, 7, 8
        model = torch.nn.Linear(2, 2)
        for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8):
            torch.nn.functional.cross_entropy(model(x), y).backward()
        """,
    )
    defects = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)["defects"]
    assert [(each["sample"], each["summary"].partition(" holds ")[2]) for each in defects] == [
        (1, "NaN"),
        (2, "inf"),
        *((sample, f"{label}, outside 0..1") for sample, label in [(9, 5), (10, 6), (25, 7), (26, 8)]),
    ]


def test_a_loader_that_never_ends_is_not_ended_and_a_bad_mask_is_named_by_its_own_file(workspace):
    script = workspace.write(
        "train.py",
        """
        import itertools, numpy as np, torch
        from torch.utils.data import DataLoader

        class Scans(torch.utils.data.Dataset):
            def __init__(self):
                self.images, self.masks = ([f"{kind}{n}.npy" for n in range(12)] for kind in ("image", "mask"))
            def __len__(self):
                return 12
            def __getitem__(self, n):
                return torch.ones(1, 8, 8), torch.full((8, 8), 4 if n == 7 else n % 3)

        class Repeated:
            def __iter__(self):
                return itertools.cycle([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]])

        def epoch(iterator=iter(DataLoader(Scans(), batch_sampler=Repeated()))):
            for _ in range(3):
                yield next(iterator)

        model = torch.nn.Conv2d(1, 3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            for x, y in epoch():
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        """,
    )
    result = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)
    (defect,) = result["defects"]
    assert (defect["sample"], defect["name"], result["faults"]) == (7, "mask7.npy", [])
    assert defect["fix"].startswith("if 4 is no real class")


@pytest.mark.parametrize(
    ("change", "unusual"), [("held[10] = -9999", range(3, 11)), ("held *= 255", []), ("held[8:] *= 9000", [])]
)
def test_a_value_in_most_validation_windows_is_unusual_and_another_scale_is_not(workspace, change, unusual):
    script = workspace.write(
        "train.py",
        f"""
        import torch
        from torch.utils.data import DataLoader, TensorDataset

        series, held, model = torch.rand(40) + 1, torch.rand(19) + 1, torch.nn.Linear(8, 1)
        {change}
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for (x,) in DataLoader(TensorDataset(series.unfold(0, 8, 1)), 2):
            model(x).sum().backward()
            optimizer.step()
        with torch.no_grad():
            for (x,) in DataLoader(TensorDataset(held.unfold(0, 8, 1)), 4):
                model.eval()(x)
        """,
    )
    done = workspace.stepwatch("check", "--json", "--yes", script)
    assert sorted(listed(json.loads(done.stdout)["outliers"])) == [("eval", sample, "outlier") for sample in unusual]


@pytest.mark.parametrize(
    ("loader", "after_the_step"),
    [
        ("4, drop_last=True", "schedule.step()"),
        ("batch_sampler=[[0, 1, 2, 3], [4, 5, 6, 7]]", "assert len(x.unique()) == 4"),
    ],
    ids=["a batch more than the schedule has", "a batch without the sampler's pattern"],
)
def test_an_error_that_only_the_checks_own_batch_has_caused_is_no_fault(workspace, loader, after_the_step):
    script = workspace.write(
        "train.py",
        f"""
        import torch

        rows, model = torch.arange(10.0)[:, None], torch.nn.Linear(1, 1)
        rows[5] = torch.nan
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=2)
        for x in torch.utils.data.DataLoader(rows, {loader}):
            model(x).sum().backward()
            optimizer.step()
            {after_the_step}
        """,
    )
    result = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)
    assert (listed(result["defects"]), result["faults"]) == ([("train", 5, "nonfinite-input")], [])
    assert "the check had added or changed" in "".join(result["notes"])


def test_a_sample_is_not_given_its_neighbours_value_nor_blamed_for_a_bad_buffer(workspace):
    script = workspace.write(
        "train.py",
        """
        import sys
        import torch

        torch.manual_seed(0)
        class Scaled(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) * self.table[torch.randint(8, (len(x), 1))]

        model, targets = Scaled(2, 1), torch.ones(64, 1)
        model.register_buffer("table", torch.tensor([1.0] * 7 + [float(sys.argv[1])]))
        if model.table.isfinite().all():
            targets[18], targets[21] = -5, 0
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(64, 2), targets), 8):
            optimizer.zero_grad()
            (model(x) - y.log()).square().mean().backward()
            optimizer.step()
        """,
    )
    shared, buffer = (
        json.loads(workspace.stepwatch("check", "--json", "--yes", script, v).stdout) for v in ("1", "nan")
    )
    assert [each["summary"].startswith("one of 2 samples") for each in shared["defects"]] == [True, True]
    assert (buffer["defects"], [fault["rule"] for fault in buffer["faults"]]) == ([], ["nonfinite-state"])


def test_a_later_folds_last_batch_of_one_is_a_fault(workspace):
    script = workspace.write(
        "train.py",
        """
        import torch
        from torch.utils.data import DataLoader, Subset, TensorDataset

        rows = TensorDataset(torch.rand(25, 2))
        for held_out in torch.arange(25).tensor_split(3):
            model = torch.nn.BatchNorm1d(2)
            for (x,) in DataLoader(Subset(rows, [n for n in range(25) if n not in held_out]), 8):
                model(x).sum().backward()
        """,
    )
    result = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)
    assert (["more than 1 value" in each["summary"] for each in result["faults"]], result["defects"]) == ([True], [])


def test_an_unknown_target_of_a_prediction_is_no_defect(workspace):
    script = workspace.write(
        "train.py",
        """
        import torch
        from torch.utils.data import DataLoader
        model, unknown = torch.nn.Linear(4, 1), torch.rand(16, 5).index_fill(1, torch.tensor(4), torch.nan)
        for rows in DataLoader(torch.rand(32, 5), 8):
            (model(rows[:, :4]) - rows[:, 4:]).abs().mean().backward()
        with torch.no_grad():
            for rows in DataLoader(unknown, 8):
                model.eval()(rows[:, :4])
        """,
    )
    done = workspace.stepwatch("check", "--json", "--yes", script)
    result = json.loads(done.stdout)
    assert (done.returncode, result["defects"]) == (0, [])
    assert "NaN or Inf in all 16 evaluation samples" in result["notes"][-1]


def test_a_loop_that_counts_the_batches_of_two_loaders_has_no_defect(workspace):
    script = workspace.write(
        "train.py",
        """
        import torch
        from torch.utils.data import DataLoader
        model, loaders = torch.nn.Linear(4, 1), [DataLoader(torch.rand(count, 4), 8, True) for count in (80, 48)]
        for epoch in range(3):
            source, target = map(iter, loaders)
            for _ in range(min(map(len, loaders))):
                loss = model(next(source)).mean()
                (loss + model(next(target)).mean()).backward()
        """,
    )
    done = workspace.stepwatch("check", "--json", "--yes", script)
    result = json.loads(done.stdout)
    assert (done.returncode, result["defects"], result["complete"]) == (0, [], True)


def test_a_sample_with_ordinary_values_and_a_huge_loss_is_unusual(workspace):
    script = workspace.write(
        "train.py",
        """
        import torch
        torch.manual_seed(0)
        model, rows = torch.nn.Linear(4, 4), torch.randn(256, 8)
        rows[229, 4:] = 0
        for batch in torch.utils.data.DataLoader(rows, 8):
            x, y = batch.chunk(2, 1)
            ((model(x) - y).norm(dim=1) / (y.norm(dim=1) + 1e-8)).mean().backward()
            model.zero_grad()
        """,
    )
    result = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)
    assert (result["defects"], listed(result["outliers"])) == ([], [("train", 229, "loss-spike")])


PREAMBLE = """
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
x, y = torch.randn(96, 4), torch.arange(96) % 3
model, data = torch.nn.Linear(4, 3), TensorDataset(x, y)
"""
STYLES = {
    "reads the optimizer's state": """
        y[50], optimizer, first = 3, torch.optim.Adam(model.parameters()), model.weight.clone()
        for inputs, labels in DataLoader(data, 8):
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            assert optimizer.state[model.weight]["exp_avg"].shape == (3, 4) and model.weight.equal(first)
        """,
    "fine-tunes after pretraining": """
        y[50] = 3
        for inputs, _ in DataLoader(data, 8):
            F.mse_loss(model(inputs), inputs[:, :3]).backward()
        for inputs, labels in DataLoader(data, 8):
            F.cross_entropy(model(inputs), labels).backward()
        """,
    "fine-tunes on batches of equal length": """
        y[50] = 3
        samples = [(x[n].repeat(1 + n % 2, 1), y[n]) for n in range(96)]
        buckets = [[*range(start, min(start + 10, 96), 2)] for low in range(0, 96, 10) for start in (low, low + 1)]
        for inputs, _ in DataLoader(samples, batch_sampler=buckets):
            F.mse_loss(model(inputs), inputs[..., :3]).backward()
        for inputs, labels in DataLoader(samples, batch_sampler=buckets):
            F.cross_entropy(model(inputs).mean(1), labels).backward()
        """,
    "looks up neighbours": """
        y[50] = 3
        for epoch in range(2):
            for inputs, labels in DataLoader(data, 8):
                F.cross_entropy(model.train()(inputs), labels).backward()
            with torch.no_grad():
                bank = torch.cat([model.eval()(inputs) for inputs, _ in DataLoader(data, 8)])
                for inputs in DataLoader(x[:16] + 1, 8):
                    (model(inputs) @ bank.T).topk(50)
        """,
    "cycles through its labelled batches": """
        import itertools
        y[50] = 3
        optimizer, labelled = torch.optim.SGD(model.parameters(), 0.1), itertools.cycle(DataLoader(data, 8))
        for (inputs, labels), unlabelled in zip(labelled, DataLoader(torch.rand(300, 4), 10)):
            (F.cross_entropy(model(inputs), labels) + model(unlabelled).var()).backward()
            optimizer.step()
        """,
    "stops at a NaN loss": """
        samples = [(x[n : n + (n != 50)], y[n : n + (n != 50)]) for n in range(96)]
        for batch in DataLoader(samples, 4, collate_fn=list):
            if (loss := sum(F.cross_entropy(model(inputs), labels) for inputs, labels in batch)).isnan():
                raise SystemExit(1)
            loss.backward()
        """,
    "needs whole epochs to reach its test": """
        test = DataLoader(TensorDataset(x[:64], y[:64] + 3 * (torch.arange(64) == 50)), 8)
        for epoch in range(2):
            for step, (inputs, labels) in enumerate(DataLoader(data, 8)):
                F.cross_entropy(model(inputs), labels).backward()
            assert step == 11
        with torch.no_grad():
            for inputs, labels in test:
                F.cross_entropy(model.eval()(inputs), labels)
        """,
}


def in_a_script(workspace, body):
    return workspace.write("train.py", PREAMBLE + textwrap.dedent(body))


@pytest.mark.parametrize("style", STYLES)
def test_the_bad_sample_is_found_and_nothing_else_in_a_script_that(workspace, style):
    script = in_a_script(workspace, STYLES[style])
    result = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)
    assert ([each["sample"] for each in result["defects"]], result["faults"], result["complete"]) == ([50], [], True)


def test_the_pattern_of_a_scripts_own_sampler_is_kept(workspace):
    body = """
        class Balanced:
            def __iter__(self):
                return (3 * n + kind for n in torch.randint(32, (24,)).tolist() for kind in range(3))

        for epoch in range(2):
            for inputs, labels in DataLoader(data, 6, sampler=Balanced(), drop_last=True):
                assert labels.tolist() == [0, 1, 2] * 2
                F.cross_entropy(model(inputs), labels).backward()
        """
    done = workspace.stepwatch("check", "--json", "--yes", in_a_script(workspace, body))
    assert (done.returncode, json.loads(done.stdout)["notes"]) == (0, [])


def test_no_list_is_offered_that_would_leave_every_sample_out(workspace):
    body = """
        x[:, 0] = torch.nan
        for inputs, labels in DataLoader(data, 32):
            F.cross_entropy(model(inputs), labels).backward()
        """
    done = workspace.stepwatch("check", "--yes", in_a_script(workspace, body))
    assert done.returncode == 1 and "--exclude" not in done.stdout and "every sample" in done.stdout


def test_the_last_item_of_a_loader_that_does_not_batch_is_not_taken_for_the_checks_own(workspace):
    body = """
        for number, (inputs, labels) in enumerate(DataLoader([*zip(x.split(32), y.split(32))], None)):
            loss = F.cross_entropy(model(inputs), labels)
            assert number != 2
            loss.backward()
        """
    done = workspace.stepwatch("check", "--json", "--yes", in_a_script(workspace, body))
    assert (done.returncode, json.loads(done.stdout)["notes"]) == (1, [])


def test_a_bad_sample_of_a_stream_without_keys_is_not_passed_over(workspace):
    script = """
        import torch
        from torch.utils.data import DataLoader, IterableDataset

        class Rows(IterableDataset):
            def __iter__(self):
                return (torch.rand(3) * (torch.nan if number == 21 else 1) for number in range(40))

        optimizer = torch.optim.SGD((model := torch.nn.Linear(3, 1)).parameters(), 0.1)
        for rows in DataLoader(Rows(), 8):
            model(rows).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    done = workspace.stepwatch("check", "--yes", workspace.write("train.py", script))
    assert done.returncode == 1 and "a bad sample of a stream cannot be named" in done.stdout


def test_a_sampler_that_gives_each_sample_many_times_is_followed_to_its_end(workspace):
    script = workspace.write(
        "train.py",
        """
        import torch

        model, rows = torch.nn.Linear(2, 2), torch.rand(48, 2)
        rows[40] = torch.nan
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(rows, 8, sampler=[index // 4 for index in range(48 * 4)]):
            model(x).mean().backward()
            optimizer.step()
        """,
    )
    result = json.loads(workspace.stepwatch("check", "--json", "--yes", script).stdout)
    assert (listed(result["defects"]), result["datasets"][0]["checked"]) == ([("train", 40, "nonfinite-input")], 48)
