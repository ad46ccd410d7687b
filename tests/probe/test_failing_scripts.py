"""Failing scripts in many styles, each run unchanged. The line to blame is marked in the script."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "scripts" / "failures"
# The rule, the samples, and whether a replay can reproduce it. With no loader, only the model's inputs are swapped in.
TRUTHS = {
    "arcface_margin": ("nonfinite-gradient", [97], True),
    "dice_of_an_empty_mask": ("nonfinite-forward", [88], True),
    "domain_pairs": ("nonfinite-input", [101], True),
    "focal_loss": ("nonfinite-gradient", [204], True),
    "in_place_activation": ("inplace-modification", [], True),
    "masked_mape": ("nonfinite-gradient", [150, 152], True),
    "packed_sentences": ("index-out-of-range", [133], True),
    "physics_residual": ("nonfinite-forward", [], False),
    "reinforce": ("nonfinite-forward", [], False),
    "vae_log_variance": ("nonfinite-forward", [211], True),
    "validation_ids": ("index-out-of-range", [73], True),
    "yolo_targets": ("index-out-of-range", [61], True),
}
ADVICE = {
    "in_place_activation": "inplace=False",
    "validation_ids": "size the table",
    "yolo_targets": "drop that sample",
}


@pytest.mark.parametrize("name", [path.stem for path in sorted(FOLDER.glob("*.py"))])
def test_the_line_and_the_sample_are_named(workspace, name):
    rule, samples, replays = TRUTHS[name]
    workspace.stepwatch("run", FOLDER / f"{name}.py")
    fault, *followers = (incident for incident in workspace.incidents() if incident["severity"] == "fault")
    assert (fault["rule"], fault["samples"], fault["source"].rpartition("# ")[2]) == (rule, samples, "guilty")
    assert [follower["caused_by"] for follower in followers] in ([], [fault["id"]])
    assert ADVICE.get(name, "") in fault["fix"]
    if replays:
        result = json.loads(workspace.stepwatch("replay", fault["id"], "--json").stdout)
        assert result["reproduced"], result
