"""Whether a run's routers have anything to work with, measured on the validation split.

    python benchmarks/routing.py runs/study/fold1/meta/final.ckpt data/study/shards

Have the copies of each expert diverged? Does tuning change which are chosen? Does the embedding separate tasks?
"""

import argparse
from dataclasses import replace
from itertools import product

import torch

from unidense_pl.adaptation.fewshot import embed, learn_task
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.checkpoints import Checkpoint
from unidense_pl.data.batches import read_views
from unidense_pl.data.datamodule import BenchmarkDataModule
from unidense_pl.data.episodes import problems, scoring_episode
from unidense_pl.hardware import best_precision
from unidense_pl.moe.experts import GroupedLinear
from unidense_pl.moe.layers import MoEAttention, MoEMLP

DRAWS = 4
SHOTS = 10
QUERIES = 24


def choices(model, images):
    """Every token's experts in every layer."""
    found = []
    layers = (layer for layer in model.modules() if isinstance(layer, MoEAttention | MoEMLP))
    hooks = [
        layer.register_forward_pre_hook(lambda own, given: found.append(own.gate(given[0].flatten(0, 1), given[1])))
        for layer in layers
    ]
    model(model.network.encode(images))
    for hook in hooks:
        hook.remove()
    return torch.cat([choice.experts.flatten() for choice in found])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="of stage 2, with a task embedding")
    parser.add_argument("shards")
    arguments = parser.parse_args()
    checkpoint = Checkpoint.open(arguments.checkpoint, "meta")
    data = BenchmarkDataModule(arguments.shards)
    network = checkpoint.network().eval()
    header = checkpoint.header
    meta = checkpoint.meta_routers(network).eval()
    splits = {name: data.open(name) for name in ("train", "val")}

    def episode(task, draw):
        problem = problems(task, (), *splits.values())[0]
        found = read_views(splits, header["size"], scoring_episode(problem, *splits.values(), SHOTS, draw, QUERIES, 0))
        own = task.only(found.class_name)
        return own.kind, found.support.images(), found.support.labels(own), found.query.images()

    copies = network.backbone.arguments["copies"]
    weights = [layer.weight.unflatten(0, (-1, copies)) for layer in network.modules() if type(layer) is GroupedLinear]
    apart = torch.stack([(own - own.mean(1, keepdim=True)).norm() / own.norm() for own in weights]).mean()
    print(f"A copy differs from the mean of its piece's copies by {apart:.2%} of its norm.")

    with best_precision(torch.device("cpu")):
        for benchmark in data.benchmark.test_tasks(header["fold"]):
            task, images, labels, queries = episode(benchmark, 0)
            adapted = learn_task(network, meta, task, images, labels, replace(Recipe(**header["recipe"]), batch_size=5))
            changed = (choices(adapted.start, queries) != choices(adapted.model(), queries)).float().mean()
            print(f"{benchmark.name}: tuning changes {changed:.0%} of the choices of an expert.")
        draws = product(data.benchmark.tasks, range(DRAWS))
        embeddings = torch.stack([embed(meta, *episode(task, draw)[:3], SHOTS) for task, draw in draws])
    nearest = torch.cdist(embeddings, embeddings).fill_diagonal_(torch.inf).argmin(1) // DRAWS
    same = (nearest == torch.arange(len(nearest)) // DRAWS).float().mean()
    between = (
        embeddings.unflatten(0, (-1, DRAWS)).mean(1).var(0, correction=0).sum() / embeddings.var(0, correction=0).sum()
    )
    print(
        f"The nearest other embedding is of the same task for {same:.0%}; tasks explain {between:.0%} of the variance."
    )


if __name__ == "__main__":
    main()
