import os
import re
import shutil
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from mlp_torch import MLP, Ensemble, ManualBackward, Rule, backpropagate, check_gradients, draw, losses
from mlp_torch.activations import ACTIVATIONS
from tests.helpers import every_loss, target_for

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = "<script>document['title']=\"ran\"</script>&amp;'\x07 層層層層層層層層層層層層"


def texts(drawing):
    return [" ".join(node.text.split()) for node in ElementTree.fromstring(drawing.svg).iter(f"{SVG}text")]


def under(drawing, heading, rows):
    """The numbers on the lines after a heading."""
    lines = texts(drawing)
    start = lines.index(heading) + 1
    return torch.tensor([[float(cell) for cell in line.split()] for line in lines[start : start + rows]])


def tape_of(model, rows=2, kind=losses.CrossEntropyLoss):
    first, last = (m for m in [[m for m in model.modules() if isinstance(m, nn.Linear)][n] for n in (0, -1)])
    return backpropagate(
        model, kind(), torch.randn(rows, first.in_features), target_for(kind, (rows,), last.out_features)
    )


class Broken(Rule):
    forward_text, backward_text = "a <= b & 'c'", HOSTILE

    def forward(self, layer, z):
        return z.relu(), z

    def backward(self, layer, z, grad):
        raise ValueError(HOSTILE * 5)


def hostile_report():
    model = nn.Sequential(nn.Linear(3, 4))
    model.add_module(HOSTILE, nn.ReLU())
    return check_gradients(model, "cross_entropy", torch.randn(2, 3), [0, 1], rules={nn.ReLU: Broken})


def test_the_numbers_are_the_tapes_even_after_the_weights_move(device):
    model, x = MLP([3, 4, 2], "tanh").to(device), torch.randn(2, 3, device=device)
    tape = backpropagate(model, losses.CrossEntropyLoss(), x, torch.tensor([1, 0], device=device))
    weight = model[0].weight.detach().clone()
    nn.init.zeros_(model[0].weight)
    first, hidden, last, _ = tape.nodes
    expected = {
        "x (2×3)": x,
        "W₁ (4×3)": weight,
        "u₁ (2×4)": x @ weight.T,
        "z₁ (2×4)": first.output,
        "a₁ (2×4)": hidden.output,
        "p (2×2)": last.output.softmax(1),
        "y (2×2)": 1 - torch.eye(2),
        "L": tape.loss,
        "∂z₂ = (p − y) / 2": last.grad_output,
        "∂b₂ = Σ ∂z₂": tape.grads["2.bias"],
        "∂W₂ = ∂u₂ᵀ·a₁": tape.grads["2.weight"],
        "∂a₁ = ∂u₂·W₂": last.grad_input,
        "∂z₁ = ∂a₁ · (1 − a₁²)": hidden.grad_input,
        "∂W₁ = ∂u₁ᵀ·x": tape.grads["0.weight"],
        "∂x = ∂u₁·W₁": tape.grad_input,
    }
    for heading, tensor in expected.items():
        tensor = torch.atleast_2d(tensor).cpu()
        torch.testing.assert_close(under(draw(tape), heading, len(tensor)), tensor, rtol=5.1e-3, atol=0)


def test_a_large_tensor_is_summarised():
    tape = tape_of(MLP([30, 40, 2]), rows=50)
    grad = tape.grads["0.weight"]
    assert f"from {grad.min():.3g} to {grad.max():.3g}" in texts(draw(tape))
    assert len(draw(tape).svg) < 20_000


@every_loss
def test_every_loss_and_activation_is_drawn_in_the_drawings_own_symbols(kind):
    layers = [activation.layer(**activation.variant) for activation in ACTIVATIONS.values()]
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(3, 3, bias=False), *layers, nn.Dropout(), nn.Softmax(1), nn.LogSoftmax(1)
    )
    lines = texts(draw(tape_of(model, kind=kind)))
    values = [found[1] for line in lines if (found := re.fullmatch(r"(\S+) \(\d×3\)", line))]
    gradients = [found[1] for line in lines if (found := re.match(r"∂(\S+) = ", line))]
    assert len(set(values)) == len(values)
    assert set(values) - set(gradients) <= {"y", "p"}


def test_a_report_marks_the_half_of_a_linear_that_is_at_fault():
    model, x = MLP([3, 4, 2]), torch.randn(2, 3)
    grads = backpropagate(model, losses.CrossEntropyLoss(), x, torch.tensor([0, 1])).grads
    lines = texts(draw(check_gradients(model, "cross_entropy", x, [0, 1], grads=grads | {"2.bias": -grads["2.bias"]})))
    assert lines[lines.index("2: bias") + 2] == "FAIL ∂ 2.bias: wrong sign"
    assert lines.count("pass") == 6


def test_a_model_without_rules_is_drawn_from_autograd():
    model, x = MLP([3, 4, 2], norm="layer"), torch.randn(2, 3, requires_grad=True)
    drawing = draw(check_gradients(model, nn.MultiMarginLoss(), x, [0, 1]))
    nn.MultiMarginLoss()(model(x), torch.tensor([0, 1])).backward()
    torch.testing.assert_close(under(drawing, "∂x = ∂u₁·W₁", 2), x.grad, rtol=5.1e-3, atol=0)
    assert "1: LayerNorm" in texts(drawing)


def test_the_neuron_view_counts_and_draws_every_connection():
    drawing = draw(tape_of(MLP([3, 4, 2])), "neurons")
    shapes = [node.tag.removeprefix(SVG) for node in ElementTree.fromstring(drawing.svg)]
    assert (shapes.count("circle"), shapes.count("path")) == (9, 20)
    assert {"20 weights + 6 biases = 26 parameters", "3×4 = 12 weights", "2 biases"} <= set(texts(drawing))


def test_a_wrapped_model_is_drawn_as_the_model():
    assert draw(ManualBackward(model := MLP([3, 4, 2]))).svg == draw(model).svg


def test_bad_requests(folder):
    with pytest.raises(ValueError, match=r"\.svg or \.html"):
        draw(MLP([3, 2])).save("graph.png")
    with pytest.raises(ValueError, match="backpropagate"):
        draw(MLP([3, 2]), "graph")
    with pytest.raises(ValueError, match="Linear layers"):
        draw(nn.ReLU())


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright  # which the CUDA tests in this file do without

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


def test_the_page_steps_forward_and_then_backward(browser, folder):
    draw(tape_of(MLP([3, 4, 2]))).save("graph.html")
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "graph.html").as_uri())

    def shown():
        return [page.locator("text", has_text=label).first.is_visible() for label in ("u₁ (2×4)", "∂W₂ =", "∂x =")]

    assert shown() == [False, False, False]
    page.click("#next")
    assert shown() == [True, False, False]
    captions = []
    for _ in range(20):
        page.keyboard.press("ArrowRight")
        captions.append(page.inner_text("#caption"))
    assert [caption.split()[4] for caption in captions[:14]] == ["Forward,"] * 6 + ["Backward,"] * 8
    assert captions[-1].startswith("Step 16 of 16.")
    assert shown() == [True, True, True]
    page.keyboard.press("ArrowLeft")
    assert shown() == [True, True, False]
    page.click("#first")
    assert shown() == [False, False, False]
    assert len(requests) == 1


def test_names_stay_text(browser):
    drawing, page = draw(hostile_report()), browser.new_page()
    assert "a <= b & 'c'" in texts(drawing)
    page.set_content(drawing.html)
    page.keyboard.press("End")
    assert (page.title(), page.locator("script").count()) == ("Forward and backward pass", 1)
    assert "<script>document" in page.locator("svg").text_content()


MEASURE = """() => {
  const svg = document.querySelector("svg"), all = (tags) => [...svg.querySelectorAll(tags)];
  const box = (node) => { const b = node.getBBox(); return [b.x, b.y, b.x + b.width, b.y + b.height]; };
  const colour = (node) => getComputedStyle(node).fill.match(/\\d+/g).map(Number);
  return {
    size: [svg.width.baseVal.value, svg.height.baseVal.value],
    labels: all("text").map((node) => [node.textContent, box(node), colour(node)]),
    frames: all("rect").map((node) => [box(node), colour(node)]),
    marks: all("path, polygon, circle").map(box),
  };
}"""


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def inside(a, b):
    return b[0] <= a[0] and b[1] <= a[1] and a[2] <= b[2] and a[3] <= b[3]


def contrast(one, other):
    def luminance(colour):
        return sum(w * (c / 255) ** 2.2 for w, c in zip((0.2126, 0.7152, 0.0722), colour, strict=True)) + 0.05

    return max(luminance(one) / luminance(other), luminance(other) / luminance(one))


DRAWINGS = {
    "small": lambda: draw(tape_of(MLP([6, 6, 6], "gelu_tanh", 0.2), 6, nn.BCEWithLogitsLoss)),
    "ten hidden layers": lambda: draw(tape_of(MLP([4] * 11 + [3], "sigmoid"))),
    "large": lambda: draw(tape_of(MLP([784, 256, 10]), 128)),
    "hostile report": lambda: draw(hostile_report()),
    "neurons": lambda: draw(MLP([1, 1])),
    "ten hidden layers of neurons": lambda: draw(MLP([784, *[12] * 10, 3])),
}


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("name", DRAWINGS)
def test_no_label_overlaps_is_clipped_or_is_hard_to_see(browser, name, scheme):
    page = browser.new_page(color_scheme=scheme)
    page.set_content(DRAWINGS[name]().svg)
    found = page.evaluate(MEASURE)
    assert (found["frames"][0][1] == [255] * 3) == (scheme == "light")
    for n, (label, box, colour) in enumerate(found["labels"]):
        assert inside(box, (0, 0, *found["size"])), label
        assert not any(overlap(box, other) for _, other, _ in found["labels"][:n]), label
        assert not any(overlap(box, mark) for mark in found["marks"]), label
        behind = [(frame, fill) for frame, fill in found["frames"] if overlap(box, frame)]
        assert all(inside(box, frame) and contrast(colour, fill) >= 4.5 for frame, fill in behind), label


class Skipping(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    "model",
    [
        Skipping(nn.Linear(3, 3), nn.Linear(3, 3)),
        nn.Sequential(nn.Linear(3, 3), Skipping(nn.Linear(3, 3)), nn.Linear(3, 3)),
        Ensemble([MLP([3, 3]), MLP([3, 3])]),
        nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 1, 3, padding=1), nn.Flatten(), nn.Linear(3, 3)),
    ],
)
def test_the_neuron_view_refuses_a_wiring_that_it_would_not_show(model):
    for subject in (model, check_gradients(model, "mse", torch.randn(2, 3), torch.randn(2, 3))):
        with pytest.raises(ValueError, match="shows a chain of Linear layers"):
            draw(subject, "neurons")
