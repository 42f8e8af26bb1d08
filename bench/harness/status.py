"""Times each view of the status page: from the master, and in Chromium."""

import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .engines import CACHE, build_firesteel, start_cluster
from .managers import wait_until

APPS, TASKS, RUNS = 1000, 100_000, 7
LOADED = "return performance.getEntriesByType('navigation')[0].loadEventEnd"
REFRESHED = (
    "const start = performance.now(); await refresh(); document.body.offsetTop; return performance.now() - start"
)
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url: str, body: object = None, token: str = "", method: str | None = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    with OPENER.open(
        urllib.request.Request(url, data, {"Authorization": f"Bearer {token}"}, method=method)
    ) as response:
        return bytes(response.read())


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_chromium() -> Iterator[Callable[[str, object], Any]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    driver = subprocess.Popen(["chromedriver", f"--port={port}", "--silent"])
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
            wait_until(lambda: is_listening(port))
            flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
            flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={profile}"]
            flags += ["--window-size=1280,900", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
            capabilities = {"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}}
            sessions = f"http://127.0.0.1:{port}/session"
            session = f"{sessions}/{json.loads(fetch(sessions, capabilities))['value']['sessionId']}"
            try:
                yield lambda path, body: json.loads(fetch(session + path, body))["value"]
            finally:
                fetch(session, method="DELETE")
    finally:
        driver.terminate()


def main() -> int:
    (CACHE / "scratch").mkdir(parents=True, exist_ok=True)
    binary = build_firesteel()
    with start_cluster(binary, "--agents", "2", "--cpus", "8") as (command, _), start_chromium() as browser:

        def run_cli(*args: str) -> str:
            return subprocess.check_output([*command, *args], text=True).strip()

        link = run_cli("ui")
        master, token = link.split("/?token=")

        def submit(count: int, submission: object) -> None:
            for _ in range(count):
                fetch(f"{master}/api/apps", submission, token)

        submit(APPS, {"command": ["true"]})
        app = run_cli("submit", "--detach", binary, "example", "sleep", str(TASKS), "1")
        run_cli("wait", app)
        submit(APPS, {"command": ["sleep", "1000"], "cpus": 1})
        browser("/url", {"url": link})

        print("| View | The master, ms | Loading in Chromium | One update |\n|---|--:|--:|--:|")
        tabs = [f"/apps/{app}?tab={tab}" for tab in ["", "jobs", "stages", "tasks", "leases", "logs"]]
        for view in ["/", "/apps", "/offers", "/tasks", "/agents", *tabs]:
            runs = []
            for _ in range(RUNS):
                start = time.perf_counter()
                fetch(master + view, token=token)
                served = (time.perf_counter() - start) * 1000
                browser("/url", {"url": master + view})
                runs.append(
                    [
                        served,
                        *(browser("/execute/sync", {"script": script, "args": []}) for script in [LOADED, REFRESHED]),
                    ]
                )
            medians = " | ".join(f"{statistics.median(times):.0f}" for times in zip(*runs, strict=True))
            print(f"| `{view.replace(app, 'ID').removesuffix('?tab=')}` | {medians} |")
    return 0
