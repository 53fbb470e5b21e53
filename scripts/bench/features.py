"""What each feature costs, beside the same work without it or beside torch's nearest."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from bench.contest import in_turns
from bench.trainers import fitted, ours, stock_lightning
from bench.work import WORKLOADS, Timer, Work
from mlp_torch import ManualBackward, losses
from mlp_torch.activations import ACTIVATIONS
from mlp_torch.lightning import MLPModule

Group = tuple[str, int, dict[str, Timer]]  # a title, the steps in an epoch, and timers of which the first is the base


def report(usual: Work, turns: int, wanted: list[str]) -> None:
    """`usual` gives the device and the precision."""
    usual.prepare()
    works = {name: replace(work, device=usual.device, precision=usual.precision) for name, work in WORKLOADS.items()}
    for feature in wanted:
        for title, steps, timers in FEATURES[feature](works):
            brief = feature in ("modules", "losses")  # many short turns follow a shared machine's moods best
            times = in_turns(timers, 8 * turns, 0.003) if brief else in_turns(timers, turns)
            print(f"\n{title}: µs, and time over the first")
            for name, seconds in times.items():
                print(
                    f"  {name:<34}{seconds / steps * 1e6:>14,.1f}{seconds / next(iter(times.values())):>8.2f}x",
                    flush=True,
                )


def _options(works: dict[str, Work]) -> Iterator[Group]:
    for name in ("small", "table", "image"):
        work = works[name]
        options: dict[str, dict[str, Any]] = {"plain": {}, "dropout 0.2": {"dropout": 0.2}, "clip": {"clip": 1.0}}
        options |= {activation: {"activation": activation} for activation in list(ACTIVATIONS)[1:-1]}
        options |= {f"{loss} loss": {"loss": loss} for loss in list(losses.TRAINABLE)[1:]}
        options |= {"validation on a ninth as many rows": {"validation": tuple(t[: len(t) // 9] for t in work.data())}}
        yield f"a step of fit on {name}", work.steps, {key: ours(work, **each) for key, each in options.items()}


def _modules(works: dict[str, Work]) -> Iterator[Group]:
    for name in ("small", "image", "table"):
        work = replace(works[name], steps=1)
        model, (x, y) = work.model(), work.data()
        networks = {
            "nn.Sequential": nn.Sequential(*model.children()),
            "MLP": model,
            "ManualBackward": ManualBackward(model),
        }
        passes = {key: partial(_pass, nn.CrossEntropyLoss(), network, x, y) for key, network in networks.items()}
        yield f"forward and backward on {name}", 1, {key: work.timer(each) for key, each in passes.items()}


def _losses(works: dict[str, Work]) -> Iterator[Group]:
    work = works["small"]
    for rows, classes in ((64, 10), (4096, 100)):
        s = torch.randn(rows, classes, device=work.device, requires_grad=True)
        index, numbers = torch.randint(classes, (rows,), device=work.device), torch.randn_like(s)
        signs, weight = numbers.sign(), torch.rand(classes, device=work.device)
        cases: dict[str, dict[Any, Tensor]] = {
            "class indices": {nn.CrossEntropyLoss(): index, losses.CrossEntropyLoss(): index},
            "weights and smoothing": {
                kind(weight, label_smoothing=0.1): index for kind in (nn.CrossEntropyLoss, losses.CrossEntropyLoss)
            },
            "probabilities": {kind(): numbers.softmax(1) for kind in (nn.CrossEntropyLoss, losses.CrossEntropyLoss)},
            "numbers": {nn.MSELoss(): numbers, losses.MSELoss(): numbers, losses.SquaredLoss(): signs},
            "binary labels": {nn.BCEWithLogitsLoss(): signs.relu(), losses.LogisticLoss(): signs.relu()},
            "signs": {nn.HingeEmbeddingLoss(): signs, losses.HingeLoss(): signs, losses.PerceptronLoss(): signs},
            "one against the rest": {nn.MultiMarginLoss(): index, losses.HingeLoss(): index},
        }
        for title, pairs in cases.items():
            timers = {
                ("" if isinstance(loss, losses.Loss) else "nn.") + type(loss).__name__: work.timer(
                    partial(_pass, loss, _same, s, y)
                )
                for loss, y in pairs.items()
            }
            yield f"a loss's forward and backward on {rows}×{classes} scores and {title}", 1, timers


def _same(scores: Tensor) -> Tensor:
    return scores


def _pass(loss: nn.Module, network: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> None:
    loss(network(x), y).backward()


def _lightning(works: dict[str, Work]) -> Iterator[Group]:
    options: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    for name in ("small", "table", "image"):
        timers = {"a minimal LightningModule": stock_lightning(works[name], **options)}
        for gradients in ("manual", "autograd"):
            module = partial(MLPModule, gradients=gradients)
            timers[f"MLPModule, {gradients}"] = stock_lightning(works[name], module, **options)
        yield f"a step under a Trainer on {name}", works[name].steps, timers


def _whole_fit(works: dict[str, Work]) -> Iterator[Group]:
    """Of Fashion-MNIST's size, with the rows starting on the CPU."""
    work = replace(works["image"], steps=469)
    data, epochs = tuple(tensor.cpu() for tensor in work.data()), 20 if work.on_gpu else 2
    steps = ours(replace(work, steps=422))

    def whole(_: int) -> list[float]:
        start = work.now()
        fitted(work, work.model(), (data[0], data[1]), epochs=epochs, validation=0.1, schedule="cosine")
        return [work.now() - start]

    timers: dict[str, Timer] = {
        "its steps alone": lambda _: [epochs * lap for lap in steps(1)],
        "the whole call": whole,
    }
    yield f"fit for {epochs} epochs on 60,000 images", 1, timers


def _commands(works: dict[str, Work]) -> Iterator[Group]:
    with TemporaryDirectory() as folder:

        def timer(*words: str, cold: bool = False) -> Timer:
            def run(_: int) -> list[float]:
                with TemporaryDirectory() as cache:
                    start, environment = time.perf_counter(), os.environ | ({"TRITON_CACHE_DIR": cache} if cold else {})
                    done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True)
                    if done.returncode and "--typo" not in words:
                        raise SystemExit(done.stderr.decode())
                    return [time.perf_counter() - start]

            return run

        command = partial(timer, "-m", "mlp_torch")
        train = ("train", "digits", "--device", works["small"].device)
        Path(folder, "t.csv").write_text("a,b,y\n" + "".join(f"{n % 7},{'pq'[n % 2]},{n % 3}\n" for n in range(500)))
        (
            command(*train, "--out", "digits")(1),
            command("train", "t.csv", "--target", "y", "--epochs", "2", "--out", "t")(1),
        )
        timers = {
            "import torch": timer("-c", "import torch"),
            "--help": command("train", "--help"),
            "a mistyped option": command("train", "--typo"),
            "predict": command("predict", "digits/model.ckpt", "digits"),
            "predict on a table": command("predict", "t/model.ckpt", "t.csv"),
            "check": command("check"),
            "train digits": command(*train),
        }
        if works["small"].on_gpu:
            timers["the same with no kernel cached"] = command(*train, cold=True)
        yield "a whole command", 1, timers


FEATURES: dict[str, Callable[[dict[str, Work]], Iterator[Group]]] = {
    "options": _options,
    "modules": _modules,
    "losses": _losses,
    "lightning": _lightning,
    "fit": _whole_fit,
    "commands": _commands,
}
