"""The task file: one safetensors file with what adaptation changed, and a JSON record in its metadata."""

import hashlib
import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from unidense_pl.checkpoints import digest
from unidense_pl.errors import UserError
from unidense_pl.files import check_format, write_bytes
from unidense_pl.labels.bands import Bands

FORMAT = "unidense-pl task"
VERSION = 3
RECORD = "unidense"
CHECKSUM = "sha256"  # of the rest of the record, and the tensors


def read_task(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    record, tensors = _as_stored(path)
    checksum = record.pop(CHECKSUM, None)
    if (checksum or record["version"] >= 3) and checksum != _checksum(record, tensors):
        raise damaged(path, "it does not have the checksum that it records")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise damaged(path, "some of its numbers are not finite")
    try:
        if record["version"] == 1:
            record, tensors = _from_version_1(record, tensors)
        if record["version"] <= 2:
            record = _from_version_2(record)
    except KeyError as error:
        raise damaged(path, f"it lacks {error}") from error
    return record, tensors


def damaged(path: str | Path, reason: str) -> UserError:
    return UserError(f"{path} is damaged: {reason}. Copy it again, or make it anew with `unidense-pl adapt`.")


def _as_stored(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        command = f"unidense-pl adapt SUPPORT --out {shlex.quote(str(path))}"
        raise UserError(f"there is no task file at {path}. `{command}` makes one.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            record = json.loads(metadata.get(RECORD, "null"))  # None without a record, which the check refuses
            check_format(record, FORMAT, VERSION, path)
            return record, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError) as error:
        raise UserError(f"{path} is not a task file, or is damaged. `unidense-pl adapt` makes one.") from error


def _checksum(record: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    layouts = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    return hashlib.sha256(json.dumps([record, layouts, digest(tensors)], sort_keys=True).encode()).hexdigest()


def _from_version_1(record: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """It saw each image once, whole, and had no refiner."""
    size = record["size"]
    plan = {"size": size, "views": [{"size": size}], "coarse": size, "grid": None}
    renamed = {f"model.{name}": tensor for name, tensor in tensors.items()}
    return record | {"plan": plan, "ignore": None}, renamed


def _from_version_2(record: dict[str, Any]) -> dict[str, Any]:
    """It read the first three bands from 0 to one white level, and resized every image."""
    white = record["white"]
    bands = Bands.plain("uint16" if white else "uint8", white or 255, partial=True)
    return record | {"bands": asdict(bands), "scale": None}


def check_replaceable(path: Path) -> None:
    """A task file may replace an earlier task file, and nothing else."""
    if path.exists():
        try:
            _as_stored(path)
        except UserError as error:
            raise UserError(f"{path} exists and is not a task file. Choose another name for the task.") from error


def write_task(path: Path, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    check_replaceable(path)
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    record = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **record}))  # as it will be read
    metadata = {RECORD: json.dumps(record | {CHECKSUM: _checksum(record, on_cpu)})}
    write_bytes(path, save(on_cpu, metadata))
