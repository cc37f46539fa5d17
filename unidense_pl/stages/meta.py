"""Stage 2: meta-learning the routers and the task encoder by first-order MAML."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from unidense_pl.adaptation.fewshot import Adapted, embed, learn_tasks
from unidense_pl.adaptation.loop import bind
from unidense_pl.adaptation.practice import Shots
from unidense_pl.adaptation.recipe import Recipe
from unidense_pl.data.batches import Views
from unidense_pl.data.episodes import Episode
from unidense_pl.errors import UserError
from unidense_pl.moe.router import Usage
from unidense_pl.stages.base import TrainingStage


class MetaRouterModule(TrainingStage):
    """Stage 2. The network is frozen.

    Args:
        checkpoint: A stage 1 checkpoint.
        fold: The benchmark's fold, as in stage 1.
        lr: Adam's rate for the outer loop.
        recipe: The inner loop.
        conditioned: Whether the routers see a task embedding.
        recompute: Activation checkpointing: less memory for about a third more time.
        compile: Compile the network's blocks, which takes minutes at the start, and replay inner steps as CUDA graphs.
    """

    stage = "meta"
    follows = "pretrain"
    episodic = True

    def __init__(
        self,
        checkpoint: str,
        fold: int = 1,
        lr: float = 5e-4,
        recipe: Recipe = Recipe(),
        conditioned: bool = True,
        recompute: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__(fold, compile)
        if recipe.rest_scale:
            raise UserError("stage 2 keeps the network frozen, so model.recipe.rest_scale must be 0.")
        self.lr = lr
        self.recipe = recipe
        stage1 = self.inherit(checkpoint)
        self.network.requires_grad_(False).recompute_activations(recompute)
        self.meta = stage1.mean_routers(self.network, conditioned)

    def forward(self, episodes: list[Episode[Views]]) -> Iterator[tuple[Tensor, list[Usage]]]:
        """Each one's output for its queries, after adapting to its support, with the first-order path to `meta`."""
        tasks = [self.shots_of(episode) for episode in episodes]
        learned = learn_tasks(
            self.frozen(), self.meta, tasks, self.recipe, self.data.micro_batch, compiled=self.compiles
        )
        for episode, shots, adapted in zip(episodes, tasks, learned, strict=True):
            assert episode.query is not None
            torch.clear_autocast_cache()  # casts made without gradients, or for an earlier query, must not serve this
            yield self._answer(episode.query, shots, adapted)

    def _answer(self, query: Views, shots: Shots, adapted: Adapted) -> tuple[Tensor, list[Usage]]:
        # Each router has its tuned value, while its gradient lands on the meta-router.
        routers = {
            name: start + (adapted.tuned.get(name, start) - start).detach()
            for name, start in self.meta.routers.named_parameters("routers")
        }
        conditioning: dict[str, Tensor] = dict(self.meta.projections.named_parameters("projections"))
        embedding = embed(self.meta, shots.task, shots.images, shots.labels, self.recipe.batch_size)
        if embedding is not None:
            conditioning["embedding"] = embedding
        model = bind(adapted.start, adapted.tuned | routers | conditioning)
        return model(model.network.encode(query.images()))

    def training_step(self, batch: list[Episode[Views]]) -> None:
        total = torch.zeros((), device=self.device)
        for episode, (output, _) in zip(batch, self(batch), strict=True):
            assert episode.query is not None
            task = self.task_of(episode)
            loss = task.kind.loss(output, episode.query.labels(task))
            share = loss.mean() / self.data.episodes_per_update
            self.accumulate(share, last=episode is batch[-1])
            total += share.detach()
        self.finish_step(self.total(total))

    def validation_step(self, batch: list[Episode[Views]]) -> None:
        for episode, (output, usage) in zip(batch, self(batch), strict=True):
            assert episode.query is not None
            task = self.task_of(episode)
            labels = episode.query.labels(task)
            self.tally(f"loss/{episode.task}", task.kind.loss(output, labels).mean(), 1)
            self.tally_usage(episode.task, usage, len(labels))
            if episode.title not in self.examples:
                self.show(episode.title, task, episode.query.images(), labels, task.kind.decode(output))

    def samples_per_step(self) -> int:
        return self.data.episodes_per_update

    def header(self) -> dict[str, Any]:
        return super().header() | {"recipe": asdict(self.recipe)}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.meta.parameters(), self.lr, fused=True)
