"""What `segment` knows with no checkpoint, as the point that UniBoost's fine-tuning starts from and adds to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unidense_pl.hardware import full_precision
from unidense_pl.language.cells import Cells, guide_maps, pooled_cells, read_view
from unidense_pl.language.encoders import ImageEncoder, TextEncoder
from unidense_pl.language.rivals import RIVALS, SHARPNESS, embedded_rivals, logits_alone, prompts
from unidense_pl.models.backbone import resize
from unidense_pl.models.vit import ViTBackbone

GAIN_PACE = 10  # at the neck's rate, a plain factor would take a thousand steps to reach 1


class Start(nn.Module):
    """With one view of each image, at the training size. `blueprint` is that of a checkpoint's guide."""

    rivals: Tensor

    def __init__(self, text: TextEncoder, guide: str, blueprint: dict[str, Any] | None) -> None:
        super().__init__()
        self.guide = ViTBackbone(guide, [12], blueprint).requires_grad_(False)
        self.gain = nn.Parameter(torch.zeros(()))  # of what the neck adds
        rivals = embedded_rivals(text) if blueprint is None else torch.empty(len(RIVALS), text.width)
        self.register_buffer("rivals", rivals)
        self._known: dict[str, Tensor] = {}

    def look(self, encoder: ImageEncoder, images: Tensor) -> tuple[list[Tensor], Cells]:
        """The encoder's maps for the neck, and the cells."""
        guide = guide_maps(self.guide, images)
        tokens, maps = read_view(encoder, images, guide)
        return maps, pooled_cells(encoder, [tokens], guide)

    def embed(self, encoder: TextEncoder, names: Sequence[str]) -> Tensor:
        """The encoder is frozen, so it reads each name once. It reads it alone, so that a resumed run rounds alike."""
        texts = prompts(names)
        for text in set(texts) - self._known.keys():
            with torch.inference_mode(False), torch.no_grad():
                self._known[text] = encoder.pooled([text])
        return torch.cat([self._known[text].to(self.rivals.device) for text in texts])

    def segment(self, cells: Cells, names: Tensor, learned: Tensor) -> Tensor:
        with full_precision(names.device):
            return resize(logits_alone(cells, names, self.rivals), learned.shape[-2:]) + self._added(learned)

    def classify(self, cells: Cells, names: Tensor, learned: Tensor) -> Tensor:
        with full_precision(names.device):
            return SHARPNESS * cells.cosines(names).mean((2, 3)) + self._added(learned)

    def _added(self, learned: Tensor) -> Tensor:
        return GAIN_PACE * self.gain * learned
