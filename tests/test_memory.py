import pytest

from mlp_torch.memory import cgroup_limits

V1, V2 = "sys/fs/cgroup/memory/{}memory.limit_in_bytes", "sys/fs/cgroup/{}memory.max"


@pytest.mark.parametrize(
    ("groups", "files", "least"),
    [
        ("0::/", {V2.format(""): "700\n"}, 700),
        ("0::/slurm/job/step", {V2.format("slurm/job/step/"): "max\n", V2.format("slurm/job/"): "500\n"}, 500),
        ("0::/a/b", {V2.format("a/b/"): "900", V2.format("a/"): "300", V2.format("other/"): "1"}, 300),
        ("5:cpu:/x\n4:memory:/docker/abc\n0::/", {V1.format(""): "600\n", V1.format("x/"): "1"}, 600),
        ("4:blkio,memory:/job/7", {V1.format("job/7/"): str(2**63), V1.format("job/"): "400"}, 400),
        ("0::/", {V2.format(""): "max"}, None),
    ],
)
def test_the_tightest_control_group_counts(tmp_path, groups, files, least):
    for name, content in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert min(cgroup_limits(tmp_path), default=None) == least
