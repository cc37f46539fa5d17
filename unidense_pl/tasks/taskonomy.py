"""The paper's benchmark: ten tasks on Taskonomy-tiny in five folds, by the protocol of Visual Token Matching."""

from unidense_pl.tasks.benchmark import IMAGE, MASK_THRESHOLD, MEAN_IOU, Benchmark, BenchmarkTask, Holes
from unidense_pl.tasks.rules import BinaryMaps, Bytes, LogRamps, Ramps, Rule, TextureEdges
from unidense_pl.tasks.task import Masks, Values

CLASSES = {
    "chair": 3,
    "couch": 4,
    "plant": 5,
    "bed": 6,
    "table": 7,
    "tv": 9,
    "microwave": 10,
    "oven": 11,
    "sink": 13,
    "refrigerator": 14,
    "clock": 16,
    "vase": 17,
}
MESH_HOLES = Holes("depth_euclidean", 64500)


def _values(
    name: str, short: str, channels: int, rule: Rule, holes: Holes | None = None, file: str | None = None
) -> BenchmarkTask:
    return BenchmarkTask(name, short, Values(channels), file or name, rule, ("benchmark_rmse", "true_rmse"), holes)


SEGMENTATION = BenchmarkTask(
    "segment_semantic",
    "SS",
    kind=Masks(len(CLASSES), MASK_THRESHOLD),
    file="segment_semantic",
    rule=BinaryMaps(tuple(CLASSES.values())),
    metrics=(MEAN_IOU,),
    classes=CLASSES,
)
NORMALS = BenchmarkTask(
    "normal",
    "SN",
    kind=Values(3, odd_channels=(0,)),
    file="normal",
    rule=Bytes(3),
    metrics=("benchmark_merr", "true_angle"),
)
TASKONOMY = Benchmark(
    "Taskonomy",
    tasks=(
        SEGMENTATION,
        NORMALS,
        _values("depth_euclidean", "ED", 5, LogRamps((0.42, 0.62, 0.64, 0.68, 0.70, 1.0)), MESH_HOLES),
        _values("depth_zbuffer", "ZD", 1, LogRamps((0.4, 1.0)), MESH_HOLES),
        _values("edge_texture", "TE", 3, TextureEdges(0.4), file=IMAGE),
        _values("edge_occlusion", "OE", 5, Ramps((0.0005, 0.001, 0.002, 0.003, 0.01)), MESH_HOLES),
        _values("keypoints2d", "K2", 1, Ramps((0.005,))),
        _values("keypoints3d", "K3", 1, Ramps((1.0,)), MESH_HOLES),
        _values("reshading", "RS", 1, Bytes(1)),
        _values("principal_curvature", "PC", 2, Bytes(2), MESH_HOLES),
    ),
    folds=(
        ("segment_semantic", "normal"),
        ("depth_euclidean", "depth_zbuffer"),
        ("edge_texture", "edge_occlusion"),
        ("keypoints2d", "keypoints3d"),
        ("reshading", "principal_curvature"),
    ),
    resampling={"segment_semantic": "nearest", "depth_euclidean": "depth", "depth_zbuffer": "depth"},
    test_buildings=("muleshoe",),
)
