"""Builds each engine and the inputs, in a cache directory."""

import contextlib
import hashlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

BENCH = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("PEERS_CACHE") or Path.home() / ".cache" / "firesteel-peers").resolve()
PINS = {"pyspark": "4.3.0", "duckdb": "2.0.1", "hyperqueue": "0.27.0", "ray": "2.61.0"}
INTERPRETERS = {"ray": "python3.14"}  # It has no build for Python 3.15.

WORKLOADS = {  # NAME.txt is an input made by datagen
    "wordcount": ["words.txt"],
    "log-mining": ["logs.txt"],
    "logistic-regression": ["points.txt", "20"],
    "kmeans": ["points.txt", "10", "10"],
    "pagerank": ["graph.txt", "10"],
    "sort": ["records.txt", "OUTPUT"],
    "join": ["orders.txt", "customers.txt"],
    "tiny-tasks": [],
    "inverted-index": ["documents.txt"],
    "sessions": ["events.txt"],
    "hot-join": ["clicks.txt", "pages.txt"],
    "carts": ["carts.txt"],
    "als": ["ratings.txt", "3"],
}
DEFAULT_WORKLOADS = list(WORKLOADS)[:7]
WORKLOADS_BY_ENGINE = {
    "firesteel": list(WORKLOADS),
    "firesteel-native": list(WORKLOADS),
    "firesteel-2-agents": list(WORKLOADS),
    "firesteel-local": list(WORKLOADS),
    "floor": DEFAULT_WORKLOADS,
    "renoir": DEFAULT_WORKLOADS,
    "duckdb": ["wordcount", "sort", "join"],
    "spark": list(WORKLOADS),
    "spark-cluster": list(WORKLOADS),
}

JVM = ["-XX:+UseParallelGC", "-XX:+UseTransparentHugePages"]
# Java 25 otherwise warns about Hadoop's native code and about Spark's use of `Unsafe`.
JVM += ["--enable-native-access=ALL-UNNAMED", "--sun-misc-unsafe-memory-access=allow"]
OPENS = [
    *(f"java.{name}" for name in ["lang", "lang.invoke", "lang.reflect", "io", "net", "nio", "util"]),
    *["java.util.concurrent", "java.util.concurrent.atomic"],
    *["jdk.internal.ref", "sun.nio.ch", "sun.nio.cs"],
]


@dataclass
class Engine:
    """How to run a workload: `prefix`, then its name and arguments."""

    prefix: list[str]
    daemons: list[int] = field(default_factory=list)
    """Processes whose memory, with their descendants', counts as the engine's."""


def run_command(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, cwd=cwd, env=env)


def hash_files(paths: Iterable[Path]) -> str:
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()


def find_python_with(package: str) -> str:
    """Returns this interpreter if it has the pinned version of `package`, or else a virtual environment's."""
    if any(distribution.version == PINS[package] for distribution in importlib.metadata.distributions(name=package)):
        return sys.executable
    venv = CACHE / f"venv-{package}"
    python = venv / "bin/python"
    if not python.exists():
        run_command(INTERPRETERS.get(package, sys.executable), "-m", "venv", venv)
    run_command(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", f"{package}=={PINS[package]}")
    return str(python)


def build_rust_peer(binary: str) -> str:
    shutil.copytree(BENCH / "rust", CACHE / "rust", dirs_exist_ok=True, ignore=shutil.ignore_patterns("target"))
    env = {**os.environ, "RUSTFLAGS": "-C target-cpu=native", "CARGO_TARGET_DIR": str(CACHE / "rust/target")}
    run_command("cargo", "build", "--quiet", "--release", "--bin", binary, cwd=CACHE / "rust", env=env)
    return str(CACHE / "rust/target/release" / binary)


def find_pyspark_directory() -> Path:
    find_script = "import importlib.util as u; print(u.find_spec('pyspark').submodule_search_locations[0])"
    return Path(subprocess.check_output([find_python_with("pyspark"), "-c", find_script], text=True).strip())


def build_spark_command(cluster: bool, program: str = "Peers") -> list[str]:
    home = CACHE / f"spark-{PINS['pyspark']}"
    if not (home / "jars").exists():
        home.mkdir(exist_ok=True)
        (home / "jars").unlink(missing_ok=True)
        (home / "jars").symlink_to(find_pyspark_directory() / "jars")
    sources = [BENCH / f"{name}.scala" for name in ([program, "Wide"] if program == "Peers" else [program])]
    jar = home / f"{program.lower()}-{hash_files(sources)[:12]}.jar"
    if not jar.exists():
        run_command("java", "-cp", f"{home}/jars/*", "scala.tools.nsc.Main", "-usejavacp", "-d", jar, *sources)
    logging = home / "log4j2.properties"
    logging.write_text(
        "rootLogger=error,err\nappender.err.type=Console\nappender.err.name=err\nappender.err.target=SYSTEM_ERR\n"
    )
    jvm = JVM + [f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in OPENS]
    jvm += [f"-Dlog4j2.configurationFile={logging}", *shlex.split(os.environ.get("PEERS_JVM", ""))]
    options = ["-Dspark.master=local[2]", "-Xms8g", "-Xmx8g"]
    if cluster:
        options = [
            "-Dspark.master=local-cluster[2,1,6144]",
            "-Xmx2g",
            "-Dspark.executor.memory=6g",
            "-Dspark.cores.max=2",  # the context is ready only when both executors are
            f"-Dspark.executor.extraClassPath={jar}",
            f"-Dspark.executor.extraJavaOptions=-Xms6g {shlex.join(jvm)}",
        ]
    env = ["env", "SPARK_LOCAL_IP=127.0.0.1", f"SPARK_HOME={home}", "SPARK_SCALA_VERSION=2.13"]
    scratch = f"-Dspark.local.dir={CACHE / 'scratch'}"
    return [*env, "java", *options, *jvm, scratch, "-cp", f"{jar}:{home}/jars/*", program]


def build_firesteel() -> str:
    """Builds as `cargo install` does, with no tuning for this CPU, unless `FIRESTEEL_BINARY` names a binary."""
    if binary_path := os.environ.get("FIRESTEEL_BINARY"):
        return str(Path(binary_path).resolve())
    target = BENCH.parent / "target"
    run_command("cargo", "build", "--quiet", "--release", "--locked", "--target-dir", target, cwd=BENCH.parent)
    return str(target / "release/firesteel")


def build_native_firesteel() -> str:
    """Builds with the options of the Rust peers: for this CPU, with fat LTO."""
    target, env = CACHE / "native", {**os.environ, "RUSTFLAGS": "-C target-cpu=native"}
    run_command(
        "cargo", "build", "--quiet", "--profile", "dist", "--locked", "--target-dir", target, cwd=BENCH.parent, env=env
    )
    return str(target / "dist/firesteel")


@contextlib.contextmanager
def start_cluster(binary: str, *flags: str) -> Iterator[tuple[list[str], int]]:
    """Starts `firesteel up`. Yields the command that reaches it, and its process id."""
    with tempfile.TemporaryDirectory(dir=CACHE / "scratch") as home:
        command = [
            "env",
            "-u",
            "FIRESTEEL_MASTER",
            "-u",
            "FIRESTEEL_TOKEN",
            f"FIRESTEEL_HOME={home}",
            binary,
        ]
        up = [*command, "up", "--port", "0", *flags]
        with subprocess.Popen(up, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
            try:
                if not (daemon.stdout and daemon.stdout.readline()):
                    raise RuntimeError(f"{shlex.join(up)} did not start")
                yield command, daemon.pid
            finally:
                daemon.terminate()


def start_firesteel(binary: str, flags: list[str], daemons: contextlib.ExitStack) -> Engine:
    """Starts a cluster of `binary` with the `flags` of `firesteel up`. It runs until `daemons` closes."""
    command, pid = daemons.enter_context(start_cluster(binary, *flags))
    return Engine([*command, "submit", binary, "example"], [pid])


def set_up_engine(name: str, daemons: contextlib.ExitStack) -> Engine:
    """Every engine gets two cores, however many the machine has."""
    if name == "firesteel-local":
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        return Engine(["env", "-u", "FIRESTEEL_MASTER", "taskset", "-c", cores, build_firesteel(), "example"])
    if name.startswith("firesteel"):
        flags = ["--agents", "2", "--cpus", "1"] if name == "firesteel-2-agents" else ["--cpus", "2"]
        binary = build_native_firesteel() if name == "firesteel-native" else build_firesteel()
        return start_firesteel(binary, flags, daemons)
    if name == "duckdb":
        return Engine([find_python_with("duckdb"), str(BENCH / "duck.py")])
    return Engine(build_spark_command(name == "spark-cluster") if name.startswith("spark") else [build_rust_peer(name)])


def generate_inputs(workloads: list[str], seed: int, scale: float) -> Path:
    directory = CACHE / "data" / f"seed{seed}-scale{scale:g}-{hash_files([BENCH / 'rust/src/bin/datagen.rs'])[:8]}"
    names = {arg for name in workloads for arg in WORKLOADS[name] if arg.endswith(".txt")}
    if missing := [name.removesuffix(".txt") for name in names if not (directory / name).exists()]:
        run_command(
            build_rust_peer("datagen"), "--out", directory, "--seed", str(seed), "--scale", str(scale), *missing
        )
    return directory
