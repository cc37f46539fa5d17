"""UniBoost's network: two pretrained encoders, the neck, and a small head for each kind of output."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.checkpoints import Checkpoint
from unidense_pl.language.encoders import ImageEncoder, TextEncoder
from unidense_pl.language.neck import Alignment, DenseHead, Fusion, Pyramid

STAGE = "uniboost"
FUSED = 2  # the pyramid's level on the encoder's own grid
LONGEST_CAPTION = 40  # in word pieces
LARGE_ENCODER = 1024  # from this width on, an image encoder gets a wider neck

Levels = Sequence[Tensor]


class UniBoost(nn.Module):
    """`answers` are those that a question can get, and `channels` has those of each dense set's labels."""

    def __init__(
        self,
        image_encoder: str,
        text_encoder: str,
        width: int | None,
        fusion_depth: int,
        answers: list[str],
        channels: dict[str, int],
        blueprints: Sequence[dict[str, Any] | None] = (None, None),
    ) -> None:
        super().__init__()
        self.image = ImageEncoder(image_encoder, blueprints[0])
        self.text = TextEncoder(text_encoder, blueprints[1])
        if not width:
            width = 512 if self.image.width < LARGE_ENCODER else 768
        self.answers = answers
        self.channels = channels
        self.arguments = {
            "image_encoder": image_encoder,
            "text_encoder": text_encoder,
            "width": width,
            "fusion_depth": fusion_depth,
            "answers": answers,
            "channels": channels,
            "blueprints": [self.image.blueprint, self.text.blueprint],
        }
        self.pyramid = Pyramid(self.image.width, width)
        self.alignment = Alignment(width, self.text.width)
        self.fusion = Fusion(width, fusion_depth)
        pieces, piece_width = self.text.table.shape
        self.read_question = nn.Linear(self.text.width, width)
        self.choose = nn.Linear(width, max(1, len(answers)))
        self.read_piece = nn.Linear(piece_width, width)
        self.write_piece = nn.Linear(width, piece_width)
        self.piece_bias = nn.Parameter(torch.zeros(pieces))
        self.dense = nn.ModuleList(DenseHead(width, count) for count in channels.values())

    @classmethod
    def load(cls, path: str | Path) -> tuple[Self, dict[str, Any]]:
        """With its checkpoint's header."""
        checkpoint = Checkpoint.open(path, STAGE)
        network = cls(**checkpoint.header["architecture"])
        network.load_state_dict(checkpoint.part("network"), assign=True)
        return network.eval().requires_grad_(False), checkpoint.header

    def look(self, images: Tensor) -> list[Tensor]:
        return self.pyramid(self.image(images))

    def embed(self, names: Sequence[str]) -> Tensor:
        return self.alignment.embed(*self.text(names))

    def segment(self, levels: Levels, names: Tensor) -> Tensor:
        return self.alignment(levels[0], names)

    def classify(self, levels: Levels, names: Tensor) -> Tensor:
        return self.alignment(levels[-1].mean((2, 3)), names)

    def regress(self, levels: Levels, title: str, images: Tensor) -> Tensor:
        head = self.dense[list(self.channels).index(title)]
        return head(levels[0], images)

    def answer(self, cells: Tensor, questions: tuple[Tensor, Tensor]) -> Tensor:
        """Logits of the `answers`, for the level `FUSED` of each question's image and for the encoded questions."""
        tokens, kept = questions
        fused = self.fusion(cells, self.read_question(tokens), kept)
        start_token = fused[:, 0]
        return self.choose(start_token).float()

    def continuations(self, cells: Tensor, pieces: Tensor) -> Tensor:
        """What follows the start and each of `pieces`, for `spell`."""
        words = F.layer_norm(F.embedding(pieces, self.text.table), self.text.table.shape[1:])
        return self.write_piece(self.fusion(cells, self.read_piece(words), None))

    def spell(self, continuations: Tensor, table: Tensor) -> Tensor:
        return F.linear(continuations, table, self.piece_bias).float()

    def piece_table(self) -> Tensor:
        return F.normalize(self.text.table, dim=1)

    def caption(self, cells: Tensor, table: Tensor) -> list[str]:
        """Takes the likeliest next piece until every caption has ended."""
        pieces = torch.zeros(len(cells), 0, dtype=torch.long, device=cells.device)
        end = self.text.end
        for _ in range(LONGEST_CAPTION):
            ended = (pieces == end).any(1)
            if ended.all():
                break
            last = self.continuations(cells, pieces)[:, -1:]
            following = self.spell(last, table).argmax(-1)
            pieces = torch.cat([pieces, following], 1)
        captions = (row[: row.index(end)] if end in row else row for row in pieces.tolist())
        return [self.text.tokenizer.decode(caption).strip() for caption in captions]
