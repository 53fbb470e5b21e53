import gzip
import hashlib
import pickle
import struct
import urllib.request

import numpy as np
import pytest
import torch
from torchvision import datasets

from mlp_torch.data import vision
from mlp_torch.data.builtin import BUILT_IN
from mlp_torch.data.sources import read

IMAGES = np.arange(6 * 28 * 28).reshape(6, 28, 28).astype(np.uint8)


@pytest.fixture(autouse=True)
def no_internet(monkeypatch, folder):
    for kind in (datasets.MNIST, datasets.FashionMNIST):
        monkeypatch.setattr(kind, "mirrors", [(folder / "mirror").as_uri() + "/"])
    monkeypatch.setattr(datasets.CIFAR10, "url", (folder / "mirror" / "absent.tar.gz").as_uri())
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, max_hops: url)
    monkeypatch.setattr("torchvision.datasets.utils._urlretrieve", urllib.request.urlretrieve)  # it takes file: URLs


def idx_folder(path, suffix=".gz"):
    """Four training and two test images, in MNIST's format. Returns the files' names and checksums."""
    path.mkdir()
    for split, rows in (("train", slice(0, 4)), ("t10k", slice(4, 6))):
        for part, array in (("images-idx3", IMAGES[rows]), ("labels-idx1", np.arange(6, dtype=np.uint8)[rows])):
            content = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            (path / f"{split}-{part}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    return [(file.name, hashlib.md5(file.read_bytes()).hexdigest()) for file in path.iterdir()]


@pytest.mark.parametrize(("name", "sizes"), [("digits", (1442, 355)), ("xor", (800, 200)), ("spirals", (1600, 400))])
def test_built_in_splits_share_no_row(name, sizes):
    assert name in BUILT_IN
    training, test = ({row.numpy().tobytes() for row in read(name, test).x} for test in (False, True))
    assert (len(training), len(test)) == sizes
    assert not training & test


@pytest.mark.parametrize("suffix", [".gz", ""])
def test_a_plain_folder_is_read_and_left_alone(folder, suffix):
    idx_folder(folder / "plain", suffix)
    test = read("Fashion_MNIST", test=True, data_dir="plain")
    assert np.array_equal(test.x, IMAGES[4:])
    assert (test.y.tolist(), test.names[9]) == ([4, 5], "Ankle boot")
    assert len(list((folder / "plain").iterdir())) == 4


def test_download_on_demand_into_the_cache(folder, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    with pytest.raises(OSError, match=r"could not be downloaded.*--data-dir"):
        read("mnist")
    monkeypatch.setattr(datasets.MNIST, "resources", idx_folder(folder / "mirror"))
    assert np.array_equal(read("mnist").x, IMAGES[:4])
    assert (folder / "cache/mlp_torch/MNIST/raw").is_dir()
    assert not capsys.readouterr().out


def test_faults_in_a_plain_folder_are_named(folder, monkeypatch):
    idx_folder(folder / "plain")
    monkeypatch.setitem(vision._FIRST_LABELS, "0123", "fashion-mnist")
    with pytest.raises(ValueError, match="holds fashion-mnist, not mnist"):
        read("mnist", data_dir="plain")
    labels = folder / "plain/train-labels-idx1-ubyte.gz"
    labels.write_bytes(labels.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"train-labels-idx1-ubyte\.gz' is damaged"):
        read("fashion-mnist", data_dir="plain")
    labels.unlink()
    with pytest.raises(FileNotFoundError, match="lacks train-labels"):
        read("fashion-mnist", data_dir="plain")


@pytest.mark.parametrize("data_dir", [".", "cifar-10-batches-py"])
def test_cifar10(folder, monkeypatch, data_dir):
    (batches := folder / "cifar-10-batches-py").mkdir()
    batch = {"data": np.arange(2 * 3072).reshape(2, -1).astype(np.uint8), "labels": [1, 0], "label_names": ["a", "b"]}
    for name in ("test_batch", "batches.meta"):
        (batches / name).write_bytes(pickle.dumps(batch))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    test = read("cifar10", test=True, data_dir=data_dir)
    assert (test.x.shape, test.y.tolist(), test.names) == ((2, 32, 32, 3), [1, 0], ["a", "b"])


def test_an_npz_may_be_compressed_and_have_capitals_bytes_and_extras():
    np.savez_compressed("data.npz", X=np.eye(2, dtype=">f2"), y=[b"caf\xc3\xa9", b"tea"], notes=np.array([{}]))
    examples = read("data.npz")
    assert torch.equal(examples.x, torch.eye(2).half())
    assert examples.y.tolist() == [["café"], ["tea"]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": [1], "y": [1]}, r"no array named x \(it has: x_train, y\)"),
        ({"x": [[1], [2]], "y": [1]}, "x has 2 rows but y has 1"),
        ({"x": [[1], [np.nan]], "y": [1, 2]}, "x holds NaN at row 1"),
        ({"x": [[1], [2]], "y": [np.nan, 2]}, "y holds NaN at row 0"),
        ({"x": [["a"]], "y": [1]}, "real numbers"),
        ({"x": [[1]], "y": np.array(["a"], object)}, "Python objects"),
        ({"x": [[1]], "y": [[[1]]]}, r"\(rows,\) or \(rows, targets\)"),
    ],
)
def test_faults_in_an_npz_are_named(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(ValueError, match=f"data.npz: .*{message}"):
        read("data.npz")


def test_a_cut_or_altered_npz_is_right_or_refused(folder):
    np.savez_compressed("whole.npz", x=np.arange(40.0).reshape(20, 2), y=np.arange(20))
    whole, refused = (folder / "whole.npz").read_bytes(), 0
    for place in range(len(whole)):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :]):
            (folder / "data.npz").write_bytes(content)
            try:
                examples = read("data.npz")
            except ValueError:
                refused += 1
            else:
                assert (examples.x.sum(), examples.y.sum()) == (780, 190)
    assert refused > len(whole)


@pytest.mark.parametrize(
    ("source", "message"),
    [("digit", "did you mean 'digits'"), ("gone.npz", "no file"), (".", "pass the folder as --data-dir")],
)
def test_unknown_sources(source, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(source)
