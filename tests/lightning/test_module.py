import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mlp_torch import MLP, DivergedError, load, losses
from mlp_torch.backprop import NoRuleError
from mlp_torch.backprop.layers import LinearRule
from mlp_torch.backprop.loss_rules import LossRule
from mlp_torch.lightning import MLPModule
from tests.helpers import blobs, every_loss, flat, target_for

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:::lightning")]


def loader(x, y):
    return DataLoader(TensorDataset(x, y), 16)


def trainer(device="cpu", **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator=device, devices=1, **{"max_epochs": 2, "enable_checkpointing": False} | quiet | options)


@pytest.mark.parametrize(
    "options", [{}, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}, {"precision": "64-true"}], ids=str
)
def test_manual_gradients_train_as_autograd_does(options, device):
    model, data = MLP([5, 8, 3]), blobs()
    modules = [MLPModule(copy.deepcopy(model), gradients=gradients, lr=0.01) for gradients in ("manual", "autograd")]
    for module in modules:
        trainer(device, **options).fit(module, loader(*data))
    torch.testing.assert_close(flat(modules[0]), flat(modules[1]))
    assert not torch.allclose(flat(modules[0]).float(), flat(model))


@pytest.mark.parametrize(("dtype", "to_input"), [(torch.float32, False), (torch.float32, True), (torch.float16, False)])
def test_a_steps_loss_can_be_scaled_and_differentiated_again_and_again(dtype, to_input):
    """The rows are so small that in float16 the weights' gradient underflows unless the scale comes first."""
    model, (x, y) = MLP([5, 3]).to(dtype), blobs()
    x, found = (x * 1e-7).to(dtype).requires_grad_(to_input), []
    for gradients in ("autograd", "manual"):
        loss, wanted = 1024 * MLPModule(model, gradients=gradients).training_step((x, y)), [model[0].weight, x]
        found += [torch.autograd.grad(loss, wanted[: 1 + to_input], retain_graph=True) for _ in range(2)]
    for grads in found[1:]:
        torch.testing.assert_close(grads, found[0], rtol=0.01, atol=1e-7)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(loss, wanted[0], create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("accumulated", [1, 3])
def test_the_training_loss_is_logged_as_lightning_would(accumulated):
    class Stock(MLPModule):
        def _log_loss(self, loss):
            self.log("train_loss", loss, prog_bar=True)

    model, data, records = MLP([5, 8, 3]), loader(*blobs()), []
    for kind in (MLPModule, Stock):
        options = {"log_every_n_steps": 2, "accumulate_grad_batches": accumulated, "enable_progress_bar": True}
        (fitting := trainer(logger=CSVLogger("logs"), **options)).fit(kind(copy.deepcopy(model)), data, data)
        written = Path(fitting.logger.log_dir, "metrics.csv").read_text()
        records.append((written, fitting.callback_metrics, fitting.logged_metrics, fitting.progress_bar_metrics))
    assert records[0] == records[1]
    assert "train_loss" in written


@pytest.mark.parametrize("rule", [LinearRule, LossRule])
def test_manual_means_the_rules_of_both_model_and_loss(rule, monkeypatch):
    monkeypatch.setattr(rule, "backward", lambda *_: 1 / 0)
    trainer().fit(MLPModule(MLP([5, 8, 3]), gradients="autograd"), loader(*blobs()))
    with pytest.raises(ZeroDivisionError):
        trainer().fit(MLPModule(MLP([5, 8, 3]), gradients="manual"), loader(*blobs()))


def test_fits_validates_tests_and_predicts_in_mixed_precision(device):
    module, (x, y) = MLPModule(MLP([5, 16, 3], dropout=0.1), lr=0.03, scheduler="cosine"), blobs()
    fitting = trainer(device, precision="bf16-mixed", max_epochs=8)
    fitting.fit(module, loader(x, y), loader(x, y))
    assert fitting.callback_metrics["val_accuracy"] > 0.9
    assert fitting.optimizers[0].param_groups[0]["lr"] < 1e-4
    (scores,) = fitting.test(module, loader(x, y), verbose=False)
    predicted = torch.cat(fitting.predict(module, DataLoader(x, 16))).argmax(1)
    assert scores["test_accuracy"] == pytest.approx((predicted == y).float().mean().item())


@every_loss
def test_a_checkpoint_needs_no_other_argument(kind):
    module = MLPModule(
        MLP([5, 8, 3], "gelu", 0.1, bias=False).double(), kind(reduction="sum"), lr=0.02, optimizer="sgd"
    )
    x, y = torch.randn(20, 5).double(), target_for(kind, (20,), 3, torch.float64)
    (fitting := trainer()).fit(module, loader(x, y))
    fitting.save_checkpoint("saved.ckpt")
    assert torch.load("saved.ckpt", weights_only=True)["mlp_torch_format"] == 2
    again = MLPModule.load_from_checkpoint("saved.ckpt").eval()
    assert again.loss(again(x), y) == module.loss(module.eval()(x), y)
    assert (again.hparams.lr, type(again.configure_optimizers())) == (0.02, torch.optim.SGD)
    with pytest.raises(ValueError, match=r"MLPModule\.load_from_checkpoint"):
        load("saved.ckpt")


def test_loss_options_and_training_resume_from_a_checkpoint():
    def module():
        torch.manual_seed(1)
        return MLPModule(MLP([5, 8, 3]), losses.CrossEntropyLoss([1, 2, 0.3], 0.1))

    data, unbroken = loader(*blobs()), module()
    trainer(max_epochs=3).fit(unbroken, data)
    (first := trainer()).fit(module(), data)
    first.save_checkpoint("saved.ckpt")
    resumed = MLPModule.load_from_checkpoint("saved.ckpt")
    trainer(max_epochs=3).fit(resumed, data, ckpt_path="saved.ckpt")
    assert torch.equal(flat(resumed), flat(unbroken))


def test_what_a_checkpoint_cannot_hold_is_asked_for():
    model = MLP([5, 8, 3])
    model[1] = nn.Tanh()  # no longer what its arguments describe
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    module = MLPModule(model, nn.MultiMarginLoss(), "manual", 0.1, torch.optim.RMSprop, scheduler)
    (fitting := trainer()).fit(module, loader(*blobs()))
    assert fitting.optimizers[0].param_groups[0]["lr"] == 0.025
    fitting.save_checkpoint("saved.ckpt")
    with pytest.raises(ValueError, match=r"pass model=\.\.\."):
        MLPModule.load_from_checkpoint("saved.ckpt")
    again = MLPModule.load_from_checkpoint("saved.ckpt", model=copy.deepcopy(model), loss=nn.MultiMarginLoss())
    with pytest.raises(ValueError, match=r"pass optimizer=\.\.\."):
        again.configure_optimizers()


def test_a_model_without_rules():
    model = nn.Sequential(nn.Linear(5, 3), nn.Softplus())
    with pytest.warns(UserWarning, match="autograd, because"):
        assert MLPModule(model).gradients == "autograd"
    with pytest.raises(NoRuleError, match="Softplus"):
        MLPModule(model, gradients="manual")


def test_divergence_stops_and_saves_nothing(folder):
    x = 100 * torch.randn(160, 5)
    with pytest.raises(DivergedError, match="lower learning rate"):
        module = MLPModule(MLP([5, 8, 1]), "mse", lr=10, optimizer="sgd")
        trainer(enable_checkpointing=True).fit(module, loader(x, x[:, :1]))
    assert not list(folder.rglob("*.ckpt"))
