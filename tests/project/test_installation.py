"""The package as users install it, away from the checkout."""

import os
import shutil
import socket
import subprocess
import sysconfig
import urllib.request
import venv
from pathlib import Path

from stepwatch.access import links
from stepwatch.transport import services
from support.workspace import wait_for

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_installed_copy_runs_a_script_and_serves_the_dashboard(workspace, program):
    project, environment = workspace.folder / "project", workspace.folder / "environment"
    for name in ("monitor", "dashboard"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    # Dependencies are borrowed from this environment. Its own stepwatch stays out of reach, being an editable install.
    venv.create(environment)
    programs = environment / ("Scripts" if os.name == "nt" else "bin")
    python = programs / "python"
    packages = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    # From a repository, so that a file that git ignores is missed here as it would be by `pip install git+...`.
    settings = ("user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false")
    git = [program("git"), *(word for setting in settings for word in ("-c", setting))]
    for command in (["init"], ["add", "."], ["commit", "-m", "all"]):
        call(*git, *command, cwd=project)
    requirement = f"git+{project.as_uri()}"
    call(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement)

    options = {"cwd": workspace.folder, "env": workspace.environment()}
    workspace.write(
        "train.py",
        "import stepwatch, torch; print(stepwatch.__file__); torch.nn.Linear(1, 1)(torch.ones(1)).backward()",
    )
    assert call(programs / "stepwatch", "run", "train.py", **options).startswith(str(packages))
    assert [(run["status"], run["step"]) for run in workspace.runs()] == [("finished", 1)]
    assert (packages / "stepwatch" / "demo" / "digits.csv.gz").exists()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    dashboard = workspace.adopt(
        subprocess.Popen([programs / "stepwatch", "dashboard", "--no-browser", f"--port={port}"], **options)
    )
    address = wait_for(lambda: services.find(workspace.home, "dashboard") or dashboard.poll() is not None)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    assert opener.open(links.link(address, "", "once")).status == 200
    render = """
        import sys
        from streamlit.testing.v1 import AppTest
        page = AppTest.from_file(sys.argv[1]).run(timeout=120)
        assert not page.exception and len(page.main), page.exception
    """
    call(python, workspace.write("render.py", render), packages / "stepwatch_dashboard" / "app.py", **options)
