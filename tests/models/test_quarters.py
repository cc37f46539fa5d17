"""Decoding and scoring one quarter of each image."""

import pytest
import torch
from helpers import all_stages, logged, refusal, relative_error, scores

from unidense_pl.adaptation.fewshot import learn_task
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.models.heads import VAEDecoderHead
from unidense_pl.models.network import UniDense
from unidense_pl.models.quarters import at_corners, random_corners
from unidense_pl.models.vit import MoEViTBackbone
from unidense_pl.moe.router import RouterSet
from unidense_pl.tasks.task import Values

CORNERS = torch.tensor([[False, False], [False, True], [True, False], [True, True]])


@pytest.fixture
def network(tiny_vit, tiny_diffusion):
    backbone = MoEViTBackbone(tiny_vit)
    return UniDense(backbone, VAEDecoderHead(backbone, 16, f"{tiny_diffusion}/vae")).eval()


def test_every_pixel_is_scored_as_often():
    pixels = torch.arange(24).view(1, 1, 4, 6).expand(4000, 1, 4, 6)
    counts = at_corners(pixels, random_corners(4000, pixels.device), (2, 3)).flatten().bincount()
    assert len(counts) == 24 and counts.min() > 900 and counts.max() < 1100


@torch.no_grad()
@pytest.mark.parametrize(("size", "quarter"), [((96, 96), (48, 48)), ((104, 112), (56, 56))])
def test_away_from_the_cut_and_but_for_norms_a_quarter_is_that_of_the_whole(network, size, quarter, monkeypatch):
    monkeypatch.setattr("unidense_pl.models.convolution.group_norm", lambda _, x: x.clone())
    inputs = network.encode(torch.rand(4, 3, *size))
    routers = RouterSet(network.backbone.gates)()
    wholes = network(inputs, routers)[0].fine
    quarters = network(inputs._replace(corners=CORNERS), routers)[0].fine
    assert quarters.shape[-2:] == quarter
    ends = slice(None, 12), slice(-12, None)
    for whole, own, (lower, right) in zip(wholes, quarters, CORNERS.tolist(), strict=True):
        assert relative_error(own[:, ends[lower], ends[right]], whole[:, ends[lower], ends[right]]) < 1e-4


def test_steps_score_the_decoded_quarters_whatever_the_micro_batch(network, monkeypatch):
    decode = VAEDecoderHead.quarters
    decoded = []
    scored = []

    def record_decoded(head, maps, images, corners):
        for image, (lower, right) in zip(images, corners.tolist(), strict=True):
            decoded.append(image[:1, 16 * lower :, 16 * right :][:, :16, :16])
        return decode(head, maps, images, corners)

    class Recorded(Values):
        def loss(self, output, labels):
            scored.extend(labels)
            return super().loss(output, labels)

    monkeypatch.setattr(VAEDecoderHead, "quarters", record_decoded)
    images = torch.rand(3, 3, 32, 32)
    for most in (1, 3):
        learn_task(network, None, Recorded(1), images, images[:, :1], Recipe(2, quarters=True), micro_batch=most)
    assert torch.equal(torch.stack(decoded), torch.stack(scored))
    assert torch.equal(*torch.stack(scored).chunk(2))


def test_another_head_is_refused(tiny, tmp_path):
    message = refusal("fit", "--config=pretrain.yaml", *tiny, "--config=quarters.yaml", "--runs", tmp_path)
    assert "only the paper's head" in message


@pytest.mark.slow
def test_the_overlay_takes_all_stages(tiny, tiny_diffusion, tmp_path):
    head = "--model.head=unidense_pl.models.heads.VAEDecoderHead", f"--model.head.vae={tiny_diffusion}/vae"
    all_stages(*tiny, "--config=quarters.yaml", "--runs", tmp_path, "--data.max_queries=2", pretrain=head)
    assert logged(tmp_path / "quarters/fold1/pretrain") and scores(tmp_path)
