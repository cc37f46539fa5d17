"""Stage checkpoints: Lightning's layout with a header of ours, written atomically and read without running code."""

import hashlib
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unidense_pl.errors import UserError
from unidense_pl.files import atomic, check_format
from unidense_pl.models.convolution import store_channels_last
from unidense_pl.models.meta import MetaRouters
from unidense_pl.models.network import UniDense
from unidense_pl.tasks.taskonomy import TASKONOMY

FORMAT, VERSION = "unidense-pl checkpoint", 2
HEADER = "unidense"
LAST = "last.ckpt"
BEST = "best.ckpt"
FINAL = "final.ckpt"
STAGE_NAMES = {"pretrain": "stage 1 (pretrain)", "meta": "stage 2 (meta)", "uniboost": "UniBoost"}
CHUNK = 2**20  # bytes


def digest(tensors: Mapping[str, Tensor]) -> str:
    """Identifies weights by their names and values."""
    sha = hashlib.sha256()
    for name in sorted(tensors):
        sha.update(name.encode())
        values = tensors[name].detach().cpu().contiguous().reshape(-1)
        sha.update(values.view(torch.uint8).numpy().data)
    return sha.hexdigest()


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    content[HEADER] |= {"format": FORMAT, "version": VERSION, "sha256": digest(content["state_dict"])}
    with atomic(path) as stream:
        try:
            torch.save(content, stream)
        except RuntimeError as error:  # torch buries a failed write under its failure to close the archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_header(path: Path, stage: str | None = None) -> dict[str, Any]:
    """Quick, since no tensor is read. With a `stage`, another's checkpoint is refused."""
    header: dict[str, Any] = _mapped(path, check_tensors=False)[HEADER]
    if stage not in (None, header["stage"]):
        fold = "" if "uniboost" in (stage, header["stage"]) else f"fold{header['fold']}/"
        raise UserError(
            f"{path} is a {STAGE_NAMES[header['stage']]} checkpoint, and this needs one of {STAGE_NAMES[str(stage)]}: "
            f"see {fold}{stage}/ in a run's folder, which `unidense-pl fit --config {stage}.yaml` writes."
        )
    return header


def read_checkpoint(path: Path, with_optimizer: bool = True) -> dict[str, Any]:
    """All of it, or only the header and the weights. Whatever it returns has been checked for damage."""
    content = _mapped(path, check_tensors=with_optimizer)
    if digest(content["state_dict"]) != content[HEADER]["sha256"]:
        raise UserError(f"{path} is damaged: its weights do not have the sha256 that it records. Copy it again.")
    return content if with_optimizer else {key: content[key] for key in (HEADER, "state_dict")}


def _mapped(path: Path, check_tensors: bool) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no checkpoint file at {path}.")
    try:
        _check_archive(path, check_tensors)
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged archive or a refused pickle can raise almost anything
        raise UserError(
            f"{path} is not a checkpoint that can be loaded safely: it is damaged, or it holds more than tensors and "
            "plain data. Nothing in it was run. Use a file written by `unidense-pl fit`."
        ) from error
    check_format(content.get(HEADER) if isinstance(content, dict) else None, FORMAT, VERSION, path)
    if content[HEADER]["version"] == 1:
        content[HEADER] = _from_version_1(content[HEADER])
    return content


def _check_archive(path: Path, check_tensors: bool) -> None:
    """A checkpoint is a zip file. torch ignores its members' CRC-32, and zipfile checks one on reading to its end."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            is_tensor = member.filename.split("/")[1] == "data"
            if check_tensors or not is_tensor:
                with archive.open(member) as stream:
                    while stream.read(CHUNK):
                        pass


def _from_version_1(header: dict[str, Any]) -> dict[str, Any]:
    """UniDense's stages knew only Taskonomy. UniBoost's header has not changed."""
    added = {} if header["stage"] == "uniboost" else {"trained_on": [TASKONOMY.data_note(header["rendered"])]}
    return header | added | {"version": VERSION}


def task_key(name: str) -> str:
    """A task's name among the weights. torch refuses a dot, and words of its own such as `train` and `values`."""
    if name.isidentifier() and not hasattr(nn.ModuleDict(), name):
        return name
    return f"task-{name.encode().hex()}"


@dataclass(frozen=True)
class Checkpoint:
    """A stage's weights, for the stage that follows."""

    path: Path
    header: dict[str, Any]
    state: dict[str, Tensor]

    @classmethod
    def open(cls, path: str | Path, stage: str) -> "Checkpoint":
        path = Path(path).expanduser()
        header = read_header(path, stage)
        return cls(path, header, read_checkpoint(path, with_optimizer=False)["state_dict"])

    def part(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(f"{prefix}."): t for name, t in self.state.items() if name.startswith(f"{prefix}.")}

    def network(self) -> UniDense:
        network = UniDense.shell(self.header["architecture"])
        network.load_state_dict(self.part("network"), assign=True)
        store_channels_last(network)
        return network

    def meta_routers(self, network: UniDense) -> MetaRouters:
        meta = MetaRouters(network.backbone.gates, conditioned=bool(self.part("meta.encoder")))
        meta.load_state_dict(self.part("meta"))
        return meta

    def mean_routers(self, network: UniDense, conditioned: bool) -> MetaRouters:
        """Where stage 2 starts: the mean of the base tasks' routers, which favours no task."""
        meta = MetaRouters(network.backbone.gates, conditioned)
        base = [self.part(f"routers.{task_key(task)}") for task in self.header["base_tasks"]]
        means = {name: torch.stack([routers[name] for routers in base]).mean(0) for name in meta.routers.state_dict()}
        meta.routers.load_state_dict(means)
        return meta
