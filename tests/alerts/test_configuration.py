"""alerts.toml, `stepwatch alerts test`, and a real daemon that is killed with an alert waiting."""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from stepwatch.daemon.alerts.destinations import is_exposed, load
from stepwatch.home.paths import Home
from stepwatch.transport import services
from support.alerting import TAKEN, a_run, an_envelope, an_incident, configure
from support.receiver import Reply
from support.workspace import wait_for

URL = "https://hooks.example/s3cr3t"
LAB = f'[destinations.lab]\nurl = "{URL}"\n'


def loaded(text, encoding="utf-8"):
    home = Home.current().prepare()
    (home.root / "alerts.toml").write_bytes(text.encode(encoding))
    return load(home)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"[destinations.lab]\nurl = {URL}", "line 2"),
        (f'url = "{URL}"', "url is out of place"),
        (f'[lab]\nurl = "{URL}"', "[destinations.lab]"),
        (f'[[destinations]]\nurl = "{URL}"', "[destinations.lab]"),
        (f'[destinations]\nlab = "{URL}"', "[destinations.NAME]"),
        (f'[destinations."{URL}"]', "name may have"),
        ("[destinations.lab]", "lab has no url"),
        ('[destinations.lab]\nurl = "hooks.example/s3cr3t"', "must be a URL"),
        (LAB + 'owners = ["ada"]', "did you mean owner?"),
        (LAB + f'"{URL}" = 1', "one of the keys is not a setting"),
        (LAB + "owner = []", "nothing would match"),
        (LAB + "project = 7", "text in quotes"),
        (LAB + 'severity = "error"', "one of fault, warning"),
        (LAB + f'service = "{URL}"', "one of generic, slack"),
        (LAB + 'secret = "s3cr3t"', "whsec_"),
        (LAB + 'secret = "s3cr3t 密"', "whsec_"),
        (LAB + 'service = "Slack"\nsecret = "s3cr3t"', "slack does not check signatures"),
        (LAB + 'public_url = "https://lab.example"', "above the first destination"),
        ('public_url = "https://lab.example/?token=s3cr3t"', "no token"),
        ('public_url = "https://me:s3cr3t@lab.example"', "no token"),
        ('public_url = "https://hooks.slack.com/services/T0/B0/s3cr3t"', "the dashboard's address"),
    ],
)
def test_a_mistake_is_named_and_no_secret_with_it(text, words):
    configuration = loaded(text)
    (problem,) = configuration.problems
    assert (configuration.destinations, configuration.public_url) == ([], None)
    assert "alerts.toml" in problem
    assert words in problem
    assert "s3cr3t" not in problem


def test_one_faulty_destination_leaves_the_others_in_use():
    configuration = loaded("[destinations.bad]\n" + LAB)
    assert ([d.name for d in configuration.destinations], len(configuration.problems)) == (["lab"], 1)
    assert "s3cr3t" not in repr(configuration)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_manuals_example_loads_as_windows_saves_it(encoding):
    page = (Path(__file__).parents[2] / "docs" / "alerts.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.S)
    configuration = loaded(example.replace("\n", "\r\n"), encoding)
    assert configuration.problems == []
    assert [destination.service.name for destination in configuration.destinations] == ["slack", "dingtalk", "generic"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_file_that_others_can_read_is_noticed():
    loaded(LAB)
    home = Home.current()
    (home.root / "alerts.toml").chmod(0o644)
    assert not is_exposed(home)
    home.root.chmod(0o755)
    assert is_exposed(home)


def test_a_run_starts_with_a_word_about_a_broken_file(workspace):
    configure(workspace.home, lab={})
    done = workspace.stepwatch("run", "-c", "print('trained')")
    assert (done.returncode, done.stdout, "destination lab has no url" in done.stderr) == (0, "trained\n", True)


def test_alerts_test_says_what_happened_at_each_destination(workspace, receiver):
    assert "there is no destination yet" in workspace.stepwatch("alerts", "test").stderr
    receiver.usual = Reply(200, {"errcode": 93000})
    configure(
        workspace.home,
        pager={"url": receiver.url, "severity": "fault"},
        group={"url": f"{receiver.url}/2", "service": "wecom"},
        faulty={},
    )
    done = workspace.stepwatch("alerts", "test")
    assert done.stdout.splitlines() == [
        f"pager (generic at {receiver.host}): delivered",
        "  gets alerts only where severity is fault",
        f"group (wecom at {receiver.host}): FAILED: code 93000: the URL's key is wrong, or the bot has been removed",
    ]
    assert (done.returncode, "destination faulty has no url" in done.stderr) == (1, True)
    assert "test" in [body.get("type") for body in receiver.received]
    assert workspace.incidents() == []


def test_alerts_test_tries_one_destination_or_one_url(workspace, receiver):
    receiver.usual = TAKEN["feishu"]
    configure(workspace.home, one={"url": f"{receiver.url}/1"}, two={"url": f"{receiver.url}/2"})
    assert workspace.stepwatch("alerts", "test", "two").returncode == 0
    url = f"http://{receiver.host}/open-apis/bot/v2/hook/s3cr3t"
    done = workspace.stepwatch("alerts", "test", "--json", "--webhook", url)
    assert [(result["service"], result["failure"]) for result in json.loads(done.stdout)] == [("feishu", None)]
    assert [request.path for request in receiver.requests] == ["/hook/s3cr3t/2", "/open-apis/bot/v2/hook/s3cr3t"]
    mistaken = workspace.stepwatch("alerts", "test", receiver.url)
    assert "only one, two" in mistaken.stderr
    assert "s3cr3t" not in done.stdout + mistaken.stderr


def test_a_waiting_alert_survives_kill(workspace, receiver):
    receiver.usual = Reply(503)
    first = workspace.start("daemon", "--webhook", receiver.url, stderr=subprocess.DEVNULL)
    wait_for(lambda: services.find(workspace.home, "daemon"))
    run = a_run()
    workspace.client().deliver(an_envelope(run, incident := an_incident(run)))
    wait_for(lambda: receiver.requests)
    psutil.Process(first.pid).kill()
    first.wait()
    receiver.usual = Reply()
    client = workspace.client()
    wait_for(lambda: client.status()["alerts_waiting"] == 0)
    detail = client.incident(incident.id)
    assert [delivery.outcome for delivery in detail.deliveries] == ["delivered"]
    assert "s3cr3t" not in repr(detail) + workspace.home.service_file("daemon", "log").read_text()
