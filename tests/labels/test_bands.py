"""Black and white come from the support images, and an image in another depth is scaled or refused."""

import numpy as np
import pytest
import torch
from maps import write_map
from scenes import scene

from unidense_pl.errors import UserError
from unidense_pl.labels.matching import Pairs
from unidense_pl.labels.scene import Scene
from unidense_pl.labels.survey import read_support

PHOTO, IDS = scene(0)


def support_of(*images):
    return read_support(Pairs(images, [IDS] * len(images)), None, None)


def seen(image, support):
    return Scene.open(image, support.bands).tensor(IDS.shape)


def test_a_hot_pixel_changes_nothing_else():
    dim = (200 + PHOTO[..., 0] // 6).astype(np.uint16)
    hot = dim.copy()
    hot[3, 3] = 65535
    assert support_of(hot, dim).bands.high == support_of(dim, dim).bands.high
    assert seen(dim, support_of(hot, dim)).std() > 0.1


@pytest.mark.parametrize(("dtype", "gain", "offset"), [("int16", 3, -500), ("float32", 1e-5, 0), ("uint32", 1e5, 1e8)])
def test_each_band_of_any_type_fills_its_range(dtype, gain, offset):
    image = (np.dstack([PHOTO, 40.0 * PHOTO[..., :2]]) * gain + offset).astype(dtype)
    tensor = seen(image, support_of(image))[0]
    assert (tensor.flatten(1).std(1) > 0.05).all()
    for band, plane in zip(image.transpose(2, 0, 1), tensor, strict=True):
        assert np.corrcoef(band.ravel(), plane.ravel())[0, 1] > 0.999


@pytest.mark.parametrize("own", ["8-bit", "12-bit", "16-bit", "floats"])
def test_other_types_are_scaled_to_the_supports(own):
    forms = {"8-bit": PHOTO, "12-bit": PHOTO * np.uint16(16), "16-bit": PHOTO * np.uint16(257), "floats": PHOTO / 255}
    support = support_of(forms[own])
    others = [image for image in forms.values() if image.dtype != forms[own].dtype]
    for image in [*others, forms[own].astype(np.float32)]:
        torch.testing.assert_close(seen(image, support), seen(forms[own], support), atol=0.01, rtol=0)


def test_fewer_or_more_bits_in_the_same_type_are_refused_but_an_empty_field_is_not():
    cells = (1600 + 20_000 * (IDS > 0) + PHOTO[..., 1]).astype(np.uint16)
    with pytest.raises(UserError, match="darker"):
        seen(cells // 16, support_of(cells))
    with pytest.raises(UserError, match="brighter"):
        seen(cells, support_of(cells // 16))
    assert seen(np.where(IDS > 0, 1700, cells).astype(np.uint16), support_of(cells)).max() < 0.1


def test_no_band_is_dropped_in_silence():
    four = np.dstack([PHOTO, 30 + 100 * IDS])
    with pytest.raises(UserError, match="has 5 band"):
        seen(np.dstack([four, IDS]), support_of(PHOTO))
    with pytest.raises(UserError, match="same bands"):
        support_of(PHOTO, four[..., :2])
    assert support_of(four).bands.count == 4
    assert "alpha" in Scene.open(four, support_of(PHOTO).bands).remarks[0]
    opaque = np.dstack([PHOTO, np.full_like(IDS, 255)])
    assert support_of(opaque).bands.count == 3 and not Scene.open(opaque, support_of(PHOTO).bands).remarks


@pytest.mark.parametrize("form", ["value", "nan", "alpha"])
def test_where_an_image_has_no_data_there_is_no_label(form, tmp_path):
    gap = np.zeros((*IDS.shape, 1), bool)
    gap[:, :20] = True
    pixels, options = {
        "value": (np.where(gap, -9999, PHOTO.astype(np.int16)), {"nodata": -9999}),
        "nan": (np.where(gap, np.nan, PHOTO / np.float32(255)), {}),
        "alpha": (np.dstack([PHOTO, ~gap * np.uint8(255)]), {}),
    }[form]
    support = support_of(write_map(tmp_path / "a.tif", pixels, **options))
    assert np.array_equal(support.label(0, IDS.shape)[0, 0].isnan(), gap[..., 0])
    image = support.image(0, IDS.shape)
    torch.testing.assert_close(image[..., 20:], support_of(PHOTO).image(0, IDS.shape)[..., 20:])
    assert image.isfinite().all()


def test_a_gap_in_one_band_leaves_that_band_its_range(tmp_path):
    pixels = np.dstack([PHOTO, 100.0 * IDS]).astype(np.float32)
    pixels[:5, :, 3] = -9999
    support = support_of(write_map(tmp_path / "a.tif", pixels, nodata=-9999))
    assert support.image(0, IDS.shape)[0, 3].std() > 0.2 and not support.label(0, IDS.shape).isnan().any()


def test_a_map_without_the_fourth_band_is_refused_and_opaque_floats_are_rgb(tmp_path):
    support = support_of(write_map(tmp_path / "a.tif", np.dstack([PHOTO, 30 + 100 * IDS])))
    with pytest.raises(UserError, match="reads 4 bands"):
        seen(write_map(tmp_path / "b.tif", PHOTO), support)
    plain = support_of(PHOTO)
    torch.testing.assert_close(seen(np.dstack([PHOTO / 255, np.ones(IDS.shape)]), plain), seen(PHOTO, plain))
    assert "far darker" in support_of(PHOTO * np.uint16(16), PHOTO * np.uint16(257)).describe()
