"""A predictor in forms that need nothing of this package: an ONNX graph, or a plain `state_dict`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mlp_torch.checkpoint import replacing
from mlp_torch.export.graph import write_graph
from mlp_torch.export.weights import write_weights

if TYPE_CHECKING:
    from mlp_torch.predictor import Predictor


def export(predictor: "Predictor", path: str | os.PathLike[str], dtype: str | None = None) -> dict[str, Any]:
    """Write `path`, and beside it as `path`.json how to use it, which is also returned."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".onnx", ".pt", ".pth"):
        raise ValueError(f"a model is exported as .onnx, or as a state_dict in .pt, got {str(path)!r}")
    if dtype and path.suffix.lower() != ".onnx":
        raise ValueError("dtype is that of an ONNX graph's input; drop it, or export to .onnx")
    content = predictor.content()
    notes: dict[str, Any] = {key: content[key] for key in ("features", "table", "targets", "loss") if key in content}
    with replacing(path, "wb") as file:
        notes = (
            write_graph(predictor, file, dtype) if path.suffix.lower() == ".onnx" else write_weights(predictor, file)
        ) | notes
        with replacing(f"{path}.json", "w", encoding="utf-8") as text:
            json.dump(notes, text, indent=1, ensure_ascii=False, default=Tensor.tolist)
    return notes
