"""A predictor in forms that need nothing of this package: an ONNX graph, or a plain `state_dict`."""

import hashlib
import io
import json
import os
from contextlib import suppress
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
    model = io.BytesIO()
    use = write_graph(predictor, model, dtype) if path.suffix.lower() == ".onnx" else write_weights(predictor, model)
    notes = use | notes | {"sha256": hashlib.sha256(model.getbuffer()).hexdigest()}
    with replacing(path, "wb") as file, replacing(f"{path}.json", "w", encoding="utf-8") as text:
        file.write(model.getbuffer())
        json.dump(notes, text, indent=1, ensure_ascii=False, default=Tensor.tolist)
    return notes


def is_export(path: Path) -> bool:
    """Whether `export` wrote this file, as the checksum in the JSON file beside it shows."""
    with open(path, "rb") as file:
        return _notes(Path(f"{path}.json")).get("sha256") == hashlib.file_digest(file, "sha256").hexdigest()


def describes_export(path: Path) -> bool:
    return {"features", "targets", "loss", "sha256"} <= _notes(path).keys()


def _notes(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(notes := json.loads(path.read_bytes()), dict):
            return notes
    return {}
