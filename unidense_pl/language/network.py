"""UniBoost's network: two pretrained encoders, the neck, and a small head for each kind of output."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.checkpoints import Checkpoint
from unidense_pl.language.boxes import BoxHead
from unidense_pl.language.cells import Cells
from unidense_pl.language.encoders import ImageEncoder, TextEncoder, are_paired
from unidense_pl.language.neck import EMBEDDING, Alignment, DenseHead, Fusion, Judge, Pyramid, mean_token
from unidense_pl.language.start import Start
from unidense_pl.models.vit import DINOV2_SMALL

STAGE = "uniboost"
LONGEST_CAPTION = 40  # in word pieces
LARGE_ENCODER = 1024  # from this width on, an image encoder gets a wider neck


class Sight(NamedTuple):
    """What the heads get of some images: three of the pyramid's levels, and any start's cells."""

    finest: Tensor
    fused: Tensor  # on the encoder's own grid
    coarsest: Tensor
    cells: Cells | None

    def take(self, rows: slice | Tensor) -> "Sight":
        cells = self.cells and Cells(*(part[rows] for part in self.cells))
        return Sight(self.finest[rows], self.fused[rows], self.coarsest[rows], cells)


class UniBoost(nn.Module):
    """`answers` are those that a question can get, and `channels` has those of each dense set's labels.

    It has heads for boxes if it `locates`, and for pairs of images if it `judges`. `guide` is for a SigLIP's start.
    """

    def __init__(
        self,
        image_encoder: str,
        text_encoder: str,
        width: int | None,
        fusion_depth: int,
        answers: list[str],
        channels: dict[str, int],
        blueprints: Sequence[dict[str, Any] | None] = (None, None),
        locates: bool = False,
        judges: bool = False,
        guide: str = DINOV2_SMALL,
        guide_blueprint: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.image = ImageEncoder(image_encoder, blueprints[0])
        self.text = TextEncoder(text_encoder, blueprints[1])
        self.start = Start(self.text, guide, guide_blueprint) if are_paired(self.image, self.text) else None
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
            "locates": locates,
            "judges": judges,
            "guide": guide,
            "guide_blueprint": self.start and self.start.guide.blueprint,
        }
        self.pyramid = Pyramid(self.image.width, width)
        self.alignment = Alignment(width, self.text.width, has_threshold=self.start is None)
        self.fusion = Fusion(width, fusion_depth)
        pieces, piece_width = self.text.table.shape
        self.read_question = nn.Linear(self.text.width, width)
        self.choose = nn.Linear(width, max(1, len(answers)))
        self.read_piece = nn.Linear(piece_width, width)
        self.write_piece = nn.Linear(width, piece_width)
        self.piece_bias = nn.Parameter(torch.zeros(pieces))
        self.dense = nn.ModuleList(DenseHead(width, count) for count in channels.values())
        self.box_head = BoxHead(width) if locates else None
        self.judge = Judge(width) if judges else None

    @classmethod
    def load(cls, path: str | Path) -> tuple[Self, dict[str, Any]]:
        """With its checkpoint's header."""
        checkpoint = Checkpoint.open(path, STAGE)
        network = cls(**checkpoint.header["architecture"])
        network.load_state_dict(checkpoint.part("network"), assign=True)
        return network.eval().requires_grad_(False), checkpoint.header

    def look(self, images: Tensor) -> Sight:
        maps, cells = self.start.look(self.image, images) if self.start else (self.image(images), None)
        finest, _, fused, coarsest = self.pyramid(maps)
        return Sight(finest, fused, coarsest, cells)

    def embed(self, names: Sequence[str]) -> Tensor:
        """A row for each name: the neck's embedding, and after it any start's."""
        if self.start is None:
            return self.alignment.embed(mean_token(*self.text(names)))
        paired = self.start.embed(self.text, names)
        learned, of_rivals = (
            self.alignment.embed(F.layer_norm(own, own.shape[1:])) for own in (paired, self.start.rivals)
        )
        # Only what sets a name apart counts. Or the neck would learn that most names are absent, and lose unseen ones.
        return torch.cat([learned - of_rivals.mean(0), paired], 1)

    def segment(self, sight: Sight, names: Tensor) -> Tensor:
        learned = self.alignment(sight.finest, names[:, :EMBEDDING])
        if self.start is None or sight.cells is None:
            return learned
        return self.start.segment(sight.cells, names[:, EMBEDDING:], learned)

    def classify(self, sight: Sight, names: Tensor) -> Tensor:
        learned = self.alignment(sight.coarsest.mean((2, 3)), names[:, :EMBEDDING])
        if self.start is None or sight.cells is None:
            return learned
        return self.start.classify(sight.cells, names[:, EMBEDDING:], learned)

    def locate(self, sight: Sight) -> Tensor:
        assert self.box_head is not None
        return self.box_head(sight.finest)

    def regress(self, sight: Sight, title: str, images: Tensor, restores: bool) -> Tensor:
        """The head learns a change: to the image if it `restores`, and otherwise to the middle of the range."""
        head = self.dense[list(self.channels).index(title)]
        return head(sight.finest, images) + (images if restores else 0.5)

    def verify(self, sight: Sight, owners: list[int], statements: Sequence[str]) -> Tensor:
        """The logit that each statement is true of its owner. The images come in pairs, the left one first."""
        assert self.judge is not None
        tokens, kept = self.text(statements)
        words = self.read_question(tokens)
        sides = sight.fused.unflatten(0, (-1, 2))[owners].unbind(1)
        fused = [self.fusion(cells, words, kept)[:, 0] for cells in sides]
        return self.judge(sides, fused, mean_token(words, kept))

    def answer(self, cells: Tensor, questions: tuple[Tensor, Tensor]) -> Tensor:
        """Logits of the `answers`, for the `fused` level of each question's image and for the encoded questions."""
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
