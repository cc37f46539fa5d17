import torch

from unidense_pl.predictor import refiner
from unidense_pl.predictor.refiner import Refiner, follow_edges


def test_bands_join_without_a_seam(monkeypatch):
    model, image, maps = Refiner(2, logits=True), torch.rand(1, 3, 400, 48), torch.rand(1, 2, 20, 6)
    torch.nn.init.normal_(model.correction.weight)
    whole = model.whole(image, maps)
    monkeypatch.setattr(refiner, "BAND_CELLS", 1000)
    torch.testing.assert_close(model.whole(image, maps), whole, atol=1e-4, rtol=0)


def test_the_filter_smooths_within_a_colour_and_not_across_an_edge():
    image = (torch.arange(40) >= 20).float().expand(1, 3, 40, 40)
    smoothed = follow_edges(image[:, :1] + 0.2 * torch.randn(1, 1, 40, 40), image)
    assert (smoothed - image[:, :1])[..., 4:-4, 4:-4].abs().max() < 0.1
