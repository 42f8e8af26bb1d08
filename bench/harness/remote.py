"""Times reading from S3 beside a plain download, and a shuffle with and without TLS, in a network of its own."""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from .cluster import time_command
from .engines import BENCH, CACHE, build_firesteel, generate_inputs, run_command, start_cluster
from .measure import measure_command

RUNS = 5
ADDRESS, OBJECT = "10.9.0.1", "http://127.0.0.1:8333/bucket/logs.txt"
KEYS = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret-key"}
CURL = ["curl", "-fsS", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", ":".join(KEYS.values())]
CURL += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]


def measure_interleaved(cases: dict[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [{name: run() for name, run in cases.items()} for _ in range(RUNS + 1)][1:]
    return {name: statistics.median(times[name] for times in rounds) for name in cases}


def time_download(size: int, streams: int) -> float:
    start, offsets = time.perf_counter(), [size * index // streams for index in range(streams + 1)]
    ranges = [f"{first}-{end - 1}" for first, end in itertools.pairwise(offsets)]
    for curl in [subprocess.Popen([*CURL, "-o", "/dev/null", "-r", part, OBJECT]) for part in ranges]:
        if curl.wait():
            raise RuntimeError("the download failed")
    return time.perf_counter() - start


def measure_s3_reads(binary: str, logs: Path, scratch: str) -> None:
    size, results = logs.stat().st_size, set()
    with subprocess.Popen([BENCH.parent / ".ci/services", "s3", scratch], stdout=subprocess.PIPE) as store:
        try:
            if not (store.stdout and store.stdout.readline()):
                raise RuntimeError("the store did not start; run `.ci/services install`")
            run_command(*CURL, "-T", logs, OBJECT)
            os.environ.update(KEYS, AWS_ENDPOINT_URL="http://127.0.0.1:8333")
            with start_cluster(binary, "--cpus", "2") as (command, _):

                def time_first_job(path: str) -> float:
                    figures, result = measure_command(
                        [*command, "submit", binary, "example", "log-mining", path], [], 600
                    )
                    results.add(result)
                    return figures["first_s"]

                times = measure_interleaved(
                    {
                        "curl, one stream": lambda: time_download(size, 1),
                        "curl, two streams": lambda: time_download(size, 2),
                        "Firesteel, from S3": lambda: time_first_job("s3://bucket/logs.txt"),
                        "Firesteel, from disk": lambda: time_first_job(str(logs)),
                    }
                )
        finally:
            store.terminate()
    if len(results) != 1:
        raise RuntimeError(f"the results differ: {results}")
    for name, seconds in times.items():
        print(f"{name:22}{seconds:6.2f} s{size / seconds / 1e6:7.0f} MB/s")


def measure_tls(binary: str, records: Path, scratch: str) -> None:
    flags = ["--agents", "2", "--cpus", "1"]
    with (
        start_cluster(binary, *flags) as (plain, _),
        start_cluster(binary, *flags, "--bind", ADDRESS) as (encrypted, _),
    ):

        def run(command: list[str], *example: str) -> float:
            shutil.rmtree(f"{scratch}/sorted", ignore_errors=True)
            return time_command([*command, "submit", binary, "example", *example])

        sort = ["sort", str(records), f"{scratch}/sorted"]
        times = measure_interleaved(
            {
                "sort, loopback": lambda: run(plain, *sort),
                "sort, TLS": lambda: run(encrypted, *sort),
                "two tasks, loopback": lambda: run(plain, "sleep", "2", "0"),
                "two tasks, TLS": lambda: run(encrypted, "sleep", "2", "0"),
            }
        )
    for name, seconds in times.items():
        print(f"{name:22}{seconds:6.3f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--built", nargs=2, help=argparse.SUPPRESS)  # the binary and the data, once in the namespace
    options = parser.parse_args()
    if not options.built:
        built = [build_firesteel(), str(generate_inputs(["log-mining", "sort"], 1, options.scale))]
        return subprocess.call(["unshare", "--net", sys.executable, sys.argv[0], "--built", *built])
    binary = options.built[0]
    data = Path(options.built[1])
    run_command("ip", "link", "set", "lo", "up")
    run_command("ip", "address", "add", ADDRESS, "dev", "lo")
    (CACHE / "scratch").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE / "scratch") as scratch:
        measure_s3_reads(binary, data / "logs.txt", scratch)
        measure_tls(binary, data / "records.txt", scratch)
    return 0
