"""A live bar on a terminal, and an occasional line where stderr is a file."""

import sys
import time
from typing import Any

from lightning.pytorch import Callback
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from mlp_torch.engine.course import Course

LINE_SECONDS = 10.0


class EpochProgress(Callback):
    def __init__(self, course: Course) -> None:
        self.course, self.printed_at = course, -LINE_SECONDS
        console = Console(stderr=True)
        columns = (
            "epoch",
            MofNCompleteColumn(),
            BarColumn(20),
            TimeRemainingColumn(),
            TextColumn("{task.description}"),
        )
        self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=4)
        self.task = self.bar.add_task("", total=course.job.epochs, completed=len(course.history))
        self.live = console.is_interactive

    def on_train_start(self, *_: Any) -> None:
        if self.live:
            self.bar.start()

    def on_train_batch_end(self, *_: Any) -> None:
        if len(self.course.history) == self.bar.tasks[0].completed:
            return
        last = self.course.history[-1]
        text = f"loss {last['train_loss']:.4g}"
        if "val_accuracy" in last:
            text += f", validation accuracy {last['val_accuracy']:.1%}"
        elif "val_loss" in last:
            text += f", validation loss {last['val_loss']:.4g}"
        self.bar.update(self.task, completed=last["epoch"], description=text)
        if not self.live and (self.course.finished or time.monotonic() - self.printed_at >= LINE_SECONDS):
            print(f"epoch {last['epoch']}/{self.course.job.epochs}: {text}", file=sys.stderr)
            self.printed_at = time.monotonic()

    def on_train_end(self, *_: Any) -> None:
        if self.live:
            self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
