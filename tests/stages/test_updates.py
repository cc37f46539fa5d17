"""What each stage changes, and by how much, against computations that share none of its training code."""

import copy
import json
import math
import shutil

import pytest
import torch
from helpers import changed, cli, fit, read, relative_error, snapshot, weights

from unidense_pl.adaptation.fewshot import learn_task
from unidense_pl.adaptation.loop import precast
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.checkpoints import read_checkpoint, write_checkpoint
from unidense_pl.data.datamodule import BenchmarkDataModule
from unidense_pl.data.episodes import Request
from unidense_pl.models.heads import VAEDecoderHead
from unidense_pl.models.unet import MoEUNetBackbone
from unidense_pl.moe.information import mutual_information
from unidense_pl.moe.router import Router
from unidense_pl.stages.finetune import RouterFinetuneModule
from unidense_pl.stages.meta import MetaRouterModule
from unidense_pl.stages.pretrain import MultiTaskPretrainModule
from unidense_pl.tasks.taskonomy import TASKONOMY


def stage1(source, **options):
    module = MultiTaskPretrainModule(MoEUNetBackbone(source), lambda backbone: VAEDecoderHead(backbone, 16), **options)
    module.take_tasks(TASKONOMY)
    return module


def test_stage_1_trains_everything_but_the_vae(tiny_diffusion, shards):
    module = stage1(tiny_diffusion, weight_decay=0)
    before = snapshot(module)
    fit(module, BenchmarkDataModule(str(shards), size=128, batch_size=1))
    vae = {name for name in before if name.startswith(("network.backbone.encoder.", "network.head.decoder."))}
    assert len(vae) > 100 and changed(before, module.state_dict()) == before.keys() - vae


@pytest.mark.parametrize("micro_batch", [3, 16])
def test_stage_1_follows_the_gradient_of_eq_13_in_any_micro_batches(micro_batch, tiny_diffusion, shards):
    torch.manual_seed(1)  # no two experts are then within 2e-5 of a tie, which rounding could decide either way
    module = stage1(tiny_diffusion, router_noise=False, information_weight=5.0, recompute=True)
    module.balance.data = torch.linspace(0.5, 1.5, 8)
    for parameter in module.routers.parameters():
        parameter.data *= 300
    data = BenchmarkDataModule(str(shards), batch_size=4, micro_batch=micro_batch)
    (views,) = next(data.stream().steps(0, range(4)))

    plain, total, usages = copy.deepcopy(module), 0, []
    plain.network.recompute_activations(False)
    for task, scale in zip(plain.tasks, plain.balance, strict=True):
        output, usage = plain(plain.network.encode(views.images()), task.name)
        errors = (output - views.labels(task).nan_to_num()).abs()
        loss = torch.stack([e[~y.isnan()].mean() for e, y in zip(errors, views.labels(task), strict=True)]).mean()
        total = total + loss / (2 * scale**2) + torch.log(1 + scale**2)
        usages.append([layer.probability for layer in usage])
    layers = [torch.stack(layer) for layer in zip(*usages, strict=True)]
    total = total - 5.0 * sum(map(mutual_information, layers))
    total.backward()

    module.information.update(torch.cat([layer.detach().flatten(1) for layer in layers], 1))
    expected = {name: p.grad for name, p in plain.named_parameters() if p.requires_grad}
    torch.testing.assert_close(fit(module, data), expected, rtol=1e-2, atol=2e-4)
    assert module.step_report["loss"] == pytest.approx(total.item(), rel=1e-4)


def test_the_rate_warms_up_then_follows_a_cosine_over_the_manifests_epochs(tiny, tmp_path):
    options = "--trainer.max_steps=-1", "--trainer.max_epochs=2", "--data.batch_size=8", "--model.warmup=0.2"
    cli("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, *options)
    rows = [json.loads(line) for line in (tmp_path / "tiny/fold1/pretrain/metrics.jsonl").read_text().splitlines()]
    expected = [0.5, 1, *((1 + math.cos(math.pi * step / 8)) / 2 for step in range(8))]
    assert [row["train/lr"] / 2e-3 for row in rows if "train/lr" in row] == pytest.approx(expected)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_stage_2_starts_from_the_mean_router_and_keeps_only_what_it_trains(precision, trained, shards):
    first, second = weights(trained / "pretrain/final.ckpt"), weights(trained / "meta/final.ckpt")
    module = MetaRouterModule(str(trained / "pretrain/final.ckpt"), recipe=Recipe(steps=2))
    base = [tensor for name, tensor in first.items() if name.startswith("routers.") and name.endswith("weights.1")]
    torch.testing.assert_close(module.meta.routers.weights[1].data, sum(base) / 8)

    before = snapshot(module)
    fit(module, BenchmarkDataModule(str(shards), size=32, shots=3, episodes_per_update=1), precision=precision)
    trained_names = changed(before, module.state_dict())
    assert trained_names == {name for name in before if name.startswith("meta.")}
    assert {name.split(".")[1] for name in trained_names} == {"routers", "encoder", "projections"}
    assert all(torch.equal(tensor, first[name]) for name, tensor in second.items() if name not in trained_names)


def test_the_fomaml_update_matches_an_independent_one(trained, shards):
    recipe = Recipe(steps=3, router_lr=0.02, readout_lr=1e-3)
    module = MetaRouterModule(str(trained / "pretrain/final.ckpt"), recipe=recipe, lr=0.01)
    data = BenchmarkDataModule(str(shards), size=32, shots=3, queries=2, episodes_per_update=2)
    network, meta = module.network, copy.deepcopy(module.meta)

    def loss(views, task, routers, readout, embedding):
        conditioned = [Router(w, None, p.weight @ embedding) for w, p in zip(routers, meta.projections, strict=True)]
        features, _ = network(network.encode(views.images()), conditioned)
        return task.kind.loss(readout(features), views.labels(task)).mean()

    expected = {name: 0 for name, _ in meta.named_parameters("meta")}
    for index in range(2):
        episode = read(data, data.episode_source(data.open("train"))(index))
        task, images = TASKONOMY.task(episode.task), episode.support.images()
        labels = episode.support.labels(task)
        embedding = meta.encoder(images, labels.nan_to_num()).mean(0)
        readout = learn_task(network, meta, task.kind, images, labels, Recipe(steps=0)).start.readout
        routers = [weight.detach().clone().requires_grad_() for weight in meta.routers.weights]
        inner = torch.optim.Adam([{"params": routers, "lr": 0.02}, {"params": readout.parameters(), "lr": 1e-3}])
        for _ in range(3):
            inner.zero_grad()
            loss(episode.support, task, routers, readout, embedding.detach()).backward()
            inner.step()
        leaves = [*routers, *meta.encoder.parameters(), *meta.projections.parameters()]
        gradients = torch.autograd.grad(loss(episode.query, task, routers, readout, embedding), leaves)
        expected = {name: sum_ + g / 2 for (name, sum_), g in zip(expected.items(), gradients, strict=True)}

    applied = fit(module, data)
    assert applied.keys() == expected.keys()
    assert max(relative_error(applied[name], expected[name]) for name in expected) < 2e-3
    gradient = expected["meta.routers.weights.0"]
    stepped = meta.routers.weights[0] - 0.01 * gradient / (gradient.abs() + 1e-8)  # Adam's first step
    assert relative_error(module.meta.routers.weights[0], stepped) < 2e-3


@pytest.fixture(scope="module")
def unet_stage3(tmp_path_factory, tiny_diffusion, shards):
    runs = tmp_path_factory.mktemp("unet")
    options = "--config", "smoke.yaml", "--data.shards", shards, "--runs", runs, "--trainer.accelerator=cpu"
    cli("fit", "--config", "pretrain.yaml", *options, "--model.backbone.source", tiny_diffusion)
    cli("fit", "--config", "meta.yaml", *options)
    return RouterFinetuneModule(str(runs / "smoke/fold1/meta/final.ckpt"), recompute=True)


def adapt_to(module, shards, name, **recipe):
    data, task = BenchmarkDataModule(str(shards), size=128), TASKONOMY.task(name)
    views = read(data, Request("train", [0, 1], [False, False], task.files))
    return learn_task(module.network, module.meta, task.kind, views.images(), views.labels(task), Recipe(2, **recipe))


def test_stage_3_tunes_routers_and_readout_and_at_1_in_100_all_but_the_vae(unet_stage3, shards):
    plain, paper = (adapt_to(unet_stage3, shards, "normal", rest_scale=scale) for scale in (0, 0.01))
    start = plain.start.state_dict()
    own = {name for name in start if name.startswith(("routers.", "readout."))}
    vae = ("network.backbone.encoder.", "network.head.decoder.")
    rest = {name for name in start if name.startswith("network.") and not name.startswith(vae)}
    assert changed(start, plain.model().state_dict()) == own
    assert changed(start, paper.model().state_dict()) == own | rest
    assert max((paper.tuned[name] - start[name]).abs().max() for name in rest) == pytest.approx(2e-6, rel=0.1)


def test_adapting_to_a_and_then_b_equals_b_alone(unet_stage3, shards):
    before = snapshot(unet_stage3)
    alone = snapshot(adapt_to(unet_stage3, shards, "normal", rest_scale=0.01).model())
    adapt_to(unet_stage3, shards, "segment_semantic", rest_scale=0.01)
    assert not changed(alone, adapt_to(unet_stage3, shards, "normal", rest_scale=0.01).model().state_dict())
    assert not changed(before, unet_stage3.state_dict())


def test_micro_batches_bound_every_pass_at_any_shot_count_and_change_nothing(trained, shards):
    module, task = RouterFinetuneModule(str(trained / "meta/final.ckpt")), TASKONOMY.task("normal")
    rows = [row % 40 for row in range(275)]
    views = read(BenchmarkDataModule(str(shards), size=32), Request("train", rows, [False] * 275, task.files))
    problem = module.network, module.meta, task.kind, views.images(), views.labels(task), Recipe(steps=3)
    whole, passes = learn_task(*problem), []
    for part in (module.network.backbone, module.meta.encoder):
        part.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    parted = learn_task(*problem, micro_batch=3)
    for name in whole.tuned:  # the solve magnifies rounding, so its result and the steps are compared apart
        starts = [adapted.start.get_parameter(name) for adapted in (parted, whole)]
        assert relative_error(*starts) < 1e-4
        torch.testing.assert_close(parted.tuned[name] - starts[0], whole.tuned[name] - starts[1], rtol=1e-3, atol=2e-5)
    assert max(passes) == 3


def test_a_run_whose_kernels_and_moments_were_saved_with_channels_first_resumes_alike(tiny, tmp_path):
    command, last = ("fit", "--config", "pretrain.yaml", *tiny, "--runs"), "tiny/fold1/pretrain/last.ckpt"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            MultiTaskPretrainModule, "on_train_batch_end", lambda self, *_: setattr(self.trainer, "should_stop", True)
        )
        cli(*command, tmp_path / "a")
    content = read_checkpoint(shutil.copytree(tmp_path / "a", tmp_path / "b") / last)
    moments = content["optimizer_states"][0]["state"].values()
    assert not all(state["exp_avg"].is_contiguous() for state in moments)
    for tensors in (content["state_dict"], *moments):
        tensors.update({name: tensor.contiguous() for name, tensor in tensors.items()})
    write_checkpoint(tmp_path / "b" / last, content)
    for runs in "ab":
        cli(*command, tmp_path / runs)
    assert not changed(weights(tmp_path / "a" / last), weights(tmp_path / "b" / last))


def test_casting_weights_beforehand_gives_what_autocast_gives(unet_stage3):
    network, images = unet_stage3.network, torch.rand(1, 3, 64, 64)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        twin = precast(network)
        outputs = [each(each.encode(images), unet_stage3.meta.routers())[0].fine for each in (network, twin)]
    assert twin.backbone.stem.weight.dtype == torch.bfloat16 and torch.equal(*outputs)
