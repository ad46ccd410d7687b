"""The whole path: the demo's fault reaches the terminal, the daemon, a webhook and the browser."""

import re
from pathlib import Path

from playwright.sync_api import expect

from stepwatch.transport import services
from support.workspace import wait_for


def test_the_demo_breaks_in_epoch_3_and_everyone_hears_of_it(workspace, receiver, page):
    terminal = workspace.folder / "terminal.txt"
    with terminal.open("wb") as output:
        demo = workspace.start("demo", "--no-browser", "--webhook", receiver.url, stdout=output, stderr=output)
    wait_for(lambda: demo.poll() is not None or "a new browser needs" in terminal.read_text("utf-8"), seconds=240)
    printed = terminal.read_text("utf-8")
    assert demo.poll() is None, printed

    incidents = workspace.client().incidents()
    (fault,) = [incident for incident in incidents if incident.severity == "fault"]
    (warning,) = [incident for incident in incidents if incident.rule == "overflow-forecast"]
    assert (fault.rule, fault.epoch, fault.source) == ("nonfinite-forward", 3, "return scores / self.temperature")
    assert warning.step < fault.step

    link = f"{services.find(workspace.home, 'dashboard').url}/incident?id={fault.id}"
    assert fault.summary in printed
    assert f"the dashboard is at {link}" in printed

    posted = wait_for(lambda: next((body for body in receiver.received if body["id"] == fault.id), None))
    assert (posted["summary"], posted["link"]) == (fault.summary, link)

    assert page.goto(link).status == 401
    page.get_by_label("Paste the link").fill(Path(re.search(r"the token in (.*), or", printed)[1]).read_text().strip())
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(fault.summary)
    expect(page.locator(".source .guilty")).to_contain_text("return scores / self.temperature")
    expect(page.locator(".incidents")).to_contain_text(warning.summary)
    expect(page.get_by_alt_text("image in field 0")).to_have_count(4)
    expect(page.get_by_text("✓ delivered")).to_be_visible()
    assert "s3cr3t" not in page.content()

    page.get_by_role("link", name="demo", exact=True).click()
    expect(page.locator(".banner")).to_contain_text("faulted")
    expect(page.locator(".title", has_text="Loss").first).to_contain_text("NaN")
    page.get_by_text("Labels", exact=True).click()
    expect(page.get_by_text("Epoch 3 against epoch 1").first).to_be_visible()

    address = services.find(workspace.home, "dashboard")
    demo.terminate()
    assert services.wait_for_exit(address)
