"""How the Trainer writes and reads checkpoints: atomically, safely, and if asked while training goes on."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor
from torch.utils._pytree import tree_map_only

from unidense_pl.checkpoints import read_checkpoint, write_checkpoint

IN_BACKGROUND = {"background": True}  # as `storage_options`
MOST_PENDING = 2  # the best and the last; each holds its tensors in the host's memory


class CheckpointFiles(CheckpointIO):
    """Lightning's own builds the whole file in memory first, and may unpickle what it reads."""

    def __init__(self) -> None:
        super().__init__()
        self.pending: list[Future[None]] = []
        self.writer: ThreadPoolExecutor | None = None  # one thread, so that files are written in their order

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options != IN_BACKGROUND:
            self.wait()
            write_checkpoint(Path(path), checkpoint)
            return
        self.wait(leaving=MOST_PENDING - 1)
        self.writer = self.writer or ThreadPoolExecutor(1)
        self.pending.append(self.writer.submit(write_checkpoint, Path(path), _copied(checkpoint)))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        content = read_checkpoint(Path(path))
        # A tensor that stayed mapped would hold the file open, and Windows could not replace it. The module copies
        # the weights and the optimizer's state.
        return content | {"callbacks": _copied(content.get("callbacks", {}))}

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink()

    def teardown(self) -> None:
        self.wait()

    def wait(self, leaving: int = 0) -> None:
        """Until only that many writes are unfinished. Raises what any finished one met, such as a full disk."""
        while self.pending and (len(self.pending) > leaving or self.pending[0].done()):
            self.pending.pop(0).result()


def _copied(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), checkpoint)
