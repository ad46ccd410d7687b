"""The manual's snippets run, and its tables and links are complete."""

import re
import runpy
from pathlib import Path

import msgspec
import pytest
import torch
import typer

from stepwatch.cli.commands import app
from stepwatch.schema.records import Incident
from stepwatch.settings import Settings, load_settings
from support.watching import classification, fit, loader_of, network

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def snippets(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.S)


@pytest.mark.filterwarnings("ignore")
def test_the_python_snippets_run(daemon, capsys):
    model, (features, labels) = network(), classification()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    features[50] = torch.nan
    names = {"model": model, "optimizer": optimizer}
    names["train"] = lambda: fit(model, loader_of(features, labels), optimizer=optimizer)
    for snippet in snippets("getting-started.md", "python") + snippets("replay.md", "python"):
        exec(snippet, names)
    assert f"{list(range(48, 56))} 3" in capsys.readouterr().out
    assert model[0].weight.isfinite().all()


SHARED_LINES, *FAMILIAR_ERRORS = snippets("faults.md", "python")


@pytest.mark.parametrize("number", range(5))
def test_each_familiar_error_is_explained_as_the_manual_shows(watch, tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    script, shown = tmp_path / "train.py", snippets("faults.md", "text")[number]
    script.write_text(f"{SHARED_LINES}\n\n{FAMILIAR_ERRORS[number]}")
    watched = watch(lambda: runpy.run_path(str(script)), raises=Exception if "it showed as" in shown else None)
    printed = watched.text.replace(watched.fault.id[:8], "3f9c01ab").splitlines()
    # torch's own messages are cut short in the manual.
    lines = [line.removesuffix(" ...") for line in shown.splitlines()]
    assert [ours[: len(line)] for ours, line in zip(printed, lines, strict=True)] == lines


def test_the_manuals_commands_and_options_exist(workspace):
    commands = typer.main.get_command(app).commands
    options_of_run = set(re.findall(r"--[a-z-]+", workspace.stepwatch("run", "--help").stdout))
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, rest in re.findall(r"(?:^|`)stepwatch ([a-z]+)([^`#\n]*)", code_in(path), re.M):
            assert name in commands, f"{path.name}: stepwatch {name}"
            family = [commands[name], *getattr(commands[name], "commands", {}).values()]
            known = {option for each in family for p in each.params for option in (*p.opts, *p.secondary_opts)}
            used = re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])
            if name == "run":
                # From the first word that is no option or value, all belong to the script.
                known, used = options_of_run, re.findall(r"--[a-z-]+", re.match(r"( --[a-z-]+([ =]\S+)?)*", rest)[0])
            assert set(used) <= known, f"{path.name}: stepwatch {name}{rest}"


def code_in(path):
    text = path.read_text(encoding="utf-8")
    blocks = re.findall(r"```sh\n(.*?)```", text, re.S)
    return "\n".join([*blocks, *re.findall(r"`stepwatch [^`\n]*`", text)])


def test_every_variable_is_documented_or_is_between_our_own_processes():
    sources = [*(ROOT / "monitor").rglob("*.py"), *(ROOT / "dashboard").rglob("*.py")]
    used = {name for path in sources for name in re.findall(r"STEPWATCH_[A-Z_]+", path.read_text(encoding="utf-8"))}
    settings = {f"STEPWATCH_{name.upper()}" for name in Settings.__struct_fields__}
    undocumented = {name for name in used - settings if name not in page("configuration.md")}
    assert undocumented == {
        f"STEPWATCH_{name}" for name in ("RUN", "BOOT", "SUPERVISOR", "CHOICES", "REPLAY", "CHECK", "SANDBOX")
    }


def test_the_configuration_examples_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for snippet in snippets("configuration.md", "toml"):
        Path("stepwatch.toml").write_text(snippet)
        assert load_settings() != Settings()


@pytest.mark.parametrize(("record", "name"), [(Settings, "configuration.md"), (Incident, "formats.md")])
def test_every_field_is_documented(record, name):
    assert [field.name for field in msgspec.structs.fields(record) if f"`{field.name}`" not in page(name)] == []


def test_the_rule_reference_is_the_rules_own_text(workspace):
    assert snippets("rules.md", "text") == [workspace.stepwatch("rules").stdout]


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", path.read_text(encoding="utf-8")):
            linked = path.parent / target if target else path
            assert linked.exists(), f"{path.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{path.name} links to {target}#{anchor}"
