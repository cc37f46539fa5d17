"""From data sets' own files to labelled sets."""

import json
import math
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from unidense_pl.data.rooms.render import RECORD
from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.coco import CocoDrawing
from unidense_pl.labels.annotations.drawing import Drawing, parsing
from unidense_pl.labels.inference import NO_MARKER, parse_ignore
from unidense_pl.labels.listing import list_files
from unidense_pl.labels.matching import Pairs
from unidense_pl.labels.pairs import find_pairs
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.survey import check_shapes, read_support
from unidense_pl.language.instances import Instances
from unidense_pl.language.names import BACKGROUND, plain, read_names
from unidense_pl.language.sets import (
    Captions,
    Classified,
    LabelledSet,
    Measured,
    Questions,
    Restored,
    Segments,
    Statements,
    Text,
    mask_ids,
    right_of,
)
from unidense_pl.parallel import parallel_map
from unidense_pl.progress import progress

SPLIT = "{split}"
PATHS = "images", "labels", "names", "questions", "subset"
SAMPLE = 100  # the range of values is taken from up to this many labels
VOID = 255  # the id of unlabelled pixels, unless the names say otherwise


@dataclass
class Source:
    """Where a set's files are. In each path, `{split}` stands for one of `splits`.

    Args:
        kind: What its labels are.
        images: A folder. For `classes`, it has one folder for each class.
        labels: A folder of masks, values or clean images; COCO's instances or captions; VQA v2's annotations;
            or NLVR2's lines.
        names: For masks and class folders, a JSON or text file with the name of each id or folder.
        questions: VQA v2's questions.
        subset: A text file that lists the images to use, by their names.
        ignore: Values that mean "unlabelled".
        splits: Those that it has. `test` scores the test split, or else the validation split.
    """

    kind: Literal["segments", "objects", "captions", "questions", "statements", "classes", "values", "restoration"]
    images: str
    labels: str | None = None
    names: str | None = None
    questions: str | None = None
    subset: str | None = None
    ignore: str | int | None = None
    splits: list[Literal["train", "val", "test"]] = field(default_factory=lambda: ["train", "val"])


class _Files:
    def __init__(self, title: str, source: Source, root: Path, split: str) -> None:
        self.title = title
        self.source = source
        given = {key: getattr(source, key) for key in PATHS if getattr(source, key) is not None}
        splits_differ = any(SPLIT in path for key, path in given.items() if key != "names")
        if len(source.splits) > 1 and not splits_differ:
            raise UserError(f"the set {title} would be scored on its training images. Put {SPLIT} in one of its paths.")
        self.paths = {key: root / Path(path.replace(SPLIT, split)).expanduser() for key, path in given.items()}
        absent = [path for path in self.paths.values() if not path.exists()]
        if absent:
            is_own = root.exists() and not (root / RECORD).exists()
            hint = "" if is_own else f" For rendered rooms, run `unidense-pl render --named --out {root}`."
            raise UserError(f"the set {title} needs {absent[0]}, which is not there.{hint}")
        self.subset = None
        if "subset" in self.paths:
            with parsing(self["subset"]):
                self.subset = {line.strip() for line in self["subset"].read_text("utf-8-sig").splitlines()}

    def __getitem__(self, key: str) -> Path:
        if key not in self.paths:
            raise UserError(f"the set {self.title} holds {self.source.kind}, so it needs `{key}`.")
        return self.paths[key]

    def wanted(self, image: Path) -> bool:
        return self.subset is None or image.stem in self.subset or image.name in self.subset

    def pairs(self) -> tuple[list[Any], list[Any]]:
        found: Any = find_pairs(self["images"].parent, self["images"], self["labels"])
        for line in found.report():
            print(f"{self.title}: {line}", file=sys.stderr)
        rows = [row for row, image in enumerate(found.images) if self.wanted(image)]
        return [found.images[row] for row in rows], [found.labels[row] for row in rows]

    def described(self, texts: Mapping[Path, list[Text]]) -> tuple[list[Path], list[list[Text]]]:
        images = sorted(filter(self.wanted, texts))
        self.check_there(images)
        return images, [texts[image] for image in images]

    def check_there(self, images: Iterable[Path]) -> None:
        for image in images:
            if not image.is_file():
                raise UserError(f"{self['labels']} describes {image}, which is not there. List the others as `subset`.")


def read_set(title: str, source: Source, root: Path, split: str) -> LabelledSet:
    files = _Files(title, source, root, split)
    found = READERS[source.kind](files)
    if not len(found):
        raise UserError(f"the set {title} has no labelled images for {split} in {files['images']}.")
    return found


def _segments(files: _Files) -> Segments:
    """Every mask is looked at now, so that none stops a long run, and a name that none shows is not trained."""
    images, labels = files.pairs()
    names: dict[int, str | None] = {0: BACKGROUND, VOID: None}
    if not labels or isinstance(labels[0], Drawing):
        if labels:  # all drawings have the same names
            names |= {key: plain(name) for key, name in labels[0].names.items()}
        surveys: Iterable[tuple[set[int], int]] = map(_survey_drawing, labels)
    else:
        with parsing(files["names"]):
            names |= {int(key): name for key, name in read_names(files["names"]).items()}
        surveys = parallel_map(_survey_mask, zip(images, labels, strict=True))
    ignored = parse_ignore(files.source.ignore) or []
    if any(len(set(code)) > 1 for code in ignored):
        raise UserError(f"the set {files.title} ignores a colour, but its masks hold ids. Give `ignore` a number.")
    names |= {int(code[0]): None for code in ignored if code != NO_MARKER}
    shown = set()
    checksum = 0
    for label, (ids, own) in zip(labels, progress(surveys, f"checking {files.title}", len(labels)), strict=True):
        if strange := ids - names.keys():
            raise UserError(f"{label} has the id {min(strange)}, which has no name. Add it to the names, or `ignore`.")
        shown |= ids
        checksum = zlib.crc32(own.to_bytes(4), checksum)
    return Segments(images, labels, {key: names[key] for key in sorted(shown)}, checksum)


def _objects(files: _Files) -> LabelledSet:
    if files["labels"].suffix.lower() != ".json":
        raise UserError(f"the set {files.title} holds objects, so its labels must be one file of COCO's instances.")
    found = _segments(files)
    drawings = [label for label in found.labels if isinstance(label, CocoDrawing)]
    if len(drawings) < len(found):
        raise UserError(f"{files['labels']} is not in COCO's format, which a set of objects needs.")
    with parsing(files["labels"]):
        boxes = np.array([annotation["bbox"] for drawing in drawings for _, annotation in drawing.shapes], float)
        checksum = zlib.crc32(boxes.reshape(len(boxes), 4).tobytes(), found.checksum)
    return Instances(found.images, drawings, found.classes, checksum)


def _survey_mask(pair: tuple[Path, Path]) -> tuple[set[int], int]:
    """Its ids and its checksum."""
    image, mask = pair
    ids = mask_ids(mask)
    check_shapes(image, Scene.rgb(image).size, str(mask), ids.shape)
    shown = np.unique(ids[np.isfinite(ids)])
    return set(map(int, shown)), zlib.crc32(ids.tobytes())


def _survey_drawing(drawing: Drawing) -> tuple[set[int], int]:
    ids = [int(number) for number, _ in drawing.shapes if math.isfinite(number)]
    return {drawing.background, *ids}, zlib.crc32(str(ids).encode())


def _captions(files: _Files) -> LabelledSet:
    texts = defaultdict(list)
    with parsing(files["labels"]):
        content = json.loads(files["labels"].read_bytes())
        images = {image["id"]: files["images"] / image["file_name"].replace("\\", "/") for image in content["images"]}
        for annotation in content["annotations"]:
            if words := plain(annotation["caption"]).rstrip(". "):
                texts[images[annotation["image_id"]]].append(Text(words))
    return Captions(*files.described(texts))


def _questions(files: _Files) -> LabelledSet:
    """An image's id is the number that its name ends with."""
    images = {}
    for image in list_files(files["images"]):
        if digits := re.search(r"\d+$", image.stem):
            images[int(digits[0])] = image
    with parsing(files["labels"]):
        answers = {
            entry["question_id"]: tuple(plain(given["answer"]) for given in entry["answers"])
            for entry in json.loads(files["labels"].read_bytes())["annotations"]
        }
    texts = defaultdict(list)
    with parsing(files["questions"]):
        for entry in json.loads(files["questions"].read_bytes())["questions"]:
            if not answers.get(entry["question_id"]):
                raise ValueError(f"question {entry['question_id']} has no answer in {files['labels']}")
            absent = files["images"] / f"{entry['image_id']}.jpg"  # a name for the error, if no file has this id
            image = images.get(int(entry["image_id"]), absent)
            texts[image].append(Text(plain(entry["question"]), answers[entry["question_id"]]))
    return Questions(*files.described(texts))


def _statements(files: _Files) -> LabelledSet:
    """A line's `identifier` is its images' name but for the last part. They may be in any folder under `images`."""
    images = {image.stem: image for image in list_files(files["images"])}
    texts = defaultdict(list)
    with parsing(files["labels"]):
        for line in filter(bytes.strip, files["labels"].read_bytes().splitlines()):
            entry = json.loads(line)
            verdict = str(entry["label"]).lower()
            if verdict not in ("true", "false"):
                raise ValueError(f"the label of {entry['identifier']} is neither True nor False")
            stem = f"{entry['identifier'].rpartition('-')[0]}-img0"
            texts[images.get(stem, files["images"] / f"{stem}.png")].append(Text(plain(entry["sentence"]), (verdict,)))
    lefts, about = files.described(texts)
    files.check_there(map(right_of, lefts))
    return Statements(lefts, about)


def _classes(files: _Files) -> LabelledSet:
    names = read_names(files["names"]) if "names" in files.paths else None
    texts = {}
    for image in list_files(files["images"]):
        folder, *inside = image.relative_to(files["images"]).parts
        if not inside:
            raise UserError(f"{image} is in no class's folder. Move it into one.")
        if names is not None and folder not in names:
            raise UserError(f"{files['names']} has no name for the folder {folder}.")
        texts[image] = [Text(names[folder] if names else plain(folder))]
    return Classified(*files.described(texts))


def _values(files: _Files) -> LabelledSet:
    images, labels = files.pairs()
    if not images:
        return LabelledSet(images)
    every = len(images) // SAMPLE + 1
    sample = Pairs(images[::every], labels[::every])
    support = read_support(sample, "values", parse_ignore(files.source.ignore))
    return Measured(images, replace(support, images=images, labels=labels))


READERS: dict[str, Any] = {
    "segments": _segments,
    "objects": _objects,
    "statements": _statements,
    "captions": _captions,
    "questions": _questions,
    "classes": _classes,
    "values": _values,
    "restoration": lambda files: Restored(*files.pairs()),
}
