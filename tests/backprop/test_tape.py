import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mlp_torch import MLP, Rule, backpropagate, losses, register_rule
from mlp_torch.activations import ACTIVATIONS
from mlp_torch.backprop import NoRuleError, registry
from mlp_torch.backprop.layers import LAYER_RULES
from mlp_torch.backprop.norms import NORM_RULES
from tests.helpers import assert_matches_autograd, every_loss, random_case, random_layers, random_pointnet, target_for


def test_the_random_architectures_use_every_rule():
    chance = random.Random(0)
    used = [layer for _ in range(200) for layer in random_layers(chance, 2)]
    used += [layer for seed in range(60) for layer in random_pointnet(seed).modules()]
    assert set(map(type, used)) >= set(LAYER_RULES)


@every_loss
@pytest.mark.parametrize("corners", [False, True], ids=["smooth", "corners"])
def test_random_architectures_match_autograd(kind, corners, device):
    for seed in range(25):
        assert_matches_autograd(*random_case(seed, kind, corners), device)


WEIGHT = torch.tensor([0.5, 0.0, 2.0])
CLASSES = torch.tensor([0, 1, 2, 2, 1, 0])
SOFT = torch.arange(18.0).view(6, 3).sin().softmax(1)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (losses.CrossEntropyLoss(WEIGHT, 0.1), CLASSES),
        (losses.CrossEntropyLoss(WEIGHT, 0.1), SOFT),
        (losses.CrossEntropyLoss(), 2 * SOFT),
        (nn.CrossEntropyLoss(WEIGHT, ignore_index=2, label_smoothing=0.1), CLASSES),
        (nn.CrossEntropyLoss(label_smoothing=0.1), torch.tensor([0, -100, 2, 2, -100, 0])),
        (nn.CrossEntropyLoss(WEIGHT, reduction="sum"), SOFT),
        (nn.NLLLoss(WEIGHT, ignore_index=0), CLASSES),
        (nn.BCEWithLogitsLoss(WEIGHT, pos_weight=torch.tensor([3.0, 1, 0])), SOFT),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0, 1, 0])), SOFT.round()),
        (losses.HingeLoss(), SOFT > 0.3),
    ],
)
def test_loss_options_match_autograd(loss, y, device):
    assert_matches_autograd(MLP([4, 5, 3]), loss, torch.randn(6, 4), y, device)


@pytest.mark.parametrize("y", [torch.arange(8).view(2, 4) % 3, torch.linspace(0, 1, 24).view(2, 3, 4).softmax(1)])
def test_torchs_cross_entropy_keeps_its_classes_on_axis_1(y):
    assert_matches_autograd(MLP([5, 4]), nn.CrossEntropyLoss(WEIGHT), torch.randn(2, 3, 5), y)


def test_tied_frozen_and_repeated_layers(device):
    shared, tied, frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = shared.weight
    frozen.weight.requires_grad_(False)
    model = nn.Sequential(nn.Flatten(), shared, act := nn.Tanh(), tied, act, frozen, shared, nn.Dropout(0.5).eval())
    assert_matches_autograd(model, losses.MSELoss(), torch.randn(5, 2, 2), torch.randn(5, 4), device)


def test_torchvisions_mlp():
    from torchvision.ops import MLP as VisionMLP

    model = VisionMLP(4, [6, 3], dropout=0.2, inplace=False)
    assert_matches_autograd(model, nn.CrossEntropyLoss(), torch.randn(6, 4), CLASSES)


@every_loss
def test_neither_autograd_nor_its_operators_are_used(kind):
    called = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            called.append(str(operator))
            return operator(*args, **kwargs or {})

    layers = [activation.layer(**activation.variant) for activation in ACTIVATIONS.values()]
    model = nn.Sequential(nn.Linear(3, 3), *layers, nn.Dropout(), nn.Softmax(1), nn.LogSoftmax(1))
    with torch.inference_mode(), Record():
        tape = backpropagate(model, kind(), torch.randn(4, 3), target_for(kind, (4,), 3))
    assert set(tape.grads) == {"0.weight", "0.bias"}
    assert called
    assert not [name for name in called if "backward" in name]


def test_every_rule_has_both_formulas_as_text():
    tape = backpropagate(MLP([3, 4, 2], "silu"), losses.HingeLoss(), torch.randn(2, 3), torch.tensor([0, 1]))
    assert tape.nodes[1].rule.text(tape.nodes[1].module)[0] == "a = z·σ(z)"
    for kind, rule in registry.RULES.items():
        assert all(rule.text(kind(2, 2) if kind is nn.Linear else kind(2) if kind in NORM_RULES else kind()))


class Cube(nn.Module):
    def forward(self, x):
        return x**3


class CubeRule(Rule):
    def forward(self, layer, x):
        return x**3, x

    def backward(self, layer, x, grad):
        return grad * 3 * x**2


def test_a_users_rule_for_one_call_or_registered(monkeypatch):
    def case():
        return nn.Sequential(nn.Linear(4, 3), Cube()), losses.CrossEntropyLoss(), torch.randn(6, 4), CLASSES

    assert_matches_autograd(*case(), rules={Cube: CubeRule()})
    with pytest.raises(NoRuleError, match=r"'1' \(Cube\) has no rule"):
        backpropagate(*case())
    monkeypatch.setattr(registry, "RULES", dict(registry.RULES))
    register_rule(Cube, CubeRule)
    assert_matches_autograd(*case())


def test_a_rule_that_forgets_a_parameter_is_named():
    with pytest.raises(ValueError, match=r"must give 'weight' of layer '0' a gradient of shape \(3, 3\)"):
        backpropagate(MLP([3, 3]), losses.MSELoss(), SOFT, SOFT, rules={nn.Linear: CubeRule()})


class Subclass(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.insert(0, Subclass(3, 3)), r"'0' \(Subclass\) has no rule \(it may differ from Linear"),
        (lambda model: model[1].register_forward_hook(lambda *_: None), r"'1' \(ReLU\) has a hook"),
        (lambda model: model.register_forward_pre_hook(lambda *_: None), r"the model \(MLP\) has a hook"),
        (lambda model: model[2].register_full_backward_hook(lambda *_: None), "'2'.* has a hook"),
        (lambda model: model[0].weight.register_hook(lambda grad: 2 * grad), "'0.weight' has a gradient hook"),
        (lambda model: setattr(model[1], "forward", torch.sin), "replaced forward"),
        (lambda model: nn.utils.parametrizations.weight_norm(model[0]), "ParametrizedLinear"),
    ],
)
def test_what_the_rules_do_not_cover_is_named(change, message):
    change(model := MLP([3, 4, 3]))
    with pytest.raises(NoRuleError, match=message):
        backpropagate(model, losses.MSELoss(), SOFT, SOFT)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (losses.ZeroOneLoss(), "slope is 0.*hinge"),
        (losses.HingeLoss("none"), "needs one number"),
        (nn.MultiMarginLoss(), r"'loss' \(MultiMarginLoss\) has no rule"),
        (losses.HingeLoss, "instance"),
    ],
)
def test_losses_without_a_gradient_are_refused(loss, message):
    with pytest.raises(ValueError, match=message):
        backpropagate(MLP([3, 3]), loss, SOFT, CLASSES)
