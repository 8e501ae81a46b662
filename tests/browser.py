"""Finding a Chromium for the tests. Run as a program, it installs one if there is none."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")


def find_chromium(playwright):
    """The one that OMA_CHROMIUM names, one on the PATH, or Playwright's own."""
    candidates = [os.environ.get("OMA_CHROMIUM"), *map(shutil.which, PROGRAMS), playwright.chromium.executable_path]
    return next((path for path in candidates if path and Path(path).exists()), None)


def install():
    if shutil.which("apt-get") and os.geteuid() == 0:  # A container, which also lacks the browser's libraries.
        command = "apt-get update -qq && apt-get install -qq --no-install-recommends chromium-headless-shell"
        if subprocess.run(command, shell=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}).returncode == 0:
            return
    subprocess.run([sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"], check=True)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        found = find_chromium(playwright)
    if not found:
        install()
