"""The manual's snippets run, and its tables and links are complete."""

import re
from pathlib import Path

import msgspec
import pytest
import torch

from stepwatch.records import Incident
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
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", path.read_text(encoding="utf-8")):
            linked = path.parent / target if target else path
            assert linked.exists(), f"{path.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{path.name} links to {target}#{anchor}"
