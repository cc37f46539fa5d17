import numpy as np
import pytest
from helpers import cli, refusal
from PIL import Image

from unidense_pl.data.batches import Views
from unidense_pl.data.rooms.labels import view_files
from unidense_pl.data.rooms.raycast import photograph, unit
from unidense_pl.data.rooms.scene import furnish
from unidense_pl.tasks.taskonomy import CLASSES, TASKONOMY


def view(seed, size=96):
    rng = np.random.default_rng(seed)
    return photograph(furnish(rng), rng, size)


def normals_of(points):
    down, across = np.gradient(points, axis=(0, 1))
    return unit(np.cross(across, down))


@pytest.mark.parametrize("seed", range(4))
def test_normals_follow_from_depth_also_when_mirrored(seed):
    scene = view(seed)
    for flip, points in ((False, scene.points), (True, scene.points[:, ::-1] * [-1, 1, 1])):
        labels = Views.stacked(["view"], [view_files(scene)], [flip], 0).labels(TASKONOMY.task("normal"))
        cosine = ((2 * labels[0].permute(1, 2, 0).numpy() - 1) * normals_of(points)).sum(-1)
        assert np.quantile(cosine, 0.3) > 0.98


def test_files_have_taskonomys_names_encodings_and_holes(raw):
    def stack(kind, domain=None):
        paths = sorted(raw.glob(f"{kind}/taskonomy/*/point_*_view_*_domain_{domain or kind}.png"))
        assert len(paths) == 66
        return np.stack([np.asarray(Image.open(path)) for path in paths])

    classes, distance, depth = (
        stack("segment_semantic", "segmentsemantic"),
        stack("depth_euclidean"),
        stack("depth_zbuffer"),
    )
    holes = distance == 65535
    assert distance.dtype == np.uint16 and 0 < holes.mean() < 0.1
    assert np.array_equal(holes, depth == 65535) and (stack("normal")[holes] == 128).all()
    assert (depth <= distance).all() and 1 < np.median(depth) / 512 < 5
    assert set(np.unique(classes)) == {0, 1, *CLASSES.values()}
    assert not stack("principal_curvature")[..., 2].any() and np.median(stack("principal_curvature")[..., :2]) == 127
    assert not np.ptp(stack("reshading"), axis=-1).any()
    for kind, typical in (("edge_occlusion", 30), ("keypoints3d", 1100), ("keypoints2d", 36)):
        assert typical / 4 < np.median(stack(kind)) < typical * 4


def test_the_seed_decides_the_rooms(tmp_path):
    def rooms(name, seed):
        cli("render", "--out", tmp_path / name, "--views", 1, "--held-out", 1, "--size", 32, "--seed", seed)
        return [path.read_bytes() for path in sorted((tmp_path / name).glob("rgb/*/*/*"))]

    first = rooms("a", 1)
    assert len(set(first)) == 3 and first == rooms("b", 1) and not set(first) & set(rooms("c", 2))


def test_render_never_writes_into_a_real_download(tmp_path):
    (tmp_path / "rgb").mkdir()
    assert "holds other files" in refusal("render", "--out", tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["rgb"]
