import math

import pytest
import torch
from torch.nn import functional as F

from mlp_torch import MLP, losses
from mlp_torch.losses import LOSSES, TRAINABLE, CrossEntropyLoss, MarginLoss
from mlp_torch.softmax import log_softmax, softmax
from tests.helpers import target_for

MARGIN = [name for name, kind in LOSSES.items() if issubclass(kind, MarginLoss)]
LN2, LN3 = math.log(2), math.log(3)
BY_HAND = {  # scores, target, losses
    "zero_one": ([2, 0, 0.5], [1, 1, -1], [0, 1, 1]),
    "squared": ([3, 0, 0.5], [1, 1, -1], [4, 1, 2.25]),
    "hinge": ([2, 1, 0.5], [1, 1, -1], [0, 0, 1.5]),
    "logistic": ([0, LN3, LN3], [1, 1, -1], [LN2, math.log(4 / 3), 2 * LN2]),
    "perceptron": ([2, 0, 0.5], [1, 1, -1], [0, 0, 0.5]),
    "mse": ([1, 2, 3], [1.0, 0.0, 3.5], [0, 4, 0.25]),
    "cross_entropy": ([[0, LN3], [0, LN3], [5, 5]], [0, 1, 1], [2 * LN2, math.log(4 / 3), LN2]),
}
IN_TORCH = {  # for labels ±1, or for cross-entropy 0/1
    "squared": lambda s, y: F.mse_loss(s, y.to(s.dtype)),
    "hinge": lambda s, y: F.margin_ranking_loss(s, torch.zeros_like(s), y, margin=1),
    "logistic": lambda s, y: F.soft_margin_loss(s, y.to(s.dtype)),
    "perceptron": lambda s, y: F.margin_ranking_loss(s, torch.zeros_like(s), y, margin=0),
    "mse": lambda s, y: F.mse_loss(s, y.to(s.dtype)),
    "cross_entropy": F.cross_entropy,
}


def case(name, rows, device="cpu"):
    return torch.randn(*rows, 4, device=device), target_for(TRAINABLE.get(name, losses.HingeLoss), rows, 4).to(device)


@pytest.mark.parametrize("name", LOSSES)
def test_values_worked_by_hand(name, device):
    scores, target, expected = BY_HAND[name]
    scores, expected = (torch.tensor(v, dtype=torch.float64, device=device) for v in (scores, expected))
    for reduction, reduced in (("none", expected), ("sum", expected.sum()), ("mean", expected.mean())):
        found = LOSSES[name](reduction=reduction)(scores, torch.tensor(target, device=device))
        torch.testing.assert_close(found, reduced, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", TRAINABLE)
def test_values_match_torch(name, device):
    scores, target = torch.randn(40, 2, dtype=torch.float64, device=device), torch.randint(2, (40,), device=device)
    if name != "cross_entropy":
        scores, target = scores[:, 0], 2 * target - 1
    torch.testing.assert_close(LOSSES[name]()(scores, target), IN_TORCH[name](scores, target), rtol=1e-12, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_options_match_torch(reduction, smoothing, weighted, soft, device):
    scores = torch.randn(20, 4, dtype=torch.float64, device=device)
    target = torch.rand_like(scores).softmax(1) if soft else torch.arange(20, device=device) % 4
    weight = torch.tensor([0.5, 0, 2, 1], dtype=torch.float64, device=device) if weighted else None
    expected = F.cross_entropy(scores, target, weight, reduction=reduction, label_smoothing=smoothing)
    found = CrossEntropyLoss(weight, smoothing, reduction)(scores, target)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("target", [torch.tensor([1]), torch.tensor([[0.0, 1, 0]])])
def test_cross_entropy_takes_huge_scores_and_ruled_out_classes(target):
    scores = torch.tensor([[1e4, 1e4, -math.inf]], requires_grad=True)
    loss = CrossEntropyLoss()(scores, target)
    loss.backward()
    assert loss.item() == pytest.approx(LN2)
    assert scores.grad.tolist() == [[0.5, -0.5, 0]]


@pytest.mark.parametrize(
    ("name", "margin", "value", "slope"),
    [
        ("hinge", 1, 0, 0),
        ("perceptron", 0, 0, -1),
        ("logistic", 0, LN2, -0.5),
        ("logistic", 200, 0, 0),
        ("logistic", -200, 200, -1),
    ],
)
def test_corners_and_extremes_in_float32(name, margin, value, slope, device):
    s, y = torch.tensor([float(margin)], device=device, requires_grad=True), torch.ones(1, device=device)
    loss = LOSSES[name]()(s, y)
    loss.backward()
    assert (loss.item(), s.grad.item(), LOSSES[name].backward(s, y).item()) == (pytest.approx(value), slope, slope)


@pytest.mark.parametrize("name", MARGIN)
def test_binary_labels_may_be_signs_bits_or_bools_in_either_shape(name):
    loss, scores, bits = LOSSES[name](), torch.randn(6), torch.tensor([0, 1, 1, 0, 1, 0])
    for labels in (bits, bits.bool(), bits.float(), bits.to(torch.uint8), bits[:, None]):
        for shaped in (scores, scores[:, None]):
            assert loss(shaped, labels) == loss(scores, 2 * bits - 1)


@pytest.mark.parametrize("name", MARGIN)
def test_an_invalid_label_gives_nan_in_its_row(name):
    loss = LOSSES[name](reduction="none")
    assert loss(torch.ones(3), torch.tensor([1, 2, 0.5])).isnan().tolist() == [False, True, True]
    assert loss(torch.ones(3, 4), torch.tensor([3, 4, -1])).isnan().tolist() == [False, True, True]


@pytest.mark.parametrize("name", MARGIN)
def test_a_nan_score_is_never_a_success(name):
    for scores in (torch.tensor([math.nan]), torch.tensor([[0.0, math.nan]])):
        loss = LOSSES[name]()(scores, torch.tensor([1]))
        assert loss == 1 if name == "zero_one" else loss.isnan()


def test_several_scores_are_one_versus_rest():
    scores, target = torch.tensor([[2.0, 0.5, -3], [0, 1, 0.5]]), torch.tensor([0, 2])
    assert losses.HingeLoss("none")(scores, target).tolist() == [0 + 1.5 + 0, 1 + 2 + 0.5]
    assert losses.ZeroOneLoss("none")(scores, target).tolist() == [0, 1]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.not_simulated
def test_works_in_other_peoples_code(name, device):
    loss, (scores, target) = LOSSES[name](reduction="none"), case(name, (3, 17), device)
    expected = loss(scores.flatten(0, 1), target.flatten(0, 1)).unflatten(0, (3, 17))
    torch.compiler.reset()
    for variant in (loss, torch.vmap(loss), torch.compile(loss, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(variant(scores, target), expected)
    torch.testing.assert_close(loss(scores[0, 0], target[0, 0]), expected[0, 0])
    assert loss(scores.double(), target).dtype == torch.float64
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(loss(scores.bfloat16(), target), loss(scores.bfloat16().float(), target))


@pytest.mark.parametrize("name", TRAINABLE)
@pytest.mark.not_simulated
def test_per_row_gradients_through_torch_func(name, device):
    model, loss, (x, y) = MLP([4, 5, 4]).to(device), TRAINABLE[name](), case(name, (6,), device)
    row_gradient = torch.func.grad(lambda p, x, y: loss(torch.func.functional_call(model, p, x), y))
    per_row = torch.vmap(row_gradient, (None, 0, 0))(dict(model.named_parameters()), x, y)
    loss(model(x), y).backward()
    torch.testing.assert_close(per_row["0.weight"].mean(0), model[0].weight.grad)


@pytest.mark.parametrize(
    ("loss", "scores", "target", "message"),
    [
        (losses.MSELoss(), torch.zeros(4, 1), torch.zeros(4), r"pass target\[:, None\]"),
        (losses.HingeLoss(), torch.zeros(4), torch.zeros(5), "shape"),
        (losses.HingeLoss(), torch.zeros(4, 3), torch.zeros(4), "must be integers"),
        (losses.HingeLoss(), torch.zeros(4).long(), torch.zeros(4), "floating point"),
        (CrossEntropyLoss(), torch.zeros(4, 3), torch.zeros(4), "must be integers"),
        (CrossEntropyLoss(), torch.zeros(4, 3), torch.zeros(4, 1).long(), "one class index per row"),
        (CrossEntropyLoss([1, 2]), torch.zeros(4, 3), torch.zeros(4).long(), "each of 3 classes"),
    ],
)
def test_wrong_shapes_and_dtypes_raise(loss, scores, target, message):
    with pytest.raises(ValueError, match=message):
        loss(scores, target)


@pytest.mark.parametrize("shape", [(3,), (2, 3), (40, 3), (2, 40, 3), (40, 20)])
def test_softmax_is_torchs_in_either_layout(shape):
    s = 30 * torch.randn(shape)
    torch.testing.assert_close((softmax(s), log_softmax(s)), (s.softmax(-1), s.log_softmax(-1)))
