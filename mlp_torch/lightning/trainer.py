"""Runs a course under a stock Trainer that is quiet, writes nothing and uses only the devices that it is given."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from mlp_torch.engine.course import Course
from mlp_torch.engine.job import Job
from mlp_torch.engine.loop import Loop
from mlp_torch.lightning.blocks import BlockModule
from mlp_torch.lightning.callbacks import needs_validation
from mlp_torch.lightning.cluster import Cluster
from mlp_torch.lightning.driver import CourseModule
from mlp_torch.lightning.stream import Stream, StreamModule, ValidatingModule
from mlp_torch.runtime import isolated

LESS_MEMORY = "use a smaller batch, narrower layers or fewer members, or pass stream=True"


def course_for(job: Job, by_steps: bool = False) -> Course:
    return Stream(job) if job.streamed or by_steps else Loop(job)


def run_course(
    course: Course,
    loggers: Sequence[Logger] = (),
    callbacks: Sequence[Callback] = (),
    block_epochs: int | None = None,
    cluster: Cluster = Cluster(),  # noqa: B008
    users: Sequence[Callback] = (),
) -> signal.Signals | None:
    """Train until the course or a callback stops. If Ctrl-C or SIGTERM did, return it for the caller to act on.

    `callbacks` are our own, and `users` those that were given to `fit`.
    """
    device, blocks = course.job.device, isinstance(course, Loop)

    def given(kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in users)

    with _quiet(), _alone(cluster), isolated(device):
        module: CourseModule
        if isinstance(course, Loop):
            module = BlockModule(course, block_epochs, users)
        else:
            validating = course.job.validation and any(map(needs_validation, users))
            module = (ValidatingModule if validating else StreamModule)(course, users)
            callbacks = [LambdaCallback(on_train_batch_end=module.after_step), *callbacks]
        signals = _Signals(module)
        trainer = Trainer(
            accelerator=_Gpu() if device.type == "cuda" else "cpu",
            devices=[device.index] if device.type == "cuda" and cluster.size == 1 else cluster.devices,
            num_nodes=cluster.nodes,
            strategy="ddp" if cluster.size > 1 else "auto",
            use_distributed_sampler=False,
            reload_dataloaders_every_n_epochs=0 if blocks else 1,
            plugins=[cluster.launcher or LightningEnvironment()],
            max_epochs=-1 if block_epochs is None else -(-course.job.epochs // (block_epochs if blocks else 1)),
            logger=list(loggers) or False,
            callbacks=[signals, *users, *callbacks],
            enable_checkpointing=given(Checkpoint),
            enable_progress_bar=given(ProgressBar),
            enable_model_summary=given(ModelSummary),
            log_every_n_steps=1,
            num_sanity_val_steps=0,
        )
        module.trainer = trainer
        try:
            with signals.deferred(), suppress(SIGTERMException):
                trainer.fit(module)
        finally:
            module.release()
    return signals.received[0] if signals.received else None


class _Gpu(CUDAAccelerator):
    """Lightning's own, without two things that it does on the side."""

    def setup_device(self, device: torch.device) -> None:
        """Lightning also gives advice on TF32 here, and crashes if torch's newer switch for that has been used."""
        torch.cuda.set_device(device)

    @staticmethod
    def set_nvidia_flags(local_rank: int) -> None:
        """Lightning sets CUDA_DEVICE_ORDER for good, which would renumber the GPUs of any process started later."""


class StoppedAtOnce(BaseException):
    """A second Ctrl-C, on its way past Lightning, which would turn KeyboardInterrupt into an exit."""


class _Signals(Callback):
    """Lets a signal wait until weights and counters agree. A second Ctrl-C does not wait."""

    def __init__(self, module: CourseModule) -> None:
        self.module, self.received, self.numbers = module, list[signal.Signals](), list[signal.Signals]()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (None, signal.SIG_IGN):
                        stack.callback(signal.signal, number, signal.signal(number, self._defer))
                        self.numbers.append(number)
            try:
                yield
            except StoppedAtOnce:
                raise KeyboardInterrupt from None

    def on_train_start(self, *_: Any) -> None:
        """Take SIGTERM back from Lightning, whose handler sends a broadcast that can collide with DDP's own."""
        for number in self.numbers:
            signal.signal(number, self._defer)

    def _defer(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise StoppedAtOnce
        self.received.append(signal.Signals(number))
        self.module.stop()


@contextmanager
def _alone(cluster: Cluster) -> Iterator[None]:
    """Hide from Lightning the rank and the SLURM job of a cluster that this training is not spread over."""
    with ExitStack() as stack:
        stack.callback(setattr, rank_zero_only, "rank", getattr(rank_zero_only, "rank", 0))
        if cluster.size == 1:
            rank_zero_only.rank = 0  # type: ignore[attr-defined]
            if "SLURM_NTASKS" in os.environ:
                stack.callback(os.environ.__setitem__, "SLURM_NTASKS", os.environ.pop("SLURM_NTASKS"))
        try:
            yield
        finally:
            if cluster.size > 1 and torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep Lightning's start-up notes, and its advice on what the user has no say in, from them."""
    with ExitStack() as stack:
        for name in (
            "lightning.pytorch.utilities.rank_zero",
            "lightning.pytorch.trainer.connectors.signal_connector",
            "lightning.fabric",
        ):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        stack.enter_context(warnings.catch_warnings())
        advice = "GPU available but not used|.*`isinstance\\(treespec, LeafSpec\\)`|.*does not have many workers"
        advice += "|Found .* in eval mode"
        warnings.filterwarnings("ignore", advice)
        yield
