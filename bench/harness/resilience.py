"""Measures what faults and scarce memory cost, each against the same job without them. Results must agree."""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from .engines import BENCH, CACHE, build_firesteel, generate_inputs, run_command, start_cluster
from .measure import Figures, measure_command, measure_tree_rss

APP = str(BENCH.parent / "target/release/memory-app")
TIMEOUT = 900


def generate_lines(binary: str, mib: int) -> str:
    directory = CACHE / "data" / f"lines-{mib}"
    if not directory.exists():
        with start_cluster(binary) as (command, _):
            run_command(*command, "submit", APP, "generate", directory, str(mib))
    return str(directory)


def require_equal_results(results: set[str], job_name: str) -> None:
    if len(results) != 1:
        raise RuntimeError(f"{job_name} gave different results: {results}")


def measure_spilling(binary: str, options: argparse.Namespace) -> None:
    """On a small agent the page cache is free. With `submit --mem` too, the kernel counts that as well."""
    directory, limit = generate_lines(binary, 10 * options.mem), ["--mem", f"{options.mem}m"]
    print(f"{10 * options.mem} MiB of input in {options.mem} MiB")
    print("job, partitions, ample_s; then seconds, ratio and rss_mib on a small agent, and with submit --mem")
    for job in options.jobs.split(","):
        for partitions in [[]] if job == "hot-join" else [[], ["4"]]:
            rows, results = [], set()
            for agent, app in [([], []), (limit, []), (limit, limit)]:
                with start_cluster(binary, "--cpus", "2", *agent) as (command, pid):
                    submit = [*command, "submit", *app, APP, job, directory, *partitions]
                    runs = [measure_command(submit, [pid], TIMEOUT) for _ in range(options.runs)]
                results |= {result for _, result in runs}
                rows.append([statistics.median(run[key] for run, _ in runs) for key in ["total_s", "rss_mib"]])
            require_equal_results(results, job)
            limited_columns = [f"{seconds:8.2f} {seconds / rows[0][0]:5.2f} {rss:4.0f}" for seconds, rss in rows[1:]]
            print(f"{job:10} {''.join(partitions) or 'default':8} {rows[0][0]:6.2f}", *limited_columns)


def measure_caching(binary: str, _: argparse.Namespace) -> None:
    print("A MEMORY_ONLY cache of about 660 MiB: agent memory, first pass, later pass")
    directory = generate_lines(binary, 450)
    for memory in ["4g", "650m"]:
        with start_cluster(binary, "--cpus", "2", "--mem", memory) as (command, _pid):
            figures = subprocess.run(
                [*command, "submit", APP, "cache", directory], capture_output=True, text=True, check=True
            )
        timing = json.loads(re.findall(r"^timing (.*)$", figures.stderr, re.MULTILINE)[0])
        print(f"{memory:6} {timing['first_s']:6.2f} {timing['steady_s']:6.2f}")


def measure_iterating(binary: str, _: argparse.Namespace) -> None:
    print("1,000 iterations with no checkpoint: round, seconds a round, rss_mib")
    with start_cluster(binary, "--cpus", "2") as (command, pid):
        submit = [*command, "submit", APP, "iterate", "-", "1000"]
        with subprocess.Popen(submit, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as app:
            for words in map(str.split, app.stderr or []):
                if words[0] == "round":
                    print(f"{words[1]:>5} {float(words[2]):7.4f} {measure_tree_rss([pid]) / 2**20:5.0f}")
        if app.returncode:
            raise RuntimeError("the iterations failed")


def measure_faults(binary: str, options: argparse.Namespace) -> None:
    """Two executors share 2M cached points. One is killed or stopped at about iteration 20."""
    points = generate_inputs(["logistic-regression"], 1, 0.4) / "points.txt"
    print("Logistic regression, 60 iterations: fault, total_s, extra_s")
    with start_cluster(binary, "--agents", "2", "--cpus", "1") as (command, _):
        submit = [*command, "submit", binary, "example", "logistic-regression", str(points), "60"]

        def signal_executor(kind: signal.Signals) -> None:
            os.kill(json.loads(subprocess.check_output([*command, "executors", "--json"]))[-1]["pid"], kind)

        def run(kind: signal.Signals | None, delay_seconds: float) -> Figures:
            if kind:
                threading.Timer(delay_seconds, signal_executor, [kind]).start()
            figures, result = measure_command(submit, [], TIMEOUT)
            results.add(result)
            time.sleep(0.5)
            return figures

        results: set[str] = set()
        runs = [run(None, 0) for _ in range(max(options.runs, 5))]
        fault_free_seconds, load_seconds = (
            statistics.median(figures[key] for figures in runs) for key in ["total_s", "first_s"]
        )
        print(f"{'none':8} {fault_free_seconds:6.2f}")
        for kind in [signal.SIGKILL, signal.SIGSTOP]:
            total = statistics.median(
                run(kind, load_seconds + (fault_free_seconds - load_seconds) / 3)["total_s"] for _ in runs
            )
            print(f"{kind.name:8} {total:6.2f} {total - fault_free_seconds:6.2f}")
        require_equal_results(results, "logistic regression")


MEASURES: dict[str, Callable[[str, argparse.Namespace], None]] = {
    measurement.__name__.removeprefix("measure_"): measurement
    for measurement in [measure_faults, measure_spilling, measure_caching, measure_iterating]
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", default=",".join(MEASURES), help="default: %(default)s")
    parser.add_argument("--jobs", default="sort,aggregate,group,join,hot-join", help="default: %(default)s")
    parser.add_argument("--mem", type=int, default=256, help="the scarce agent's MiB; default: %(default)s")
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    for directory in ["scratch", "data"]:
        Path(CACHE, directory).mkdir(parents=True, exist_ok=True)
    binary = build_firesteel()
    build = [
        "cargo",
        "build",
        "--quiet",
        "--release",
        "--package",
        "firesteel-integration-tests",
        "--bin",
        "memory-app",
    ]
    run_command(*build, "--target-dir", BENCH.parent / "target", cwd=BENCH.parent)
    for name in options.measures.split(","):
        MEASURES[name](binary, options)
    return 0
