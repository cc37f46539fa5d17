"""Tasks that take their steps in one pass learn what each learns alone."""

import pytest
import torch
from helpers import cli, relative_error, scores

from unidense_pl.adaptation.fewshot import learn_task, learn_tasks
from unidense_pl.adaptation.practice import Shots
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.models.heads import LightHead, VAEDecoderHead
from unidense_pl.models.meta import MetaRouters
from unidense_pl.models.network import UniDense
from unidense_pl.models.unet import MoEUNetBackbone
from unidense_pl.models.vit import MoEViTBackbone
from unidense_pl.tasks.task import Classes, Masks, Values


def shots(task, count, seed):
    images = torch.rand(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    return Shots(task, images, images**2 if task.channels == 3 else (images[:, :1] > 0.5).float(), seed)


def passes_of(network):
    """Fills with the number of images in each pass of a step."""
    sizes = []
    network.backbone.register_forward_pre_hook(
        lambda _, inputs: sizes.append(len(inputs[0])) if torch.is_grad_enabled() else None
    )
    return sizes


@pytest.fixture
def vit(tiny_vit):
    backbone = MoEViTBackbone(tiny_vit)
    return UniDense(backbone, LightHead(backbone, 16)).eval()


@pytest.fixture
def unet(tiny_diffusion):
    backbone = MoEUNetBackbone(tiny_diffusion)
    return UniDense(backbone, VAEDecoderHead(backbone, 16)).eval()


@pytest.mark.parametrize(
    ("kind", "options"),
    [("vit", {}), ("vit", {"batch_size": 2, "shift": 0.1, "mirror": True}), ("unet", {"quarters": True})],
)
def test_each_task_moves_as_it_would_alone(kind, options, request):
    network = request.getfixturevalue(kind)
    meta = MetaRouters(network.backbone.gates)
    for weight in meta.routers.weights:
        weight.data *= 300  # far from ties, which rounding could decide either way
    tasks = [shots(task, 3, seed) for seed, task in enumerate((Values(3), Masks(1), Classes(2, (1.0, 3.0))))]
    recipe = Recipe(3, **options)
    sizes = passes_of(network)
    together = learn_tasks(network, meta, tasks, recipe, micro_batch=9)
    assert max(sizes) == 3 * min(3, recipe.batch_size)
    for (task, images, labels, seed), own in zip(tasks, together, strict=True):
        alone = learn_task(network, meta, task, images, labels, recipe, seed)
        assert own.tuned.keys() == alone.tuned.keys()
        start = {name: alone.start.get_parameter(name) for name in alone.tuned}
        moves = [torch.cat([(each.tuned[name] - start[name]).flatten() for name in start]) for each in (own, alone)]
        assert relative_error(*moves) < 0.01


@pytest.mark.parametrize(
    ("counts", "options", "steps"),
    [([2, 2, 2], {}, [4, 2]), ([1, 1, 2, 1], {}, [2, 2, 1]), ([2, 2], {"rest_scale": 0.01}, [2, 2])],
)
def test_only_equal_supports_on_a_frozen_network_share_a_pass_that_holds_them(counts, options, steps, vit):
    tasks = [shots(Values(3), count, seed) for seed, count in enumerate(counts)]
    sizes = passes_of(vit)
    assert len(learn_tasks(vit, None, tasks, Recipe(1, **options), micro_batch=5)) == len(counts)
    assert sizes == steps


def test_scores_do_not_depend_on_how_many_episodes_share_a_pass(tiny, trained, tmp_path):
    command = "test", *tiny, "--checkpoint", trained / "meta/final.ckpt", "--model.recipe.rest_scale=0"
    for most in (3, 6):
        cli(*command, "--data.shots=3", "--data.micro_batch", most, "--runs", tmp_path / str(most))
    alone, paired = ([row["mean"] for row in scores(tmp_path / str(most))["summary"]] for most in (3, 6))
    assert paired == pytest.approx(alone, rel=1e-3)
