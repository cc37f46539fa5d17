"""UniBoost's multitask fine-tuning."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.language.batches import Batch
from unidense_pl.language.data import UniBoostData
from unidense_pl.language.instances import Instances
from unidense_pl.language.losses import loss_of, values_of
from unidense_pl.language.neck import HEAD_WIDTH
from unidense_pl.language.network import STAGE, Sight, UniBoost
from unidense_pl.language.sets import NO_CLASS, LabelledSet, Measured, Questions, Restored, Segments, Statements
from unidense_pl.models.backbone import resize
from unidense_pl.models.vit import DINOV2_SMALL
from unidense_pl.reporting.figures import examples
from unidense_pl.training.step import TrainingModule, touch

MOST_ANSWERS = 3129  # as is usual for VQA v2


class UniBoostModule(TrainingModule):
    """One task a batch, in turns.

    Args:
        image_encoder: A ViT's Hugging Face name or folder.
        text_encoder: The same for text, such as T5, BERT or CLIP. With one SigLIP as both, training starts from
            what `segment` knows with no checkpoint.
        width: Of the neck. By default 512, or 768 for a large image encoder.
        fusion_depth: Blocks of the transformer over image and text.
        lr: AdamW's peak rate for the neck and the heads.
        image_lr: The same for the image encoder. 0 freezes it.
        text_lr: The same for the text encoder.
        warmup: The share of steps over which the rate rises, before its cosine decay.
        weight_decay: For matrices and kernels.
        guide: For that start, the ViT that says which cells belong together: a timm name or `local-dir:FOLDER`.
    """

    stage = STAGE
    commands = "fit", "test"

    def __init__(
        self,
        image_encoder: str = "facebook/vit-mae-base",
        text_encoder: str = "google-t5/t5-small",
        width: int | None = None,
        fusion_depth: int = 6,
        lr: float = 2e-4,
        image_lr: float = 2e-5,
        text_lr: float = 0.0,
        warmup: float = 0.05,
        weight_decay: float = 0.05,
        guide: str = DINOV2_SMALL,
    ) -> None:
        super().__init__()
        if width is not None and (not width or width % HEAD_WIDTH):
            raise UserError(f"model.width is {width}, and must be a multiple of {HEAD_WIDTH}.")
        self.architecture = image_encoder, text_encoder, width, fusion_depth
        self.guide = guide
        self.lr = lr
        self.own_rates = {"network.image.": image_lr, "network.text.": text_lr}
        self.warmup = warmup
        self.weight_decay = weight_decay

    @property
    def data(self) -> UniBoostData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def note(self) -> str:
        return self.data.note

    def steps_per_epoch(self) -> float:
        return len(self.data.turns.epoch)

    def setup(self, stage: str) -> None:
        """The heads follow from the data."""
        sets = self.data.train_sets
        given = Counter(
            answer
            for own in sets.values()
            if isinstance(own, Questions)
            for texts in own.about
            for text in texts
            for answer in text.answers
        )
        channels = {title: 3 for title, own in sets.items() if isinstance(own, Restored)}
        self.scales = {title: own.support.encoding for title, own in sets.items() if isinstance(own, Measured)}
        channels |= {title: scale.task.channels for title, scale in self.scales.items()}
        answers = [answer for answer, _ in given.most_common(MOST_ANSWERS)]
        locates, judges = (any(isinstance(own, kind) for own in sets.values()) for kind in (Instances, Statements))
        self.network = UniBoost(*self.architecture, answers, channels, locates=locates, judges=judges, guide=self.guide)
        if self.network.start and self.own_rates["network.text."]:
            raise UserError("a SigLIP's start needs its text encoder as it is. Set model.text_lr to 0.")
        self.network.text.check_readable(self._names())
        if self.data.size < 3 * self.network.image.stride:
            raise UserError(f"data.size must be at least {3 * self.network.image.stride} for this image encoder.")
        super().setup(stage)
        if not self.data.val_sets:
            self.trainer.limit_val_batches = 0
        for prefix, rate in self.own_rates.items():
            if not rate:
                self.get_submodule(prefix.rstrip(".")).requires_grad_(False).eval()

    def training_step(self, step: list[Batch]) -> None:
        (batch,) = step
        self.seed_step(self.data.seed)
        source = self.data.train_sets[batch.title]
        loss = loss_of(self.network, source, batch, self.network.look(batch.images))
        loss = loss * (len(batch.images) // source.views) / self.data.batch_size
        self.accumulate(loss + touch(self.network), last=True)
        self._rest_idle_heads()
        loss = self.total(loss)
        self.finish_step(loss, self.rate_scale(self.warmup), {f"loss/{batch.title}": loss})

    def validation_step(self, step: list[Batch]) -> None:
        for batch in step:
            source = self.data.val_sets[batch.title]
            sight = self.network.look(batch.images)
            count = len(batch.images) // source.views
            self.tally(f"loss/{batch.title}", loss_of(self.network, source, batch, sight) * count, count)
            if batch.maps is not None and batch.title not in self.examples:
                self.examples[batch.title] = examples(batch.title, batch.images, *self._maps(source, batch, sight))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.adamw(self.lr, self.own_rates, self.weight_decay)

    def header(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "fold": self.data.fold,
            "tasks": sorted({own.task for own in self.data.train_sets.values()}),
            "names": self._names(),
            "object_names": self._names(Instances),
            "held_out": self.data.held_out,
            "scales": {title: asdict(scale) for title, scale in self.scales.items()},
            "architecture": self.network.arguments,
            "size": self.data.size,
            "rendered": self.data.rendered,
            "step": self.global_step,
            "steps": self.trainer.max_steps,
        }

    def _names(self, kind: type[LabelledSet] = LabelledSet) -> list[str]:
        return sorted({name for own in self.data.train_sets.values() if isinstance(own, kind) for name in own.names})

    def _rest_idle_heads(self) -> None:
        """On a gradient of zero AdamW would still move them, and forget how large their gradients are."""
        reached = [(parameter, parameter.grad) for parameter in self.parameters() if parameter.grad is not None]
        moving = torch.stack([gradient.any() for _, gradient in reached]).tolist()
        for (parameter, _), moves in zip(reached, moving, strict=True):
            if not moves:
                parameter.grad = None

    def _maps(self, source: LabelledSet, batch: Batch, sight: Sight) -> tuple[Tensor, Tensor]:
        """Labels and predictions to show."""
        assert batch.maps is not None
        if not isinstance(source, Segments):
            return batch.maps, values_of(self.network, source, batch, sight)
        logits = self.network.segment(sight.take(slice(3)), self.network.embed(source.names))
        best, places = resize(logits, batch.maps.shape[-2:]).max(1, keepdim=True)
        return batch.maps[:, :1], places.where(best > 0, NO_CLASS)
