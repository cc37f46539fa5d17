"""SigLIP says which of some names fits best, and not whether one fits. So everyday things stand for the background."""

import zlib
from collections.abc import Sequence
from contextlib import suppress

import torch
from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from unidense_pl.checkpoints import digest
from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes
from unidense_pl.language.cells import Cells
from unidense_pl.language.encoders import TextEncoder
from unidense_pl.language.names import spoken, typed_names

# Whole things only: a shirt or a wheel would take pixels from a person or a car.
RIVALS = typed_names("""sky,cloud,wall,floor,ceiling,ground,grass,tree,bush,flower,field,mountain,rock,sand,snow,water,
road,sidewalk,building,fence,pole,sign,bridge,railway,window,door,curtain,table,chair,sofa,bed,shelf,cabinet,carpet,
lamp,sink,toilet,screen,computer,phone,kitchen appliance,person,dog,cat,bird,horse,cow,wild animal,fish,car,truck,bus,
train,bicycle,motorcycle,boat,airplane,food,fruit,vegetable,bread,plate,cup,bottle,bag,box,book,paper,toy,ball,tool,
machine,umbrella,cloth,text,texture,blurry background,dark background,white background""")
SHARPNESS = 100.0  # from cosines to logits, about as SigLIP was trained
SYNONYM = 0.95  # a rival whose cosine with a name is above this means the same, and stands back
LEAD = 1.75  # in logits, of a name that was asked for over all the rivals together
MOST_FURTHER_LEAD = 3.0
SUREST = 1e-4  # no probability is nearer to 0 or 1


def prompts(names: Sequence[str]) -> list[str]:
    return [f"a photo of a {spoken(name)}." for name in names]


def embedded_rivals(text: TextEncoder) -> Tensor:
    """They take seconds to encode on a CPU, so they are kept in the user's cache, if that can be written."""
    texts = prompts(RIVALS)
    key = f"{digest(text.model.head.state_dict())[:16]}-{zlib.crc32(str(texts).encode()):08x}"
    path = user_cache_path("unidense-pl") / "rivals" / f"{key}.safetensors"
    with suppress(OSError, SafetensorError):
        return load(path.read_bytes())["rivals"].to(text.table.device)
    with torch.no_grad():
        rivals = text.pooled(texts)
    with suppress(UserError):
        write_bytes(path, save({"rivals": rivals}))
    return rivals


def shares_among(cells: Cells, names: Tensor, rivals: Tensor) -> Tensor:
    """[1, 1 + names, height, width]: the probabilities of the background and of each name, for one image.

    Names that cover most of it describe its scene, so what is left is likelier to be theirs too.
    """
    logits = SHARPNESS * cells.cosines(names)
    background = _background(cells, rivals, _are_synonyms(names, rivals).any(0, keepdim=True))
    covered = (logits.logsumexp(1, keepdim=True) - background).sigmoid().mean()
    background = background - covered.logit().clamp(0, MOST_FURTHER_LEAD)
    return cells.smoothed(torch.cat([background, logits], 1).softmax(1))


def logits_alone(cells: Cells, names: Tensor, rivals: Tensor) -> Tensor:
    """[B, names, height, width]: each name against the background, whatever other names there are."""
    logits = SHARPNESS * cells.cosines(names) - _background(cells, rivals, _are_synonyms(names, rivals))
    return cells.smoothed(logits.sigmoid()).logit(SUREST)


def _are_synonyms(names: Tensor, rivals: Tensor) -> Tensor:
    return names @ rivals.T > SYNONYM


def _background(cells: Cells, rivals: Tensor, left_out: Tensor) -> Tensor:
    """A logit for each row of `left_out`: that of all the other rivals together."""
    logits = SHARPNESS * cells.cosines(rivals)
    top = logits.amax(1, keepdim=True)
    sums = torch.einsum("brhw,nr->bnhw", (logits - top).exp(), (~left_out).float())
    return top + sums.clamp_min(torch.finfo(sums.dtype).tiny).log() - LEAD
