"""Installs Convoy as a stranger would, and runs it outside the checkout.

python -m scripts.check_release [PYTHON ...]
"""

import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from tests.support.docs import ROOT
from tests.support.waiting import free_port, wait_for

TOKEN = "a-token-for-the-release-check"


def get(url):
    headers = {"Authorization": f"Bearer {TOKEN}", "Accept-Language": "zh"}
    request = urllib.request.Request(url, headers=headers)
    try:
        with urllib.request.urlopen(request, timeout=10) as response:
            return response.read()
    except OSError:
        return None


def check(python, requirement):
    with tempfile.TemporaryDirectory() as folder:
        programs = Path(folder, "venv/bin")

        def run(*command):
            subprocess.run(command, cwd=folder, check=True, timeout=900)

        run(python, "-m", "venv", "venv")
        run(programs / "pip", "install", "--quiet", requirement)
        run(programs / "convoy", "demo")
        run(programs / "scrapy", "startproject", "shop", ".")
        port = free_port()
        command = [programs / "convoy", "serve", "--port", str(port)]
        with subprocess.Popen(
            command, cwd=folder, env=os.environ | {"CONVOY_TOKEN": TOKEN}
        ) as node:
            try:
                wait_for(lambda: get(f"http://127.0.0.1:{port}/healthz"), every=0.5)
                static = ROOT / "src/scrapy_convoy/web/static"
                files = [f"/static/{p.relative_to(static)}" for p in static.rglob("*.*s")]
                for path in "/", "/jobs", "/api/runs", "/metrics", *files:
                    assert get(f"http://127.0.0.1:{port}{path}"), path
                assert "概览" in get(f"http://127.0.0.1:{port}/").decode()
            finally:
                node.terminate()
    print(f"Passed: {requirement} on {python}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT]
        subprocess.run(build, check=True)
        [wheel] = Path(folder).glob("*.whl")
        for python in sys.argv[1:] or [sys.executable]:
            check(python, f"{wheel}[all]")
            check(python, f"scrapy-convoy[all] @ git+file://localhost{ROOT}")


if __name__ == "__main__":
    main()
