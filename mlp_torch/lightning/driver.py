"""What the two modules that drive a course have in common."""

import copy
from collections.abc import Sequence

import torch
from lightning.pytorch import Callback, LightningModule

from mlp_torch.engine.course import Course, Epoch
from mlp_torch.ensemble import Ensemble, networks_of
from mlp_torch.lightning.callbacks import names_of, refusal
from mlp_torch.lightning.module import MLPModule


class CourseModule(MLPModule):
    """Callbacks find the weights being trained in `model`, and the last epoch's measures in `callback_metrics`.

    If training runs in standardised units, `model` is a copy in the user's own. What the `users` callbacks do to it is
    taken over. A checkpoint of this module opens with `MLPModule.load_from_checkpoint`.
    """

    validation_step = LightningModule.validation_step  # type: ignore[assignment]  # the course validates

    def __init__(self, course: Course, users: Sequence[Callback]) -> None:
        job, settings = course.job, course.job.settings
        networks = [job.model_of(network) for network in course.members.networks]
        networks = copy.deepcopy(networks) if (translating := bool(job.rescaling and users)) else networks
        model = networks[0] if len(networks) == 1 else Ensemble(networks, job.link)
        gradients = "manual" if course.engine != "autograd" and len(networks) == 1 else "autograd"
        loss = job.loss_of(course.members.networks[0])
        super().__init__(model, loss, gradients, settings.lr, settings.optimizer, None, settings.decay)
        self.course, self.users, self.translating, self.rate = course, users, translating, settings.lr
        self.edited = False  # whether a callback has changed the weights between epochs
        self.show_weights()

    def stop(self) -> None:
        """As soon as the weights and the counters agree."""
        self.trainer.should_stop = True

    def release(self) -> None:
        """Let go of the data, the weights and the CUDA graphs once training is over.

        A Trainer is full of reference cycles, so all that it can reach lives until the garbage collector next runs.
        """
        self.trainer.callbacks, self.trainer.optimizers = [], []  # type: ignore[attr-defined]
        del self.course, self.model, self.loss, self.shown, self.users

    def report(self, epochs: list[Epoch]) -> None:
        for logger in self.loggers:  # directly, since `self.log` costs a hundred times as much
            for epoch in epochs:
                logger.log_metrics({key: value for key, value in epoch.items() if key != "step"}, int(epoch["step"]))
        for last in epochs[-1:]:
            measures = {key: value for key, value in last.items() if key.startswith(("train_", "val_"))}
            self.trainer.callback_metrics.update({key: torch.tensor(value) for key, value in measures.items()})
            self.trainer.progress_bar_metrics.update(measures)
        self.show_weights()

    def set_rate(self, rate: float) -> None:
        self.rate = self.trainer.optimizers[0].param_groups[0]["lr"] = rate

    def require_our_rate(self) -> None:
        if self.trainer.optimizers[0].param_groups[0]["lr"] != self.rate:
            raise ValueError(
                f"{names_of(self.users)} changed the learning rate, which fit sets itself; pass schedule='constant' "
                "and change it in on_train_batch_start, or use mlp_torch.lightning.MLPModule under your own Trainer"
            )

    def show_weights(self) -> None:
        """Bring `model` up to date, and note what it holds."""
        job = self.course.job
        if job.rescaling and self.translating:
            for shown, network in zip(self.networks(), self.course.members.networks, strict=True):
                shown.load_state_dict(job.model_of(network).state_dict())
                job.rescaling.to_raw(shown)
        state = self.tensors() if self.users else {}
        self.shown = {name: (tensor.detach().clone(), tensor.requires_grad) for name, tensor in state.items()}

    def on_train_epoch_start(self) -> None:
        self.edited |= self.take_edits() and bool(self.course.history)

    def on_train_epoch_end(self) -> None:
        """The course has already dealt with weights that are not finite."""

    def on_train_end(self) -> None:
        """As under a plain Trainer, a callback that changes the weights has the last word."""
        course = self.course
        changed, within_epoch = self.take_edits(), course.taken % course.job.steps_per_epoch > 0
        unjudged = bool(self.users) and not (course.scorer and course.history)  # there is no best epoch to prefer
        if self.edited or (unjudged if within_epoch else changed):
            course.keep_latest()

    def networks(self) -> list[torch.nn.Module]:
        return networks_of(self.model) if len(self.course.members.networks) > 1 else [self.model]

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def take_edits(self) -> bool:
        """Whether `model` has changed since it was last shown. If so, training goes on from there."""
        if not self.users:
            return False
        job, state = self.course.job, self.tensors()
        layout = {name: (tensor.shape, tensor.requires_grad) for name, tensor in state.items()}
        if layout != {name: (tensor.shape, trains) for name, (tensor, trains) in self.shown.items()}:
            raise refusal(self.users, "it changed which parameters the model has, or which of them train")
        if changed := not all(torch.equal(state[name], tensor) for name, (tensor, _) in self.shown.items()):
            for shown, network in zip(self.networks(), self.course.members.networks, strict=True):
                if job.rescaling:
                    job.model_of(network).load_state_dict(shown.state_dict())
                    job.rescaling.from_raw(job.model_of(network))
            self.course.members.reattach()
            self.show_weights()
        return changed
