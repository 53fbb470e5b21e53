"""Each way of using the package, on the machine's GPU or else on a simulated one, beside the CPU."""

import copy
import json
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from mlp_torch import MLP, PointNet, fit, fit_table, load
from mlp_torch.engine.loop import Loop
from mlp_torch.recipe import Reading
from tests.helpers import blobs, flat, needs_triton, padded_clouds

pytestmark = [needs_triton, pytest.mark.usefixtures("gpu", "folder")]
FROZEN = Path(__file__).parents[1] / "format1"
CASES = {
    "fused": lambda: (MLP([5, 8, 6, 3], "tanh"), *blobs(40), {}),
    "fused members": lambda: (MLP([5, 8, 3], "silu"), *blobs(40), {"members": 2}),
    "manual": lambda: (MLP([5, 8, 3], "tanh"), *blobs(40), {"engine": "manual"}),
    "manual members": lambda: (MLP([5, 8, 3], "tanh"), *blobs(40), {"members": 2, "clip": 0.5}),
    "manual batch norm": lambda: (MLP([5, 8, 3], "tanh", norm="batch"), *blobs(40), {"members": 2}),
    "manual layer norm": lambda: (MLP([5, 8, 3], "tanh", norm="layer"), *blobs(40), {}),
    "manual PointNet": lambda: (PointNet([3, 8], [8, 3], "tanh"), padded_clouds(40), torch.arange(40) % 3, {}),
    "manual streamed": lambda: (MLP([5, 8, 3], "tanh"), *blobs(40), {"stream": True}),
    "autograd": lambda: (MLP([5, 8, 3], "tanh"), *blobs(40), {"engine": "autograd"}),
}


@pytest.mark.parametrize("name", CASES)
def test_fit_gives_the_cpus_result(name):
    model, x, y, options = CASES[name]()
    options |= {"epochs": 3, "lr": 0.1, "optimizer": "sgd"}  # an epoch is one batch, whose order does not matter
    found, expected = (fit(copy.deepcopy(model), x, y, device=device, **options) for device in ("cuda", "cpu"))
    assert (found.engine, found.device.type) == (name.split()[0], "cuda")
    assert found.history == [pytest.approx(epoch, rel=1e-4) for epoch in expected.history]
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), rtol=0, atol=1e-5)


def test_a_model_and_data_that_are_on_the_gpu_stay_there():
    model, (x, y) = MLP([5, 8, 3], norm="batch").cuda(), (tensor.cuda() for tensor in blobs(40))
    before = dict(os.environ)
    fit(model, x, y, epochs=30, lr=0.1, validation=0)
    assert all(tensor.is_cuda for tensor in model.state_dict().values())
    assert (model(x).argmax(1) == y).float().mean() > 0.9
    assert dict(os.environ) == before


def test_fit_table():
    frame = pd.DataFrame({"size": np.linspace(-1, 1, 60), "kind": ["p", "q", "r"] * 20})
    frame["y"] = np.where(frame["size"] > 0, "large", "small")
    model = fit_table(frame, "y", hidden=[8], epochs=8, lr=0.1, device="cuda", out="model.ckpt")
    assert (model.predict(frame) == frame["y"]).mean() > 0.9
    np.testing.assert_array_equal(load("model.ckpt").predict_proba(frame), model.predict_proba(frame))


@pytest.mark.parametrize("engine", ["fused", "manual"])
def test_train_resumes_and_its_model_is_used_on_a_cpu(engine, cli, monkeypatch):
    x, y = blobs(60)
    np.savez("data.npz", x=x, y=y)
    line = f"train data.npz --hidden 8 --epochs 4 --batch-size 32 --lr 0.1 --device cuda --engine {engine}"
    assert f"{engine} on cuda:0" in cli(f"{line} --out whole").out
    run = Loop.run
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "run", lambda loop, epochs: (signal.raise_signal(signal.SIGTERM), run(loop, 2))[1])
        cli(f"{line} --out cut", 143)
    cli(f"{line} --out cut --resume")
    assert torch.equal(flat(load("cut/model.ckpt")), flat(load("whole/model.ckpt")))
    assert all(b"cuda:" not in path.read_bytes() for path in Path("cut").glob("*.ckpt"))
    assert json.loads(cli("evaluate cut/model.ckpt data.npz --json").out)["accuracy"] > 0.8
    assert len(cli("predict cut/model.ckpt data.npz").out.splitlines()) == 61
    cli("export cut/model.ckpt --out weights.pt")
    assert all(tensor.is_cpu for tensor in torch.load("weights.pt").values())


def test_train_on_clouds(cli):
    line = "--point-hidden 8 --hidden 8 --epochs 2 --rotate all --jitter 0.1 --device cuda --out run"
    assert "manual on cuda:0" in cli(["train", str(FROZEN / "clouds.npz"), *line.split()]).out


@pytest.mark.parametrize(
    ("name", "data"),
    [("ensemble", "classes.npz"), ("regression", "numbers.npz"), ("pointnet", "clouds.npz"), ("table", "table.csv")],
)
def test_a_predictor_that_is_moved_to_the_gpu_answers_saves_and_exports(name, data):
    on_cpu, on_gpu = load(FROZEN / f"{name}.ckpt"), load(FROZEN / f"{name}.ckpt").cuda()
    examples = on_cpu.read(str(FROZEN / data), Reading())
    on_gpu.try_out()
    assert on_gpu(on_gpu.example(2)).is_cuda
    for x in (examples.x, examples.x.cuda()):
        found, expected = on_gpu.evaluate(x, examples.y), on_cpu.evaluate(examples.x, examples.y)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    on_gpu.save("model.ckpt"), on_gpu.export("weights.pt")
    assert torch.equal(flat(load("model.ckpt")), flat(on_cpu))
    assert b"cuda:" not in Path("model.ckpt").read_bytes() + Path("weights.pt").read_bytes()


def test_onnx_export_from_the_gpu():
    pytest.importorskip("onnxscript")
    runtime, predictor = pytest.importorskip("onnxruntime"), load(FROZEN / "mlp.ckpt").cuda()
    predictor.export("model.onnx")
    x = np.load(FROZEN / "classes.npz")["x"].astype("float32")
    scores = runtime.InferenceSession("model.onnx").run(["scores"], {"x": x})[0]
    np.testing.assert_allclose(scores, predictor.outputs(x), atol=1e-5)


def test_check(cli):
    assert "OK: no fault" in cli("check --norm batch --dropout 0.2 --device cuda").out


SWITCHES = {
    "fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "fp32_precision of all backends": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "set_float32_matmul_precision": lambda: torch.set_float32_matmul_precision("high"),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_of_torchs_switches_for_tf32(switch, cli):
    def weights():
        return flat(fit(copy.deepcopy(model), x, y, epochs=1, optimizer="sgd", lr=1.0, engine="fused").model)

    model, (x, y), backends = MLP([5, 8, 3], "tanh"), blobs(20), torch.backends
    exact = weights()
    try:
        SWITCHES[switch]()
        assert 1e-6 < (weights() - exact).abs().max() < 2e-2
        cli("train xor --hidden 4 --epochs 1 --batch-size 400 --engine manual --precision float32")
        assert backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
        backends.fp32_precision = backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"
