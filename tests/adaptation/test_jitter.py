import pytest
import torch

from unidense_pl.adaptation.fewshot import learn_task
from unidense_pl.adaptation.jitter import jittered
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.models.heads import LightHead
from unidense_pl.models.network import UniDense
from unidense_pl.models.vit import MoEViTBackbone
from unidense_pl.tasks.task import Values


@pytest.mark.parametrize("mirror", [False, True])
def test_labels_stay_on_their_pixels_and_a_mirror_turns_directions(mirror):
    ramp = torch.linspace(0, 1, 30).expand(40, 1, 20, 30)
    images = torch.cat([ramp, torch.rand(40, 2, 20, 30)], 1)
    labels = torch.cat([torch.full_like(ramp, 0.9), images[:, 1:]], 1)  # the first channel points along the ramp
    moved, truth = jittered(Values(3, odd_channels=(0,)), images, labels, 0.2, mirror, torch.Generator().manual_seed(0))
    known = ~truth.isnan()
    assert torch.equal(truth[:, 1:][known[:, 1:]], moved[:, 1:][known[:, 1:]])
    rising = moved[:, 0, 10, 16] > moved[:, 0, 10, 14]
    torch.testing.assert_close(truth[:, 0, 10, 15], torch.where(rising, 0.9, 0.1))
    assert rising.all() != mirror
    assert 16 * 26 <= known[:, 0].sum((1, 2)).min() < 19 * 29


def test_micro_batches_do_not_change_what_is_learned(tiny_vit):
    backbone = MoEViTBackbone(tiny_vit)
    network, images = UniDense(backbone, LightHead(backbone)), torch.rand(4, 3, 32, 32)

    def tuned(micro_batch, **jitter):
        return learn_task(network, None, Values(3), images, images**2, Recipe(3, **jitter), 0, micro_batch).tuned

    whole, name = tuned(4, shift=0.1, mirror=True), "routers.weights.1"
    torch.testing.assert_close(tuned(1, shift=0.1, mirror=True)[name], whole[name], atol=2e-4, rtol=0)
    assert (tuned(4)[name] - whole[name]).abs().max() > 2e-3
