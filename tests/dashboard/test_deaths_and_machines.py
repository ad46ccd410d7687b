"""Real processes that hang, die and are preempted, and the machines that runs are on."""

import re
import sys
import time

import pytest
from playwright.sync_api import expect

from stepwatch.schema.records import Envelope, new_id
from stepwatch.schema.vitals import Checkup, Gpu, Machine, Usage, Vitals
from support.fates import Fates

GB = 10**9


@pytest.fixture(scope="module")
def fates(site):
    if sys.platform != "linux":
        pytest.skip("forks a process that has imported torch")
    return Fates(site, site.client(), ["segfault_in_the_dataset", "sigterm", "deadlock"])


def test_a_death_is_shown_with_its_stack_on_the_page_and_in_both_reports(site, fates, visit, page, tmp_path):
    death = fates.incident("segfault_in_the_dataset")
    live = visit(f"/run?id={death.run}&tab=machine")
    expect(live.locator(".banner .badge").first).to_have_text("■ killed")
    live.get_by_role("link", name="Open the incident").click()
    expect(live.locator(".batch")).to_contain_text("samples 120, 121, 122, 123")
    with live.expect_download() as download:
        live.get_by_role("link", name="Download report").click()
    download.value.save_as(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    for tab in (live, page):
        expect(tab.locator(".stack .guilty")).to_contain_text(f"fates.py:{death.line}")
        expect(tab.locator(".stack .muted code", has_text=re.compile(r"^torch/utils/data/")).first).to_be_visible()
    assert f"fates.py:{death.line} in <lambda>\n" in site.stepwatch("report", death.id).stdout


def test_a_preempted_run_is_not_called_finished(fates, visit):
    page = visit(f"/run?id={fates.ended('sigterm').verdict.run.id}")
    expect(page.locator(".banner .badge")).to_have_text("○ preempted")
    expect(page.get_by_role("heading", level=1)).to_have_text("Preempted with no faults")


def test_gpus_are_shown_with_the_ranks_that_use_them_and_no_zero_for_a_missing_reading(feed, client, visit):
    run, now = feed().steps([1, 2]).steps([1], rank=1), time.time()
    readings = {"memory_used": 30 * GB, "memory_total": 80 * GB, "utilisation": 0.93, "celsius": 88, "watts": 312}
    gpus = [Gpu(uuid="GPU-0", index=0, lost=True), Gpu(uuid="GPU-1", index=1, throttled=["heat"], **readings)]
    usage, machine = Usage(memory=15 * GB, memory_limit=16 * GB), Machine(host="test", time=now, gpus=gpus)
    checkup = Checkup(time=now, activity="training", usage=usage, machine=machine, gpus=["GPU-1"])
    client.deliver(Envelope(run=run.run, process=new_id(), rank=1, vitals=Vitals(pid=7, time=now, checkup=checkup)))
    run.incident(rank=1, ranks=[0, 1])
    page = visit(f"/run?id={run.id}&tab=machine")
    rows, absent = page.locator(".gpus tr:has(td)"), ["\N{EN DASH}"] * 4
    expect(rows.first.locator("td")).to_have_text(["0", "no", *absent, "✕ lost"])
    expect(rows.last.locator("td")).to_have_text(
        ["1", "rank 1", "93%", "30 GB of 80 GB", "88 °C", "312 W", "▲ slowed by heat"]
    )
    expect(page.locator(".processes")).to_contain_text("▲ 15 GB of 16 GB")
    page.get_by_text("Ranks", exact=True).click()
    expect(page.locator(".ranks a")).to_have_text(["crash, from rank 1", "✕ crash"])
    run.end("finished")


# Last, since a stall takes some seconds to be noticed.
def test_a_stall_shows_its_process_and_every_thread_and_then_that_it_ended(fates, visit):
    stall = fates.incident("deadlock")
    page = visit(f"/run?id={stall.run}&tab=machine")
    expect(page.locator(".banner .badge").first).to_have_text("◆ stalled")
    expect(page.locator(".processes")).to_contain_text(re.compile(r"◆ stalled for \d+ .*B of ", re.S))
    page.get_by_role("link", name="Open the incident").click()
    expect(page.locator(".stack summary b")).to_have_text(["thread MainThread", "thread holder"])
    page.locator(".stack summary").last.click()
    expect(page.locator(".stack div", has_text="until_told")).to_be_visible()
    fates.tell("deadlock")
    expect(page.locator(".banner")).to_contain_text("✓ ended")
