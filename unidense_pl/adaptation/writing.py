"""Predictions for a folder of images, as files in the labels' own encoding and as pictures to look at."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps

from unidense_pl.adaptation.predictor import Predictor
from unidense_pl.data.encodings import ClassEncoding
from unidense_pl.data.folders import list_files
from unidense_pl.data.images import IMAGE_SUFFIXES, Array, encode_prediction, is_prediction, read_image
from unidense_pl.data.support import image_tensor
from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes
from unidense_pl.progress import progress

PREVIEWS = "previews"
PREVIEW_SIDE = 512


def predict_folder(predictor: Predictor, images: Path, out: Path) -> tuple[int, list[str]]:
    """Returns how many images were predicted, and why each of the others could not be read."""
    plan = _plan(images, out, predictor.encoding.suffix)
    failures = []
    for source, (target, preview) in progress(plan.items(), "predicting", unit="image"):
        try:
            pixels = read_image(source)
        except UserError as error:
            failures.append(str(error))
            continue
        labels = predictor.predict(pixels)
        write_bytes(target, encode_prediction(labels, target.suffix, predictor.encoding.palette))
        write_bytes(preview, encode_prediction(_preview(predictor, pixels, labels), ".png"))
    return len(plan) - len(failures), failures


def _plan(images: Path, out: Path, suffix: str) -> dict[Path, tuple[Path, Path]]:
    """Each image's two outputs, checked before the first is written."""
    if not images.exists():
        raise UserError(f"there is no image or folder at {images}.")
    root, sources = (images, list_files(images, IMAGE_SUFFIXES)) if images.is_dir() else (images.parent, [images])
    if images.is_dir() and out.resolve().is_relative_to(root.resolve()):
        if out.resolve() == root.resolve():
            raise UserError(f"predictions would mix with the images in {root}. Choose another folder for --out.")
        sources = [s for s in sources if not (s.resolve().is_relative_to(out.resolve()) and is_prediction(s))]
    if not sources:
        raise UserError(f"{images} has no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")

    plan, inputs = {}, {source.resolve() for source in sources}
    owners: dict[str, Path] = {}
    for source in sources:
        relative = source.relative_to(root)
        plan[source] = out / relative.with_suffix(suffix), out / PREVIEWS / relative.with_suffix(".png")
        for target in plan[source]:
            if (rival := owners.setdefault(str(target).casefold(), source)) != source:
                raise UserError(f"{rival} and {source} would both be predicted as {target}. Rename one.")
            if target.exists() and (target.resolve() in inputs or not is_prediction(target)):
                raise UserError(f"{target} exists and is not an earlier prediction. Choose another folder for --out.")
    return plan


def _preview(predictor: Predictor, pixels: Array, labels: Array) -> Array:
    """The image beside its prediction."""
    every = -(-max(pixels.shape[:2]) // PREVIEW_SIDE)
    encoding = predictor.encoding
    encoded = encoding.encode(np.atleast_3d(labels[::every, ::every]), ())
    image = image_tensor(pixels, encoded.shape[:2], predictor.white)[0].permute(1, 2, 0).numpy()
    if isinstance(encoding, ClassEncoding):
        numbers = encoded[..., 0].astype(int)
        if encoding.palette or len(encoding.codes[0]) == 3:
            codes = np.array(encoding.codes)
            colours = (np.reshape(encoding.palette, (-1, 3))[codes[:, 0]] if encoding.palette else codes)[numbers] / 255
        else:
            colours = colormaps["tab20"]((2 * numbers + numbers // 10) % 20)[..., :3]
        shown = 0.35 * image + 0.65 * colours
    else:
        shown = encoded if encoded.shape[2] == 3 else colormaps["magma"](encoded.mean(2))[..., :3]
    return (255 * np.hstack([image, shown]).clip(0, 1)).round().astype(np.uint8)
