"""Where a run lives, and whether what is there may be continued."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unidense_pl.checkpoints import FINAL, LAST, STAGE_NAMES, read_header
from unidense_pl.errors import UserError
from unidense_pl.models.vit import DINOV2_SMALL

# The model's settings decide a result too, except where its checkpoint is and how it uses the hardware.
FREE = ".checkpoint", ".recompute", ".compile"
TRAINER = "trainer.max_steps trainer.max_epochs trainer.gradient_clip_val trainer.gradient_clip_algorithm"
DECISIVE = {
    "pretrain": f"data.batch_size data.val_views {TRAINER}",
    "meta": f"data.episodes data.episodes_per_update data.shots data.queries data.classes data.val_episodes {TRAINER}",
    "uniboost": f"data.batch_size data.least_images data.held_out data.val_images {TRAINER}",
    "test": "data.shots data.classes data.split data.draws data.max_queries",
}
# Runs from before a setting existed do not record it, so at the value that they ran with, no run does.
UNRECORDED = {
    "model.load_balancing": False,
    "model.expert_lr": None,
    "model.conditioned": True,
    "model.routers": "meta",
    "model.recipe.rest": "all",
    "model.recipe.shift": 0.0,
    "model.recipe.mirror": False,
    "model.recipe.quarters": False,
    "model.quarters": False,
    "model.guide": DINOV2_SMALL,
    "trainer.gradient_clip_val": None,
    "trainer.gradient_clip_algorithm": None,
}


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


def result_settings(stage: str, flat: Mapping[str, Any]) -> dict[str, Any]:
    """Of a flattened config, the settings that decide the stage's result. Others may change before a resume."""
    decisive = {"data.fold", "data.size", "data.seed", *DECISIVE[stage].split()}
    settings = {
        key.replace(".init_args", ""): json.loads(json.dumps(value, default=str))
        for key, value in sorted(flat.items())
        if key in decisive or (key.startswith("model.") and not key.endswith(FREE))
    }
    return {key: value for key, value in settings.items() if (key, value) not in UNRECORDED.items()}


def fingerprint(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def saved_progress(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The header of the run in `folder`, if there is one. A run with other settings is never continued or replaced."""
    path = next((path for path in (folder / FINAL, folder / LAST) if path.exists()), None)
    if path is None:
        return None
    header = read_header(path)
    saved = UNRECORDED | header["settings"]
    settings = UNRECORDED | dict(settings)
    # A setting that only one side knows came with another release.
    changed = [f"{key} was {saved[key]}, now {now}" for key, now in settings.items() if saved.get(key, now) != now]
    if changed:
        raise UserError(
            f"{folder} holds a run with other settings ({'; '.join(changed)}). "
            "Restore them to continue it, or give the new run its own --name."
        )
    return header
