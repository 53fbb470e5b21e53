"""`mlp-torch export`."""

from pathlib import Path

from mlp_torch.cli.report import lines
from mlp_torch.export import export
from mlp_torch.predictor import load


def run(checkpoint: str, out: str | None, format: str | None, dtype: str | None) -> int:
    suffixes = (".pt", ".pth") if format == "state_dict" else (".onnx",)
    path = Path(out).expanduser() if out else Path(checkpoint).with_suffix(suffixes[0])
    if format and path.suffix.lower() not in suffixes:
        raise ValueError(f"--format {format} is written to a {suffixes[0]} file, but --out is {out!r}; change one")
    if path.resolve() == Path(checkpoint).resolve():
        raise FileExistsError(f"--out would replace the checkpoint {checkpoint!r}; choose another name")
    notes = export(load(checkpoint), path, dtype)
    if "python" in notes:
        use = {"network": notes["python"], "input": "scaled as `features` in the JSON file says"}
    else:
        taken, coded = notes["input"], ", read as `table` in the JSON file says" if "table" in notes else ""
        use = {"input": f"x, {taken['dtype']} of shape ({', '.join(map(str, taken['shape']))}), unscaled{coded}"}
        use["outputs"] = ", ".join(notes["outputs"])
    print(lines({"files": f"{path}, {path}.json", **use}))
    return 0
