"""Measures the resource manager beside other cluster managers, in a network namespace that has only loopback."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from .engines import BENCH, CACHE, PINS, build_firesteel, find_python_with, run_command, start_cluster
from .managers import COMMANDS, PEERS, wait_until
from .measure import Figures, measure_tree_rss

COLUMNS = {"start_s": 3, "idle_mib": 1, "submit_s": 3, "commands_per_s": 0, "newcomer_s": 3, "share_3_to_1": 3}
PROGRAMS_VARIABLE = "FIRESTEEL_BENCH_INTERPRETERS"


def time_command(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def measure_sharing(command: list[str]) -> Figures:
    """While an app with long tasks holds every core, measures a new app's run time and its share at weight 3."""
    example = [command[-1], "example", "sleep"]

    def run_cli(*args: str) -> str:
        return subprocess.check_output([*command, *args], text=True)

    def list_app_cores() -> list[float]:
        return [app["cpus"] for app in json.loads(run_cli("apps", "--json")) if app["state"] == "running"]

    run_cli("tenant", "add", "heavy", "--weight", "3")
    run_cli("submit", "--detach", *example, "100", "100000")
    wait_until(lambda: list_app_cores() == [2])
    newcomer = time_command([*command, "submit", "--tenant", "heavy", *example, "1", "0"])
    run_cli("submit", "--detach", "--tenant", "heavy", *example, "100", "100000")
    samples = []
    for _ in range(200):
        time.sleep(0.04)
        samples.append(list_app_cores())
    return {"newcomer_s": newcomer, "share_3_to_1": sum(app_cores[1] for app_cores in samples) / sum(map(sum, samples))}


def measure_firesteel(binary: str) -> Figures:
    start = time.perf_counter()
    with start_cluster(binary, "--cpus", "2") as (command, pid):
        time_command([*command, "submit", "/bin/true"])
        figures = {"start_s": time.perf_counter() - start}
        time.sleep(1)
        figures["idle_mib"] = measure_tree_rss([pid]) / 2**20
        example = [*command, "submit", binary, "example"]
        figures["submit_s"] = statistics.median(time_command([*example, "sleep", "2", "0"]) for _ in range(5))
        figures["commands_per_s"] = COMMANDS / time_command([*example, "repeat", str(COMMANDS), "/bin/true"])
        return {**figures, **measure_sharing(command)}


def measure_peer(name: str, python: str) -> Figures:
    run = subprocess.run(
        [python, "-m", "harness.managers", name], cwd=BENCH, capture_output=True, text=True, check=False
    )
    if run.returncode:
        raise RuntimeError(f"{name} failed:\n{run.stderr[-2000:]}")
    figures: Figures = json.loads(run.stdout.splitlines()[-1])
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=",".join(PEERS), help="default: %(default)s")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    peers = [
        name for name in PEERS if name in options.peers.split(",") and (name != "slurm" or shutil.which("slurmctld"))
    ]

    if PROGRAMS_VARIABLE not in os.environ:
        (CACHE / "scratch").mkdir(parents=True, exist_ok=True)
        programs = {name: find_python_with(name) if name in PINS else sys.executable for name in peers}
        programs["firesteel"] = build_firesteel()
        run_command("cargo", "bench", "--quiet", "--workspace", "--bench", "allocator", cwd=BENCH.parent)
        unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        # With only 127.0.0.1, getaddrinfo concludes that the machine has no IPv4.
        setup_script = 'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec "$@"'
        namespace_command = [
            *unshare,
            "sh",
            "-c",
            setup_script,
            "sh",
            sys.executable,
            str(Path(sys.argv[0]).resolve()),
            *sys.argv[1:],
        ]
        return subprocess.run(
            namespace_command, env={**os.environ, PROGRAMS_VARIABLE: json.dumps(programs)}, check=False
        ).returncode

    programs = json.loads(os.environ[PROGRAMS_VARIABLE])
    runs: dict[str, list[Figures]] = {name: [] for name in ["firesteel", *peers]}
    for _ in range(options.runs):
        for name, figures in runs.items():
            figures.append(
                measure_firesteel(programs[name]) if name == "firesteel" else measure_peer(name, programs[name])
            )
    print(f"{'':12}", *(f"{column:>15}" for column in COLUMNS))
    for name, figures in runs.items():
        medians = {key: f"{statistics.median(run[key] for run in figures):.{COLUMNS[key]}f}" for key in figures[0]}
        print(f"{name:12}", *(f"{medians.get(column, '-'):>15}" for column in COLUMNS))
    return 0
