"""`mlp-torch export`."""

from pathlib import Path

from mlp_torch.cli.report import lines
from mlp_torch.export import describes_export, export, is_export
from mlp_torch.ownership import require_replaceable
from mlp_torch.predictor import load


def run(checkpoint: str, out: str | None, format: str | None, dtype: str | None, force: bool) -> int:
    suffixes = (".pt", ".pth") if format == "state_dict" else (".onnx",)
    path = Path(out).expanduser() if out else Path(checkpoint).with_suffix(suffixes[0])
    if format and path.suffix.lower() not in suffixes:
        raise ValueError(f"--format {format} is written to a {suffixes[0]} file, but --out is {out!r}; change one")
    require_replaceable(path, is_export, force, [checkpoint])
    require_replaceable(f"{path}.json", describes_export, force, [checkpoint])
    notes = export(load(checkpoint), path, dtype)
    if "python" in notes:
        use = {"network": notes["python"], "input": "scaled as `features` in the JSON file says"}
    else:
        taken, coded = notes["input"], ", read as `table` in the JSON file says" if "table" in notes else ""
        use = {"input": f"x, {taken['dtype']} of shape ({', '.join(map(str, taken['shape']))}), unscaled{coded}"}
        use["outputs"] = ", ".join(notes["outputs"])
    print(lines({"files": f"{path}, {path}.json", **use}))
    return 0
