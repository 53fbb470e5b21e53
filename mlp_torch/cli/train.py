"""`mlp-torch train`."""

import re
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from mlp_torch.cli.progress import EpochProgress
from mlp_torch.cli.report import beats_constant, lines, score_text
from mlp_torch.data.sources import name_of, reading_for
from mlp_torch.data.tables.names import listed
from mlp_torch.data.targets import Classes
from mlp_torch.engine.course import DivergedError
from mlp_torch.lightning.cluster import Cluster
from mlp_torch.lightning.folder import RunFolder, claimed
from mlp_torch.lightning.run import Run
from mlp_torch.lightning.trainer import run_course
from mlp_torch.lightning.training import OUT_OF_FOLD, Training
from mlp_torch.memory import explaining_gpu_memory
from mlp_torch.mlp import count_parameters
from mlp_torch.recipe import TASKS, Recipe
from mlp_torch.runtime import gpu_precision
from mlp_torch.text import printable, quoted

MOST_LISTED = 100  # columns
LESS_MEMORY = "lower --batch-size, --hidden or --members, or pass --stream"


def run(recipe: Recipe, out: str | None, resume: bool, force: bool, configs: list[str]) -> int:
    cluster = Cluster.of(recipe)
    with gpu_precision(recipe.precision), explaining_gpu_memory(LESS_MEMORY), _reporting_lost_processes(cluster):
        if not cluster.is_first:
            with warnings.catch_warnings(action="ignore"), suppress(DivergedError):  # the first process reports both
                run_course(Training(recipe, cluster=cluster).course, cluster=cluster)
            return 0
        with claimed(out, recipe.data, resume, force, [recipe.data, recipe.test, *configs]) as folder:
            saved = Run(training := Training(recipe, cluster=cluster), folder)
            print(_plan(training), file=sys.stderr)
            start = time.perf_counter()
            interruption = saved.train([EpochProgress(training.course)])
            seconds = time.perf_counter() - start
    if interruption:
        again = _command("train", "--config", _path(folder.config), "--out", _path(folder.path), "--resume")
        epochs, steps = divmod(training.course.taken, training.course.job.steps_per_epoch)
        place = f"step {steps:,} of epoch {epochs + 1}" if steps else f"epoch {epochs}"
        print(f"stopped after {place}, and saved. To continue: {again}", file=sys.stderr)
        return 128 + interruption
    scores = training.scores()
    print(
        lines(
            {
                "engine": _engine(training),
                "trained": _course(training, seconds),
                **_score_lines(scores, training),
                "files": f"{folder.path} ({', '.join(file.name for file in folder.files)})",
            }
        )
    )
    print(lines({"next": ""}) + _next_command(recipe, folder))  # as it is, since it may have to be pasted whole
    if scores and not any(map(beats_constant, scores.values())):
        advice = "try another --lr, more --epochs or wider --hidden layers"
        print(f"note: within chance, the model is no better than a constant answer; {advice}", file=sys.stderr)
    return 0


def _score_lines(scores: dict[str, Any], training: Training) -> dict[str, str]:
    found, members = {rows: score_text(each) for rows, each in scores.items()}, training.recipe.members
    whole = found.keys() & {"test", "validation"}
    if members > 1 and training.split.by == "time" and "validation" in found:
        found["validation"], whole = f"the first member's {found['validation']}", whole - {"validation"}
    if folds := found.pop(OUT_OF_FOLD, None):
        found = {"out of fold": f"one member's {folds}"} | found
    if members > 1 and not whole:
        found["ensemble"] = "not scored, as its members trained on these rows; pass --test FILE"
    return found


@contextmanager
def _reporting_lost_processes(cluster: Cluster) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if cluster.size == 1 or not re.search("gloo|NCCL|Connection|socket", str(error), re.IGNORECASE):
            raise
        cause = (
            re.sub(r"^\[\S+\] ", "", str(error).strip()).partition("\n")[0].partition(". ")[0]
        )  # less its source line
        raise OSError(f"lost touch with the run's other processes ({cause}); continue with --resume") from error


def _plan(training: Training) -> str:
    recipe, targets, table = training.recipe, training.targets, training.table
    task, split = targets.task, training.split
    if isinstance(targets, Classes):
        task += f" into {', '.join(str(len(labels)) for labels in targets.labels)} classes"
    if training.guess and (table or not name_of(recipe.data)):
        (other,) = set(TASKS) - {targets.task}
        task += f", as the target {training.guess}" + (
            f" (else pass --task {other})" if training.y.dtype.kind not in "UO" else ""
        )
    data = f"{recipe.data}{f' ({table.details})' if table and table.details else ''}: {len(training.y):,} rows, "
    data += f"{len(split.training[0]):,} for training and {len(split.validation[0]):,} for validation"
    if recipe.is_clouds:
        _, points, channels = training.examples.x.shape
        data += f"\nclouds of up to {points:,} points with {channels} channels, whose order is ignored"
    elif training.examples.x.ndim == 3 and not training.examples.image and not recipe.model:
        shape = "×".join(map(str, training.examples.x.shape[1:]))
        data += f"\neach row's {shape} values are flattened in order (if they are point clouds, pass --model pointnet)"
    model: Any = training.course.job.model
    sizes = ("-".join(map(str, widths)) for name, widths in model.arguments.items() if name.endswith("sizes"))
    network = f"{'PointNet ' * recipe.is_clouds}{', max, '.join(sizes)}, {count_parameters(model).total:,} parameters"
    return lines(
        {
            "data": data,
            "split": training.split_text(),
            **({"columns": _columns(table.readings)} if table else {}),
            "task": task,
            "network": network + (f", {recipe.members} members" if recipe.members > 1 else ""),
        }
    )


def _columns(readings: dict[str, str]) -> str:
    """A line for each column, or in a wide table for each way of reading one."""
    if len(readings) <= MOST_LISTED:
        width = min(max(map(len, readings)), 40)
        rows = [f"{printable(' '.join(name.split())):<{width}}  {reading}" for name, reading in readings.items()]
    else:
        kinds: dict[str, list[str]] = {}
        for name, reading in readings.items():
            kinds.setdefault(reading.partition(",")[0], []).append(repr(name))
        rows = [f"{kind} ({len(names):,}): {listed(names, 12)}" for kind, names in kinds.items()]
    return "\n".join([*rows, "(overrule with --drop, --numbers, --categories or --dates)"])


def _engine(training: Training) -> str:
    course, device = training.course, training.course.job.device
    place = (
        f"{device}, {torch.cuda.get_device_name(device)}, {training.recipe.precision}"
        if device.type == "cuda"
        else str(device)
    )
    place = f"{place}, {training.cluster.size} processes" if training.cluster.size > 1 else place
    return f"{course.engine} on {place} ({course.reason})"


def _course(training: Training, seconds: float) -> str:
    course = training.course
    text = f"to epoch {len(course.history)} of {course.job.epochs} in {seconds:.1f} s"
    if course.scorer:
        kept = ", ".join(map(str, course.best.epoch[course.survivors].tolist()))
        text += f"; kept epoch {kept}, chosen on the validation rows"
    return text


def _next_command(recipe: Recipe, folder: RunFolder) -> str:
    data = recipe.test or recipe.data
    reading = asdict(reading_for(recipe, data, recipe.is_table))
    place = [f"--{n.replace('_', '-')}={reading[n]}" for n in ("data_dir", "sheet", "encoding") if reading[n]]
    return _command("predict", _path(folder.model), _path(data), *place, "--out", "predictions.csv")


def _path(path: object) -> str:
    """In a form that is not taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _command(*words: object) -> str:
    """A command that can be pasted, also where the program's environment is not activated."""
    program = "mlp-torch"
    beside_python = Path(sys.executable).with_name(program)
    if not shutil.which(program) and beside_python.exists():
        program = str(
            beside_python.relative_to(Path.cwd()) if beside_python.is_relative_to(Path.cwd()) else beside_python
        )
    return " ".join(map(quoted, [program, *words]))
