"""The peers of `cluster`. Each runs in a process of its own, with two cores, and prints its figures as JSON."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from .measure import Figures, measure_tree_rss

COMMANDS = 2000


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the condition did not hold within 120 s")
        time.sleep(0.001)


def measure_xargs(_: Path) -> Figures:
    start = time.perf_counter()
    subprocess.run(["xargs", "-P2", "-n1", "/bin/true"], input="x\n" * COMMANDS, text=True, check=True)
    return {"commands_per_s": COMMANDS / (time.perf_counter() - start)}


def measure_hyperqueue(scratch: Path) -> Figures:
    hq, clusters = importlib.import_module("hyperqueue"), importlib.import_module("hyperqueue.cluster")

    def run(commands: int, marker: Path) -> None:
        """HyperQueue's wait call polls once a second, so a final task creates `marker`. Output goes to files."""
        job = hq.Job(default_workdir=str(scratch))
        for _ in range(commands):
            job.program(["/bin/true"])
        job.program(["touch", str(marker)], priority=-1)
        client.submit(job)
        wait_until(marker.exists)

    start = time.perf_counter()
    with clusters.LocalCluster(server_dir=str(scratch), worker_config=clusters.WorkerConfig(cores=2)) as cluster:
        client = cluster.client()
        run(0, scratch / "ready")
        figures = {"start_s": time.perf_counter() - start}
        time.sleep(1)
        figures["idle_mib"] = measure_tree_rss([os.getpid()]) / 2**20
        start = time.perf_counter()
        run(COMMANDS, scratch / "done")
        return {**figures, "commands_per_s": COMMANDS / (time.perf_counter() - start)}


def measure_ray(scratch: Path) -> Figures:
    # Ray's usage report queries cloud metadata services unless this file names the provider.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=str(scratch), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    module = importlib.import_module("ray")
    start = time.perf_counter()
    address = module.init(num_cpus=2, include_dashboard=False, log_to_driver=False).address_info["address"]
    module.get(module.remote(lambda: 1).remote())
    figures = {"start_s": time.perf_counter() - start}
    time.sleep(1)
    figures["idle_mib"] = measure_tree_rss([os.getpid()]) / 2**20
    # The app times itself, so that starting Python and importing Ray do not count.
    app = f"""import ray, time
start = time.perf_counter()
ray.init("{address}")
task = ray.remote(lambda: 1)
ray.get([task.remote(), task.remote()])
print(time.perf_counter() - start)"""
    times = [float(subprocess.check_output([sys.executable, "-c", app]).split()[-1]) for _ in range(5)]
    module.shutdown()
    return {**figures, "submit_s": sorted(times)[2]}


def measure_slurm(scratch: Path) -> Figures:
    user, host = subprocess.check_output(["id", "-un"], text=True).strip(), socket.gethostname().split(".")[0]
    settings = {
        "ClusterName": "bench",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "ProctrackType": "proctrack/pgid",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "StateSaveLocation": scratch,
        "SlurmdSpoolDir": scratch / "spool",
        "SlurmctldPidFile": scratch / "controller.pid",
        "SlurmdPidFile": scratch / "node.pid",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    (scratch / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    os.environ["SLURM_CONF"] = str(scratch / "slurm.conf")

    def is_idle() -> bool:
        return "idle" in subprocess.run(["sinfo", "-h"], capture_output=True, text=True, check=False).stdout

    daemons = [subprocess.Popen([name, "-D"], stderr=subprocess.DEVNULL) for name in ["slurmctld", "slurmd"]]
    try:
        wait_until(is_idle)
        time.sleep(1)
        return {"idle_mib": measure_tree_rss([daemon.pid for daemon in daemons]) / 2**20}
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


PEERS = {"xargs": measure_xargs, "hyperqueue": measure_hyperqueue, "ray": measure_ray, "slurm": measure_slurm}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print(json.dumps(PEERS[sys.argv[1]](Path(directory))))
