"""Unlabelled images as further examples, with a teacher's predictions for their labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from unidense_pl.data.episodes import spread_evenly
from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import ObjectEncoding
from unidense_pl.labels.label import Label
from unidense_pl.labels.objects import zones_of
from unidense_pl.labels.pairs import Pictures
from unidense_pl.labels.rasters.raster import Picture, Size, capped
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.support import Support
from unidense_pl.predictor.output_files import images_without_predictions
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.predictor.support_tiles import detached
from unidense_pl.predictor.tiling import covering_windows
from unidense_pl.progress import progress

MOST_VIEWS = 24  # each costs the time of a prediction
MOST_LABEL_SIDE = 2048  # as that of a square of its area


def unlabelled_images(given: Pictures, say: Callable[[str], None]) -> list[Picture]:
    """Those that will be used, evenly spread over the ones given."""
    if given is None:
        return []
    if isinstance(given, np.ndarray | Image.Image) and np.asarray(given).ndim < 4:
        raise UserError("unlabelled takes a folder, or a list of images. Put a single image in a list.")
    images = images_without_predictions(Path(given).expanduser(), say) if isinstance(given, str | Path) else list(given)
    if not images:
        raise UserError("there are no unlabelled images. Give some, or leave --unlabelled out.")
    if len(images) > MOST_VIEWS:
        say(f"Learning from {MOST_VIEWS} of the {len(images)} unlabelled images, evenly spread.")
    return [images[row] for row in spread_evenly(np.arange(len(images)), MOST_VIEWS)]


def with_predicted(
    support: Support, teacher: Predictor, pictures: Sequence[Picture], report: Callable[[str], None] | None
) -> Support:
    """The support, and after it views of the pictures. The teacher's labels for what is unlike it would mislead."""
    images, labels = list(support.images), list(support.labels)
    say = report or (lambda _: None)
    for picture in progress(pictures, "labelling", len(pictures), disable=report is None):
        try:
            for kept, scene, view in _views(teacher, picture, MOST_VIEWS // len(pictures)):
                if (label := _predicted(teacher, scene, view)) is None:
                    say(f"Left out: a view of {scene.raster.name} is unlike the support images.")
                else:
                    images.append(kept)
                    labels.append(label)
        except UserError as error:
            say(f"Left out: {error}")
    first = max(support.groups) + 1
    groups = [*support.groups, *range(first, first + len(images) - len(support))]
    return replace(support, images=images, labels=labels, given_groups=groups, patchy=True)


def _views(teacher: Predictor, picture: Picture, most: int) -> Iterator[tuple[Picture | Scene, Scene, Size]]:
    """What to keep of each view, its pixels and its size. A whole image is read again when it is needed."""
    scene = teacher.open(picture)
    view, _ = teacher.view(scene, None)
    if view == scene.size:
        yield picture, scene, view
        return
    windows = covering_windows(scene.size, view)
    for row in np.random.default_rng(0).permutation(len(windows))[:most]:
        tile = detached(scene.crop(windows[row], view))
        yield tile, replace(tile, view=None), view


def _predicted(teacher: Predictor, scene: Scene, view: Size) -> Label | None:
    encoding = teacher.encoding
    prediction = teacher.in_views(scene, view)
    decided = prediction.decided(capped(scene.size, MOST_LABEL_SIDE))
    if prediction.trust.is_unfamiliar:
        return None
    if not isinstance(encoding, ObjectEncoding):
        return Label(scene.raster.name, prediction.labels(decided, None), encoding.palette)
    ids, classes = encoding.objects(decided[..., 1])
    return Label(scene.raster.name, zones_of(ids, classes[ids], encoding.rim)[..., None], objects=ids)
