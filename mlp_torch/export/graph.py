"""A predictor as an ONNX graph, with its scaling inside and any number of rows."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import IO, TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mlp_torch.checks import one_of
from mlp_torch.data.clouds.scaling import CloudScaler
from mlp_torch.data.targets import Classes

if TYPE_CHECKING:
    from mlp_torch.predictor import Predictor

MOST_BYTES = 2**31 - 2**20  # of one protobuf message


class _Graph(nn.Module):
    def __init__(self, predictor: "Predictor") -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        predictor, targets = self.predictor, self.predictor.targets
        scores = predictor.model(*predictor.inputs(x.double()))
        if not isinstance(targets, Classes):
            return {"prediction": targets.restore(scores.double())}
        link = predictor.link
        chances = {"probabilities": torch.cat(targets.distributions(scores, link), 1)} if link else {}
        return {"scores": scores, **chances, "label_index": targets.choices(scores)}


def write_graph(predictor: "Predictor", file: IO[bytes], dtype: str | None) -> dict[str, Any]:
    """Returns the graph's input and outputs. The input is float32 unless that would have blurred the training data."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise ValueError("ONNX export needs two more packages; run pip install onnx onnxscript")
    if sum(tensor.nbytes for tensor in predictor.state_dict().values()) > MOST_BYTES:
        raise ValueError("an ONNX file holds at most 2 GB; export a state_dict to .pt instead")
    dtype = one_of(
        "dtype", dtype or ("float64" if predictor.scaler.needs_float64 else "float32"), ("float32", "float64")
    )
    graph = _Graph(copy.deepcopy(predictor).cpu()).eval()
    example = graph.predictor.example(3).to(getattr(torch, dtype))
    free = {0: "rows", 1: "points"} if isinstance(predictor.scaler, CloudScaler) else {0: "rows"}
    with torch.no_grad(), _quiet():
        outputs = list(graph(example))
        program: Any = torch.onnx.export(
            graph,
            (example,),
            input_names=["x"],
            output_names=outputs,
            dynamic_shapes=(free,),
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output):
        part.ClearField("metadata_props")  # the exporter's stack traces, with this machine's paths
    file.write(model.SerializeToString())
    shape = [free.get(axis, size) for axis, size in enumerate(example.shape)]
    return {"input": {"name": "x", "dtype": dtype, "shape": shape}, "outputs": outputs}


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
