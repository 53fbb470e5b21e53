"""What the two modules that drive a course have in common."""

import torch
from lightning.pytorch import LightningModule

from mlp_torch.engine.course import Course, Epoch
from mlp_torch.ensemble import Ensemble
from mlp_torch.lightning.module import MLPModule


class CourseModule(MLPModule):
    """Callbacks find the weights being trained in `model`, and the last epoch's measures in `callback_metrics`.

    A checkpoint of it opens with `MLPModule.load_from_checkpoint`.
    """

    validation_step = LightningModule.validation_step  # type: ignore[assignment]  # the course validates

    def __init__(self, course: Course) -> None:
        job, networks = course.job, course.members.networks
        model = networks[0] if len(networks) == 1 else Ensemble(networks, job.link)
        gradients = "manual" if course.engine != "autograd" and len(networks) == 1 else "autograd"
        super().__init__(model, job.loss, gradients, job.settings.lr, job.settings.optimizer, None, job.settings.decay)
        self.course = course

    def stop(self) -> None:
        """As soon as the weights and the counters agree."""
        self.trainer.should_stop = True

    def release(self) -> None:
        """Let go of the data, the weights and the CUDA graphs once training is over.

        A Trainer is full of reference cycles, so all that it can reach lives until the garbage collector next runs.
        """
        self.trainer.callbacks, self.trainer.optimizers = [], []  # type: ignore[attr-defined]
        del self.course, self.model, self.loss

    def report(self, epochs: list[Epoch]) -> None:
        for logger in self.loggers:  # directly, since `self.log` costs a hundred times as much
            for epoch in epochs:
                logger.log_metrics({key: value for key, value in epoch.items() if key != "step"}, int(epoch["step"]))
        for last in epochs[-1:]:
            self.trainer.optimizers[0].param_groups[0]["lr"] = last["lr"]
            measures = {key: value for key, value in last.items() if key.startswith(("train_", "val_"))}
            self.trainer.callback_metrics.update({key: torch.tensor(value) for key, value in measures.items()})
            self.trainer.progress_bar_metrics.update(measures)
