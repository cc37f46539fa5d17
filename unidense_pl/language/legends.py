"""The ids and colours that names get, and how a result's files say which names and weights made them."""

import zlib
from collections.abc import Sequence

from unidense_pl.labels.encodings import ClassEncoding, show
from unidense_pl.labels.label import palette_table
from unidense_pl.language.names import BACKGROUND
from unidense_pl.predictor.previews import class_colours

PREFIX = "named"  # which no task file's identity has


def named_encoding(names: Sequence[str]) -> ClassEncoding:
    """The background is 0 and black. A name's id and colour follow from its place alone."""
    codes = [[number] for number in range(1 + len(names))]
    shares = [1.0] * len(codes)
    colours = class_colours(ClassEncoding(codes, shares))[: len(names)]
    return ClassEncoding(codes, shares, [0, 0, 0, *colours.ravel().tolist()], [BACKGROUND, *names])


def legend_of(names: Sequence[str]) -> str:
    encoding = named_encoding(names)
    colours = palette_table(encoding.palette).tolist()
    return ", ".join(f"{title} ({show(colour)})" for title, colour in zip(encoding.titles, colours, strict=False))


def identity_of(weights: str, legend: str) -> str:
    """`weights` is their checksum, and `legend` says what was asked of them."""
    return f"{PREFIX}{weights[:12]}{zlib.crc32(legend.encode()):08x}"


def has_other_names(identity: str, names: Sequence[str]) -> bool:
    """Whether a segmenter with that identity gave other ids than these names get. They may have more at their end."""
    weights = identity.removeprefix(PREFIX)
    same = (identity_of(weights, legend_of(names[:count])) for count in range(len(names), 0, -1))
    return identity.startswith(PREFIX) and identity not in same
