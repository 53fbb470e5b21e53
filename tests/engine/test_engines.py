"""The three engines follow one trajectory. Without a GPU, `fused` runs in Triton's interpreter."""

import copy

import pytest
import torch
from torch import nn

from mlp_torch import MLP, losses, products
from mlp_torch.activations import ACTIVATIONS
from mlp_torch.engine.manual import StackStep, TapeStep
from tests.helpers import (
    ENGINES,
    assert_same_trajectory,
    blobs,
    every_loss,
    flat,
    make_loop,
    needs_triton,
    target_for,
    train,
)

# The warnings are NumPy's, on the spare lanes of interpreted tiles.
pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ours = pytest.mark.parametrize("engine", ENGINES[1:])


def compare(engine, model, x, y, loss=None, **options):
    options = {"epochs": 2, "batch_size": 20, "lr": 0.01, "members": 2} | options  # 47 rows leave a batch of 7
    found = train(model, x, y, loss, engine=engine, **options)
    assert found.step.name == engine
    assert_same_trajectory(found, train(model, x, y, loss, engine="autograd", **options))
    return found


@ours
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(engine, activation):
    compare(engine, MLP([5, 37, 9, 3], activation), *blobs(47))


@ours
@every_loss
def test_every_loss(engine, kind):
    model = MLP([5, 11, 3], "tanh")
    if kind is nn.NLLLoss:
        model.append(nn.LogSoftmax(1))
    # A bias's gradient can be exactly 0 under a loss with a constant slope, and Adam would magnify its rounding.
    compare(engine, model, torch.randn(47, 5), target_for(kind, (47,), 3), kind(), optimizer="sgd")


@ours
@pytest.mark.parametrize(
    ("loss", "outputs", "y"),
    [
        (losses.CrossEntropyLoss([0.5, 1, 3], 0.1), 3, torch.arange(47) % 3),
        (losses.CrossEntropyLoss(reduction="sum"), 3, torch.arange(141.0).view(47, 3).sin().softmax(1)),
        (nn.CrossEntropyLoss(ignore_index=3), 3, torch.arange(47) % 4),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0, 1])), 2, torch.arange(94).view(47, 2) % 3 == 0),
        (losses.LogisticLoss(), 1, torch.arange(47) % 2 * 2 - 1),
    ],
)
def test_loss_options(engine, loss, outputs, y):
    compare(engine, MLP([5, 11, outputs]), torch.randn(47, 5), y, loss, optimizer="sgd", validation=0.2)


@ours
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "weight_decay": 0.1},
        {"optimizer": "sgd", "momentum": 0, "schedule": "constant"},
        {"weight_decay": 0.5, "momentum": 0.5, "warmup": 0.5, "members": 3},
        {"batch_size": 1, "epochs": 1, "members": 1},
        {"batch_size": 1000, "validation": 0.3},
    ],
    ids=str,
)
def test_optimizers_and_batches(engine, options):
    compare(engine, MLP([5, 11, 3]), *blobs(47), **options)


@ours
@pytest.mark.parametrize(
    ("sizes", "rows", "batch"),
    [
        ([1, 2], 47, 20),
        ([5, 1, 1, 2], 47, 20),
        ([150, 133, 130, 2], 30, 17),
        ([3, 40, 200], 30, 17),
        ([4, 3], 300, 140),
    ],
)
def test_odd_shapes(engine, sizes, rows, batch):
    x, y = torch.randn(rows, sizes[0]), torch.randint(sizes[-1], (rows,))
    compare(engine, MLP(sizes, "silu"), x, y, batch_size=batch, epochs=1, optimizer="sgd", lr=0.1)


@needs_triton
def test_large_tiles(monkeypatch):
    monkeypatch.setattr("mlp_torch.engine.kernels.launch.MANY_TILES", 0)
    compare("fused", MLP([70, 90, 67, 3], "silu"), *blobs(150, 70), batch_size=80, epochs=1)


@ours
def test_a_stack_that_is_not_an_mlp(engine):
    hidden = nn.Sequential(nn.Linear(6, 9, bias=False), nn.LeakyReLU(0.3, inplace=True), nn.Dropout(0))
    model = nn.Sequential(nn.Flatten(), hidden, nn.Linear(9, 4), nn.Linear(4, 2, bias=False), nn.Sigmoid())
    compare(engine, model, torch.randn(47, 2, 3), torch.rand(47, 2))


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("clip", [None, 0.05])
def test_manual_in_float64(optimizer, clip, device):
    loop = compare(
        "manual", MLP([5, 11, 3]).double(), *blobs(150), optimizer=optimizer, clip=clip, batch_size=2, device=device
    )
    assert isinstance(loop.step, StackStep)
    assert len(loop.chunks) == 2


def test_manual_on_a_model_that_is_no_stack(device):
    model = nn.Sequential(nn.Linear(5, 5), nn.Softmax(-1), nn.Linear(5, 5), nn.Flatten(), nn.Linear(10, 3)).double()
    model[2].weight = model[0].weight
    model[4].bias.requires_grad_(False)
    loop = compare("manual", model, torch.randn(47, 2, 5), torch.arange(47) % 3, clip=0.1, device=device)
    assert isinstance(loop.step, TapeStep)
    assert all(torch.equal(member[4].bias, model[4].bias) for member in loop.trained(model).members)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_manual_through_onednn(monkeypatch):
    monkeypatch.setattr(products, "_suits_onednn", lambda *operands: True)
    compare("manual", MLP([5, 37, 9, 3], "tanh"), *blobs(47), device="cpu")


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_reference_engine_is_a_plain_torch_loop(optimizer):
    model, (x, y) = MLP([5, 11, 3]).double(), blobs()
    options = {"lr": 2**-6, "weight_decay": 0.1}
    loop = train(model, x, y, epochs=5, schedule="constant", engine="autograd", optimizer=optimizer, **options)
    stock = {"adamw": torch.optim.AdamW, "sgd": lambda *a, **k: torch.optim.SGD(*a, momentum=0.9, **k)}[optimizer]
    plain = copy.deepcopy(model)
    stepper = stock(plain.parameters(), **options)
    for epoch in loop.history:  # each is one batch, so the order of the rows does not matter
        stepper.zero_grad()
        (loss := nn.functional.cross_entropy(plain(x.double()), y)).backward()
        stepper.step()
        assert epoch["train_loss"] == pytest.approx(loss.item(), rel=1e-10)
    torch.testing.assert_close(flat(loop.trained(model)), flat(plain), rtol=0, atol=1e-10)


@pytest.mark.parametrize("engine", [*ENGINES, "tape"])
def test_dropout_has_its_rate_and_one_mask_for_both_passes(engine):
    """With every hidden activation 1 and one row per step, the two layers' gradients each spell out the mask."""
    width, rate = 600, 0.25
    model = MLP([1, width, 1], dropout=rate, bias=False)
    if engine == "tape":  # which the manual engine takes for what is not a stack
        model, engine = model.append(nn.Flatten()), "manual"
    nn.init.ones_(model[0].weight), nn.init.ones_(model[3].weight)
    options = {"optimizer": "sgd", "momentum": 0, "lr": 1e-4, "schedule": "constant", "epochs": 2, "members": 2}
    loop = make_loop(model, torch.ones(1, 1), torch.zeros(1, 1), engine=engine, **options)
    members, masks = loop.members, []
    for _ in range(2):
        members.values.fill_(1)
        loop.run(1)
        first, last = ((1 - members.view(members.values, name).flatten(1)) / 1e-4 for name in ("0.weight", "3.weight"))
        kept = last != 0
        output = kept.sum(1, keepdim=True) / (1 - rate)
        torch.testing.assert_close(last, 2 * output * kept / (1 - rate), rtol=1e-4, atol=0)
        torch.testing.assert_close(first, last, rtol=1e-4, atol=0)
        masks += kept.float().cpu()
    masks = torch.stack(masks)
    assert masks.mean().item() == pytest.approx(1 - rate, abs=0.04)
    assert (torch.corrcoef(masks) - torch.eye(4)).abs().max() < 0.2  # a new one for each step and member
