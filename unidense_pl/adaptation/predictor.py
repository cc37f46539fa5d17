"""The Python interface for a user's own task: `adapt`, `load`, and the `Predictor` that both return."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from unidense_pl.adaptation.fewshot import Recipe, learn_task, task_model
from unidense_pl.adaptation.taskfile import read_task, write_task
from unidense_pl.checkpoints import Checkpoint, digest
from unidense_pl.data.encodings import ClassEncoding, Encoding, encoding_from, parse_ignore
from unidense_pl.data.folders import find_pairs
from unidense_pl.data.images import Array, Picture, read_image
from unidense_pl.data.support import image_tensor, read_support
from unidense_pl.errors import UserError
from unidense_pl.hardware import best_device, best_precision
from unidense_pl.models.backbone import resize
from unidense_pl.models.heads import LightHead
from unidense_pl.models.meta import MetaRouters
from unidense_pl.models.network import TaskModel, UniDense
from unidense_pl.models.vit import DINOV2_SMALL, MoEViTBackbone

# The side of a square with the working size's area. Classes need detail; values need the whole view in few tokens.
SIDES = {"classes": 448, "values": 224}
STEP_PIXELS = 2 * 448 * 448  # in one adaptation step, which bounds its time and memory


@dataclass(frozen=True)
class Base:
    """The weights that a task builds on."""

    network: UniDense
    meta: MetaRouters | None
    identity: dict[str, Any]  # name and sha256; without a checkpoint, the architecture too
    # Before stage 1 an expert's copies are identical, so routers would have nothing to choose between.
    recipe: Recipe = Recipe(steps=0)
    trained_size: int = 0

    @classmethod
    def from_checkpoint(cls, path: str | Path) -> "Base":
        checkpoint = Checkpoint.open(path, "meta")
        network, header = checkpoint.network(), checkpoint.header
        identity = {"name": str(checkpoint.path.absolute()), "sha256": header["sha256"]}
        return cls(network, checkpoint.meta_routers(network), identity, Recipe(**header["recipe"]), header["size"])

    @classmethod
    def pretrained(cls, network: UniDense) -> "Base":
        name, sha256 = network.backbone.arguments["source"], digest(network.backbone.state_dict())
        return cls(network, None, {"name": name, "sha256": sha256, "architecture": network.architecture()})


class Predictor:
    """One learned task. It predicts in the ids, colours or units of the labels that it learned from."""

    def __init__(
        self, model: TaskModel, base: dict[str, Any], encoding: Encoding, size: Sequence[int], white: int | None
    ) -> None:
        self.model, self.base, self.encoding, self.size, self.white = model.eval(), base, encoding, list(size), white

    @torch.no_grad()
    def predict(self, image: Picture) -> Array:
        """[H, W], or [H, W, channels], at the size of `image`: a path, a Pillow image or an RGB array."""
        pixels = read_image(image)
        device = self.model.readout.fine.weight.device
        with best_precision(device):
            output, _ = self.model(self.model.network.encode(image_tensor(pixels, self.size, self.white).to(device)))
        if isinstance(self.encoding, ClassEncoding):
            decoded = _best_class(output, pixels.shape[:2])
        else:
            decoded = resize(self.encoding.task.decode(output), pixels.shape[:2])
        labels = self.encoding.decode(decoded[0].permute(1, 2, 0).cpu().numpy())
        return np.ascontiguousarray(labels[..., 0] if labels.shape[2] == 1 else labels)

    def save(self, path: str | Path) -> None:
        # Without a checkpoint the head is the task's own; the backbone is never tuned.
        shared = ("network.backbone.",) if "architecture" in self.base else ("network.", "projections.")
        tensors = {name: tensor for name, tensor in self.model.state_dict().items() if not name.startswith(shared)}
        record = {"base": self.base, "encoding": asdict(self.encoding), "size": self.size, "white": self.white}
        write_task(Path(path).expanduser(), record, tensors)


def _best_class(logits: Tensor, size: Sequence[int]) -> Tensor:
    """The arg max at `size`, one class at a time, so that memory does not grow with their number."""
    best = resize(logits[:, :1], size).clone()
    numbers = torch.zeros_like(best, dtype=torch.uint8)
    for number in range(1, logits.shape[1]):
        candidate = resize(logits[:, number, None], size)
        numbers.masked_fill_(candidate > best, number)
        torch.maximum(best, candidate, out=best)
    return numbers


def adapt(
    support: str | Path | None = None,
    *,
    images: str | Path | Sequence[Picture] | None = None,
    labels: str | Path | Sequence[Picture] | None = None,
    kind: Literal["classes", "values"] | None = None,
    ignore: str | float | Sequence[str | float] | None = None,
    checkpoint: str | Path | None = None,
    backbone: str | None = None,
    seed: int = 0,
    report: Callable[[str], None] | None = print,
) -> Predictor:
    """Learn a task from labelled images.

    Args:
        support: A folder that holds `images/` and `labels/`.
        images: Another folder of images; or a list of paths, Pillow images or arrays.
        labels: The same for labels. Lists pair by position, and folders by name.
        kind: What the labels are. By default this follows from them where that is clear.
        ignore: Values, or colours as `"#RRGGBB"`, that mean "unlabelled". NaN always does.
        checkpoint: A stage 2 checkpoint. Without one, the base is a pretrained ViT.
        backbone: That ViT, as a timm name or `local-dir:FOLDER`. By default DINOv2-S.
        seed: The same input and seed give the same predictor.
        report: Is told what was understood, before any training. None also hides progress.
    """
    say = report or (lambda _: None)
    if kind not in (None, *SIDES):
        raise UserError(f"kind is {kind!r}, and must be 'classes' or 'values'.")
    if checkpoint is not None and backbone is not None:
        raise UserError("a checkpoint brings its own backbone. Give one of the two.")
    if isinstance(images, str | Path | None) and isinstance(labels, str | Path | None):
        folders = (None if path is None else Path(path).expanduser() for path in (images, labels))
        images, labels, unpaired = find_pairs(Path(support or ".").expanduser(), *folders)
        if unpaired:
            say(f"Left out, having no partner: {', '.join(map(str, unpaired))}")
    if isinstance(images, str | Path | None) or isinstance(labels, str | Path | None):
        raise UserError("give images and labels both as folders or both as lists.")
    codes = None if ignore is None else parse_ignore(",".join(map(str, np.atleast_1d(ignore))))

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if checkpoint is None:
            vit = MoEViTBackbone(backbone or DINOV2_SMALL)
            base = Base.pretrained(UniDense(vit, LightHead(vit)))
        else:
            base = Base.from_checkpoint(checkpoint)

    def working_size(encoding: Encoding, aspect: float) -> tuple[int, int]:
        side = base.trained_size if base.trained_size >= 256 else SIDES[encoding.kind]
        stride, stretch = base.network.backbone.stride, min(max(aspect, 1 / 8), 8) ** 0.5
        return round(side / stretch / stride) * stride, round(side * stretch / stride) * stride

    examples = read_support(images, labels, kind, codes, working_size)
    say(examples.describe())

    device, size = best_device(), examples.images.shape[-2:]
    recipe = replace(base.recipe, batch_size=min(10, max(1, round(STEP_PIXELS / size.numel()))))
    with best_precision(device):
        adapted = learn_task(
            base.network.to(device),
            base.meta and base.meta.to(device),
            examples.encoding.task,
            examples.images.to(device),
            examples.labels.to(device),
            recipe,
            seed,
            verbose=report is not None,
        )
    return Predictor(adapted.model(), base.identity, examples.encoding, size, examples.white)


def load(path: str | Path, checkpoint: str | Path | None = None) -> Predictor:
    """Open a task file. `checkpoint` says where its checkpoint is, if that has moved since `adapt`."""
    record, tensors = read_task(Path(path).expanduser())
    wanted = record["base"]
    if checkpoint is None and "architecture" in wanted:
        base = Base.pretrained(UniDense.pretrained(wanted["architecture"]))
    elif checkpoint is None and not Path(wanted["name"]).is_file():
        raise UserError(f"{path} builds on {wanted['name']}, which is not there. Say where it is with --checkpoint.")
    else:
        base = Base.from_checkpoint(checkpoint or wanted["name"])
    if base.identity["sha256"] != wanted["sha256"]:
        raise UserError(
            f"{path} builds on other weights than {base.identity['name']}: it needs {wanted['name']} with the "
            f"sha256 {wanted['sha256'][:12]}. Use those, or adapt again."
        )
    encoding = encoding_from(record["encoding"])
    model = task_model(base.network, base.meta, encoding.task.channels)
    model.load_state_dict(model.state_dict() | tensors, assign=True)
    return Predictor(model.to(best_device()), base.identity, encoding, record["size"], record["white"])
