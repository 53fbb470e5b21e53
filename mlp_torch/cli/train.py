"""`mlp-torch train`."""

import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mlp_torch.cli.progress import EpochProgress
from mlp_torch.cli.report import beats_constant, lines, score_text
from mlp_torch.data.sources import name_of
from mlp_torch.data.tables.names import listed
from mlp_torch.data.targets import Classes
from mlp_torch.lightning.run import Run
from mlp_torch.lightning.training import OUT_OF_FOLD
from mlp_torch.mlp import count_parameters
from mlp_torch.recipe import TASKS, Recipe

MOST_LISTED = 100  # columns


def run(recipe: Recipe, out: str | None, resume: bool) -> int:
    with _gpu_precision(recipe.precision):
        training = Run(recipe, Path(out).expanduser() if out else None, resume)
        print(_plan(training), file=sys.stderr)
        start = time.perf_counter()
        interruption = training.train([EpochProgress(training.loop)])
        seconds = time.perf_counter() - start
    folder = training.folder
    if interruption:
        again = _command("train", "--config", folder.config, "--out", folder.path, "--resume")
        print(f"stopped after epoch {len(training.loop.history)}, and saved. To continue: {again}", file=sys.stderr)
        return 128 + interruption
    scores = training.scores()
    print(
        lines(
            {
                "engine": _engine(training),
                "trained": _course(training, seconds),
                **_score_lines(scores, recipe.members),
                "files": f"{folder.path} ({', '.join(file.name for file in folder.files)})",
                "next": _next_command(training),
            }
        )
    )
    if scores and not any(map(beats_constant, scores.values())):
        advice = "try another --lr, more --epochs or wider --hidden layers"
        print(f"note: the model is no better than a constant answer; {advice}", file=sys.stderr)
    return 0


def _score_lines(scores: dict[str, Any], members: int) -> dict[str, str]:
    found = {rows: score_text(each) for rows, each in scores.items()}
    if folds := found.pop(OUT_OF_FOLD, None):
        found = {"out of fold": f"one member's {folds}"} | found
    if members > 1 and not found.keys() & {"test", "validation"}:
        found["ensemble"] = "not scored, as its members trained on these rows; pass --test FILE"
    return found


@contextmanager
def _gpu_precision(precision: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, precision == "tf32"
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def _plan(training: Run) -> str:
    recipe, targets, table = training.recipe, training.targets, training.table
    task, split = targets.task, training.split
    if isinstance(targets, Classes):
        task += f" into {', '.join(str(len(labels)) for labels in targets.labels)} classes"
    if training.guess and (table or not name_of(recipe.data)):
        (other,) = set(TASKS) - {targets.task}
        task += f", as the target {training.guess}" + (
            f" (else pass --task {other})" if training.y.dtype.kind != "U" else ""
        )
    data = f"{recipe.data}{f' ({table.details})' if table and table.details else ''}: {len(training.y):,} rows, "
    data += f"{len(split.training[0]):,} for training and {len(split.validation[0]):,} for validation"
    if recipe.is_clouds:
        _, points, channels = training.examples.x.shape
        data += f"\nclouds of up to {points:,} points with {channels} channels, whose order is ignored"
        data += " (else pass --model mlp)" if Path(recipe.data).suffix.lower() == ".npz" else ""
    model: Any = training.loop.job.model
    sizes = ("-".join(map(str, widths)) for name, widths in model.arguments.items() if name.endswith("sizes"))
    network = f"{'PointNet ' * recipe.is_clouds}{', max, '.join(sizes)}, {count_parameters(model).total:,} parameters"
    return lines(
        {
            "data": data + (" (the latest)" if table and table.times is not None else ""),
            **({"columns": _columns(table.readings)} if table else {}),
            "task": task,
            "network": network + (f", {recipe.members} members" if recipe.members > 1 else ""),
        }
    )


def _columns(readings: dict[str, str]) -> str:
    """A line for each column, or in a wide table for each way of reading one."""
    if len(readings) <= MOST_LISTED:
        width = min(max(map(len, readings)), 40)
        rows = [f"{' '.join(name.split()):<{width}}  {reading}" for name, reading in readings.items()]
    else:
        kinds: dict[str, list[str]] = {}
        for name, reading in readings.items():
            kinds.setdefault(reading.partition(",")[0], []).append(repr(name))
        rows = [f"{kind} ({len(names):,}): {listed(names, 12)}" for kind, names in kinds.items()]
    return "\n".join([*rows, "(overrule with --drop, --numbers, --categories or --dates)"])


def _engine(training: Run) -> str:
    loop, device = training.loop, training.loop.job.device
    place = (
        f"{device}, {torch.cuda.get_device_name(device)}, {training.recipe.precision}"
        if device.type == "cuda"
        else device
    )
    return f"{loop.step.name} on {place} ({loop.reason})"


def _course(training: Run, seconds: float) -> str:
    loop = training.loop
    text = f"to epoch {len(loop.history)} of {loop.job.epochs} in {seconds:.1f} s"
    if loop.scorer:
        text += f"; kept epoch {', '.join(map(str, loop.best.epoch.tolist()))}, chosen on the validation rows"
    return text


def _next_command(training: Run) -> str:
    recipe = training.recipe
    place = [
        word
        for name in ("data_dir", "sheet", "encoding")
        if (value := getattr(recipe, name))
        for word in (f"--{name.replace('_', '-')}", value)
    ]
    return _command("predict", training.folder.model, recipe.test or recipe.data, *place, "--out", "predictions.csv")


def _command(*words: object) -> str:
    """A command that can be pasted, also where the program's environment is not activated."""
    program = "mlp-torch"
    beside_python = Path(sys.executable).with_name(program)
    if not shutil.which(program) and beside_python.exists():
        program = str(
            beside_python.relative_to(Path.cwd()) if beside_python.is_relative_to(Path.cwd()) else beside_python
        )
    return shlex.join([program, *map(str, words)])
