"""Each usual mistake, planted in every rule in turn, is caught, named and pinned on its node. Nothing else is."""

import itertools

import pytest
import torch
from torch import nn

from mlp_torch import MLP, Rule, check_gradients, losses
from mlp_torch.activations import ACTIVATIONS
from mlp_torch.augment import Augment
from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.backprop.registry import RULES
from mlp_torch.masked import Masked, MaskedBatchNorm, MaskedMaxPool, MaskedSequential, ZeroPadding
from tests.helpers import loss_id, padded_clouds, random_case, random_pointnet, target_for

ROWS = WIDTH = 4  # square, so that a transposed gradient has the right shape

# Each takes the right gradient as a function of the incoming one, and the words that must describe the result.
MISTAKES = {
    "sign": (lambda right, g: -right(g), "wrong sign"),
    "factor": (lambda right, g: 0.5 * right(g), "constant factor of 0.5"),
    "one percent": (lambda right, g: 1.01 * right(g), "constant factor of 1.01"),
    "times batch": (lambda right, g: ROWS * right(g), "4, the batch size"),
    "over batch": (lambda right, g: right(g) / ROWS, "1/4: divided by the batch size"),
    "transposed": (lambda right, g: torch.atleast_2d(right(g)).mT, "transposed|wrong shape"),
    "shape": (lambda right, g: right(g).sum(0), "wrong shape"),
    "ignored": (lambda right, g: right(torch.ones_like(g)), "incoming gradient is ignored"),
    "not finite": (lambda right, g: right(g) / 0, "not finite"),
    "one element": (
        lambda right, g: right(g) * (1 + 0.01 * (right(g) == right(g).flatten()[right(g).abs().argmax()])),
        "",
    ),
    "exception": (lambda right, g: right(g).nonsense, "raised AttributeError"),
}


class Mutant(Rule):
    """A right rule with one gradient spoilt, for one layer only."""

    def __init__(self, rule, part, spoil):
        self.rule, self.part, self.spoil = rule, part, spoil

    def forward(self, layer, *inputs):
        return self.rule.forward(layer, *inputs)

    def backward(self, layer, saved, grad):
        return self._gradient(layer, "input", lambda g: self.rule.backward(layer, saved, g), grad)

    def parameter_gradients(self, layer, saved, grad):
        return {
            name: self._gradient(layer, name, lambda g, n=name: self.rule.parameter_gradients(layer, saved, g)[n], grad)
            for name, _ in layer.named_parameters()
        }

    def _gradient(self, layer, part, right, grad):
        return self.spoil(right, grad) if part == self.part and hasattr(layer, "planted") else right(grad)


NORMS = {
    "LayerNorm": lambda: nn.LayerNorm(WIDTH),
    "BatchNorm1d": lambda: nn.BatchNorm1d(WIDTH),
    "BatchNorm1d in evaluation": lambda: nn.BatchNorm1d(WIDTH).eval(),
    "MaskedBatchNorm": lambda: MaskedBatchNorm(WIDTH),
}
SITES = {
    **{f"Linear {part}": (lambda: nn.Linear(WIDTH, WIDTH), part) for part in ("input", "weight", "bias")},
    **{name: (lambda a=a: a.module(), "input") for name, a in ACTIVATIONS.items()},
    **{k.__name__: (lambda k=k: k(1), "input") for k in (nn.Softmax, nn.LogSoftmax, nn.Flatten)},
    "Dropout": (lambda: nn.Dropout(0.3), "input"),
    **{f"{name} {part}": (make, part) for name, make in NORMS.items() for part in ("input", "weight", "bias")},
    "ZeroPadding": (ZeroPadding, "input"),
    "MaskedMaxPool": (MaskedMaxPool, "input"),
    "Augment": (lambda: Augment("all", 0.1), "input"),
    **{loss_id(kind): (kind, "input") for kind in LOSS_RULES},
}


def test_every_rule_has_a_site():
    assert {type(make()) for make, _ in SITES.values()} == set(RULES)


@pytest.mark.parametrize("site", SITES)
def test_every_mistake_in_every_rule(site, device):
    make, part = SITES[site]
    planted = make()
    planted.planted, is_loss = True, type(planted) in LOSS_RULES
    loss = planted if is_loss else losses.MSELoss()
    layers = [nn.Linear(WIDTH, WIDTH), nn.Tanh() if is_loss else planted, nn.Linear(WIDTH, WIDTH)]
    x, y = torch.randn(ROWS, WIDTH), target_for(type(loss), (ROWS,), WIDTH)
    if on_clouds := isinstance(planted, Masked | Augment):
        x = (torch.randn(ROWS, WIDTH, WIDTH), ~torch.eye(WIDTH, dtype=torch.bool))
        layers += [] if isinstance(planted, MaskedMaxPool) else [MaskedMaxPool()]
    model = (MaskedSequential if on_clouds else nn.Sequential)(*layers).to(device)
    for name, (spoil, words) in MISTAKES.items():
        report = check_gradients(model, loss, x, y, rules={type(planted): Mutant(RULES[type(planted)], part, spoil)})
        assert (report.ok, report.failures) == (False, ["loss" if is_loss else "1"]), name
        failed = {row.quantity: row.finding.note for row in report.rows if row.status == "fail"}
        note = failed.pop(f"∂ {part}")
        assert not failed or name == "exception"  # which takes a layer's other parameter with it
        assert any(word in note for word in words.split("|")), (name, note)


def test_no_false_alarm_in_500_correct_networks():
    """Of every four, one has inputs exactly on corners and one has saturated units."""
    seen = set()
    for seed, kind in zip(range(500), itertools.cycle([*LOSS_RULES, losses.HingeLoss])):
        model, loss, x, y = random_case(seed, kind, corners=seed % 4 == 1)
        if seed % 4 == 2:
            model, x = nn.Sequential(MLP([x.shape[-1]] * 2), nn.Sigmoid(), model), 300 * x
        report = check_gradients(model, loss, x, y, seed=seed)
        assert report.ok, f"seed {seed}\n{report}"
        seen |= {row.status for row in report.rows}
    assert seen == {"pass", "corner", "zero"}


def test_no_false_alarm_in_60_pointnets():
    """The padding is NaN, and in every third the points are repeated, so that every max is a tie."""
    for seed in range(60):
        model = random_pointnet(seed)
        x = padded_clouds(channels=model.arguments["point_sizes"][0])
        x = tuple(torch.cat([part, part], 1) for part in x) if seed % 3 == 0 else x
        report = check_gradients(model, "cross_entropy", x, torch.arange(5) % 3, seed=seed)
        assert report.ok, f"seed {seed}\n{report}"
