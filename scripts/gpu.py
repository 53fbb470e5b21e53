"""Tests, trains, benchmarks and tunes on this machine's GPU, and writes one report as it goes. `make gpu` runs this.

Each part runs in processes of its own and has a time limit, so one that fails or hangs does not hold up the rest.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FASHION_PLACES = (
    Path("/usr/share/datasets/fashion-mnist"),
    Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mlp_torch/FashionMNIST/raw").expanduser(),
)
ACCURACY_AIMS = {"digits": 97.0, "fashion-mnist": 89.5}
DESCRIBE = """
import sys, torch
from importlib.metadata import distributions
torch.cuda.is_available() or sys.exit("torch finds no GPU")
print(torch.cuda.get_device_name(), f"with {torch.cuda.mem_get_info()[0] / 1e9:.0f} GB free; Python {sys.version}")
print(sorted({f"{d.name} {d.version}" for d in distributions() if d.name in ("torch", "triton", "lightning", "jax")}))
"""


class Command(NamedTuple):
    words: list[str]  # Python's arguments
    aim: float = 0.0  # the test accuracy that it must print, in percent


class Part(NamedTuple):
    title: str
    commands: list[Command]  # which run side by side
    until: float  # the share of the whole time by which it must end, so that a quick part leaves more for the next
    optional: bool = False  # it takes what time is left, and may be cut short


class Report:
    def __init__(self, file: IO[str]) -> None:
        self.file, self.lock = file, threading.Lock()

    def write(self, text: str) -> None:
        with self.lock:
            for stream in (self.file, sys.stdout):
                print(text, file=stream, flush=True)


def parts(options: argparse.Namespace, scratch: str) -> Iterator[Part]:
    tiny, shards = options.tiny, 1 if options.tiny else min(8, os.cpu_count() or 1)
    yield Part("The machine", [Command(["-c", DESCRIBE])], 0.1)

    tests = ["-m", "pytest", "-q", "-m", "cuda", "--tb=short", "-p", "no:cacheprovider"]
    tests += ["tests/gpu/test_graphs.py", "-k", "collected"] if tiny else []
    yield Part("CUDA tests", [Command([*tests, "--shard", f"{n + 1}/{shards}"]) for n in range(shards)], 0.3)

    places = [options.data_dir] if options.data_dir else FASHION_PLACES
    fashion = next((place for place in places if any(place.glob("train-images*"))), None)
    data = {"digits": [], **({"fashion-mnist": ["--data-dir", str(fashion)]} if fashion and not tiny else {})}
    small = ["--epochs", "1", "--hidden", "8", "--batch-size", "512"] if tiny else []
    train = ["-m", "mlp_torch", "train", "--device", "cuda", *small]
    runs = [
        Command(
            [*train, name, *place, "--engine", e, "--out", f"{scratch}/{name}-{e}"], 0 if tiny else ACCURACY_AIMS[name]
        )
        for name, place in data.items()
        for e in ("fused", "manual")
    ]
    yield Part("Training" + ("" if fashion else " (Fashion-MNIST was not found; see --data-dir)"), runs, 0.42)

    benchmark = ["scripts/benchmark.py", "--device", "cuda", "--turns", "1" if tiny else "3"]
    rehearsal = ["--sizes", "4", "8", "3", "--batch-size", "4", "--steps", "1", "--peers", "CUDA graph"]
    yield Part(
        "Benchmark", [Command(benchmark + (rehearsal if tiny else ["--workloads", "small", "table", "image"]))], 0.8
    )
    yield Part("Tile sizes", [Command(["scripts/tune_tiles.py", *["--tiny"] * tiny])], 1.0)
    if not tiny:
        further = [*benchmark, "--workloads", "wide", "pointnet", "--random", "3"]
        yield Part("Further workloads, as time allows", [Command(further)], 1.0, optional=True)


def outcome(command: Command, deadline: float, report: Report, live: bool) -> str:
    """Run a command, and say how it ended. Unless `live`, its output is written in one piece at its end."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # so that nothing is installed
    process = subprocess.Popen(
        [sys.executable, *command.words],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    RUNNING.append(process)
    (timer := threading.Timer(max(0.0, deadline - time.monotonic()), kill, [process])).start()
    lines = [] if "-c" in command.words else [f"$ python {shlex.join(command.words)}"]
    if live and lines:
        report.write(lines[0])
    for line in process.stdout or ():
        lines.append(line.rstrip("\n"))
        if live:
            report.write(lines[-1])
    status = process.wait()
    timer.cancel()
    if not live:
        report.write("\n".join(lines) + "\n")
    if status:
        return "ran out of time" if time.monotonic() >= deadline else f"failed with status {status}"
    accuracy = re.search(r"^test +accuracy ([\d.]+)%", "\n".join(lines), re.MULTILINE)
    return f"missed its aim of {command.aim}%" if command.aim > float(accuracy[1] if accuracy else 0) else "passed"


RUNNING: list["subprocess.Popen[str]"] = []


def kill(process: "subprocess.Popen[str]") -> None:
    """With the processes that it has started."""
    with suppress(ProcessLookupError):
        process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)


def run(all_parts: Iterator[Part], seconds: float, report: Report) -> bool:
    """Whether everything passed."""
    start, summary, passed = time.monotonic(), [], True
    for part in all_parts:
        report.write(f"\n## {part.title}\n")
        began, deadline, live = time.monotonic(), start + part.until * seconds, len(part.commands) == 1
        with ThreadPoolExecutor(len(part.commands)) as pool:
            try:
                ends = {
                    end.result() for end in [pool.submit(outcome, c, deadline, report, live) for c in part.commands]
                }
            except KeyboardInterrupt:  # which processes in sessions of their own do not get
                for process in RUNNING:
                    kill(process)
                raise
        RUNNING.clear()
        faults = sorted(ends - {"passed"})
        passed &= not faults or (part.optional and faults == ["ran out of time"])
        summary.append(f"{part.title}: {', '.join(faults) or 'passed'} ({time.monotonic() - began:.0f} s)")
        if faults and len(summary) == 1:  # without a GPU, nothing else can work
            break
    report.write("\n## Summary\n\n" + "\n".join(summary))
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="the report; by default gpu-report-DATE-TIME.txt")
    parser.add_argument("--minutes", type=float, default=7.75, help="the limit for all parts together")
    parser.add_argument("--data-dir", type=Path, help="a folder with Fashion-MNIST's four files")
    parser.add_argument("--tiny", action="store_true", help="use tiny sizes, as a rehearsal")
    options = parser.parse_args()
    path = options.out or Path(time.strftime("gpu-report-%Y%m%d-%H%M%S.txt"))
    options.data_dir = options.data_dir and options.data_dir.resolve()
    try:
        with open(path, "x", encoding="utf-8") as file, TemporaryDirectory() as scratch:
            passed = run(parts(options, scratch), 60 * options.minutes, Report(file))
    except OSError as error:
        parser.error(f"cannot write the report ({error}); choose another --out")
    except KeyboardInterrupt:
        passed = False
    print(f"\nThe report is in {path}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
