"""Finding a user's images and labels in a folder, whatever the usual layout."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations import formats
from unidense_pl.labels.annotations.coco import CocoDrawing
from unidense_pl.labels.annotations.drawing import Drawing, counted
from unidense_pl.labels.annotations.geojson import GeoDrawing
from unidense_pl.labels.annotations.mask_folder import read_mask_folders
from unidense_pl.labels.annotations.yolo import YoloDrawing
from unidense_pl.labels.listing import base_of, files_at, list_files, overview, subfolders
from unidense_pl.labels.matching import Pairs, pair_by_inference, pair_by_name, pair_in_one_folder
from unidense_pl.labels.naming import IMAGE_WORD, Names, label_rank, words_of
from unidense_pl.labels.rasters.formats import SUFFIXES, open_raster
from unidense_pl.labels.rasters.raster import Picture

LABEL_FOLDERS = "labels", "masks", "annotations"

Pictures = str | Path | Sequence[Picture] | None  # a folder or pattern, or a list


def gather_pairs(
    folder: str | Path | None, images: Pictures, labels: Pictures, empty: bool = False, objects: bool = False
) -> Pairs:
    """Lists pair by position, and folders by name. For `objects`, an image's label may be a folder of masks."""
    if isinstance(images, str | Path | None) and isinstance(labels, str | Path | None):
        paths = (None if path is None else Path(path).expanduser() for path in (images, labels))
        return settle_blanks(find_pairs(Path(folder or ".").expanduser(), *paths, objects=objects), empty)
    if isinstance(images, str | Path | None) or isinstance(labels, str | Path | None):
        raise UserError("give images and labels both as folders or both as lists.")
    if len(images) != len(labels) or not len(images):
        raise UserError(f"got {len(images)} images and {len(labels)} labels. Give one or more pairs.")
    return Pairs(images, labels)


def settle_blanks(pairs: Pairs, empty: bool) -> Pairs:
    """An image with no annotation has usually not been labelled yet. If `empty`, it shows only background."""
    first = pairs.labels[0]
    if not isinstance(first, Drawing):
        return pairs
    drawings: dict[Any, Any] = dict(zip(pairs.images, pairs.labels, strict=True))
    if empty and not isinstance(first, YoloDrawing):
        return pairs
    if empty:  # YOLO has no file for such an image
        fileless = [file for file in pairs.unpaired if isinstance(file, Path)]
        for image in fileless:
            drawings[image] = replace(first, image=PurePosixPath(image.name), shapes=[]).on(open_raster(image))
        images = sorted(drawings)
        unpaired = [file for file in pairs.unpaired if file not in drawings]
        remarks = [*pairs.remarks, *counted(fileless, "Images with no label file, taken for background")]
        return Pairs(images, [drawings[image] for image in images], unpaired, remarks)
    drawn = {image: drawing for image, drawing in drawings.items() if drawing.shapes}
    if not drawn:
        raise UserError(f"no image has an annotation in {first.file}. Check that these are the labels of these images.")
    blanks = [image for image in drawings if image not in drawn]
    return pairs._replace(images=list(drawn), labels=list(drawn.values()), blank=blanks)


def find_pairs(
    support: Path, images: Path | None = None, labels: Path | None = None, *, objects: bool = False
) -> Pairs:
    images = images or _image_place(support)
    image_files = files_at(images)
    if not image_files:
        absent = "has no images" if images.exists() else "is not there"
        found = overview(images if images.exists() else support) if support != Path() or images.exists() else ""
        raise UserError(f"{images} {absent}. Put images/ and labels/ in {support}, or pass --images.{found}")
    names = {file: file.relative_to(base_of(images)) for file in image_files}
    places = [labels] if labels else [support / name for name in LABEL_FOLDERS]
    if objects and (pairs := _pair_with_mask_folders(names, places)):
        return pairs
    if labels is not None:
        pairs = _pair_with(names, images, labels)
    else:
        labels = next((support / name for name in LABEL_FOLDERS if _has_labels(support / name)), None)
        pairs = _pair_with(names, images, labels) if labels else _search(names, support, images)
    if pairs is None:
        raise UserError(
            f"no image in {images} has a label of a matching name in {labels or support}. Name them alike, as "
            f"images/a.jpg and labels/a.png, or pass --labels. A folder of masks for each image needs --kind objects."
            f"{overview(*([images, labels] if labels else [support]))}"
        )
    return pairs


def _pair_with_mask_folders(names: Names, places: list[Path]) -> Pairs | None:
    """`labels/a/` for `images/a.png`; or `a/masks/` beside an `a/images/` that holds one image."""
    neighbours = Counter(image.parent for image in names)
    folders = {}
    for image, name in names.items():
        choices = [place / name.with_suffix("") for place in places]
        if neighbours[image.parent] == 1 and len(name.parts) > 2:
            choices += [image.parent.with_name(folder) for folder in LABEL_FOLDERS]
        if found := next(filter(Path.is_dir, choices), None):
            folders[image] = found
    if not any(len(list_files(folder)) > 1 for folder in folders.values()):
        return None
    drawings, remarks = read_mask_folders(folders)
    return Pairs(list(folders), drawings, [image for image in names if image not in folders], remarks)


def _has_labels(folder: Path) -> bool:
    return bool(list_files(folder, SUFFIXES | formats.SUFFIXES))


def _image_place(support: Path) -> Path:
    """`images`; or the folder itself; or the one whose name says so; or such a folder in each of its parts."""
    usual = support / "images"
    if usual.is_dir():
        return usual
    at_top = [file.suffix.lower() for file in support.glob("[!.]*")]
    pictures = sum(suffix in SUFFIXES for suffix in at_top)
    if pictures > 1 or (pictures and {".json", ".geojson"} & set(at_top)):
        return support
    if any(support.glob("*/images")):
        return support / "*" / "images"
    unlabelled = [folder for folder in subfolders(support) if not any(label_rank(words_of(folder.name)))]
    named = [folder for folder in unlabelled if IMAGE_WORD.search(folder.name.lower())]
    folders = [folder for folder in named or unlabelled if list_files(folder)]
    if len(folders) == 1 and (named or not pictures):
        return folders[0]
    return support if pictures or ".json" in at_top else usual


def _search(names: Names, support: Path, images: Path) -> Pairs | None:
    """With no usual folder: a labelling tool's files; or the folder whose files pair; or labels among the images."""
    beside = sorted(file for file in support.glob("[!.]*") if file.suffix.lower() in formats.SUFFIXES)
    for files, base in ((files_at(images, formats.SUFFIXES), base_of(images)), (beside, support)):
        if pairs := _pair_with_drawings(names, files, base):
            return pairs
    if images.parent == support / "*":
        parts = {folder.name for part in subfolders(support) for folder in subfolders(part)}
        places = [support / "*" / name for name in sorted(parts)]
    else:
        places = subfolders(support)
    ranks = {place: label_rank(words_of(place.name)) for place in places if place != images}
    # A folder with no such word in its name could hold a second camera's images, so it counts only if it is alone.
    for rank in sorted(set(ranks.values()), reverse=True):
        alike = [place for place in ranks if ranks[place] == rank]
        found = {place: pairs for place in alike if (pairs := _pair_with(names, images, place))}
        if len(found) > 1:
            options = " or ".join(f"--labels {shlex.quote(str(place))}" for place in found)
            raise UserError(f"the images in {images} pair with several folders. Choose one: {options}")
        for place, pairs in found.items():
            return pairs._replace(remarks=[f"Took the labels from {place}; --labels names others.", *pairs.remarks])
    return _pair_with(names, images, images)


def _pair_with(names: Names, images: Path, labels: Path) -> Pairs | None:
    base = base_of(labels)
    among_images = labels.resolve() == images.resolve()
    files = [] if among_images else files_at(labels)
    if not files:
        pairs = _pair_with_drawings(names, files_at(labels, formats.SUFFIXES), base)
        return pairs or (pair_in_one_folder(names, images) if among_images else None)
    label_names = {file: file.relative_to(base) for file in files}
    image_names = {file: name for file, name in names.items() if file not in label_names}
    pairs = pair_by_name(image_names, label_names) or pair_by_inference(image_names, label_names, (images, labels))
    if pairs is None:
        return None
    lonely = {file.stem for file in image_names.keys() & set(pairs.unpaired)}
    drawn = [file for file in files_at(labels, formats.SUFFIXES) if file.stem in lonely]
    return pairs._replace(remarks=[*pairs.remarks, *counted(drawn, "Polygon files left out, as the rest are masks")])


def _pair_with_drawings(names: Names, files: Sequence[Path], base: Path) -> Pairs | None:
    drawings, remarks = formats.read_drawings(files, base)
    if not drawings:
        return None
    first = drawings[0]
    labels = {drawing: drawing.image for drawing in drawings}
    pairs = pair_by_name(names, labels, any_folder=not isinstance(first, YoloDrawing))
    is_map = isinstance(first, GeoDrawing) and open_raster(next(iter(names))).place is not None
    # COCO names its images itself, and a single map is not one image's for sharing a number with it.
    if pairs is None and not isinstance(first, CocoDrawing) and not (is_map and len(drawings) == 1):
        pairs = pair_by_inference(names, labels)
    if pairs is None and isinstance(first, GeoDrawing) and (is_map or len(names) == 1):
        drawings, remarks = formats.read_drawings(files, base, layers=True)
        pairs = Pairs(list(names), [drawings[0]] * len(names))
    if pairs is None:
        return None
    placed = [
        drawing.on(open_raster(image)) if isinstance(drawing, Drawing) and drawing.size is None else drawing
        for image, drawing in zip(pairs.images, pairs.labels, strict=True)
    ]
    return pairs._replace(labels=placed, remarks=[*pairs.remarks, *remarks])
