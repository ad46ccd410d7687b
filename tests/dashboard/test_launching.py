"""`stepwatch dashboard` as a process."""

import socket

import psutil
import pytest
from playwright.sync_api import expect

from stepwatch.access import links
from stepwatch.system import processes
from stepwatch.transport import services
from support.records import envelope
from support.workspace import Workspace, wait_for


def server_of(command):
    (server,) = [child for child in psutil.Process(command.pid).children() if "stepwatch_dashboard" in child.cmdline()]
    return server


@pytest.mark.slow
def test_the_server_starts_in_a_fresh_home_stays_on_loopback_and_ends_with_its_command(
    workspace, page, tmp_path_factory
):
    command = workspace.start_dashboard()
    address = workspace.dashboard_address(command)
    page.goto(links.link(address, "", "terminal"))
    expect(page.locator(".welcome .command")).to_have_text("stepwatch run train.py")

    server = server_of(command)
    connections = server.net_connections() if hasattr(server, "net_connections") else server.connections()
    assert {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    workspace.stop_daemon()
    second = workspace.stepwatch("dashboard", "--no-browser")
    assert (second.returncode, f"the dashboard is at {address.url}/?token=" in second.stderr) == (0, True)
    assert services.find(workspace.home, "daemon")

    told = envelope(faults=1)
    workspace.client().deliver(told)
    opened = workspace.stepwatch("dashboard", told.incidents[0].id[:8], "--no-browser")
    assert f"the dashboard is at {address.url}/incident?id={told.incidents[0].id}&token=" in opened.stderr

    page.goto("about:blank")
    command.terminate()
    command.wait()
    wait_for(lambda: not server.is_running())

    with Workspace(tmp_path_factory.mktemp("neighbour")) as neighbour:
        command, theirs = workspace.start_dashboard(), neighbour.start_dashboard()
        url = workspace.dashboard_address(command).url
        assert url != neighbour.dashboard_address(theirs).url, "two that start together get a port each"
    assert page.request.get(url).status == 200, "a browser stays let in when the dashboard starts again"
    server = server_of(command)
    address = services.Address("", server.pid, processes.birth(server.pid))
    command.kill()
    assert services.wait_for_exit(address)


def test_a_busy_port_is_one_line(workspace):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        done = workspace.stepwatch("dashboard", "--no-browser", "--port", busy.getsockname()[1])
    assert done.returncode == 1
    assert done.stderr.startswith("stepwatch: cannot listen on port")
    assert done.stderr.count("\n") == 1
