"""Runs contenders in turns, each in a process of its own, so that no one's threads or settings slow another."""

import ctypes
import gc
import multiprocessing
import os
import re
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.work import Timer, Work
from mlp_torch.products import linear


class Contender(NamedTuple):
    """A function in this package that takes the work and returns a `Timer`. Only its own process imports it."""

    module: str
    function: str
    options: Mapping[str, Any] = {}


class Result(NamedTuple):
    microseconds: float  # per step
    megabytes: float  # of peak memory while training; NaN where that cannot be read


def contenders_for(work: Work) -> tuple[dict[str, Contender], dict[str, Contender]]:
    """The peers that can do this work, and our engines."""
    stack, single = not work.point_sizes, work.members == 1
    peers = {
        "stock Lightning": single and Contender("trainers", "stock_lightning"),
        "plain torch loop": single and Contender("peers", "plain_loop"),
        "the same on one thread": single and not work.on_gpu and Contender("peers", "plain_loop_on_one_thread"),
        "scikit-learn": single and stack and not work.on_gpu and Contender("peers", "scikit_learn"),
        "autograd in a CUDA graph": single and work.on_gpu and Contender("peers", "plain_loop", {"graph": True}),
        "torch.compile": Contender("peers", "compiled"),
        "JAX": stack and Contender("peers", "jax_scan"),
    }
    engines = ["auto", *(["manual", "fused"] if work.on_gpu and stack else [])]
    ours = {"fit" if e == "auto" else f"fit, engine={e}": Contender("trainers", "ours", {"engine": e}) for e in engines}
    return {name: contender for name, contender in peers.items() if contender}, ours


def in_turns(timers: Mapping[str, Timer], turns: int, stretch: float = 0.1) -> dict[str, float]:
    """Each one's median seconds per epoch. A first turn, not counted unless it is the only one, sizes the stretches."""
    first = {name: statistics.median(timer(1)) for name, timer in timers.items()}
    laps: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(turns - 1):
        for name, timer in timers.items():
            laps[name] += timer(max(1, round(stretch / first[name])))
    return {name: statistics.median(times or [first[name]]) for name, times in laps.items()}


def contest(work: Work, contenders: Mapping[str, Contender], turns: int) -> dict[str, Result | str]:
    """Each one's result, or why it could not run."""
    memory, failures = {}, {}
    for name, contender in contenders.items():
        try:
            memory[name] = call(name, _start, work, contender)
        except Exception as error:  # a peer that is not installed, or that cannot compile here
            failures[name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    seconds = in_turns({name: partial(call, name, _time) for name in memory}, turns)
    return {name: failures.get(name) or Result(seconds[name] / work.steps * 1e6, memory[name]) for name in contenders}


def start_processes(contenders: Mapping[str, Contender]) -> None:
    """All at once, as each spends seconds on its imports."""
    for started in [_process(name).submit(_load, contender.module) for name, contender in contenders.items()]:
        started.result()


def _load(module: str) -> None:
    import_module(f"bench.{module}")


def call(process: str, function: Callable[..., Any], *arguments: Any) -> Any:
    return _process(process).submit(function, *arguments).result()


def checked_engine(work: Work) -> str:
    work.prepare()
    return str(import_module("bench.trainers").check(work))


def product_rate(work: Work) -> float:
    """FLOP per second of one large matrix product, by the fastest library."""
    work.prepare()
    for size in (1024, 2048, 4096, 8192):
        a = torch.randn(size, size, device=work.device)
        if (seconds := min(work.timer(partial(linear, a, a))(3))) > 0.02:
            break
    return 2 * size**3 / seconds


@cache
def _process(name: str) -> ProcessPoolExecutor:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX would take most of the GPU
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


_current: list[Timer] = []  # in a contender's process


def _start(work: Work, contender: Contender) -> float:
    """Set the contender up, and return its peak megabytes: on a GPU in all, on a CPU above its compiled, idle state."""
    _current.clear()
    work.prepare()
    gc.collect()
    if work.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    _current.append(getattr(import_module(f"bench.{contender.module}"), contender.function)(work, **contender.options))
    _time(1)
    if work.on_gpu:  # JAX has an allocator of its own, whose peak cannot be reset
        return float("nan") if contender.function == "jax_scan" else torch.cuda.max_memory_allocated() / 1e6
    gc.collect()
    with suppress(OSError, AttributeError):  # this needs Linux and glibc
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_peak()
        _time(1)
        return _resident_peak() - before
    return float("nan")


def _time(epochs: int) -> list[float]:
    return _current[0](epochs)


def _resident_peak() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
