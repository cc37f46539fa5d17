"""Each task's loss for a batch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.language.batches import Batch
from unidense_pl.language.boxes import box_loss
from unidense_pl.language.instances import Instances
from unidense_pl.language.network import Sight, UniBoost
from unidense_pl.language.sets import Captions, Classified, LabelledSet, Questions, Restored, Segments, Statements
from unidense_pl.models.backbone import resize
from unidense_pl.tasks.task import Masks, Values, labelled

ABSENT_NAMES = 32  # a batch is trained on the names that it shows, and on up to this many that it does not
# All tasks share Adam's moments, so a task whose gradients are far smaller would hardly move the neck.
MASK_WEIGHT = 10
VALUE_WEIGHT = 10


def loss_of(network: UniBoost, source: LabelledSet, batch: Batch, sight: Sight) -> Tensor:
    words = [text.words for text in batch.texts]
    if isinstance(source, Instances):  # which are Segments too
        return _segmentation(network, source.names, batch, sight) + _boxes(network, batch, sight)
    if isinstance(source, Statements):
        logits = network.verify(sight, batch.owners, words)
        truth = logits.new_tensor([text.is_true for text in batch.texts])
        return F.binary_cross_entropy_with_logits(logits, truth)
    if isinstance(source, Segments):
        return _segmentation(network, source.names, batch, sight)
    if isinstance(source, Classified):
        logits = network.classify(sight, network.embed(source.names))
        truth = torch.tensor([source.names.index(name) for name in words], device=logits.device)
        return F.cross_entropy(logits, truth)
    if isinstance(source, Captions):
        captions = [[*network.text.pieces(text), network.text.end] for text in words]
        pieces, kept = network.text.padded(captions)
        following = network.continuations(sight.fused[batch.owners], pieces[:, :-1])
        logits = network.spell(following[kept], network.piece_table())
        return F.cross_entropy(logits, pieces[kept])
    if isinstance(source, Questions):
        logits = network.answer(sight.fused[batch.owners], network.text(words))
        targets = torch.zeros(logits.shape)
        places = {answer: place for place, answer in enumerate(network.answers)}
        for row, text in enumerate(batch.texts):
            for answer, credit in text.credit().items():
                if answer in places:
                    targets[row, places[answer]] = credit
        targets = targets.to(logits.device)
        return F.cross_entropy(logits, targets / targets.sum(1, keepdim=True).clamp_min(1))
    assert batch.maps is not None
    task = Values(batch.maps.shape[1])
    values = values_of(network, source, batch, sight)
    return VALUE_WEIGHT * task.loss(values, batch.maps).mean()


def values_of(network: UniBoost, source: LabelledSet, batch: Batch, sight: Sight) -> Tensor:
    return network.regress(sight, batch.title, batch.images, isinstance(source, Restored))


def binary_maps(maps: Tensor, places: Tensor) -> Tensor:
    return torch.where(maps.isnan(), math.nan, (maps == places[:, None, None]).float())


def _boxes(network: UniBoost, batch: Batch, sight: Sight) -> Tensor:
    assert batch.maps is not None
    reaches = batch.maps[:, 1:] / batch.maps.shape[-1]
    return box_loss(network.locate(sight), F.interpolate(reaches, scale_factor=0.5, mode="area"))


def _segmentation(network: UniBoost, names: list[str], batch: Batch, sight: Sight) -> Tensor:
    """Each name against the rest: cross-entropy, and for the names that an image shows, Dice's loss too."""
    assert batch.maps is not None
    maps = F.interpolate(batch.maps[:, :1], scale_factor=0.5, mode="nearest-exact")
    places = torch.randperm(len(names)).to(maps.device)
    shown = torch.isin(places, maps)
    places = torch.cat([places[shown], places[~shown][:ABSENT_NAMES]])
    embedded = network.embed([names[place] for place in places.tolist()])
    logits = resize(network.segment(sight, embedded), maps.shape[-2:])
    truth = binary_maps(maps, places)
    found = logits.sigmoid() * labelled(maps)
    wanted = truth.nan_to_num()
    twice_both = 2 * (found * wanted).sum((2, 3))
    either = (found + wanted).sum((2, 3))
    dice = 1 - twice_both / either.clamp_min(1)
    present = wanted.any((2, 3))
    dice = (dice * present).sum(1) / present.sum(1).clamp_min(1)
    cross_entropy = Masks(len(places)).loss(logits, truth)
    return (MASK_WEIGHT * cross_entropy + dice).mean()
