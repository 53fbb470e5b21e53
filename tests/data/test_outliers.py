"""One wild cell neither erases its column nor ruins a regression, and a heavy tail is left as it is."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from mlp_torch import fit_table, load
from mlp_torch.data.clouds.scaling import CloudScaler
from mlp_torch.data.encoder import Encoder
from mlp_torch.data.outliers import far_targets, limits_of

QUICK = {"hidden": [32], "epochs": 30, "batch_size": 64}
X = np.random.default_rng(0).normal(size=(1200, 3))
Y = 50 + 10 * X[:, 0]


def with_cell(values, cell, place=6):
    values = values.copy()
    values.flat[place] = cell
    return values


@pytest.mark.parametrize(("cell", "row"), [(999999, 0), (-300, 1), (999999, 2), (1e200, 2)])  # row 2 is held out
def test_a_wild_feature_of_an_array(cell, row, cli):
    np.savez("wild.npz", x=with_cell(X, cell, 3 * row), y=Y), np.savez("clean.npz", x=X, y=Y)
    cli("train wild.npz --hidden 32 --epochs 30 --lr 0.01 --out run")
    assert json.loads(cli("evaluate run/model.ckpt clean.npz --json").out)["r2"] > 0.99


def test_a_wild_cell_in_a_mostly_zero_column_or_a_clouds_channel():
    flag = torch.from_numpy(with_cell((X[:, :1] > 1.8) * 1.0, 999999))
    encoded = Encoder.fit(flag, torch.arange(1200), [False])(torch.tensor([[0.0], [1.0]]).double())
    assert encoded.diff(dim=0).abs().max() > 0.5
    clouds = torch.randn(30, 20, 4).double()
    clouds[3, 4, 3] = 999999
    assert 0.9 < CloudScaler.fit(clouds, torch.arange(30), 20)(clouds)[0][..., 3].std() < 1.1


def test_ordinary_and_heavy_tailed_columns_have_no_wild_value():
    zeros = np.where(X[:, 0] > 2, np.exp(2 * X[:, 1]), 0)
    columns = np.column_stack([X, np.exp(2 * X), zeros, X[:, 0] > 2.5, 1e9 + X[:, 0], np.ones(1200)])
    assert limits_of(torch.from_numpy(columns), torch.arange(1200)) is None
    assert not any(map(far_targets, columns.T))


@pytest.mark.filterwarnings("ignore:.*determines")
def test_a_wild_target_is_refused_kept_or_tamed():
    def trained(cell, **options):
        return fit_table(pd.DataFrame(X).assign(y=with_cell(Y, cell)), "y", **QUICK, **options)

    with pytest.raises(ValueError, match=r"has the value 12345678, over 100 times.*--not-na 12345678$"):
        trained(12345678)
    assert trained(12345678, not_na=12345678).targets.mean > 10_000
    with pytest.warns(UserWarning, match="has the value 1500, far from all the rest"):
        assert trained(1500).evaluate(pd.DataFrame(X), Y)["r2"] > 0.98


def test_a_wild_target_of_an_array(cli):
    np.savez("a.npz", x=X, y=with_cell(Y, -99999))
    assert "--not-na -99999" in cli("train a.npz", 1).err
    cli("train a.npz --not-na -99999 --epochs 1")


def test_a_predictor_keeps_a_large_targets_digits(cli):
    np.savez("a.npz", x=X, y=1.7e9 + X[:, 0])
    cli("train a.npz --hidden 4 --epochs 2 --out run")
    predictor = load("run/model.ckpt")
    np.testing.assert_allclose(predictor(torch.from_numpy(X))[:, 0].detach(), predictor.predict(X), rtol=0, atol=1e-4)
