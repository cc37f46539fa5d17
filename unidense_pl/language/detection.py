"""`detect`: a checkpoint's boxes and masks for a folder of images, as COCO's JSON and as pictures."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes
from unidense_pl.hardware import best_precision
from unidense_pl.labels.encodings import ObjectEncoding
from unidense_pl.labels.rasters.raster import Array, nearest
from unidense_pl.labels.scene import Scene
from unidense_pl.language.average_precision import Annotation, annotations_of
from unidense_pl.language.boxes import find_objects
from unidense_pl.language.instances import Instances
from unidense_pl.language.legends import identity_of
from unidense_pl.language.names import typed_names
from unidense_pl.language.trained import load_for
from unidense_pl.locks import sole_writer
from unidense_pl.predictor.folder_prediction import Outcome, readable
from unidense_pl.predictor.image_files import PREVIEW_SIDE
from unidense_pl.predictor.output_files import write_picture
from unidense_pl.predictor.output_folder import Extras, OutputFolder
from unidense_pl.predictor.previews import paint, thumbnail

OBJECTS = "objects.json"
LEAST_SCORE = 0.25


def detect(checkpoint: Path, images: Path, out: Path, classes: str | None, device: torch.device) -> Outcome:
    """Without `classes`, it looks for those that the checkpoint was trained to detect."""
    network, header = load_for(checkpoint, Instances.task, device)
    names = header["object_names"] if classes is None else typed_names(classes)
    network.text.check_readable(names)
    with best_precision(device):
        embedded = network.embed(names)
    size = header["size"], header["size"]
    identity = identity_of(header["sha256"], str([OBJECTS, names]))
    failures: list[str] = []
    listed: list[dict[str, Any]] = []
    annotations: list[Annotation] = []
    with sole_writer(out):
        folder = OutputFolder(images, out, identity, ".png", Extras())
        _check_replaceable(folder)
        for number, (source, scene) in enumerate(readable(Scene.rgb, list(folder.targets), failures), 1):
            with best_precision(device):
                sight = network.look(scene.tensor(size).to(device))
                output, logits = network.locate(sight), network.segment(sight, embedded)
            own = list(annotations_of(find_objects(output[0], logits[0]), number, scene.size, LEAST_SCORE))
            write_picture(folder.targets[source].preview, _preview(scene, own, names), identity)
            folder.remarks.add(scene)
            height, width = scene.size
            listed.append({"id": number, "file_name": folder.name_of(source), "height": height, "width": width})
            annotations += own
        if listed:
            _write_objects(folder, listed, annotations, names)
    return Outcome(len(listed), [*folder.skipped, *folder.remarks.lines()], failures)


def _check_replaceable(folder: OutputFolder) -> None:
    path = folder.out / OBJECTS
    if any(folder.has_prediction(folder.name_of(source)) for source in folder.targets):
        raise UserError(f"{folder.out} holds masks for these images. Choose another folder for --out.")
    if folder.ledger.is_users(path):
        raise UserError(f"{path} is not as detect left it, so it is kept. Move it, or choose another folder for --out.")
    earlier = {image["file_name"] for image in json.loads(path.read_bytes())["images"]} if path.exists() else set()
    if others := earlier - set(map(folder.name_of, folder.targets)):
        raise UserError(
            f"{path} holds other images' objects, such as {min(others)}'s. Choose another folder for --out."
        )


def _write_objects(
    folder: OutputFolder, images: list[dict[str, Any]], annotations: list[Annotation], names: list[str]
) -> None:
    content = {
        "images": images,
        "categories": [{"id": number, "name": name} for number, name in enumerate(names, 1)],
        "annotations": [{"id": number} | annotation for number, annotation in enumerate(annotations, 1)],
    }
    write_bytes(folder.out / OBJECTS, json.dumps(content).encode())
    folder.ledger.enter(folder.out / OBJECTS)
    folder.ledger.save()


def _preview(scene: Scene, annotations: list[Annotation], names: list[str]) -> Array:
    """The image, and beside it its objects with their boxes, names and scores."""
    zoom = PREVIEW_SIDE / max(scene.size)  # a small image is enlarged, to make room for the words
    size = [max(1, round(side * zoom)) for side in scene.size]
    image = nearest(thumbnail(scene, PREVIEW_SIDE), size)
    ids = np.zeros((*size, 1), np.float32)
    for number, annotation in enumerate(annotations, 1):
        ids[nearest(rle.decode(annotation["segmentation"]), size) > 0] = number
    picture = Image.fromarray(paint(ObjectEncoding([], []), ids, image))
    pen = ImageDraw.Draw(picture)
    for annotation in annotations:
        left, top, width, height = (zoom * number for number in annotation["bbox"])
        words = f"{names[annotation['category_id'] - 1]} {annotation['score']:.2f}"
        pen.rectangle((left, top, left + width, top + height), outline="white")
        pen.text((left + 3, top + 1), words, "white", font_size=13, stroke_width=2, stroke_fill="black")
    return np.hstack([image, np.asarray(picture)])
