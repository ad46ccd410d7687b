"""Real failures of real training, as the incident page and the report show them."""

import base64
import io
import math
import re
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import stepwatch
from stepwatch.home.paths import Launch
from stepwatch.home.snapshots import read_manifest
from stepwatch.schema.records import SourceLine
from support.workspace import wait_for

SCRIPT = """
    import contextlib
    import torch
    from torch import nn
    from torch.nn import functional as F
    from torch.utils.data import DataLoader, TensorDataset
    import stepwatch

    def train(name, model, inputs, targets, loss, prepare=lambda x: x, **options):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with contextlib.suppress(IndexError), stepwatch.watch(model, name=name, **options):
            for x, y in DataLoader(TensorDataset(inputs, targets), batch_size=4):
                optimizer.zero_grad()
                loss(model(prepare(x)), y).backward()
                optimizer.step()

    torch.manual_seed(0)
    photos = torch.rand(16, 12, 20, 3).bfloat16()
    photos[10, :6, :10] = torch.nan
    model = nn.Sequential(nn.Conv2d(3, 1, (12, 20)), nn.Flatten())
    train("image", model, photos, torch.rand(16, 1), F.mse_loss, lambda x: x.float().permute(0, 3, 1, 2))

    masks = torch.randint(3, (16, 8, 8))
    masks[9, -1] = 255
    train("segmentation", nn.Conv2d(3, 3, 1), torch.randn(16, 3, 8, 8), masks, F.cross_entropy)

    tokens = torch.randint(50, (16, 300))
    tokens[11, 250] = 77
    model = nn.Sequential(nn.Embedding(50, 2), nn.Flatten(), nn.Linear(600, 2))
    train("text", model, tokens, torch.randint(2, (16,)), F.cross_entropy)

    class Positions(nn.Embedding):
        def forward(self, ids):
            return super().forward(torch.arange(ids.size(1))).sum() * ids.float()

    padded = torch.zeros(16, 12, dtype=torch.long)
    padded[:, :6], padded[2] = 1, torch.arange(100, 112)
    train("too long", Positions(9, 1), padded, torch.zeros(16, 12), F.mse_loss)

    table = torch.randn(16, 40)
    table[13, 33] = torch.inf
    train("tabular", nn.Linear(40, 2), table, torch.randint(2, (16,)), F.cross_entropy)
    train("private", nn.Linear(40, 2), table, torch.randint(2, (16,)), F.cross_entropy, capture="indices")
    train("pruned", nn.Linear(40, 2), table, torch.randint(2, (16,)), F.cross_entropy)
"""


@pytest.fixture(scope="module")
def faults(site):
    script = site.write("failures.py", SCRIPT)
    done = site.python(script)
    assert done.returncode == 0, done.stderr
    # What the page shows of the source must not depend on the file.
    script.unlink()
    return {incident.run_name: incident for incident in site.client().incidents() if incident.file == str(script)}


def marked_pixels(picture):
    data = base64.b64decode(picture.get_attribute("src").partition(",")[2])
    return (np.asarray(Image.open(io.BytesIO(data))) == (230, 30, 50)).all(-1)


def test_an_image_is_shown_beside_a_normal_one_with_its_nans_marked(faults, visit):
    page = visit(f"/incident?id={faults['image'].id[:6]}")
    cards = page.locator(".cards article")
    expect(cards.locator(".line")).to_have_text(
        [re.compile(r"sample 10\s*row 2\s*✕ the cause"), re.compile(r"sample 8\s*row 0\s*normal")]
    )
    marked = marked_pixels(cards.first.locator("img"))
    height, width = marked.shape
    assert width / height == pytest.approx(20 / 12, rel=0.01)
    assert marked[: height // 2, : width // 2].mean() > 0.5
    assert not marked[height // 2 + 1 :].any()
    assert not marked_pixels(cards.last.locator("img")).any()
    expect(page.locator(".fields")).to_contain_text("bfloat16 [4, 12, 20, 3]")


def test_a_mask_is_shown_with_its_void_pixels_marked_and_the_source_survives(faults, visit):
    page = visit(f"/incident?id={faults['segmentation'].id}")
    mask = page.locator(".cards .guilty .mask")
    expect(mask).to_contain_text("8 bad (255), first at [7, 0]")
    expect(mask.locator(".key")).to_have_text(["0", "1", "2"])
    rows = np.nonzero(marked_pixels(mask.locator("img")).any(1))[0]
    assert (rows.min(), rows.max()) == (336, 383)
    expect(page.locator(".source .guilty")).to_contain_text("loss(model(prepare(x)), y).backward()")
    expect(page.get_by_test_id("stCode")).to_have_text(f"stepwatch replay {faults['segmentation'].id[:8]}")


def test_a_bad_token_is_marked_far_into_a_sequence(faults, visit):
    mark = visit(f"/incident?id={faults['text'].id}").locator(".cards mark")
    expect(mark).to_have_text(["77"])
    expect(mark).to_have_attribute("title", "[250]")


def test_tokens_beyond_the_last_position_are_marked_and_padding_is_not(faults, visit):
    batch = visit(f"/incident?id={faults['too long'].id}").locator(".batch")
    expect(batch.locator("mark")).to_have_text(["109", "110", "111"])
    expect(batch).to_contain_text(re.compile(r"field 0 may be at most 9 long.*3 too many, from \[9\] on", re.S))


def test_a_bad_cell_comes_first_in_a_wide_table(faults, visit):
    rows = visit(f"/incident?id={faults['tabular'].id}").locator(".numbers tr")
    expect(rows.first.locator("th").nth(1)).to_have_text("field 0 [33]")
    expect(rows.nth(1).locator("th")).to_have_text("✕ sample 13")
    expect(rows.locator("mark")).to_have_text(["inf"])


def test_private_data_shows_only_its_indices(faults, visit):
    expect(visit(f"/incident?id={faults['private'].id}").locator(".batch")).to_contain_text("samples 12, 13, 14, 15")


def test_a_snapshot_is_downloaded_whole_and_its_pruning_is_noticed(faults, visit, tmp_path):
    fault = faults["pruned"]
    page = visit(f"/incident?id={fault.id}")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download snapshot").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    snapshot = stepwatch.load_snapshot(tmp_path / download.value.suggested_filename)
    assert snapshot.batch[0][snapshot.rows[0], 33] == math.inf
    with zipfile.ZipFile(download.value.path()) as archive:
        archive.extractall(tmp_path)
    assert read_manifest(tmp_path / fault.id).incident.id == fault.id
    assert (tmp_path / fault.id / "state.safetensors").stat().st_size > 0

    shutil.rmtree(fault.snapshot)
    expect(page.locator(".batch")).to_contain_text("The snapshot has been deleted")
    expect(page.get_by_role("link", name="Download snapshot")).to_have_count(0)
    shutil.copytree(tmp_path / fault.id, fault.snapshot)
    expect(page.locator(".batch mark")).to_have_text(["inf"])


def test_blank_source_lines_are_left_out_and_a_plot_of_only_nans_has_no_range(feed, visit):
    run = feed().steps(range(1, 9), loss=lambda n: 10.0**n, gradient_norm=math.nan)
    incident = run.incident(step=8, file="a.py", line=8, context=["", "a", "", "b", "", ""], context_start=5)
    page = visit(f"/incident?id={incident.id}")
    expect(page.locator(".source .lines span")).to_have_text(["6", "7", "▶ 8"])
    expect(page.locator(".plot .muted")).to_have_text(["10 to 1e+08, log scale", ""])


def test_a_guess_an_origin_and_only_the_warning_that_was_about_the_fault(feed, visit):
    run = feed().steps(range(1, 9), update=lambda n: (n + 1) // 2, update_loss=lambda n: None if n % 2 else 4.0)
    for rule in ("divergence", "frozen-parameter"):
        run.incident(rule, "warning")
    origin = SourceLine("/env/site-packages/lib/loss.py", 7, "return <b>.log()")
    incident = run.incident("nonfinite-forward", step=8, update=4, suspects=[5, 3], origin=origin)
    page = visit(f"/incident?id={incident.id}")
    expect(page.locator(".banner")).to_contain_text("step 8 (update 4)")
    expect(page.locator(".facts li")).to_have_text(
        [re.compile(r"not proved a guess.*samples 5, 3"), re.compile(r"warned of it: divergence\s+at step 1\s*$")]
    )
    expect(page.locator(".origin")).to_contain_text(re.compile(r"^\s*lib/loss.py:7.*return <b>.log\(\)", re.S))
    expect(page.locator(".plot").first).to_contain_text(re.compile(r"Loss of each update\s+4"))
    expect(visit(f"/run?id={run.id}").locator(".figures")).to_contain_text(re.compile(r"step 8\s+update 4"))
    expect(page.get_by_text("Loss of each batch").first).to_be_visible()


def test_an_incident_is_acknowledged_and_that_is_withdrawn(feed, client, visit):
    incident = feed().incident()
    page = visit(f"/incident?id={incident.id}")
    page.get_by_role("button", name="Acknowledge", exact=True).click()
    expect(page.locator(".banner")).to_contain_text("✓ acknowledged")
    assert client.run(incident.run).verdict.acknowledged
    page.get_by_role("button", name="Withdraw acknowledgement").click()
    expect(page.locator(".banner")).not_to_contain_text("acknowledged")
    assert client.incident(incident.id).acknowledged_at is None


def test_the_report_is_one_file_and_needs_no_daemon(site, faults, page, tmp_path):
    fault = faults["segmentation"]
    site.stop_daemon()
    assert site.stepwatch("report", fault.id[:8], "--output", tmp_path / "报告 1.html").returncode == 0
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "报告 1.html").as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text(fault.summary)
    expect(page.locator(".cards .guilty")).to_contain_text("8 bad (255)")
    expect(page.locator(".plot").first).to_contain_text("Loss")
    expect(page.locator(".command")).to_have_text(f"stepwatch replay {fault.id[:8]}")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_the_page_says_whether_its_alert_arrived(site, feed, visit, receiver):
    receiver.statuses, run = [404], feed()
    site.home.save_launch(run.id, Launch(command=None, directory="", environment={}, webhook=receiver.url))
    for outcome in ("✕ not delivered", "✓ delivered"):
        incident = run.incident()
        wait_for(lambda: run.client.status()["alerts_waiting"] == 0)
        delivery = visit(f"/incident?id={incident.id}").locator(".delivery")
        expect(delivery).to_contain_text(outcome)
        expect(delivery).to_contain_text("webhook at 127.0.0.1")
        expect(delivery).not_to_contain_text("s3cr3t")
