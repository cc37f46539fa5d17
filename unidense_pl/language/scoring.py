"""`test`: each set's score, beside what the same model gets when names or images are shuffled."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics.functional.text import bleu_score

from unidense_pl.data.seeds import seeded
from unidense_pl.language.average_precision import Annotation, annotations_of, precisions
from unidense_pl.language.batches import Batch, Draw, read_batch
from unidense_pl.language.boxes import find_objects
from unidense_pl.language.instances import Instances
from unidense_pl.language.losses import binary_maps, values_of
from unidense_pl.language.names import Vocabulary
from unidense_pl.language.network import Sight, UniBoost
from unidense_pl.language.sets import Captions, Classified, LabelledSet, Questions, Restored, Segments, Statements
from unidense_pl.models.backbone import resize
from unidense_pl.parallel import background_map
from unidense_pl.progress import progress
from unidense_pl.tasks.metrics import IoU, RootMeanSquare

BATCH = 16
MODEL = "model"
NAMES = "shuffled names"
IMAGES = "shuffled images"

Seen = Iterator[tuple[Batch, dict[str, Sight]]]
Rows = dict[str, dict[str, Any]]


@torch.no_grad()
def score(network: UniBoost, header: Mapping[str, Any], title: str, source: LabelledSet) -> Rows:
    order = seeded(0, "order").permutation(len(source))

    def seen() -> Seen:
        draws = [Draw(title, rows.tolist()) for rows in np.array_split(order, -(-len(source) // BATCH))]
        batches = background_map(lambda draw: read_batch({title: source}, header["size"], draw), draws)
        device = network.piece_bias.device
        for batch in progress(batches, title, len(draws), unit="batch"):
            batch = move_data_to_device(batch, device)
            sight = network.look(batch.images)
            others = torch.arange(len(batch.images), device=device).roll(source.views)
            yield batch, {MODEL: sight, IMAGES: sight.take(others)}

    network.text.check_readable(source.names)
    if isinstance(source, Instances):  # which are Segments too
        return _objects(network, source, header, seen(), iter(order.tolist()))
    if isinstance(source, Statements):
        return _statements(network, seen())
    if isinstance(source, Segments):
        return _segmentation(network, source.names, header, seen())
    if isinstance(source, Captions):
        return _captions(network, seen())
    if isinstance(source, Questions | Classified):
        return _choices(network, source, seen())
    return _values(network, source, seen())


def _segmentation(network: UniBoost, names: list[str], header: Mapping[str, Any], seen: Seen) -> Rows:
    """As in PASCAL-5i: each name alone against the rest, pooled over the images that show it."""
    embedded = network.embed(names)
    order = seeded(0, "names").permutation(len(names))
    other = dict(zip(order.tolist(), np.roll(order, 1).tolist(), strict=True))
    overlaps: dict[int, dict[str, IoU]] = defaultdict(
        lambda: {key: IoU().to(embedded.device) for key in (MODEL, NAMES)}
    )
    for batch, sight in seen:
        assert batch.maps is not None
        for row, maps in enumerate(batch.maps.split(1)):
            logits = network.segment(sight[MODEL].take(slice(row, row + 1)), embedded)
            for place in maps[maps >= 0].unique().long().tolist():
                found = resize(logits[:, [place, other[place]]], maps.shape[-2:]).gt(0).split(1, 1)
                for metric, mask in zip(overlaps[place].values(), found, strict=True):
                    metric.update(mask, binary_maps(maps, maps.new_tensor([place])))
    ious = {place: {way: float(metric.compute()) for way, metric in own.items()} for place, own in overlaps.items()}
    return _by_name(ious, names, header, "IoU", "mIoU")


def _objects(network: UniBoost, source: Instances, header: Mapping[str, Any], seen: Seen, rows: Iterator[int]) -> Rows:
    """COCO's AP, at each image's own size. `rows` has the images' places in the set, as they are `seen`."""
    embedded = network.embed(source.names)
    annotations: list[Annotation] = []
    for batch, ways in seen:
        for place in range(len(batch.images)):
            sight = ways[MODEL].take(slice(place, place + 1))
            found = find_objects(network.locate(sight)[0], network.segment(sight, embedded)[0])
            row = next(rows)
            size: Any = source.labels[row].size
            annotations += annotations_of(found, row, size)
    figures: dict[int, dict[str, float]] = defaultdict(dict)
    for title, shape in {"boxes": "bbox", "masks": "segm"}.items():
        for place, (at_half, mean) in precisions(source, annotations, shape).items():
            figures[place] |= {f"{title} at IoU 0.5": at_half, title: mean}
    return _by_name(figures, source.names, header, "AP", "mean AP")


def _by_name(
    figures: Mapping[int, dict[str, float]], names: list[str], header: Mapping[str, Any], own: str, mean: str
) -> Rows:
    """The `mean` for seen, held-out and other unseen names, and then each name's `own` figures."""
    trained = Vocabulary(header["names"])
    held_out = Vocabulary(header["held_out"])
    groups = defaultdict(list)
    rows = {}
    for place, row in sorted(figures.items()):
        name = names[place]
        known = name in trained or name in header["names"]
        group = "held-out" if name in held_out else "seen" if known else "unseen"
        rows[f"{own} of {name} ({group})"] = row
        groups[group].append(row)
    means = {
        f"{mean} of {len(members)} {group} names": {key: fmean(row[key] for row in members) for key in members[0]}
        for group, members in sorted(groups.items())
    }
    return means | rows


def _statements(network: UniBoost, seen: Seen) -> Rows:
    right: dict[str, list[bool]] = defaultdict(list)
    for batch, ways in seen:
        truths = [text.is_true for text in batch.texts]
        for way, sight in ways.items():
            verdicts = network.verify(sight, batch.owners, [text.words for text in batch.texts]) > 0
            right[way] += [verdict == truth for verdict, truth in zip(verdicts.tolist(), truths, strict=True)]
    return {"accuracy": {way: fmean(own) for way, own in right.items()}}


def _choices(network: UniBoost, source: Questions | Classified, seen: Seen) -> Rows:
    credits: dict[str, list[float]] = defaultdict(list)
    names = network.embed(source.names) if source.names else None
    for batch, ways in seen:
        if names is None:
            choices = network.answers
            right = [text.credit() for text in batch.texts]
            asked = network.text([text.words for text in batch.texts])
            logits = {way: network.answer(sight.fused[batch.owners], asked) for way, sight in ways.items()}
            logits["commonest answer"] = torch.zeros_like(logits[MODEL])  # the answers are in that order
        else:
            choices = source.names
            right = [{text.words: 1.0} for text in batch.texts]
            logits = {way: network.classify(sight, names) for way, sight in ways.items()}
        for way, own in logits.items():
            credits[way] += [c.get(choices[n], 0) for c, n in zip(right, own.argmax(1).tolist(), strict=True)]
    return {"accuracy": {way: fmean(credits[way]) for way in credits}}


def _captions(network: UniBoost, seen: Seen) -> Rows:
    def words(text: str) -> str:
        return " ".join(re.findall(r"\w+", text))

    table = network.piece_table()
    references = []
    written: dict[str, list[str]] = defaultdict(list)
    for batch, ways in seen:
        captions = list(map(words, network.caption(ways[MODEL].fused, table)))
        written[MODEL] += captions
        written[IMAGES] += captions[-1:] + captions[:-1]
        pairs = list(zip(batch.texts, batch.owners, strict=True))
        references += [[words(text.words) for text, owner in pairs if owner == row] for row in range(len(captions))]
    return {f"BLEU-{n}": {way: float(bleu_score(own, references, n)) for way, own in written.items()} for n in (1, 4)}


def _values(network: UniBoost, source: LabelledSet, seen: Seen) -> Rows:
    errors: dict[str, RootMeanSquare] = defaultdict(lambda: RootMeanSquare().to(network.piece_bias.device))
    for batch, ways in seen:
        assert batch.maps is not None
        for way, sight in ways.items():
            errors[way].update(values_of(network, source, batch, sight).clamp(0, 1), batch.maps)
        if isinstance(source, Restored):
            errors["the input"].update(batch.images, batch.maps)
    return {"RMSE, for a range of 1": {way: float(error.compute()) for way, error in errors.items()}}
