"""One view of a Taskonomy download: where its ten files are, and reading them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from unidense_pl.data.members import resize_member
from unidense_pl.data.packing import Maps
from unidense_pl.data.taskonomy.files import KINDS, LAST_CLASS, decode_png
from unidense_pl.errors import UserError
from unidense_pl.tasks.taskonomy import TASKONOMY


class Source(NamedTuple):
    """Some bytes of a file: all of a PNG, or one member of a tar."""

    path: str
    offset: int
    length: int

    def read(self) -> bytes:
        try:
            with Path(self.path).open("rb") as stream:
                stream.seek(self.offset)
                return stream.read(self.length)
        except OSError as error:  # unlike corruption this may pass, so the view must not be skipped for good
            raise UserError(
                f"cannot read {self.path}: {error.strerror}. Put that right and rerun to resume."
            ) from error


class RawView(NamedTuple):
    key: str  # BUILDING_point_P_view_V
    sources: dict[str, Source]
    image_set: int = 0

    def identity(self) -> object:
        return sorted((kind, source.length) for kind, source in self.sources.items())

    def load(self, size: int) -> Maps | str:
        if missing := [kind for kind in KINDS if kind not in self.sources]:
            return f"no file for {', '.join(missing)}"
        files = {}
        any_rendered = False
        for kind in KINDS:
            try:
                pixels, rendered = decode_png(self.sources[kind].read(), kind)
                if kind == "segment_semantic" and pixels.max() > LAST_CLASS:
                    raise ValueError(f"it holds {pixels.max()}, and classes end at {LAST_CLASS}")
            except (OSError, SyntaxError, ValueError) as error:  # all three are Pillow's words for a broken PNG
                reason = "not a PNG" if "cannot identify" in str(error) else error
                return f"{kind} in {self.sources[kind].path} is corrupt: {reason}"
            files[kind] = resize_member(pixels, TASKONOMY.resampling_of(kind), size)
            any_rendered |= rendered
        shown = np.flatnonzero(np.bincount(files["segment_semantic"].ravel()))
        return Maps(files, sum(1 << int(value) for value in shown), any_rendered)
