"""Where a run lives, and whether what is there may be continued."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unidense_pl.checkpoints import HEADER, STAGE_NAMES, read_checkpoint
from unidense_pl.errors import UserError
from unidense_pl.stages.keeping import FINAL, LAST

# These say where things are or how memory is used. They may change between a run and its resume.
INCIDENTAL = {"shards", "workers", "micro_batch", "recompute", "checkpoint", "source", "vae"}


def stage_folder(runs: str, name: str, fold: int, stage: str) -> Path:
    return Path(runs).expanduser() / name / f"fold{fold}" / stage


def earlier_checkpoint(runs: str, names: list[str], fold: int, stage: str, options: str) -> Path:
    """The finished weights of `stage`, from the first of `names` that has started it."""
    folders = [stage_folder(runs, name, fold, stage) for name in names]
    folder = next((f for f in folders if (f / FINAL).exists() or (f / LAST).exists()), folders[0])
    if not (folder / FINAL).exists():
        raise UserError(
            f"{STAGE_NAMES[stage]} has not finished: there is no {folder / FINAL}. "
            f"Run `unidense-pl fit --config {stage}.yaml {options}` first."
        )
    return folder / FINAL


def result_settings(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Of a flattened config, the settings that decide the result."""
    return {
        key.replace(".init_args", ""): json.loads(json.dumps(value, default=str))
        for key, value in sorted(flat.items())
        if (key.startswith(("model.", "data.")) and key.rpartition(".")[2] not in INCIDENTAL)
        or key in ("trainer.max_steps", "trainer.max_epochs")
    }


def fingerprint(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def saved_progress(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The header of the run in `folder`, if there is one. A run with other settings is never continued or replaced."""
    path = next((path for path in (folder / FINAL, folder / LAST) if path.exists()), None)
    if path is None:
        return None
    header: dict[str, Any] = read_checkpoint(path)[HEADER]
    saved = header["settings"]
    # A setting that only one side knows came with another release.
    if changed := [f"{key} was {saved[key]}, now {now}" for key, now in settings.items() if saved.get(key, now) != now]:
        raise UserError(
            f"{folder} holds a run with other settings ({'; '.join(changed)}). "
            "Give the new run its own --name, or delete that folder."
        )
    return header
