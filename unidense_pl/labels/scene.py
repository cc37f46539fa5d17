"""An image as a task reads it: its bands from 0 to 1, in any window and at any size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.labels.bands import Bands, white_of
from unidense_pl.labels.images import (
    band_count,
    can_have_holes,
    exposure,
    gaps_in,
    holes_of,
    open_image,
    shown,
    translucent_share,
)
from unidense_pl.labels.rasters.raster import Array, Picture, Raster, Size, Window, too_large


@dataclass(frozen=True)
class Scene:
    raster: Raster
    bands: Bands
    factor: float = 1.0  # from its numbers to those of the support images
    remarks: tuple[str, ...] = ()  # on what had to be assumed or left out
    view: Size | None = None  # if it fills only the top left of a larger field of view

    @classmethod
    def open(cls, picture: "Picture | Scene", bands: Bands, checked: bool = True) -> "Scene":
        """If `checked`, an image with other bands, or too bright or dark for these levels, is refused."""
        if isinstance(picture, Scene):
            return picture
        raster = open_image(picture)
        remarks = _check_bands(raster, bands) if checked else ()
        if bands.dtype == "uint8" and (raster.pixels.dtype == np.uint8 or raster.palette is not None):
            return cls(raster, bands, 1.0, remarks)
        seen = exposure(raster)
        factor = bands.factor(seen)
        if checked and (misfit := bands.misfit(seen, factor)):
            raise UserError(
                f"{raster.name} {misfit}. If it has another bit depth, save it as the support images were "
                f"({bands.dtype}); otherwise add one like it to them and adapt again."
            )
        if factor != 1:
            remarks += (
                f"{seen.dtype} with white at {bands.white / factor:.6g}, scaled to the support's {bands.dtype}",
            )
        return cls(raster, bands, factor, remarks)

    @classmethod
    def rgb(cls, picture: Picture) -> "Scene":
        """For a network that takes photographs, and has no support images to set its levels."""
        raster = open_image(picture)
        if raster.is_large:
            raise too_large(raster.name)
        bands = Bands.plain()
        if raster.pixels.dtype != np.uint8:
            seen = exposure(raster)
            bands = Bands.plain(seen.dtype, white_of(seen.dtype, seen.top))
        return cls.open(raster, bands)

    @property
    def size(self) -> Size:
        return self.raster.size

    @property
    def may_have_holes(self) -> bool:
        return can_have_holes(self.raster)

    def crop(self, window: Window, view: Size | None = None) -> "Scene":
        return replace(self, raster=self.raster.crop(window), view=view)

    def thinned(self) -> "Scene":
        return replace(self, raster=self.raster.thinned, view=None)

    def holes(self) -> Array | None:
        """[height, width]: where it has no data, unless it has data everywhere."""
        return holes_of(self.raster, alpha_is_band=self.bands.count > band_count(self.raster))

    def filled(self, size: Sequence[int]) -> Size:
        """What it covers when its field of view has that size."""
        view = self.view or self.size
        height, width = (
            max(1, round(new * own / whole)) for new, own, whole in zip(size, self.size, view, strict=True)
        )
        return height, width

    def tensor(self, size: Sequence[int]) -> Tensor:
        """[1, bands, *size] in [0, 1]. What it leaves of its field of view has its mean colour."""
        filled = self.filled(size)
        holes = self.holes()

        def resized(plane: Array) -> Tensor:
            return F.interpolate(_floats(plane, holes, self.raster.nodata), filled, mode="bilinear", antialias=True)

        pixels = shown(self.raster)
        if self.bands.partial:
            pixels = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
        planes = [resized(plane) for plane in pixels.transpose(2, 0, 1)]
        if len(planes) == 1:
            planes *= 3
        if self.raster.alpha and len(planes) < self.bands.count:
            planes.append(resized(self.raster.array[..., -1]))
        image = torch.cat(planes, 1)
        low, high = (torch.tensor(levels[: len(planes)])[:, None, None] for levels in (self.bands.low, self.bands.high))
        image = image.mul_(self.factor).sub_(low).div_(high - low).clamp_(0, 1)
        if len(planes) < self.bands.count:  # it has no alpha, so it is opaque
            image = F.pad(image, (0, 0, 0, 0, 0, 1), value=1.0)
        if filled == tuple(size):
            return image
        padded = image.mean((2, 3), keepdim=True).repeat(1, 1, *size)
        padded[..., : filled[0], : filled[1]] = image
        return padded


def _floats(plane: Array, holes: Array | None, nodata: float | None) -> Tensor:
    """[1, 1, height, width], with holes at the mean of the rest, where they disturb their surroundings least."""
    if (gaps := gaps_in(plane, nodata)) is not None:
        holes = gaps if holes is None else holes | gaps
    if holes is not None and holes.any():
        mean = 0.0 if holes.all() else plane.mean(where=~holes, dtype=np.float64)
        plane = np.where(holes, np.float32(mean), plane)
    return torch.from_numpy(plane.astype(np.float32))[None, None]


def _check_bands(raster: Raster, bands: Bands) -> tuple[str, ...]:
    """Returns a remark on any band that is left out."""
    count = band_count(raster)
    if count == bands.count:
        return ("alpha channel left out",) if translucent_share(raster) else ()
    if count + 1 == bands.count and translucent_share(raster):
        return ()
    if count + 1 == bands.count and bands.alpha and raster.place is None:  # on a map, that "alpha" was a real band
        return () if raster.alpha else ("has no alpha or fourth band as the support images do, so taken for opaque",)
    if bands.partial:
        return (f"only the first of {count} bands read, as in the support images; adapt again to use all",)
    wanted = "grey or RGB" if bands.count == 3 else f"{bands.count} bands"
    raise UserError(f"{raster.name} has {raster.pixels.shape[2] - raster.alpha} band(s), and this task reads {wanted}.")
