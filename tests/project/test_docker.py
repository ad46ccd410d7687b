"""What can be checked of docker/ without a Docker engine."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import time
import venv
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from stepwatch.client import Client
from stepwatch.schema.records import Envelope, Run, Step, new_id
from support.workspace import wait_for

ROOT = Path(__file__).parents[2]
TOKEN = "a-token-that-only-this-test-uses"
pytestmark = pytest.mark.skipif(os.name == "nt", reason="the images are for Linux")


@pytest.fixture(scope="module")
def compose(program):
    command = [program("docker-compose"), "-f", ROOT / "docker/compose.yaml", "--env-file", os.devnull]
    command += ["--profile", "prometheus", "--profile", "gpu", "config", "--format", "json"]
    return lambda **variables: subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services(compose):
    done = compose(STEPWATCH_TOKEN=TOKEN)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def instructions(service, word):
    text = (Path(service["build"]["context"]) / service["build"]["dockerfile"]).read_text().replace("\\\n", "")
    return re.findall(f"^{word} (.*)", text, re.M)


def test_compose_refuses_to_start_without_a_token(compose):
    done = compose()
    assert done.returncode != 0 and "STEPWATCH_TOKEN" in done.stderr


def test_every_profile_stays_on_loopback_and_finds_its_files(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    mounts = [volume for service in services.values() for volume in service.get("volumes", ())]
    assert [mount for mount in mounts if mount["type"] == "bind" and not Path(mount["source"]).is_dir()] == []
    assert [(mount["type"], mount["target"]) for mount in services["daemon"]["volumes"]] == [("volume", "/data")]
    for name in ("daemon", "gpu"):
        assert int(instructions(services[name], "USER")[-1]) > 0
    # So that the test below speaks for both images.
    assert instructions(services["gpu"], "COPY") == instructions(services["daemon"], "COPY")
    assert instructions(services["gpu"], "RUN") == instructions(services["daemon"], "RUN")[:1]


def install(service, folder):
    """Does what the image does, in a clean virtual environment. Returns the variables that its programs need."""
    source, programs = folder / "src", folder / "environment" / "bin"
    source.mkdir()
    for line in instructions(service, "COPY"):
        *names, target = line.split()
        for name in names:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / target)
    venv.create(programs.parent, with_pip=True)
    variables = {"PATH": str(programs), "HOME": str(folder)}
    (command,) = [line for line in instructions(service, "RUN") if "pip" in line]
    for_pip = os.environ | {"PATH": str(programs), "PYTHONPATH": ""}
    done = subprocess.run([*shlex.split(command), "--no-compile"], cwd=source, env=for_pip, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    shutil.rmtree(source)
    return variables


@pytest.mark.slow
def test_the_image_installs_without_torch_and_both_services_become_healthy(services, workspace, chromium):
    daemon, dashboard, folder = services["daemon"], services["dashboard"], workspace.folder
    variables = install(daemon, folder)
    assert b"No module" in subprocess.run(["python", "-c", "import torch"], env=variables, capture_output=True).stderr

    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        api, pages = (str(free.getsockname()[1]) for free in (first, second))
    here = {"8765": api, "8501": pages, "//daemon:": "//127.0.0.1:", "/data": f"{folder}/data", "/tmp/": f"{folder}/"}

    def moved(text):
        return re.sub("|".join(here), lambda match: here[match[0]], text)

    def start(service, command, check):
        own = dict(line.split("=") for line in instructions(service, "ENV")) | service["environment"]
        options = {"cwd": folder, "env": variables | {name: moved(value) for name, value in own.items()}}

        def is_healthy():
            return subprocess.run(list(map(moved, check)), capture_output=True, **options).returncode == 0

        assert not is_healthy()
        process = workspace.adopt(subprocess.Popen(list(map(moved, command)), **options))
        wait_for(lambda: process.poll() is not None or is_healthy(), seconds=180)
        assert process.poll() is None
        return process

    (command,), (check,) = instructions(daemon, "CMD"), instructions(daemon, "HEALTHCHECK")
    processes = [
        start(daemon, json.loads(command), json.loads(check.partition(" CMD ")[2])),
        start(dashboard, dashboard["command"], dashboard["healthcheck"]["test"][1:]),
    ]

    trainer = services["gpu"]["environment"]
    run = Run(id=new_id(), name="from a container", host="gpu", started=time.time())
    steps = [Step(sequence=n, step=n, phase="train", time=time.time(), seconds=1, loss=1 / n) for n in (1, 2, 3)]
    Client(moved(trainer["STEPWATCH_URL"]), trainer["STEPWATCH_TOKEN"]).deliver(
        Envelope(run=run, process=new_id(), steps=steps)
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(moved(daemon["environment"]["STEPWATCH_PUBLIC_URL"]) + f"/run?id={run.id}")
        page.get_by_label("Paste the link").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator(".banner")).to_contain_text("from a container", timeout=120_000)
        expect(page.locator(".mark-line path").first).to_be_attached(timeout=120_000)

    for process in reversed(processes):
        process.terminate()
        process.wait(60)
