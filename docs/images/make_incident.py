"""Makes incident.png, the README's picture, from a real run of the demo: python docs/images/make_incident.py"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

STEPWATCH = [sys.executable, "-m", "stepwatch"]
WIDTH = 1280


def photograph(link, chromium):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": WIDTH, "height": 1400}, device_scale_factor=1.5)
        page.goto(link)
        page.get_by_role("button", name="Acknowledge").wait_for()
        page.wait_for_load_state("networkidle")
        # The only retouching: the folder that the demo is installed in is left out.
        page.locator(".source .file").evaluate(r"file => file.textContent = file.textContent.split(/[\\/]/).pop()")
        cards = page.locator(".cards").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": cards["y"] + cards["height"] + 9}
        page.screenshot(path=Path(__file__).with_name("incident.png"), clip=clip)


def main():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or sys.exit("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as home:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("STEPWATCH_")}
        environment["STEPWATCH_HOME"] = home
        with subprocess.Popen([*STEPWATCH, "demo", "--no-browser"], env=environment, stderr=subprocess.PIPE) as demo:
            try:
                announcement = next(line for line in demo.stderr if b"the dashboard is at" in line).decode()
                photograph(next(word for word in announcement.split() if word.startswith("http")), chromium)
            finally:
                demo.terminate()
                subprocess.run([*STEPWATCH, "daemon", "stop"], env=environment, check=False)


if __name__ == "__main__":
    main()
