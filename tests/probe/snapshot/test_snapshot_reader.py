"""A snapshot may come from anyone. However it is spoilt, reading it works or raises StepwatchError."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stepwatch
from support.mutations import damaged, mutated, seeded

(ORIGINAL,) = (Path(__file__).parents[2] / "fixtures" / "formats" / "1" / "snapshots").iterdir()
MANIFEST = json.loads((ORIGINAL / "snapshot.json").read_bytes())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ORIGINAL, tmp_path / "snapshot")


def read_everything(folder):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    uses = (repr, lambda s: s.batch, lambda s: s.earlier_batches, lambda s: s.restore(model, optimizer))
    for use in uses:
        with contextlib.suppress(stepwatch.StepwatchError):
            use(stepwatch.load_snapshot(folder))


@seeded(300)
@given(mutated({key: value for key, value in MANIFEST.items() if key not in ("incident", "sources")}))
def test_a_manifest_with_odd_values(folder, parts):
    (folder / "snapshot.json").write_text(json.dumps({"incident": MANIFEST["incident"]} | parts))
    read_everything(folder)


@seeded(150)
@given(st.sampled_from(sorted(ORIGINAL.iterdir())), st.data())
def test_damaged_bytes(folder, original, data):
    content = original.read_bytes()
    # A tensor file's header is at its start.
    (folder / original.name).write_bytes(data.draw(damaged(content[:2000])) + content[2000:])
    read_everything(folder)
    shutil.copy(original, folder)


@pytest.mark.parametrize("depth", [100, 100_000])
def test_deep_nesting_is_refused(folder, depth):
    nested = '{"kind": "list", "children": [' * depth + "]}" * depth
    manifest = json.dumps(MANIFEST | {"batch": {"content": "HERE"}}).replace('"HERE"', nested)
    (folder / "snapshot.json").write_text(manifest)
    with pytest.raises(stepwatch.StepwatchError, match="damaged"):
        stepwatch.load_snapshot(folder)
