"""`segment` and `describe`: a trained checkpoint on a user's images."""

import sys
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.adaptation.loop import precast
from unidense_pl.errors import UserError
from unidense_pl.hardware import Device, best_precision, chosen_device
from unidense_pl.labels.encodings import ClassEncoding, show
from unidense_pl.labels.listing import list_images, other_files
from unidense_pl.labels.rasters.raster import Picture, Size
from unidense_pl.labels.scene import Scene
from unidense_pl.language.names import BACKGROUND, plain, typed_names
from unidense_pl.language.network import FUSED, UniBoost
from unidense_pl.language.sets import Captions, Classified, Questions, Segments
from unidense_pl.predictor.folder_prediction import readable
from unidense_pl.predictor.interface import DensePredictor
from unidense_pl.predictor.previews import class_colours
from unidense_pl.predictor.trust import Observation

BATCH = 8


def _load(checkpoint: Path, task: str, device: torch.device) -> tuple[UniBoost, dict[str, Any]]:
    network, header = UniBoost.load(checkpoint)
    if task not in header["tasks"]:
        raise UserError(f"{checkpoint} was not trained for {task}, only for {', '.join(header['tasks'])}.")
    with best_precision(device):
        network.image = precast(network.to(device).image)
    return network, header


class Segmenter(DensePredictor):
    """Ids count the names from 1, in their order. Where several fit, the best wins; where none does, the id is 0."""

    encoding: ClassEncoding

    def __init__(self, checkpoint: Path, classes: str, device: Device = None) -> None:
        target = chosen_device(device)
        names = typed_names(classes)
        if BACKGROUND in names:
            raise UserError(f"leave {BACKGROUND} out of --classes: it is whatever no name fits, and has the id 0.")
        self.network, self.header = _load(checkpoint, Segments.task, target)
        self.network.text.check_readable(names)
        with best_precision(target):
            self.names = self.network.embed(names)
        codes = [[number] for number in range(1 + len(names))]
        shares = [1.0] * (1 + len(names))
        self.colours = class_colours(ClassEncoding(codes, shares))[: len(names)].tolist()
        palette = [0, 0, 0, *(value for colour in self.colours for value in colour)]
        self.encoding = ClassEncoding(codes, shares, palette, [BACKGROUND, *names])

    def legend(self) -> str:
        colours = map(show, [[0, 0, 0], *self.colours])
        return ", ".join(f"{title} ({colour})" for title, colour in zip(self.encoding.titles, colours, strict=True))

    @property
    def device(self) -> torch.device:
        return self.names.device

    @property
    def identity(self) -> str:
        return f"{self.header['sha256'][:12]}{zlib.crc32(self.legend().encode()):08x}"

    def network_for(self, share: tuple[float, float]) -> tuple[Size, Callable[[Tensor], Observation]]:
        return (self.header["size"], self.header["size"]), lambda image: Observation(self.output(image))

    def open(self, image: Picture | Scene) -> Scene:
        return image if isinstance(image, Scene) else Scene.rgb(image)

    def output(self, prepared: Tensor) -> Tensor:
        image = prepared.to(self.names.device)
        with best_precision(image.device):
            logits = self.network.segment(self.network.look(image), self.names)
        return F.pad(logits, (0, 0, 0, 0, 1, 0))  # the background comes first, with a logit of zero


def describe(
    checkpoint: Path, images: Path, question: str | None, classes: str | None, failures: list[str], device: torch.device
) -> Iterator[tuple[Path, str]]:
    """Each image's caption, answer or class. Why an image could not be read goes into `failures`."""
    sources, others = list_images(images)
    if others:
        print(other_files(others), file=sys.stderr)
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
    network, header = _load(checkpoint, task, device)
    size = header["size"], header["size"]
    with best_precision(device):
        say = _speaker(network, question, names)
    prepared = readable(lambda source: Scene.rgb(source).tensor(size), sources, failures)
    while batch := list(islice(prepared, BATCH)):
        paths, tensors = zip(*batch, strict=True)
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
