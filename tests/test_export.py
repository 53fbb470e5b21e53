import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from mlp_torch import load
from mlp_torch.cli import main
from mlp_torch.recipe import Reading

RUNS = {
    "mlp": "rows.npz --norm layer --activation gelu_tanh",
    "ensemble": "rows.npz --members 3 --norm batch",
    "logistic ensemble": "labels.npz --members 2",
    "hinge": "rows.npz --loss hinge",
    "regression far from 0": "numbers.npz --activation silu",
    "pointnet": "clouds.npz --point-hidden 8 16",
    "pointnet ensemble": "clouds.npz --point-hidden 8 16 --norm batch --rotate z --members 2",
    "table": "table.csv --target y",
}


@pytest.fixture(scope="module", params=RUNS)
def trained(request, tmp_path_factory):
    """A predictor, and input for it."""
    folder, chance = tmp_path_factory.mktemp("export"), np.random.default_rng(0)
    x, y = chance.normal(3, 2, size=(60, 2, 2)).astype(np.float32), np.array(["a", "b", "c"] * 20)
    clouds = chance.normal(size=(60, 20, 4)).astype(np.float32)
    clouds[::2, 11:] = np.nan
    np.savez(folder / "rows.npz", x=x, y=y), np.savez(folder / "labels.npz", x=x, y=x[:, 0] > 3)
    (
        np.savez(folder / "numbers.npz", x=x.astype(float) + 1e9, y=10 * x[:, 1]),
        np.savez(folder / "clouds.npz", x=clouds, y=y),
    )
    rows = [f"{x[n, 0, 0] if n % 9 else ''},{'pqrs'[n % 4]},2020-01-{n % 28 + 1:02},{y[n]}\n" for n in range(60)]
    (folder / "table.csv").write_text("size,kind,day,y\n" + "".join(rows))
    data, *options = RUNS[request.param].split()
    assert (
        main(["train", str(folder / data), *options, "--hidden", "8", "--epochs", "5", "--out", str(folder / "run")])
        == 0
    )
    predictor = load(folder / "run/model.ckpt")
    return predictor, predictor.read(str(folder / data), Reading()).x


def test_onnx_runtime_reproduces_predict(trained, folder):
    predictor, x = trained
    predictor.export("model.onnx")
    notes, session = json.loads(Path("model.onnx.json").read_text()), onnxruntime.InferenceSession("model.onnx")
    assert b"mlp_torch" not in Path("model.onnx").read_bytes()
    far = session.run(None, {"x": (1000 * x).numpy().astype(notes["input"]["dtype"])})[0]
    np.testing.assert_allclose(far, predictor(1000 * x).detach(), rtol=0, atol=1e-5 * max(1, abs(far).max()))
    for part in (x[:1], x, x[:7, :9] if x.shape[1] == 20 else x[:7]):
        found = dict(
            zip(notes["outputs"], session.run(None, {"x": part.numpy().astype(notes["input"]["dtype"])}), strict=True)
        )
        expected = predictor.predict(part)
        if "prediction" in found:
            np.testing.assert_allclose(found["prediction"], expected, rtol=0, atol=1e-5)
            continue
        np.testing.assert_allclose(found["scores"], predictor(part).detach(), rtol=0, atol=1e-5)
        labels = [
            np.array(each)[index]
            for each, index in zip(notes["targets"]["labels"], found["label_index"].T, strict=True)
        ]
        assert (np.stack(labels, 1) == expected.reshape(len(part), -1)).all()
        if predictor.link:
            chances = predictor.probabilities(predictor.outputs(part))
            np.testing.assert_allclose(
                found["probabilities"], np.hstack(chances) if isinstance(chances, list) else chances, rtol=0, atol=1e-5
            )


def test_the_state_dict_loads_into_stock_layers(trained, folder):
    predictor, x = trained
    predictor.export("weights.pt")
    network = eval(json.loads(Path("weights.pt.json").read_text())["python"], {"nn": nn}).eval()
    network.load_state_dict(torch.load("weights.pt", weights_only=True))
    inputs = predictor.inputs(x[1::2])[0]  # clouds without padding
    members = (
        (network, predictor.model.members) if isinstance(network, nn.ModuleList) else ([network], [predictor.model])
    )
    for stock, ours in zip(*members, strict=True):
        assert type(stock) is nn.Sequential
        torch.testing.assert_close(stock(inputs), ours(inputs), rtol=0, atol=1e-5)


def test_the_command(folder, capsys):
    shutil.copy(Path(__file__).parents[1] / "checkpoints/xor.ckpt", "xor.pt")
    for line, status, words in [
        ("xor.pt", 0, "xor.onnx, xor.onnx.json\ninput       x, float32 of shape (rows, 2), unscaled"),
        ("xor.pt --out plain.pth", 0, "nn.Linear(in_features=2,"),
        ("xor.pt --format state_dict", 1, "would replace this command's own input"),
        ("xor.pt --out a.txt", 1, "exported as .onnx, or as a state_dict in .pt"),
        ("xor.pt --out a.pt --format onnx", 1, "change one"),
        ("xor.pt --out nowhere/a.pt", 1, "cannot write"),
    ]:
        assert main(["export", *line.split()]) == status
        assert words in "".join(capsys.readouterr())
