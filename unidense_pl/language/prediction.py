"""`segment` and `describe`: a trained checkpoint on a user's images."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.adaptation.loop import precast
from unidense_pl.errors import UserError
from unidense_pl.hardware import best_device, best_precision
from unidense_pl.labels.encodings import ClassEncoding, show
from unidense_pl.labels.images import Picture, read_image
from unidense_pl.labels.pairs import list_images
from unidense_pl.labels.support import image_tensor
from unidense_pl.language.names import BACKGROUND, plain, typed_names
from unidense_pl.language.network import FUSED, UniBoost
from unidense_pl.language.sets import Captions, Classified, Questions, Segments
from unidense_pl.predictor.folder_prediction import PREVIEW_SIDE, readable
from unidense_pl.predictor.interface import DensePredictor
from unidense_pl.predictor.multiscale import shrink
from unidense_pl.predictor.previews import class_colours

BATCH = 8


def _load(checkpoint: Path, task: str) -> tuple[UniBoost, int]:
    network, header = UniBoost.load(checkpoint)
    if task not in header["tasks"]:
        raise UserError(f"{checkpoint} was not trained for {task}, only for {', '.join(header['tasks'])}.")
    device = best_device()
    with best_precision(device):
        network.image = precast(network.to(device).image)
    return network, header["size"]


def _prepare(image: Picture, side: int, most: int = 0) -> tuple[Tensor, tuple[int, int]]:
    """A square of `side`, or for a larger image of up to `most`."""
    pixels = read_image(image)
    longest = max(pixels.shape[:2])
    side = max(side, min(most, longest))
    return image_tensor(pixels, (side, side), None), (pixels.shape[0], pixels.shape[1])


class Segmenter(DensePredictor):
    """Ids count the names from 1, in their order. Where several fit, the best wins; where none does, the id is 0."""

    encoding: ClassEncoding

    def __init__(self, checkpoint: Path, classes: str) -> None:
        names = typed_names(classes)
        if BACKGROUND in names:
            raise UserError(f"leave {BACKGROUND} out of --classes: it is whatever no name fits, and has the id 0.")
        self.network, self.size = _load(checkpoint, Segments.task)
        self.network.text.check_readable(names)
        with best_precision(best_device()):
            self.names = self.network.embed(names)
        codes = [[number] for number in range(1 + len(names))]
        shares = [1.0] * (1 + len(names))
        self.colours = class_colours(ClassEncoding(codes, shares))[: len(names)].tolist()
        palette = [0, 0, 0, *(value for colour in self.colours for value in colour)]
        self.encoding = ClassEncoding(codes, shares, palette, [BACKGROUND, *names])

    def legend(self) -> str:
        colours = map(show, [[0, 0, 0], *self.colours])
        return ", ".join(f"{title} ({colour})" for title, colour in zip(self.encoding.titles, colours, strict=True))

    def prepare(self, image: Picture) -> tuple[Tensor, tuple[int, int]]:
        return _prepare(image, self.size, PREVIEW_SIDE)

    def output(self, prepared: Tensor) -> Tensor:
        image = shrink(prepared.to(self.names.device), (self.size, self.size))
        with best_precision(image.device):
            logits = self.network.segment(self.network.look(image), self.names)
        return F.pad(logits, (0, 0, 0, 0, 1, 0))  # the background comes first, with a logit of zero


def describe(
    checkpoint: Path, images: Path, question: str | None, classes: str | None, failures: list[str]
) -> Iterator[tuple[Path, str]]:
    """Each image's caption, answer or class. Why an image could not be read goes into `failures`."""
    sources = list_images(images)
    names = None if classes is None else typed_names(classes)
    question = None if question is None else plain(question)
    if question == "":
        raise UserError('--question is empty. Ask one, as "what colour is the chair?", or leave it out for captions.')
    if question:
        task = Questions.task
    elif names:
        task = Classified.task
    else:
        task = Captions.task
    network, size = _load(checkpoint, task)
    device = best_device()
    with best_precision(device):
        say = _speaker(network, question, names)
    prepared = readable(partial(_prepare, side=size), sources, failures)
    while batch := list(islice(prepared, BATCH)):
        paths, tensors, _ = zip(*batch, strict=True)
        with best_precision(device):
            said = say(network.look(torch.cat(tensors).to(device)))
        yield from zip(paths, said, strict=True)


def _speaker(network: UniBoost, question: str | None, names: list[str] | None) -> Callable[[list[Tensor]], list[str]]:
    """The text is encoded once, for all images."""
    if question:
        question = question if question.endswith("?") else f"{question}?"
        network.text.check_readable([question])
        asked = network.text([question])

        def answer(levels: list[Tensor]) -> list[str]:
            tokens, kept = (part.expand(len(levels[0]), *part.shape[1:]) for part in asked)
            best = network.answer(levels[FUSED], (tokens, kept)).argmax(1)
            return [network.answers[n] for n in best.tolist()]

        return answer
    if names:
        network.text.check_readable(names)
        embedded = network.embed(names)

        def classify(levels: list[Tensor]) -> list[str]:
            best = network.classify(levels, embedded).argmax(1)
            return [names[n] for n in best.tolist()]

        return classify
    table = network.piece_table()
    return lambda levels: network.caption(levels[FUSED], table)
