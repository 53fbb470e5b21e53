import csv
import io
import json

import numpy as np
import pytest
import torch
import trimesh

from mlp_torch import load
from mlp_torch.data.clouds.files import read_cloud
from mlp_torch.data.clouds.folders import read_folder

QUICK = "--epochs 40 --point-hidden 16 32 --hidden 16 --points 64 --batch-size 8"
CLOUD = np.array([[0.5, 1.25, -3], [1e-3, 2, 4], [-7, 8.5, 9], [1000, 11, 12]])


def scans(count=24):
    """Rods and plates of unequal sizes, each with an intensity."""
    chance = np.random.default_rng(0)
    sizes = [[1, 0.05, 0.05, 9], [1, 1, 0.05, 9]]
    return [chance.normal(size=(20 + 3 * n, 4)) * sizes[n % 2] for n in range(count)], np.array(
        ["rod", "plate"] * count
    )[:count]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        (np.save if path.suffix == ".npy" else np.savetxt)(path, content)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_shapes(cli, folder):
    assert (
        "PointNet 3-32-64, max, 64-32-6"
        in cli("train shapes --out run --epochs 12 --point-hidden 32 64 --hidden 32 --points 128 --lr 0.01").err
    )
    scores = json.loads(cli("evaluate run/model.ckpt shapes --json").out)
    assert scores["rows"] == 300 and scores["accuracy"] > 0.7
    assert "OK: no fault" in cli("check run/model.ckpt shapes").out
    cli("graph run/model.ckpt shapes")
    cli("plot cloud run/model.ckpt shapes --row 299 --out cloud.svg")
    assert (
        "MaskedMaxPool" in (folder / "graph.svg").read_text()
        and "critical points" in (folder / "cloud.svg").read_text()
    )
    assert "--row must be from 0 to 299" in cli("plot cloud run/model.ckpt shapes --row 300", 1).err
    assert "does not hold point clouds" in cli("evaluate run/model.ckpt xor", 1).err
    cli("train --config run/config.yaml --out run --resume")


@pytest.mark.parametrize("layout", ["{label}/{split}/{n}", "all/{split}/{label}/{n}"])
def test_a_folder_of_scans_far_from_the_origin(layout, cli, folder):
    clouds, labels = scans(88)
    for n, (cloud, label) in enumerate(zip(clouds, labels, strict=True)):
        name = layout.format(label=label, split="test" if n < 8 else "train", n=n) + (".xyz" if n % 3 else ".npy")
        write(folder / "scans" / name, cloud * 0.01 + [5e5, 5e6, 300, 0])
    write(folder / "scans/rod/._3.xyz", b"\0\5")
    printed = cli(f"train scans --out run {QUICK} --members 2 --norm batch --rotate z --jitter 0.01")
    assert "80 rows" in printed.err and "accuracy 100.00% on 8 rows" in printed.out
    rows = list(csv.DictReader(io.StringIO(cli("predict run/model.ckpt scans").out)))
    assert len(rows) == 8 and all(row["prediction"] in row["file"] for row in rows)
    assert cli(["predict", "run/model.ckpt", f"scans/{rows[0]['file']}"]).out.strip().endswith(rows[0]["prediction"])


def test_a_saved_model_minds_neither_order_nor_repeats_nor_padding_nor_place(cli, folder):
    clouds, labels = scans()
    padded = np.stack([np.pad(cloud, ((0, 89 - len(cloud)), (0, 0)), constant_values=7) for cloud in clouds])
    mask = padded[..., 0] != 7
    np.savez("scans.npz", points=padded, mask=mask, labels=labels)
    cli(f"train scans.npz --out run {QUICK}")
    predictor = load("run/model.ckpt")
    expected = predictor.predict_proba(clouds)
    assert (predictor.predict("scans.npz") == labels).all()
    for changed in (
        [cloud[::-1] for cloud in clouds],
        [np.concatenate([cloud, cloud[:15]]) for cloud in clouds],
        [cloud * [40, 40, 40, 1] + [4e6, 5e6, 0, 0] for cloud in clouds],
        (padded, mask),
        np.where(mask[..., None], padded, np.nan),
    ):
        np.testing.assert_allclose(predictor.predict_proba(changed), expected, atol=1e-5)
    small = torch.from_numpy(padded[:5]), torch.from_numpy(mask[:5])
    np.testing.assert_allclose(predictor(*small).softmax(1).detach(), expected[:5], atol=1e-5)
    with pytest.raises(ValueError, match="must have 4 channels"):
        predictor.predict(padded[..., :3])


@pytest.mark.parametrize(
    ("keys", "flags", "pointnet"),
    [
        ("x", "", False),
        ("x", "--model pointnet", True),
        ("x", "--jitter 0.1", True),
        ("x mask", "", True),
        ("points", "", True),
        ("points", "--model mlp", False),
    ],
)
def test_an_array_holds_clouds_only_if_something_says_so(keys, flags, pointnet, cli):
    arrays = [np.random.default_rng(0).normal(size=(20, 30, 3)), np.ones((20, 30), bool)]
    np.savez("a.npz", **dict(zip(keys.split(), arrays, strict=False)), y=np.linspace(0, 1, 20))
    assert ("PointNet" in cli(f"train a.npz --out run --epochs 1 {flags}").err) == pointnet
    assert len(cli("predict run/model.ckpt a.npz").out.splitlines()) == 21


@pytest.mark.parametrize(
    "text",
    [
        "0.5 1.25 -3\n0.001 2 4\n-7 8.5 9\n1000 11 12",
        "\ufeffX,Y,Z\r\n0.5,1.25,-3\r\n1e-3, 2, 4\r\n-7, 8.5, 9,\r\n1000,11,12\r\n\r\n",
        "//X Y Z\n4\n# é\n0,5\t1,25\t-3\n0,001\t2\t4\n-7\t8,5\t9\n1000\t11\t12 # last",
        '"x";"y";"z"\n0,5;1,25;-3\n0,001;2;4\n-7;8,5;9\n1000;11;12\nnan;nan;nan\n',
        "Scan 3 of 2020\nZ X Y\n-3 0.5 1.25\n4 0.001 2\n9 -7 8.5\n12 1000 11",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_as_people_save_it(text, encoding, folder):
    np.testing.assert_array_equal(read_cloud(write(folder / "a.XYZ", text.encode(encoding)), 9), CLOUD)


@pytest.mark.parametrize("suffix", ["off", "ply", "obj", "stl"])
def test_meshes_are_sampled_by_area(suffix, folder):
    trimesh.creation.box([1, 2, 8]).export(path := folder / f"box.{suffix}")
    points = read_cloud(path, 5000)
    on_faces = np.isclose(abs(points), [0.5, 1, 4])
    assert on_faces.any(1).all() and on_faces.mean(0) == pytest.approx(np.array([16, 8, 2]) / 26, abs=0.02)


@pytest.mark.parametrize("faces", [[], ["3 0 1 2"]], ids=["cloud", "mesh"])
def test_a_ply_keeps_its_further_channels_in_one_order(faces, folder):
    names = ["intensity", "x", "y", "z", "nx", "ny", "nz"]
    header = ["ply", "format ascii 1.0", "element vertex 9", *(f"property float {name}" for name in names)]
    header += ["element face 1", "property list uchar int vertex_indices"] * len(faces)
    rows = [f"{5 + n % 3} {n % 3} {n * n} 0 0 0 1" for n in range(9)]
    cloud = read_cloud(write(folder / "a.ply", "\n".join([*header, "end_header", *rows, *faces, ""])), 9)
    np.testing.assert_allclose(cloud[:, 3:], np.column_stack([np.tile([0, 0, 1], (9, 1)), 5 + cloud[:, 0]]))


def test_a_folders_val_is_its_validation_set(cli, folder):
    for n, (cloud, label) in enumerate(zip(*scans(30), strict=True)):
        write(folder / f"d/{'val' if n < 10 else 'train'}/{label}/{n}.npy", cloud)
    assert "20 for training and 10 for validation" in cli("train d --epochs 1 --members 2").err
    assert "--validation has no use" in cli("train d --validation 0.3", 1).err


def test_modelnets_joined_header_and_a_ply_cloud(folder):
    assert read_cloud(write(folder / "a.off", "OFF3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n"), 7).shape == (7, 3)
    trimesh.PointCloud(CLOUD).export(folder / "b.ply")
    np.testing.assert_allclose(read_cloud(folder / "b.ply", 7), CLOUD)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.xyz", "", "it is empty"),
        ("a.xyz", "x y z\n", "no line of numbers"),
        ("a.xyz", "1 2 3\n4 5\n", "line 2 is not 3 numbers"),
        ("a.xyz", "n/a 2 3\n4 5 6\n", "line 1 is not 3 numbers but 'n/a 2 3'"),
        ("a.xyz", "1 2 3\n4 inf 6\n", "point 1, counting from 0, holds NaN or infinity"),
        ("a.npy", "text", "it is damaged"),
        ("a.npy", np.zeros((0, 3)), "it has no points"),
        ("a.npy", np.ones((3, 100)), "a row for each point"),
        ("a.off", "OFF\n9 9 9\n", "cannot be read as a mesh"),
        ("a.ply", "nonsense", "cannot be read as a mesh"),
        ("a.stl", "nonsense", "no points|cannot be read as a mesh"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "no area"),
    ],
)
def test_a_bad_file_is_named(name, content, words, folder):
    write(folder / "good/a.xyz", CLOUD), write(folder / "bad" / name, content)
    with pytest.raises(ValueError, match=f"bad.{name}: .*({words})"):
        read_folder(folder, False, True, 100)


def test_notices_and_errors_about_a_folder(cli, folder):
    for n in range(4):
        write(folder / f"d/{n % 2}/{n}.xyz", np.tile(CLOUD + n, 1 + (n == 3)))
    write(folder / "d/0/scan.las", "?")
    notices = cli("train d --epochs 1").err
    assert "'0/scan.las', are not read" in notices and "only x, y and z are used" in notices
    write(folder / "d/loose.xyz", CLOUD)
    assert "loose.xyz' is in no class's folder" in cli("train d", 1).err
    assert "need a PointNet" in cli("train d --model mlp", 1).err
    assert "is for a PointNet" in cli("train xor --model mlp --rotate z", 1).err
