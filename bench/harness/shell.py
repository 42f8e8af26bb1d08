"""Times `firesteel shell` beside `spark-shell`, at a terminal, on the benchmark's cached error lines."""

import argparse
import contextlib
import os
import pty
import re
import select
import statistics
import subprocess
import sys
import termios
import time
from collections.abc import Iterator
from dataclasses import dataclass

from .engines import CACHE, JVM, build_firesteel, find_pyspark_directory, generate_inputs, start_cluster

NEEDLES = ["MySQL", "HDFS", "timeout", "disk", "host1", "refused", "07:"]
TIMEOUT_SECONDS = 900
ESCAPES = re.compile(r"\x1b(\[[0-9;?]*[A-Za-z]|[=>78D])")


@dataclass
class Shell:
    name: str
    command: list[str]
    prompt: str
    load: str
    query: str
    """Each has a closure that the shell has not seen, and prints `answer=N`."""


class Terminal:
    def __init__(self, descriptor: int, prompt: str) -> None:
        self.descriptor, self.prompt = descriptor, prompt

    def read_until(self, pattern: str) -> re.Match[str]:
        output = ""
        while not (found := re.search(pattern, ESCAPES.sub("", output), re.DOTALL)):
            if not select.select([self.descriptor], [], [], TIMEOUT_SECONDS)[0]:
                raise RuntimeError(f"no {pattern!r} in: {output}")
            output += os.read(self.descriptor, 1 << 16).decode(errors="replace")
        return found

    def time_entry(self, line: str) -> tuple[float, int]:
        """Types `line`. Returns the seconds until the next prompt, and the printed number."""
        start = time.perf_counter()
        os.write(self.descriptor, line.encode() + b"\r")
        result = self.read_until(rf"answer=(\d+).*{self.prompt}")
        return time.perf_counter() - start, int(result[1])


@contextlib.contextmanager
def start_shell(shell: Shell) -> Iterator[tuple[float, Terminal]]:
    """Yields the seconds until the first prompt."""
    controller, terminal_device = pty.openpty()
    termios.tcsetwinsize(terminal_device, (50, 400))
    start, env = time.perf_counter(), {**os.environ, "TERM": "xterm"}
    command = ["setsid", "--ctty", "--wait", *shell.command]
    with subprocess.Popen(
        command, stdin=terminal_device, stdout=terminal_device, stderr=terminal_device, env=env, cwd=CACHE
    ) as process:
        os.close(terminal_device)
        try:
            terminal = Terminal(controller, shell.prompt)
            terminal.read_until(shell.prompt)
            yield time.perf_counter() - start, terminal
            os.write(controller, b":quit\r")
            process.wait(TIMEOUT_SECONDS)
        finally:
            process.kill()
            os.close(controller)


def configure_spark_shell(logs: str) -> Shell:
    home = find_pyspark_directory()
    command = ["env", "SPARK_LOCAL_IP=127.0.0.1", f"SPARK_HOME={home}", f"{home}/bin/spark-shell"]
    command += ["--master", "local[2]", "--driver-memory", "8g", "--driver-java-options", " ".join(JVM)]
    command += ["--conf", "spark.ui.showConsoleProgress=false"]
    load = f'val errors = sc.textFile("{logs}").filter(_.startsWith("ERROR")).cache(); '
    query = 'println("answer=" + errors.filter(_.contains("NEEDLE")).count())'
    return Shell("spark-shell", command, "scala> ", load + 'println("answer=" + errors.count())', query)


def configure_firesteel_shell(command: list[str], logs: str) -> Shell:
    load = f'let errors = sc.text_file("{logs}").filter(|line| line.starts_with("ERROR")).cache(); '
    query = 'println!("answer={}", errors.filter(|line| line.contains("NEEDLE")).count()?)'
    return Shell("firesteel shell", [*command, "shell"], ">> ", load + 'println!("answer={}", errors.count()?)', query)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0)
    options = parser.parse_args()
    (CACHE / "scratch").mkdir(parents=True, exist_ok=True)
    logs, results = str(generate_inputs(["log-mining"], 1, options.scale) / "logs.txt"), set()

    print("| Shell | start_s | load_s | query_s | slowest_query_s |\n|---|--:|--:|--:|--:|")
    with start_cluster(build_firesteel(), "--cpus", "2") as (command, _):
        for shell in [configure_firesteel_shell(command, logs), configure_spark_shell(logs)]:
            with start_shell(shell):
                pass  # The first start may build.
            starts, loads = [], []
            queries: list[float] = []
            for _ in range(options.runs):
                with start_shell(shell) as (seconds, terminal):
                    lines = [shell.load, *(shell.query.replace("NEEDLE", needle) for needle in NEEDLES)]
                    times, found = zip(*map(terminal.time_entry, lines), strict=True)
                starts.append(seconds)
                loads.append(times[0])
                queries.extend(times[1:])
                results.add(found)
            figures = [*map(statistics.median, [starts, loads, queries]), max(queries)]
            print(f"| {shell.name} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |", flush=True)
    if len(results) > 1:
        print(f"the results differ: {results}", file=sys.stderr)
    return int(len(results) > 1)
