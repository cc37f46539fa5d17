"""What one of stage 3's episodes leaves, kept in a folder so that a stopped test goes on where it was."""

import io
import json
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from unidense_pl.files import write_bytes
from unidense_pl.reporting.figures import Example


class FinishedEpisode(NamedTuple):
    rows: list[dict[str, Any]]  # of scores
    queries: int
    experts: Tensor  # each one's share of the tokens, summed over the queries
    examples: list[Example]

    def save(self, path: Path) -> None:
        shown = [{"title": example.title, "classes": example.classes} for example in self.examples]
        record = json.dumps({"rows": self.rows, "queries": self.queries, "examples": shown})
        panels = [panel for example in self.examples for panel in example.panels]
        content = io.BytesIO()
        np.savez(content, *panels, record=record, experts=self.experts.cpu().numpy())
        write_bytes(path, content.getvalue())

    @classmethod
    def read(cls, path: Path) -> "FinishedEpisode | None":
        """None if it is missing or damaged, since it can be run again."""
        try:
            with np.load(path) as file:
                arrays = dict(file)
        except (OSError, ValueError, EOFError, BadZipFile):
            return None
        record = json.loads(str(arrays.pop("record")))
        experts = torch.from_numpy(arrays.pop("experts"))
        panels = iter(arrays.values())
        examples = [Example(panels=[next(panels) for _ in range(3)], **shown) for shown in record["examples"]]
        return cls(record["rows"], record["queries"], experts, examples)
