import subprocess
import sys
from functools import reduce

import pytest
import torch
from torch import nn

from mlp_torch import MLP, count_parameters, fit
from mlp_torch.activations import ACTIVATIONS


@pytest.mark.parametrize("network", [[3, 4, 2], MLP([3, 4, 2])], ids=["sizes", "module"])
def test_a_3_4_2_network_has_20_weights_and_6_biases(network):
    count = count_parameters(network)
    assert (count.weights, count.biases, count.total) == (20, 6, 26)


def test_count_leaves_out_absent_biases_and_counts_tied_weights_once():
    model = MLP([4, 4, 4], bias=False)
    model[2].weight = model[0].weight
    assert tuple(count_parameters(model)) == (16, 0)


def test_dropout_is_on_hidden_layers_only():
    assert [type(layer) for layer in MLP([3, 4, 2], dropout=0.5)] == [nn.Linear, nn.ReLU, nn.Dropout, nn.Linear]
    assert [type(layer) for layer in MLP([3, 2], dropout=0.5)] == [nn.Linear]


def test_a_linear_before_batch_norm_has_no_bias():
    assert MLP([3, 4, 2], norm="batch")[0].bias is None
    assert MLP([3, 4, 2], norm="layer")[0].bias is not None


def test_slices_and_loads_like_a_sequential():
    model, x = MLP([3, 4, 2]), torch.randn(5, 3)
    assert torch.equal(model[1:](model[:1](x)), model(x))
    plain = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    plain.load_state_dict(model.state_dict())
    assert torch.equal(plain(x), model(x))


def test_xor_needs_a_hidden_layer(device):
    x, y = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([0, 1, 1, 0])

    def right(sizes):
        model = fit(MLP(sizes, "tanh"), x, y, epochs=400, lr=0.05, validation=0, device=device).model
        return (model(x).argmax(1) == y).sum()

    assert right([2, 2]) <= 3
    assert right([2, 8, 2]) == 4


def test_identity_activations_make_one_linear_map(device):
    model = MLP([5, 7, 6, 4, 3], "identity").to(device, torch.float64)
    maps = [(layer.weight, layer.bias) for layer in model[::2]]
    weight, bias = reduce(lambda inner, outer: (outer[0] @ inner[0], outer[0] @ inner[1] + outer[1]), maps)
    x = torch.randn(9, 5, dtype=torch.float64, device=device)
    torch.testing.assert_close(model(x), x @ weight.T + bias, rtol=0, atol=1e-12)


def test_permuting_features_with_the_first_layers_columns_changes_nothing(device):
    model, x = MLP([6, 8, 3]).to(device, torch.float64), torch.randn(9, 6, dtype=torch.float64, device=device)
    before, order = model(x), [3, 5, 0, 1, 4, 2]
    assert not torch.allclose(model(x[:, order]), before)
    model[0].weight.data = model[0].weight.data[:, order]
    torch.testing.assert_close(model(x[:, order]), before, rtol=0, atol=1e-12)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.not_simulated
def test_works_in_other_peoples_code(activation, device):
    model, x = MLP([3, 4, 2], activation).to(device), torch.randn(2, 5, 3, device=device)
    expected = model(x.flatten(0, 1)).view(2, 5, 2)
    torch.compiler.reset()
    for found in (model(x), torch.vmap(model)(x), torch.compile(model, fullgraph=True, backend="aot_eager")(x)):
        torch.testing.assert_close(found, expected)
    with torch.autocast(device, torch.bfloat16):
        assert model(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3],), "input, hidden and output"),
        ((3,), "input, hidden and output"),
        (([3, 0, 2],), "at least 1, got 0"),
        (([3, 2.5],), "whole number"),
        (([3, 2], "rleu"), "did you mean 'relu'"),
        (([3, 2], "relu", 1.0), "dropout must be"),
        (([3, 2], "relu", 0.0, "group"), "norm must be one of"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        MLP(*arguments)


def test_modules_and_load_import_nothing_heavy():
    heavy = "{'lightning', 'triton', 'torchvision', 'matplotlib', 'mlp_torch.engine'}"
    code = f"import sys, torch; had = set(sys.modules); from mlp_torch import MLP, losses, load; print({heavy} & set(sys.modules) - had)"  # noqa: E501
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
