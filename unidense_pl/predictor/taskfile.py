"""The task file: one safetensors file with what adaptation changed, and a JSON record in its metadata."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from unidense_pl.errors import UserError
from unidense_pl.files import check_format, write_bytes
from unidense_pl.labels.bands import Bands

FORMAT = "unidense-pl task"
VERSION = 3
RECORD = "unidense"


def read_task(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        command = f"unidense-pl adapt SUPPORT --out {shlex.quote(str(path))}"
        raise UserError(f"there is no task file at {path}. `{command}` makes one.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            record = json.loads(metadata.get(RECORD, "null"))  # None without a record, which the check refuses
            check_format(record, FORMAT, VERSION, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError) as error:
        raise UserError(f"{path} is not a task file, or is damaged. `unidense-pl adapt` makes one.") from error
    if record["version"] == 1:
        record, tensors = _from_version_1(record, tensors)
    if record["version"] <= 2:
        record = _from_version_2(record)
    return record, tensors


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
            read_task(path)
        except UserError as error:
            raise UserError(f"{path} exists and is not a task file. Choose another name for the task.") from error


def write_task(path: Path, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    check_replaceable(path)
    metadata = {RECORD: json.dumps({"format": FORMAT, "version": VERSION, **record})}
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, save(on_cpu, metadata))
