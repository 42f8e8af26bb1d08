"""Compares the engines' results, and prints the table."""

import re
import statistics
from dataclasses import dataclass, field

from .measure import Figures


@dataclass
class Row:
    """One engine's runs of one workload."""

    workload: str
    engine: str
    runs: list[Figures] = field(default_factory=list)
    error: str | None = None

    def median(self) -> Figures:
        if self.error:
            return {}
        return {key: statistics.median(run[key] for run in self.runs) for key in self.runs[0]}


def find_difference(expected: str, actual: str) -> str | None:
    """Describes the first line that differs, if any. Six-decimal numbers get a tolerance; the rest is exact."""

    def is_equal(a: str, b: str) -> bool:
        floats = all(re.fullmatch(r"-?\d+\.\d{6}", text) for text in (a, b))
        return a == b or (floats and abs(float(a) - float(b)) <= 2.5e-6 + 1e-9 * abs(float(a)))

    for expected_line, actual_line in zip(
        [*expected.split("\n"), "(end)"], [*actual.split("\n"), "(end)"], strict=False
    ):
        a, b = re.split(r"([ \t])", expected_line), re.split(r"([ \t])", actual_line)
        if len(a) != len(b) or not all(map(is_equal, a, b, strict=True)):
            return f"expected {expected_line!r}, got {actual_line!r}"
    return None


def format_cells(row: Row, base: Figures, is_only_engine: bool) -> list[str]:
    if row.error:
        return [row.workload, row.engine, *"-" * 9, "FAILED: " + row.error.split("\n")[0]]
    medians, totals = row.median(), [run["total_s"] for run in row.runs]

    def format_figure(key: str, digits: int) -> str:
        return f"{medians[key]:.{digits}f}" if key in medians else "-"

    def format_ratio(key: str) -> str:
        return f"{medians[key] / base[key]:.2f}" if key in medians and base.get(key) else "-"

    spread = f"{(max(totals) - min(totals)) / medians['total_s']:.0%}"
    times = [
        format_figure("wall_s", 2),
        format_figure("total_s", 2),
        spread,
        format_figure("first_s", 2),
        format_figure("steady_s", 5),
    ]
    rate = f", {medians['tasks_per_s']:.0f} tasks/s" if "tasks_per_s" in medians else ""
    ratios = map(format_ratio, ["wall_s", "total_s", "steady_s"])
    return [
        row.workload,
        row.engine,
        *times,
        format_figure("rss_mib", 0),
        *ratios,
        ("alone" if is_only_engine else "agrees") + rate,
    ]


def print_table(rows: list[Row], base: str) -> None:
    bases = {row.workload: row.median() for row in rows if row.engine == base}
    figures = ["wall_s", "total_s", "spread", "first_s", "steady_s", "rss_mib"]
    table = [["workload", "engine", *figures, f"wall/{base}", f"total/{base}", f"steady/{base}", "check"]]
    for row in rows:
        is_only_engine = sum(other.workload == row.workload and not other.error for other in rows) == 1
        table.append(format_cells(row, bases.get(row.workload, {}), is_only_engine))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        padded = [text.rjust(widths[i]) if 2 <= i < 11 else text.ljust(widths[i]) for i, text in enumerate(line)]
        print("  ".join(padded).rstrip())

    print(f"\ntotal_s against {base}, geometric mean:")
    for engine in dict.fromkeys(row.engine for row in rows if row.engine != base):
        comparable = [row for row in rows if row.engine == engine and not row.error and bases.get(row.workload)]
        if ratios := [row.median()["total_s"] / bases[row.workload]["total_s"] for row in comparable]:
            print(f"  {engine}: {statistics.geometric_mean(ratios):.2f} over {len(ratios)} workloads")
