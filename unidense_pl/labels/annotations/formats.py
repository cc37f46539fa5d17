"""Telling the labelling tools' files apart."""

import json
from collections.abc import Sequence
from pathlib import Path

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.coco import read_coco
from unidense_pl.labels.annotations.drawing import Drawings, parsing
from unidense_pl.labels.annotations.geojson import read_geojson
from unidense_pl.labels.annotations.labelme import read_labelme
from unidense_pl.labels.annotations.yolo import read_yolo

SUFFIXES = {".geojson", ".json", ".txt"}


def read_drawings(files: Sequence[Path], folder: Path, layers: bool = False) -> Drawings:
    """Files of no labelling tool are passed over. With `layers`, all GeoJSON files make one drawing."""
    texts = [file for file in files if file.suffix.lower() == ".txt"]
    contents = {}
    for file in sorted(set(files) - set(texts)):
        with parsing(file):
            content = json.loads(file.read_bytes())
        if isinstance(content, list) and content and all(_is_feature(entry) for entry in content):
            content = {"type": "FeatureCollection", "features": content}
        if isinstance(content, dict):
            content.pop("imageData", None)
            contents[file] = content
    labelme = {file: content for file, content in contents.items() if "shapes" in content}
    coco = [file for file, content in contents.items() if {"images", "annotations"} <= content.keys()]
    geojson = {file: c for file, c in contents.items() if c.get("type") == "FeatureCollection" or _is_feature(c)}
    if len(coco) > 1 or (coco and labelme):
        raise UserError(f"{coco[0]} and {[*coco, *labelme][1]} both hold annotations. Name one with --labels.")
    if coco:
        return read_coco(coco[0], contents[coco[0]])
    if labelme:
        return read_labelme(labelme, folder)
    return read_geojson(geojson, folder, layers) if geojson else read_yolo(texts, folder)


def _is_feature(content: object) -> bool:
    return isinstance(content, dict) and content.get("type") == "Feature"
