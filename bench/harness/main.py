"""Runs Firesteel and its peers in turns, checks that they agree, and prints a table."""

import argparse
import contextlib
import dataclasses
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from .chart import render_svg
from .engines import (
    CACHE,
    DEFAULT_WORKLOADS,
    PINS,
    WORKLOADS,
    WORKLOADS_BY_ENGINE,
    Engine,
    generate_inputs,
    hash_files,
    set_up_engine,
    start_firesteel,
)
from .measure import measure_command
from .report import Row, find_difference, print_table


def run_workload(workload: str, engines: dict[str, Engine], data: Path, runs: int, timeout: float) -> list[Row]:
    output = CACHE / "scratch" / f"output-{os.getpid()}"
    files = {arg: data / arg for arg in WORKLOADS[workload] if arg.endswith(".txt")}
    args = [str({**files, "OUTPUT": output}.get(arg, arg)) for arg in WORKLOADS[workload]]
    rows = [Row(workload, name) for name in engines if workload in WORKLOADS_BY_ENGINE.get(name, WORKLOADS)]
    reference = None
    for run_index in range(runs):
        for row in (row for row in rows if not row.error):
            # Reading the input fills the page cache. Doing so before every run also gives every engine the same pause:
            # in a virtual machine, memory that another process has just freed is faster to allocate.
            hash_files(files.values())
            engine = engines[row.engine]
            try:
                figures, stdout = measure_command([*engine.prefix, workload, *args], engine.daemons, timeout)
                if workload == "sort":
                    stdout += f"sha256-of-parts\t{hash_files(sorted(output.glob('part-*')))}\n"
                reference = reference or (row.engine, stdout)
                if mismatch := find_difference(reference[1], stdout):
                    raise RuntimeError(f"disagrees with {reference[0]}: {mismatch}")
                row.runs.append(figures)
            except (RuntimeError, OSError, ValueError) as error:
                row.error = str(error)
            shutil.rmtree(output, ignore_errors=True)
            print(f"[{run_index + 1}/{runs}] {workload} {row.engine}: {row.error or row.runs[-1]}", file=sys.stderr)
    return rows


def create_list_parser(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(filter(None, text.split(",")))
        if unknown := set(names) - set(known):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not among {', '.join(known)}")
        return names

    return parse


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="PEERS_CACHE names the cache directory.")
    default_engines = "firesteel,floor,renoir,duckdb,spark"
    parser.add_argument(
        "--engines",
        type=create_list_parser(WORKLOADS_BY_ENGINE),
        default=default_engines,
        help=",".join(WORKLOADS_BY_ENGINE),
    )
    parser.add_argument("--engine", action="append", default=[], metavar="NAME=PREFIX", help="an extra engine")
    parser.add_argument("--binary", action="append", default=[], metavar="NAME=PATH", help="another Firesteel build")
    parser.add_argument(
        "--workloads", type=create_list_parser(WORKLOADS), default=DEFAULT_WORKLOADS, help=",".join(WORKLOADS)
    )
    parser.add_argument("--base", help="the engine that ratios are taken to (default: the first)")
    parser.add_argument("--runs", type=int, default=3, help="0 only sets up")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every run's figures here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the medians here, as SVG")
    options = parser.parse_args()
    extra = {name: Engine(shlex.split(prefix)) for name, _, prefix in (text.partition("=") for text in options.engine)}
    if not all(engine.prefix for engine in extra.values()) or set(extra) & set(WORKLOADS_BY_ENGINE):
        parser.error("--engine takes NAME='COMMAND PREFIX', with a name that no built-in engine has")
    binaries = {name: Path(path).resolve() for name, _, path in (text.partition("=") for text in options.binary)}
    if not all(path.is_file() for path in binaries.values()) or set(binaries) & {*WORKLOADS_BY_ENGINE, *extra}:
        parser.error("--binary takes NAME=PATH, with the path of a `firesteel` and a name that no other engine has")
    names = [*options.engines, *extra, *binaries]
    if not names or options.base not in (None, *names):
        parser.error("choose at least one engine, and a --base among those chosen")

    (CACHE / "scratch").mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as daemons:
        engines = {**{name: set_up_engine(name, daemons) for name in options.engines}, **extra}
        for name, path in binaries.items():
            engines[name] = start_firesteel(str(path), ["--cpus", "2"], daemons)
        data = generate_inputs(options.workloads, options.seed, options.scale)
        if options.runs < 1:
            print(data)
            return 0
        rows = [
            row
            for name in options.workloads
            for row in run_workload(name, engines, data, options.runs, options.timeout)
        ]
    print_table(rows, options.base or names[0])
    if options.chart:
        options.chart.write_text(render_svg(rows, options.base or names[0]))
    if options.json:
        results = [{**dataclasses.asdict(row), "median": row.median()} for row in rows]
        record = {
            "seed": options.seed,
            "scale": options.scale,
            "cpus": os.cpu_count(),
            "pins": PINS,
            "results": results,
        }
        options.json.write_text(json.dumps(record, indent=1) + "\n")
    return int(any(row.error for row in rows))
