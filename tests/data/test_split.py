import numpy as np
import pytest
import torch

from mlp_torch import MLP, fit
from mlp_torch.data.disk import stored
from mlp_torch.data.split import hold_out, hold_out_by_time, split_rows


def assert_apart(split, numbers):
    for kept, held in zip(split.training, split.validation, strict=True):
        assert len(held) and not set(numbers[kept].tolist()) & set(numbers[held].tolist())


@pytest.mark.parametrize("width", [3, 200])
@pytest.mark.parametrize("form", ["tensor", "disk", "integers"])
def test_copies_stay_on_one_side(width, form, folder):
    source = torch.randint(80, (400,))
    x = (1000 * torch.randn(80, width))[source]
    np.save("x.npy", x)
    x = {"tensor": x, "disk": stored("x", np.load("x.npy", mmap_mode="r")), "integers": x.int()}[form]
    assert_apart(split_rows([x], 0.2, 0, 3, source % 2), source)


def test_rows_that_differ_in_one_column_or_one_argument_are_no_copies():
    x = torch.zeros(100, 200)
    assert split_rows([x, torch.arange(100)], 0.1, 0, 1).by == "rows"
    x[:, 3] = torch.arange(100)
    assert torch.equal(split_rows([x], 0.1, 0, 1).validation[0], hold_out(100, 0.1, 0).validation[0])


def test_a_cloud_in_another_order_is_a_copy():
    clouds = torch.randn(40, 9, 3)
    assert_apart(split_rows([torch.cat([clouds, clouds.flip(1)])], 0.3, 0, 1, clouds=True), torch.arange(80) % 40)


def test_groups_that_share_a_row_stay_together():
    groups, x = np.arange(300) // 3, torch.randn(300, 2)
    x[150:180] = x[:30]
    joined = torch.from_numpy(np.where((groups >= 50) & (groups < 60), groups - 50, groups))
    assert_apart(split_rows([x], 0.25, 0, 4, groups=groups), joined)


def test_fit_shows_no_skill_on_repeated_coin_flips():
    x, y = torch.randn(300, 20).repeat(4, 1), torch.randint(2, (300,)).repeat(4)
    last = fit(MLP([20, 128, 2]), x, y, epochs=40, lr=0.01, validation=0.3).history[-1]
    assert last["train_loss"] < 0.05 and last["val_accuracy"] < 0.68


@pytest.mark.parametrize("classes", [np.arange(64) % 16, np.arange(64) % 2, np.r_[np.arange(56) % 2, 2:10]], ids=str)
def test_folds_are_disjoint_as_long_as_the_rows_last(classes):
    split = hold_out(64, 1 / 8, 0, torch.from_numpy(classes), members=8)
    held = torch.cat(split.validation).tolist()
    assert len(held) == len(set(held)) == (np.bincount(classes)[classes] > 1).sum()
    assert all(set(classes[kept.numpy()]) == set(classes) for kept in split.training)


def test_further_members_hold_out_earlier_stretches_and_no_row_is_lost():
    times = np.r_[np.random.default_rng(0).permutation(np.arange(80.0) // 2), np.nan]
    split = hold_out_by_time(times, 0.25, 5)
    spans = [(times[fold].min(), times[fold].max()) for fold in split.validation]
    assert spans == [(30, 39), (20, 29), (10, 19), (0, 9), (30, 39)]
    assert np.nanmax(times[split.training[0]]) == 29 and len(split.trained) == 81
