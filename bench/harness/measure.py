"""Runs one command, and measures its times and memory."""

import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

Figures = dict[str, float]


def measure_tree_rss(roots: list[int]) -> int:
    """Returns the resident bytes of the processes `roots`, their descendants and the rest of their process groups."""
    processes = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            processes[int(pid)] = int(stat[1]), int(stat[2]), int(stat[21])
        except OSError, IndexError:
            pass
    tree = {pid for pid, (_, group, _) in processes.items() if group in roots or pid in roots}
    while children := {pid for pid, (parent, _, _) in processes.items() if parent in tree} - tree:
        tree |= children
    return sum(processes[pid][2] for pid in tree) * os.sysconf("SC_PAGE_SIZE")


def measure_command(command: list[str], daemons: list[int], timeout: float) -> tuple[Figures, str]:
    """Returns the command's figures and its stdout."""
    with tempfile.TemporaryFile() as stdout_file, tempfile.TemporaryFile() as stderr_file:
        start, peak, done = time.perf_counter(), 0, threading.Event()
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout_file, stderr=stderr_file, process_group=0
        )

        def sample_memory() -> None:
            nonlocal peak
            while not done.wait(0.1):
                peak = max(peak, measure_tree_rss([child.pid, *daemons]))
                if time.perf_counter() - start > timeout:
                    os.killpg(child.pid, signal.SIGKILL)
                    return

        threading.Thread(target=sample_memory, daemon=True).start()
        try:
            _, status, usage = os.wait4(child.pid, 0)
        except KeyboardInterrupt:
            os.killpg(child.pid, signal.SIGKILL)
            raise
        finally:
            done.set()
        wall, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        stdout_file.seek(0)
        stderr_file.seek(0)
        stdout, stderr = stdout_file.read().decode(errors="replace"), stderr_file.read().decode(errors="replace")
    timing = re.findall(r"^timing (\{.*\})$", stderr, re.MULTILINE)
    if child.returncode or not timing:
        reason = "timed out" if wall > timeout else f"exit {child.returncode}" if child.returncode else "no timing line"
        raise RuntimeError(f"{reason}\n{stderr[-2000:]}")
    return {**json.loads(timing[-1]), "wall_s": wall, "rss_mib": max(peak / 2**20, usage.ru_maxrss / 1024)}, stdout
