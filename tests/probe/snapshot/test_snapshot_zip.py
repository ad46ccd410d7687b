"""`load_snapshot` takes a snapshot as the dashboard hands it out, and as people zip it again."""

import gc
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

import stepwatch
from stepwatch.errors import StepwatchError

(FOLDER,) = (Path(__file__).parents[2] / "fixtures/formats/1/snapshots").iterdir()


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    gc.collect()
    assert [*folder.iterdir()] == []


@pytest.mark.parametrize("within", ["", "d3d3095af101/", "Downloads/报告 (1)/"])
def test_it_is_the_same_snapshot_and_leaves_no_files(tmp_path, within):
    with zipfile.ZipFile(file := tmp_path / "snapshot (1).ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in FOLDER.iterdir():
            archive.write(path, within + path.name)
        archive.writestr(f"__MACOSX/{within}._snapshot.json", "")
    zipped, plain = stepwatch.load_snapshot(str(file)), stepwatch.load_snapshot(FOLDER)
    assert zipped.indices == plain.indices
    assert all(map(torch.equal, zipped.batch, plain.batch))


def test_a_file_that_is_cut_short_missing_or_something_else_is_named_as_such(tmp_path):
    whole = Path(shutil.make_archive(tmp_path / "whole", "zip", FOLDER))
    (tmp_path / "short.zip").write_bytes(whole.read_bytes()[:900])
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    for name, cause in (("short", "not a whole zip file"), ("empty", "holds no snapshots"), ("gone", "No such file")):
        with pytest.raises(StepwatchError, match=cause):
            stepwatch.load_snapshot(tmp_path / f"{name}.zip")
