import gc
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mlp_torch import MLP, DivergedError, losses
from mlp_torch.engine.optimizers import rate_table
from mlp_torch.engine.rows import Rows
from mlp_torch.engine.scoring import Scorer
from mlp_torch.settings import Settings
from tests.helpers import ENGINES, blobs, every_loss, flat, make_loop, target_for, train

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
every_engine = pytest.mark.parametrize("engine", ENGINES)


def noise(rows=40):
    """Nothing to learn, so validation soon gets worse."""
    return torch.randn(rows, 5), torch.randint(3, (rows,))


@every_engine
def test_block_size_and_resuming_change_nothing(engine):
    model, (x, y) = MLP([5, 16, 3], dropout=0.2), noise()
    contrary = (x, (y + 1) % 3)
    options = {"validation": contrary, "epochs": 12, "lr": 0.05, "patience": 3, "members": 2, "batch_size": 16}
    whole = train(model, x, y, engine=engine, **options)
    assert 2 < len(whole.history) < 12
    first, resumed = (make_loop(model, x, y, engine=engine, **options) for _ in range(2))
    first.run(2)
    resumed.load_state_dict(first.state_dict())
    while not resumed.finished:
        resumed.run(1)
    assert resumed.history == whole.history
    assert torch.equal(resumed.members.best[0], whole.members.best[0])


def test_the_seed_decides_the_run():
    model, data = MLP([5, 16, 3], dropout=0.2), blobs()
    one, same, other = (train(model, *data, epochs=2, batch_size=16, seed=seed).members.values for seed in (1, 1, 2))
    assert torch.equal(one, same)
    assert not torch.equal(one, other)


def test_every_training_row_is_used_once_per_epoch_and_no_validation_row():
    seen = []

    class Spy(nn.Linear):
        def forward(self, x):
            if self.training:
                seen.extend(x[:, 0].long().tolist())
            return super().forward(x)

    loop = train(
        Spy(1, 1),
        torch.arange(300.0)[:, None],
        torch.zeros(300, 1),
        validation=0.1,
        epochs=2,
        batch_size=4,
        engine="autograd",
    )
    assert (
        sorted(seen[:270]) == sorted(seen[270:]) == sorted(set(range(300)) - set(loop.job.validation[0].index.tolist()))
    )
    assert seen[:270] != seen[270:]


@pytest.mark.parametrize("norm", [None, "batch"])
def test_patience_stops_and_the_best_epoch_comes_back(norm, device):
    model, (x, y), (held_x, held_y) = MLP([5, 32, 3], norm=norm), noise(33), noise()
    engine = "autograd" if norm else "auto"
    options = {"epochs": 200, "patience": 4, "lr": 0.02, "batch_size": 16, "engine": engine, "device": device}
    loop = train(model, x, y, validation=(held_x, held_y), **options)
    best = min(loop.history, key=lambda epoch: epoch["val_score"])
    assert len(loop.history) == best["epoch"] + 4 < 200
    brier = (loop.trained(model)(held_x).softmax(1) - torch.eye(3)[held_y]).square().sum(1).mean()
    assert brier.item() == pytest.approx(best["val_score"], rel=1e-5)


def test_each_member_has_its_own_start_and_best_epoch():
    model = MLP([5, 32, 3])
    loop = train(model, *noise(), validation=0.5, epochs=30, members=4, lr=0.01, schedule="constant")
    assert len(set(loop.best.epoch.tolist())) > 1
    start = make_loop(model, *noise(), members=4).trained(model).members
    assert torch.equal(flat(start[0]), flat(model))
    assert len({flat(member).sum().item() for member in start}) == 4


def test_rates_warm_up_then_follow_a_cosine():
    rates = rate_table(Settings(lr=1.0, warmup=0.2), 0, 10, 10, torch.device("cpu"))[:, 0]
    assert rates.tolist() == pytest.approx([0.5, 1, *((1 + math.cos(math.pi * n / 8)) / 2 for n in range(8))])
    assert rate_table(Settings(lr=0.5, schedule="constant"), 3, 2, 10, torch.device("cpu"))[:, 0].tolist() == [0.5, 0.5]


def test_small_data_gets_enough_steps():
    assert (Settings().epochs_for(1), Settings().epochs_for(12), Settings().epochs_for(500)) == (2000, 167, 40)


def score(loss, scores, y):
    scorer = Scorer(loss)
    return dict(
        zip(scorer.names, scorer(nn.Identity(), Rows((scores,), y, torch.arange(len(y)))).tolist(), strict=True)
    )


@pytest.mark.parametrize("loss", [losses.HingeLoss(), losses.PerceptronLoss(), losses.SquaredLoss()])
def test_answering_the_majority_class_or_shrinking_scores_is_not_rewarded(loss):
    y = (torch.arange(3000) % 10 == 0).long()
    for size in (1.0, 1e-9):
        found = score(loss, torch.full((3000, 1), -size), y)
        assert (found["val_score"], found["val_accuracy"]) == (0.5, pytest.approx(0.9))


def test_the_brier_score_respects_class_weights():
    scores, y = torch.tensor([[0.75, 0.25], [0.75, 0.25]]).log(), torch.tensor([0, 1])
    assert score(losses.CrossEntropyLoss([1, 3]), scores, y)["val_score"] == pytest.approx((1 / 8 + 3 * 9 / 8) / 4)
    binary = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0]))
    assert score(binary, scores.diff(), y[:, None].float())["val_score"] == pytest.approx((1 / 16 + 3 * 9 / 16) / 4)


@every_engine
def test_divergence_stops_with_a_remedy_and_finite_weights(engine):
    x = 100 * torch.randn(20, 5)
    loop = make_loop(MLP([5, 8, 1]), x, x[:, :1], optimizer="sgd", lr=1.0, schedule="constant", epochs=8, engine=engine)
    with pytest.raises(DivergedError, match=r"diverged: in epoch \d.*lower learning rate \(0.1 instead of 1\)"):
        loop.run(8)
    assert all(tensor.isfinite().all() for tensor in loop.members.tensors())
    assert all(math.isfinite(epoch["train_loss"]) for epoch in loop.history)


@every_loss
@pytest.mark.parametrize("stack", [True, False])
def test_an_epoch_never_reads_a_value(kind, stack):
    """On a GPU that would wait for the device, and a CUDA graph could not hold the step."""
    reads = ("_local_scalar_dense", "aten.item", "is_nonzero", "aten.nonzero", "masked_select", "lift_fresh")

    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert not any(name in str(operator) for name in reads), operator
            return operator(*args, **kwargs or {})

    model = nn.Sequential(MLP([5, 8, 3], dropout=0.1), nn.Identity() if stack else nn.Softmax(1))
    loop = make_loop(
        model, torch.randn(30, 5), target_for(kind, (30,), 3), kind(), 0.2, clip=1, members=2, device="cpu"
    )
    rates = rate_table(loop.job.settings, 0, 1, 1, loop.job.device)
    with torch.no_grad(), Forbid():
        (measures,) = loop._take(1, rates)
    assert measures.isfinite().all()


def test_the_data_is_held_once_and_memory_does_not_grow():
    def tensor_bytes():
        gc.collect()
        storages = (t.untyped_storage() for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter))
        return sum(
            {storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == "cpu"}.values()
        )

    model, (x, y) = MLP([500, 8, 3]), blobs(4000, 500)
    before = tensor_bytes()
    loop = make_loop(model, x, y, validation=0.1, epochs=20, device="cpu")
    loop.run(1)
    early = tensor_bytes()
    loop.run(19)
    assert tensor_bytes() == early
    assert early - before < x.nbytes / 5
