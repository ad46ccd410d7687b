"""Trains with real libraries, healthy and then with a planted bug, and prints the table of docs/libraries.md.

Start it with `python dev.py libraries [NAME ...]`, which installs the libraries. It exits with 1 if any falls short.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(__file__).with_name("scripts")
GUILTY = 29


class Case(NamedTuple):
    library: str
    bug: str
    rule: str
    line: str
    """A part of the line that has to be blamed."""
    name: str | None = None
    has_index: bool = True
    replays: bool = True


INDEX, GIVEN = "index-out-of-range", "nonfinite-input"
CASES = {
    "datasets": Case("datasets", "a third class", INDEX, "trainer.train()", "r-1018 (source row 18)"),
    "fastai": Case("fastai", "a stray label", INDEX, "learner.fit("),
    "gpytorch": Case("GPyTorch", "an infinite target", GIVEN, "-bound(model(x), y)"),
    "kornia": Case("Kornia", "a black picture", "nonfinite-forward", "turned / turned.amax"),
    "metric_learning": Case("PyTorch Metric Learning", "an unknown identity", INDEX, "arcface(model(x), y)"),
    "opacus": Case("Opacus", "a stray label", INDEX, "cross_entropy("),
    "pyro": Case("Pyro", "a missing value", GIVEN, "encoder(x)"),
    "segmentation_models": Case("Segmentation Models", "a stray class in a mask", INDEX, "dice(", "masks/29.png"),
    "sentence_transformers": Case("Sentence Transformers", "a NaN score", GIVEN, "trainer.train()"),
    "skorch": Case("skorch", "a missing value", GIVEN, "classifier.fit("),
    "tabnet": Case("TabNet", "an unknown category", INDEX, "classifier.fit("),
    "timm": Case("timm", "an extra folder", INDEX, "mixup(images, labels)", "wasp/0.png"),
    "torchrl": Case("TorchRL", "a NaN reward", GIVEN, "objective(buffer.sample())", has_index=False),
    "ultralytics": Case("Ultralytics", "a box of an unknown class", INDEX, "model.train(", "train/29.png"),
    "webdataset": Case("WebDataset", "a cut JPEG", "crash", "in DataLoader(", "photo029 in part-1.tar", False, False),
}


def python(folder, *args):
    """In a folder of its own, with the home beside it."""
    folder.mkdir(exist_ok=True)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("STEPWATCH_")}
    variables |= {"STEPWATCH_HOME": str(folder.parent / "home"), "OMP_NUM_THREADS": "1"}
    options = {"cwd": folder, "env": variables, "stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 900}
    return subprocess.run([sys.executable, *map(str, args)], encoding="utf-8", errors="replace", **options)


def stepwatch(folder, *args):
    return python(folder, "-m", "stepwatch", *args)


def judge(case, script, folder):
    """The table's cells, and what is wrong."""
    bare, healthy = python(folder / "bare", script), stepwatch(folder / "healthy", "run", script)
    if bare.returncode or "weights" not in bare.stdout:
        return [], [f"the script fails by itself:\n{bare.stderr[-2000:]}"]
    broken = stepwatch(folder / "bug", "run", "--name", "bug", script, "bug")
    incidents = json.loads(stepwatch(folder / "bug", "incidents", "--json").stdout)
    alarms = [incident["summary"] for incident in incidents if incident["run_name"] != "bug"]
    faults = [incident for incident in incidents if incident["run_name"] == "bug" and incident["severity"] == "fault"]
    if not faults:
        return [], [f"no fault was found:\n{broken.stderr[-2000:]}"]
    fault, verdict = min(faults, key=lambda incident: incident["time"]), "not offered"
    if f"next: stepwatch replay {fault['id'][:8]}" in broken.stderr:
        verdict = stepwatch(folder / "bug", "replay", "--yes", fault["id"]).stdout.strip()
    samples, names, source = fault["samples"], "".join(fault["sample_names"]), fault["source"] or ""
    checks = {
        "watching changed the healthy run": (healthy.returncode, healthy.stdout) == (0, bare.stdout),
        f"false alarms: {alarms}": not alarms,
        f"internal error:\n{healthy.stderr}{broken.stderr}": "internal error" not in healthy.stderr + broken.stderr,
        f"rule {fault['rule']}": fault["rule"] == case.rule,
        f"samples {samples}": samples == [GUILTY] * case.has_index,
        f"name {names!r}": names.endswith(case.name) if case.name else not names,
        f"line {source!r}": case.line in source,
        f"replay: {verdict}": verdict.startswith("reproduced" if case.replays else "not offered"),
    }
    sample = ", ".join([*map(str, samples), *([f"`{names}`"] if names else [])]) or "only its row"
    origin = fault["origin"] if fault["origin"] and fault["origin"]["file"] != fault["file"] else None
    line = "the script's" + (f", and `{Path(origin['file']).name}:{origin['line']}`" if origin else "")
    return [sample, line, verdict.partition(":")[0]], [problem for problem, holds in checks.items() if not holds]


def main(names):
    if unknown := sorted({*names} - {*CASES}):
        sys.exit(f"There is no case {unknown[0]!r}. Choose from: {', '.join(CASES)}")
    print("| Library | Planted bug | Sample | Line | Replay |\n| --- | --- | --- | --- | --- |", flush=True)
    failed = 0
    for name in names or CASES:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                cells, problems = judge(case := CASES[name], SCRIPTS / f"with_{name}.py", Path(folder))
            finally:
                stepwatch(Path(folder, "bug"), "daemon", "stop")
        print(f"| {' | '.join([case.library, case.bug, *cells])} |", flush=True)
        for problem in problems:
            print(f"FAILED {name}: {problem}", file=sys.stderr, flush=True)
        failed += bool(problems)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
