import pytest
import torch
from helpers import changed, snapshot

from unidense_pl.adaptation.fewshot import learn_task
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.models.heads import LightHead, VAEDecoderHead
from unidense_pl.models.network import UniDense
from unidense_pl.models.unet import MoEUNetBackbone
from unidense_pl.models.vit import MoEViTBackbone
from unidense_pl.tasks.task import Values


@pytest.mark.parametrize("family", ["vit", "unet"])
@pytest.mark.parametrize(("rest", "mark"), [("biases", ".bias"), ("lora", ".lora_")])
def test_only_what_is_opened_is_tuned_and_the_network_stays_as_it_was(rest, mark, family, tiny_vit, tiny_diffusion):
    backbone = MoEViTBackbone(tiny_vit) if family == "vit" else MoEUNetBackbone(tiny_diffusion)
    network = UniDense(backbone, (LightHead if family == "vit" else VAEDecoderHead)(backbone))
    before, trainable = snapshot(network), [p.requires_grad for p in network.parameters()]
    images, labels = torch.rand(2, 3, 32, 32), torch.rand(2, 1, 32, 32)
    recipe = Recipe(steps=4, router_lr=0, readout_lr=1e-9, rest_scale=1e5, rest=rest)
    adapted = learn_task(network, None, Values(1), images, labels, recipe)

    shared = [name for name in adapted.tuned if not name.startswith("readout.")]
    assert shared and all(mark in name and "coder." not in name for name in shared)
    assert any(".mlp.up." in name and adapted.tuned[name].any() for name in shared if "lora_A" not in name)
    start, end = (
        Values(1).loss(model(network.encode(images))[0], labels) for model in (adapted.start, adapted.model())
    )
    assert end.sum() < start.sum()
    assert before.keys() == network.state_dict().keys() and not changed(before, network.state_dict())
    assert trainable == [p.requires_grad for p in network.parameters()]
