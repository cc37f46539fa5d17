"""`describe`: a caption, an answer or a class for each of a user's images."""

import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.hardware import best_precision
from unidense_pl.labels.listing import list_images, other_files
from unidense_pl.labels.scene import Scene
from unidense_pl.language.encoders import paired_encoders
from unidense_pl.language.names import plain, typed_names
from unidense_pl.language.network import UniBoost
from unidense_pl.language.rivals import prompts
from unidense_pl.language.sets import Captions, Classified, Questions
from unidense_pl.language.trained import load_for
from unidense_pl.predictor.folder_prediction import readable

BATCH = 8

Speaker = Callable[[Tensor], list[str]]  # from images to what it says of each. Any text is encoded once, before


def describe(
    checkpoint: Path | None,
    images: Path,
    question: str | None,
    classes: str | None,
    encoders: str | None,
    failures: list[str],
    device: torch.device,
) -> Iterator[tuple[Path, str]]:
    """Each image's caption, answer or class. Why an image could not be read goes into `failures`."""
    names = None if classes is None else typed_names(classes)
    question = None if question is None else plain(question)
    if question == "":
        raise UserError('--question is empty. Ask one, as "what colour is the chair?", or leave it out for captions.')
    if checkpoint is None and names is None:
        raise UserError('captions and answers need a checkpoint before the images. Without one, give --classes "a,b".')
    sources, others = list_images(images)
    if others:
        print(other_files(others), file=sys.stderr)
    if checkpoint is None:
        say, side = _pretrained_classifier(names or [], encoders, device)
    else:
        say, side = _trained_speaker(checkpoint, question, names, device)
    prepared = readable(lambda source: Scene.rgb(source).tensor((side, side)), sources, failures)
    while batch := list(islice(prepared, BATCH)):
        paths, tensors = zip(*batch, strict=True)
        with best_precision(device):
            said = say(torch.cat(tensors).to(device))
        yield from zip(paths, said, strict=True)


def _pretrained_classifier(names: list[str], encoders: str | None, device: torch.device) -> tuple[Speaker, int]:
    image, text = paired_encoders(encoders)
    image.to(device)
    text.check_readable(names)
    embedded = text.to(device).pooled(prompts(names))

    def classify(images: Tensor) -> list[str]:
        cosines = (image.pooled(images)[:, None] * embedded).sum(2)  # a matrix product would be rounded to bf16
        return [names[n] for n in cosines.argmax(1).tolist()]

    return classify, image.model.config.image_size


def _trained_speaker(
    checkpoint: Path, question: str | None, names: list[str] | None, device: torch.device
) -> tuple[Speaker, int]:
    task = Questions.task if question else Classified.task if names else Captions.task
    network, header = load_for(checkpoint, task, device)
    with best_precision(device):
        if question:
            return _answerer(network, question if question.endswith("?") else f"{question}?"), header["size"]
        return _classifier(network, names) if names else _captioner(network), header["size"]


def _answerer(network: UniBoost, question: str) -> Speaker:
    network.text.check_readable([question])
    asked = network.text([question])

    def answer(images: Tensor) -> list[str]:
        tokens, kept = (part.expand(len(images), *part.shape[1:]) for part in asked)
        best = network.answer(network.look(images).fused, (tokens, kept)).argmax(1)
        return [network.answers[n] for n in best.tolist()]

    return answer


def _classifier(network: UniBoost, names: list[str]) -> Speaker:
    network.text.check_readable(names)
    embedded = network.embed(names)
    return lambda images: [names[n] for n in network.classify(network.look(images), embedded).argmax(1).tolist()]


def _captioner(network: UniBoost) -> Speaker:
    table = network.piece_table()
    return lambda images: network.caption(network.look(images).fused, table)
