"""Scale: a real scene against its tiles, how often the right reading is chosen, and a map of 400 megapixels.

    python benchmarks/scenes.py [roads] [readings] [large] [--shared ../shared] [--out FOLDER]

`roads` and `readings` read real images from SHARED/data. `large` makes its own, and a small ViT with random weights.
"""

import argparse
import json
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
import timm
from measure import run
from PIL import Image
from rasterio.windows import Window
from safetensors.torch import save_file

import unidense_pl

TILE = 260
SUPPORT = (0, 0), (1, 0), (1, 1), (1, 2), (2, 0), (2, 4), (3, 3), (4, 0), (4, 2), (4, 3)
LARGE_TILE = 512


def cut(source: Path, window: Window, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(source) as whole:
        place = {"crs": whole.crs, "transform": whole.window_transform(window)}
        with rasterio.open(
            target, "w", "GTiff", window.width, window.height, 1, dtype=whole.dtypes[0], **place
        ) as part:
            part.write(whole.read(window=window))
    return target


def roads(shared: Path, out: Path) -> None:
    scene = shared / "data/scene/roads.tif"
    mask = shared / "data/scene/roads_mask.tif"
    windows = {(row, column): Window(column * TILE, row * TILE, TILE, TILE) for row, column in np.ndindex(5, 5)}
    for tile, (part, source) in product(SUPPORT, {"images": scene, "labels": mask}.items()):
        cut(source, windows[tile], out / "roads" / part / f"{tile[0]}_{tile[1]}.tif")
    predictor = unidense_pl.adapt(out / "roads")
    predictor.save(out / "roads.task")
    seconds, _, said = run("-m", "unidense_pl", "predict", out / "roads.task", scene, "--out", out / "predicted")
    with rasterio.open(out / "predicted/roads.tif") as result, rasterio.open(mask) as labels:
        print(
            f"{said}{seconds:.0f} s; in its place: {(result.crs, result.transform) == (labels.crs, labels.transform)}"
        )
        whole = result.read(1) > 0
        truth = labels.read(1) > 0
    by_tile = np.zeros_like(truth)
    unseen = np.zeros_like(truth)
    for tile, window in windows.items():
        by_tile[window.toslices()] = predictor.predict(cut(scene, window, out / "tile.tif")) > 0
        unseen[window.toslices()] = tile not in SUPPORT
    resized = predictor.predict(scene, scale="fit") > 0
    for name, found in {"tile by tile": by_tile, "the whole scene": whole, "resized": resized}.items():
        ious = [(found & truth)[where].sum() / (found | truth)[where].sum() for where in (unseen, slice(None))]
        print(f"road IoU, {name}: {ious[0]:.3f} outside the support, {ious[1]:.3f} everywhere")


def readings(shared: Path, out: Path) -> None:
    """Mosaics and crops should keep their pixels; enlarged and shrunk images should be resized."""
    right: Counter[str] = Counter()
    trials: Counter[str] = Counter()
    for folder in sorted((shared / "data/fewshot").iterdir()):
        facts = json.loads((folder / "task.json").read_text())
        # The choice does not depend on --size.
        options = {"kind": facts["kind"], "ignore": facts["ignore"] or None, "size": 112, "report": None}
        predictor = unidense_pl.adapt(folder / "support", **options)
        size = predictor.scale.image[::-1]
        files = sorted(path for path in (folder / "query/images").rglob("*") if path.is_file())
        images = [Image.open(file).convert("RGB").resize(size, Image.Resampling.BICUBIC) for file in files]
        for first in range(4):
            for name, (image, keeps_pixels) in _changed(images[first:]).items():
                view, _ = predictor.view(predictor.open(image), None)
                trials[name] += 1
                right[name] += (view != image.shape[:2]) == keeps_pixels
    print(", ".join(f"{name}: {right[name]} of {count}" for name, count in trials.items()))


def _changed(images: list[Image.Image]) -> dict[str, tuple[np.ndarray, bool]]:
    first = images[0]
    changed = {}
    for side in (2, 3):
        rows = [np.hstack(images[row * side : (row + 1) * side]) for row in range(side)]
        changed[f"mosaic of {side} x {side}"] = np.vstack(rows), True
        changed[f"enlarged {side} times"] = np.asarray(first.resize((side * first.width, side * first.height))), False
    changed["cropped to half"] = (
        np.asarray(first)[first.height // 4 :, first.width // 4 :][: first.height // 2, : first.width // 2],
        True,
    )
    changed["shrunk to half"] = np.asarray(first.reduce(2)), False
    return changed


def _write_fields(image_path: Path, side: int, label_path: Path | None = None) -> None:
    """Squares of two colours with noise, as a tiled GeoTIFF."""
    rng = np.random.default_rng(side)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
    fields = rng.integers(0, 2, (side // 64 + 1, side // 64 + 1), np.uint8)
    image_path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(image_path, "w", "GTiff", side, side, 3, dtype="uint8", tiled=True, **place) as dataset:
        for top in range(0, side, LARGE_TILE):
            ids = fields[np.arange(top, min(side, top + LARGE_TILE)) // 64][:, np.arange(side) // 64]
            bands = ids * np.uint8(120) + rng.integers(0, 100, (3, *ids.shape), np.uint8)
            dataset.write(bands, window=Window(0, top, side, len(ids)))
    if label_path:
        label_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(ids).save(label_path)


def large(_: Path, out: Path) -> None:
    sizes = {"img_size": 112, "embed_dim": 48, "depth": 4, "num_heads": 2}
    vit = out / "vit"
    vit.mkdir(exist_ok=True)
    save_file(timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes).state_dict(), vit / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "model_args": sizes, "pretrained_cfg": {"num_classes": 0}}
    (vit / "config.json").write_text(json.dumps(config))
    _write_fields(out / "fields/images/a.tif", LARGE_TILE, out / "fields/labels/a.png")
    unidense_pl.adapt(out / "fields", backbone=f"local-dir:{vit}", size=224, report=None).save(out / "fields.task")
    for side in (10_000, 20_000):
        _write_fields(out / "large.tif", side)
        seconds, peak, _said = run(
            "-m", "unidense_pl", "predict", out / "fields.task", out / "large.tif", "--out", out / "map"
        )
        print(f"{side} x {side}: {seconds:.0f} s, {1e6 * seconds / side**2:.2f} s a megapixel, {peak / 1024:.2f} GiB")


def main() -> None:
    parts = {"roads": roads, "readings": readings, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--out", type=Path, help="a folder to keep the files in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        for name in arguments.parts or parts:
            parts[name](arguments.shared, out)


if __name__ == "__main__":
    main()
