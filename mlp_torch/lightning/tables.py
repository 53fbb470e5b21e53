"""`fit_table`: a DataFrame in, a predictor out."""

import os
import signal
from dataclasses import fields
from pathlib import Path
from typing import Any

from mlp_torch.checks import one_of
from mlp_torch.lightning.trainer import LESS_MEMORY, run_course
from mlp_torch.lightning.training import Training
from mlp_torch.memory import explaining_gpu_memory
from mlp_torch.predictor import Predictor
from mlp_torch.recipe import Recipe
from mlp_torch.runtime import gpu_precision


def fit_table(
    frame: Any, target: str | int, *, test: Any = None, out: str | os.PathLike[str] | None = None, **options: Any
) -> Predictor:
    """Train on a pandas DataFrame or a table's path, as `mlp-torch train` does, and return what `load` would.

    The result also has `readings` (how each column was read), `split` (which rows were held out), `scores` and
    `history`. Notices come as warnings.

    Args:
        target: The column to predict.
        test: Another table, to score the model on.
        out: A new file to save the predictor in.
        options: Those of the command line, such as `drop=["name"]`, `members=8` or `class_weight="balanced"`.
    """
    known = [
        declared.name
        for declared in fields(Recipe)
        if declared.name not in ("data", "test", "target", "devices", "nodes")
    ]
    options = {one_of("each option", name, known): value for name, value in options.items()}
    if target is None:
        raise ValueError("target must name the column to predict")
    if out is not None and (Path(out).exists() or not Path(out).resolve().parent.is_dir()):
        raise ValueError(f"out must be a new file in a folder that exists, got {str(out)!r}")
    recipe = Recipe(target=target, **options)  # type: ignore[arg-type]
    with gpu_precision(recipe.precision), explaining_gpu_memory(LESS_MEMORY):
        training = Training(recipe, frame, test)
        interruption = run_course(training.course)
    if interruption:
        signal.raise_signal(interruption)
    predictor = training.predictor()
    readings = training.table.readings if training.table else {}
    vars(predictor).update(
        readings=readings, scores=training.scores(), history=training.course.history, split=training.split_text()
    )
    if out is not None:
        predictor.save(out)
    return predictor
