"""Steps that a GPU can run without waiting, that compile whole and once, and that give the same when compiled."""

import copy
from functools import partial

import pytest
import torch
from helpers import all_stages, changed, relative_error, scores, weights
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from unidense_pl.adaptation import fewshot
from unidense_pl.adaptation.fewshot import learn_task, learn_tasks
from unidense_pl.adaptation.practice import Shots
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.data.datamodule import BenchmarkDataModule
from unidense_pl.models import compiler
from unidense_pl.models.heads import LightHead, VAEDecoderHead
from unidense_pl.models.norm import _by_channel
from unidense_pl.models.unet import MoEUNetBackbone
from unidense_pl.models.vit import MoEViTBackbone
from unidense_pl.stages.pretrain import MultiTaskPretrainModule
from unidense_pl.tasks.task import Classes, Masks, Values
from unidense_pl.tasks.taskonomy import TASKONOMY

TASKS = Values(3, odd_channels=(0,)), Masks(1), Classes(2, (1.0, 3.0))


@pytest.fixture
def stage1(request, tiny_diffusion, tiny_vit):
    kind = getattr(request, "param", "unet")
    if kind == "vit":
        parts = MoEViTBackbone(tiny_vit), partial(LightHead, width=16)
    else:
        parts = MoEUNetBackbone(tiny_diffusion), partial(VAEDecoderHead, width=16)
    module = MultiTaskPretrainModule(*parts, quarters=kind == "quarters")
    module.take_tasks(TASKONOMY)
    for routers in module.routers.values():
        for weight in routers.weights:
            weight.data *= 300
    return module.train()


@pytest.fixture
def views(shards):
    return next(BenchmarkDataModule(str(shards), batch_size=1).stream().steps(0, range(1)))[0]


@pytest.fixture
def backend(monkeypatch):
    """Sets what the traced graphs are compiled with, and counts them."""

    def choose(name):
        counter = CompileCounterWithBackend(name)
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
        return counter

    compiler._compiled_call.cache_clear()
    yield choose
    compiler._compiled_call.cache_clear()
    torch.compiler.reset()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("unidense_pl.moe.experts.has_grouped_kernel", lambda _: True)
    with torch.autocast("cpu", torch.bfloat16):
        yield


class NoCopiesThatWait(TorchFunctionMode):
    """A fake tensor has no values, so any read of one raises by itself. These two would wait without reading."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.Tensor.new_tensor, torch.Tensor.cpu)
        return function(*args, **(kwargs or {}))


def one_pass(module, views):
    """What stage 1 does with a micro-batch, from the stored numbers to the gradients."""
    inputs = {0: module.network.encode(views.images())}
    losses, used = module._side_by_side(module.tasks, inputs, [views.labels(task) for task in module.tasks])
    (losses.sum() - module.information.surrogate(slice(None), used)).backward()
    return losses.detach()


def choices_and_results(stage1, views, compiled):
    """How often each expert was chosen; and the losses, then each part's gradients."""
    module = copy.deepcopy(stage1).eval()  # without the routers' noise
    usage = []
    module.network.register_forward_hook(lambda _, __, output: usage.extend(output[1]))
    with module.network.compiling(compiled):
        losses = one_pass(module, views)
    gradients = [[p.grad.flatten() for p in part.parameters() if p.grad is not None] for part in module.children()]
    choices = torch.cat([layer.frequency.flatten() for layer in usage])
    return choices, [losses, *map(torch.cat, filter(None, gradients))]


def problem(task, count=2, device="cpu"):
    images = torch.rand(count, 3, 64, 64, device=device)
    return task, images, images if task.channels == 3 else (images[:, :1] > 0.5).float()


def moved(views, change):
    return views._replace(files={name: change(maps) for name, maps in views.files.items()}, flips=change(views.flips))


@pytest.mark.parametrize("stage1", ["unet", "vit", pytest.param("quarters", marks=pytest.mark.slow)], indirect=True)
def test_neither_a_pass_nor_an_inner_step_reads_a_value(stage1, views, as_on_a_gpu, monkeypatch):
    # The solve before the steps and the check after them do read.
    monkeypatch.setattr(fewshot, "solve_readout", lambda *_: None)
    monkeypatch.setattr("unidense_pl.adaptation.loop.check_finite", lambda _: None)
    monkeypatch.setattr("unidense_pl.tasks.task._kept", lambda weights, _: torch.ones(len(weights)))
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, _: module)  # fake parameters cannot be moved
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, NoCopiesThatWait():
        fakes = {id(tensor): mode.from_tensor(tensor) for tensor in stage1.state_dict(keep_vars=True).values()}
        module = copy.deepcopy(stage1, fakes)
        losses = one_pass(module, moved(views, mode.from_tensor))
        assert module.network.head.aggregation.narrow[0].weight.grad is not None
        assert learn_task(module.network, None, *problem(TASKS[2]), Recipe(1, quarters=module.quarters)).tuned
        with pytest.raises(RuntimeError):
            losses.tolist()


@pytest.mark.parametrize("stage1", [pytest.param("unet", marks=pytest.mark.slow), "vit"], indirect=True)
def test_blocks_compile_whole_and_once_for_all_steps_tasks_and_episodes(stage1, views, backend, as_on_a_gpu):
    counter = backend("aot_eager")
    counts = []
    for _ in range(2):
        with stage1.network.compiling(True):
            one_pass(stage1, views)
        counts.append(counter.frame_count)
    for task in TASKS:
        learn_task(stage1.network.eval(), None, *problem(task), Recipe(2), compiled=True)
        counts.append(counter.frame_count)
    assert 0 < counts[0] == counts[1] < counts[2] == counts[3] == counts[4]
    code = "".join(graph.code for graph in counter.graphs)
    assert "grouped_mm" in code  # and not what export takes
    assert "rsqrt" in code or isinstance(stage1.network.backbone, MoEViTBackbone)  # the norm by channels


@pytest.mark.parametrize(
    ("stage1", "name"),
    [("vit", "aot_eager"), *(pytest.param(kind, "inductor", marks=pytest.mark.slow) for kind in ("vit", "unet"))],
    indirect=["stage1"],
)
def test_compiled_and_eager_agree_in_fp32(stage1, name, views, backend):
    counter = backend(name)
    for _ in range(5):  # among so many tokens, rounding may break a tie between experts the other way
        (choices, eager), (own_choices, compiled) = (choices_and_results(stage1, views, way) for way in (False, True))
        if torch.equal(choices, own_choices):
            break
        assert (choices != own_choices).sum() <= 6
        for weight in stage1.routers.parameters():
            weight.data += 0.01 * torch.randn_like(weight)
    assert counter.frame_count and len(eager) == 4
    assert max(map(relative_error, eager, compiled)) < 1e-4


def test_the_compilers_group_norm_is_torchs():
    norm = torch.nn.GroupNorm(4, 24)
    for parameter in norm.parameters():
        parameter.data.normal_()
    x = (3 + torch.randn(2, 24, 5, 7) * torch.rand(2, 24, 1, 1)).requires_grad_()
    direction = torch.randn_like(x)
    outputs = _by_channel(norm, x), norm(x)
    ours, theirs = ([y, *torch.autograd.grad(y, [x, *norm.parameters()], direction)] for y in outputs)
    assert max(map(relative_error, ours, theirs)) < 1e-4


@pytest.mark.slow
def test_the_setting_takes_all_stages_and_may_change_between_jobs(tiny, trained, backend, tmp_path):
    counter = backend("aot_eager")
    all_stages(*tiny, "--runs", tmp_path, "--config=compile.yaml", "--model.recompute=true", "--data.max_queries=2")
    assert counter.frame_count and scores(tmp_path)
    before = weights(tmp_path / "tiny/fold1/meta/final.ckpt")
    assert before.keys() == weights(trained / "meta/final.ckpt").keys()
    all_stages(*tiny, "--runs", tmp_path, "--data.max_queries=2")
    assert not changed(before, weights(tmp_path / "tiny/fold1/meta/final.ckpt")) and scores(tmp_path)


@pytest.mark.cuda
@pytest.mark.parametrize("stage1", ["unet", "vit", "quarters"], indirect=True)
def test_on_a_gpu_a_pass_never_waits(stage1, views):
    stage1.cuda()
    views = moved(views, torch.Tensor.cuda)
    try:
        torch.cuda.set_sync_debug_mode("error")
        with torch.autocast("cuda", torch.bfloat16):
            losses = one_pass(stage1, views)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("stage1", ["unet", "vit"], indirect=True)
@pytest.mark.parametrize(
    ("task", "options", "recompute"),
    [
        (TASKS[0], {"batch_size": 3}, False),
        (TASKS[1], {"rest_scale": 0.01}, True),
        (TASKS[2], {"shift": 0.1, "mirror": True}, False),
        (TASKS[1], {"rest_scale": 0.1, "rest": "lora"}, False),
    ],
)
def test_replayed_steps_give_what_plain_ones_do(stage1, task, options, recompute, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("unidense_pl.models.part.run_compiled", lambda block, *inputs: block(*inputs))
    network = stage1.network.cuda().eval()
    network.recompute_activations(recompute)
    given = problem(task, 6, "cuda")
    recipe = Recipe(8, router_lr=0, readout_lr=1e-3, **options)  # moving routers would magnify rounding
    moves = []
    for least in (1, 99):
        monkeypatch.setattr(fewshot, "LEAST_REPLAYED_STEPS", least)
        adapted = learn_task(network, None, *given, recipe, micro_batch=2, compiled=True)
        moves.append(adapted.tuned["readout.fine.weight"] - adapted.start.readout.fine.weight)
    assert relative_error(*moves) < 0.05


@pytest.mark.cuda
def test_replayed_steps_side_by_side_give_what_plain_ones_do_alone(stage1, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("unidense_pl.models.part.run_compiled", lambda block, *inputs: block(*inputs))
    network = stage1.network.cuda().eval()
    tasks = [Shots(*problem(task, 3, "cuda")) for task in TASKS]
    recipe = Recipe(10, router_lr=0, readout_lr=1e-3)
    together = learn_tasks(network, None, tasks, recipe, micro_batch=9, compiled=True)
    for pair in zip(together, learn_tasks(network, None, tasks, recipe), strict=True):
        moves = [each.tuned["readout.fine.weight"] - each.start.readout.fine.weight for each in pair]
        assert relative_error(*moves) < 0.05


@pytest.mark.cuda
def test_replayed_steps_take_new_quarters(stage1, monkeypatch):
    test_replayed_steps_give_what_plain_ones_do(stage1, TASKS[0], {"quarters": True}, False, monkeypatch)
