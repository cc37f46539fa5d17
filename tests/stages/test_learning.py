"""Each stage lowers the loss that it is meant to."""

import itertools

import pytest
import torch
from helpers import cli, fit, read, save_diffusion

from unidense_pl.adaptation.fewshot import learn_task
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.data.datamodule import BenchmarkDataModule
from unidense_pl.data.episodes import Request
from unidense_pl.models.heads import LightHead, VAEDecoderHead
from unidense_pl.models.network import UniDense
from unidense_pl.models.unet import MoEUNetBackbone
from unidense_pl.models.vit import MoEViTBackbone
from unidense_pl.stages.meta import MetaRouterModule
from unidense_pl.stages.pretrain import MultiTaskPretrainModule
from unidense_pl.tasks.taskonomy import TASKONOMY


@pytest.fixture(scope="module")
def narrow_unet_with_real_vae(tmp_path_factory):
    return save_diffusion(tmp_path_factory.mktemp("narrow"), real_vae=True)


@pytest.mark.slow
def test_stage_1_halves_its_loss_on_a_fixed_batch(narrow_unet_with_real_vae, shards):
    module = MultiTaskPretrainModule(MoEUNetBackbone(narrow_unet_with_real_vae), VAEDecoderHead, lr=3e-4)
    losses = []
    module.on_train_batch_end = lambda *_: losses.append(
        sum(value for name, value in module.step_report.items() if name.startswith("loss/"))
    )
    data = BenchmarkDataModule(str(shards), batch_size=1)
    batch = read(data, Request("train", [0], [False], data.stream().sets[0].files))
    data.train_dataloader = lambda: itertools.repeat([batch])
    fit(module, data, steps=16)
    print(f"sum of the eight task losses: {losses[0]:.4f} to {losses[-1]:.4f}")
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("family", ["vit", pytest.param("unet", marks=pytest.mark.slow)])
def test_stage_2_lowers_the_query_loss_of_fixed_episodes(family, shards, tmp_path, request):
    options = "--data.shards", shards, "--runs", tmp_path, "--trainer.limit_val_batches=0"
    if family == "vit":
        cli("fit", "--config", "pretrain", "--config", "small", "--config", "smoke", *options)
    else:
        source = request.getfixturevalue("narrow_unet_with_real_vae")
        cli("fit", "--config", "pretrain", "--config", "smoke", "--model.backbone.source", source, *options)
    module = MetaRouterModule(str(tmp_path / "smoke/fold1/pretrain/final.ckpt"), recipe=Recipe(steps=2))
    data = BenchmarkDataModule(str(shards), shots=3, queries=2, episodes_per_update=2)
    source = data.episode_source(data.open("train"))
    data.episode_source = lambda _: lambda index: source(index % 2)
    losses = []
    module.on_train_batch_end = lambda *_: losses.append(module.step_report["loss"])
    fit(module, data, steps=8)
    print(f"query loss: {losses[0]:.4f} to {losses[-1]:.4f}")
    # A random UNet's features say little about the image, so its routers have little to gain.
    assert losses[-1] < (0.95 if family == "vit" else 1) * losses[0]


@pytest.mark.parametrize("name", ["normal", "segment_semantic"])
@pytest.mark.parametrize("family", ["vit", pytest.param("unet", marks=pytest.mark.slow)])
def test_the_ridge_start_beats_a_constant_and_30_steps_improve_on_it(family, name, shards, request):
    if family == "vit":
        network = UniDense(backbone := MoEViTBackbone(), LightHead(backbone))
    else:
        backbone = MoEUNetBackbone(request.getfixturevalue("narrow_unet_with_real_vae"))
        network = UniDense(backbone, VAEDecoderHead(backbone))
    benchmark = TASKONOMY.task(name).only("chair" if TASKONOMY.task(name).classes else None)
    data, task = BenchmarkDataModule(str(shards)), benchmark.kind
    rows = data.open("train").rows(class_bit=3)[:3].tolist()
    views = read(data, Request("train", rows, [False] * 3, benchmark.files))
    images, labels = views.images(), views.labels(benchmark)

    adapted = learn_task(network, None, task, images, labels, Recipe())
    best_constant = labels.mean().logit() if benchmark.classes else task.constant(labels)
    with torch.no_grad():
        outputs = (
            best_constant.expand_as(labels),
            *(m(network.encode(images))[0] for m in (adapted.start, adapted.model())),
        )
    constant, solved, tuned = (task.loss(output, labels).mean().item() for output in outputs)
    print(f"support loss: constant {constant:.4f}, ridge {solved:.4f}, 30 steps {tuned:.4f}")
    assert tuned < solved < constant
