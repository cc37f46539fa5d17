import json
import shutil

import pytest
import timm
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from helpers import REAL_VAE, relative_error, save_tiny_vit
from safetensors.torch import load_file, save_file

from unidense_pl.errors import UserError
from unidense_pl.labels.scene import Scene
from unidense_pl.models.diffusion import config_of
from unidense_pl.models.heads import LightHead, VAEDecoderHead
from unidense_pl.models.meta import three_channels
from unidense_pl.models.network import UniDense
from unidense_pl.models.unet import MoEUNetBackbone
from unidense_pl.models.vit import DINOV2_SMALL, MoEViTBackbone
from unidense_pl.moe.router import Router, RouterSet


def zero_routers(backbone):
    return [Router(torch.zeros(gate.width, gate.experts)) for gate in backbone.gates]


@torch.no_grad()
def unet_errors(source, size):
    """For each feature map, the relative error against diffusers' own UNet with cross-attention's output zeroed."""
    images = torch.rand(2, 3, *size)
    unet, vae = (
        UNet2DConditionModel.from_pretrained(source, subfolder="unet"),
        AutoencoderKL.from_pretrained(source, subfolder="vae"),
    )
    expected = []
    for name, module in unet.named_modules():
        if name.endswith("attn2"):
            module.register_forward_hook(lambda _, inputs, output: torch.zeros_like(output))
    for block in unet.up_blocks:
        last = getattr(block, "attentions", block.resnets)[-1]
        last.register_forward_hook(lambda _, inputs, out: expected.append(out[0] if isinstance(out, tuple) else out))
    latents = vae.encode(2 * images - 1).latent_dist.mean * vae.config.scaling_factor
    unet(latents, 0, torch.randn(2, 5, unet.config.cross_attention_dim))

    backbone = MoEUNetBackbone(source)
    maps, _ = backbone(backbone.encode(images), zero_routers(backbone))
    return [relative_error(*pair) for pair in zip(maps, expected, strict=True)]


@pytest.mark.parametrize("size", [(64, 64), (104, 72)])
def test_the_converted_unet_is_the_dense_one(tiny_diffusion, size):
    assert max(unet_errors(tiny_diffusion, size)) < 1e-4


@pytest.mark.slow
def test_the_converted_unet_is_the_dense_one_at_full_size(full_size_diffusion):
    errors = unet_errors(full_size_diffusion, (128, 128))
    print(errors)
    assert max(errors) < 1e-4


@torch.no_grad()
def test_converted_dinov2_is_the_dense_one(raw):
    paths = sorted(raw.glob("rgb/*/*/*.png"))[:4]
    images = torch.cat([Scene.rgb(path).tensor((112, 140)) for path in paths])
    backbone, dense = MoEViTBackbone(), timm.create_model(DINOV2_SMALL, pretrained=True, dynamic_img_size=True)
    mean, std = (torch.tensor(dense.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = dense.forward_intermediates((images - mean) / std, [2, 5, 8, 11], norm=True, intermediates_only=True)

    exact, _ = backbone(backbone.encode(images), zero_routers(backbone))
    assert max(relative_error(*pair) for pair in zip(exact, expected[::-1], strict=True)) < 1e-4
    default, _ = backbone(backbone.encode(images), RouterSet(backbone.gates)())
    assert torch.cosine_similarity(default[0], expected[-1]).min() >= 0.999
    assert [(gate.experts, gate.top_k) for gate in backbone.gates] == [(18, 6), (12, 4)] * 6


def test_stable_diffusion_gets_the_papers_experts_and_maps():
    with torch.device("meta"):
        unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768, attention_head_dim=8)
        backbone = MoEUNetBackbone(
            blueprint={"unet": config_of(unet), "vae": dict(AutoencoderKL.load_config(REAL_VAE))}
        )
    assert sum(parameter.numel() for parameter in unet.parameters()) == 859_520_964
    assert [(gate.experts, gate.top_k) for gate in backbone.gates] == [(24, 8), (12, 4)] * 8
    assert (backbone.widths, backbone.stride) == ([1280, 1280, 640, 320], 8)
    assert not any("time" in name or "attn2" in name for name in backbone.state_dict())


@pytest.mark.parametrize("family", ["vit", "unet"])
@pytest.mark.parametrize("head", ["light", "vae"])
@pytest.mark.parametrize("grouped", [True, False])
def test_any_head_fits_any_backbone(family, head, grouped, tiny_vit, tiny_diffusion):
    backbone = (
        MoEViTBackbone(tiny_vit, grouped=grouped)
        if family == "vit"
        else MoEUNetBackbone(tiny_diffusion, grouped=grouped)
    )
    vae = f"{tiny_diffusion}/vae" if family == "vit" else None
    network = UniDense(backbone, LightHead(backbone, 16) if head == "light" else VAEDecoderHead(backbone, 16, vae))
    images, routers, readout = torch.rand(2, 3, 75, 90), RouterSet(backbone.gates), network.head.readout(5)

    def run(model, batch=images):
        output = readout(model(model.encode(batch), routers())[0])
        return output, torch.autograd.grad(output.square().mean(), list(routers.parameters()))

    output, gradients = run(network)
    assert output.shape == (2, 5, 75, 90)
    assert all(gradient.abs().sum() > 0 for gradient in gradients)
    assert relative_error(run(network, images[:1])[0], output[:1]) < 1e-3  # no statistics across the batch

    shell = UniDense.shell(json.loads(json.dumps(network.architecture())))
    shell.load_state_dict(network.state_dict(), assign=True)
    shell.recompute_activations(True)
    torch.testing.assert_close(run(shell), (output, gradients), rtol=1e-3, atol=1e-4)


def test_a_vit_whose_checkpoint_could_not_be_rebuilt_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match="departs from"):
        MoEViTBackbone(save_tiny_vit(tmp_path / "vit", reg_tokens=2))


def test_missing_weights_are_an_error_that_says_how_to_get_them(tmp_path, tiny_diffusion):
    with pytest.raises(UserError, match="hf download"):
        MoEUNetBackbone(str(tmp_path))
    with pytest.raises(UserError, match="hf download"):
        MoEViTBackbone(f"local-dir:{tmp_path}")
    path = shutil.copytree(tiny_diffusion, tmp_path / "holed") / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: t.clone() for name, t in load_file(path).items() if name != "conv_in.weight"}, path)
    with pytest.raises(UserError, match=r"conv_in\.weight"):
        MoEUNetBackbone(str(tmp_path / "holed"))


@pytest.mark.parametrize(
    ("values", "expected"), [([1], [1, 1, 1]), ([1, 3], [1, 2, 3]), ([1, 5, 9], [1, 5, 9]), (range(6), [0.5, 2.5, 4.5])]
)
def test_labels_of_any_width_become_three_channels(values, expected):
    assert three_channels(torch.tensor(values).float().view(1, -1, 1, 1)).flatten().tolist() == expected
