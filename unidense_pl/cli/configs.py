"""Finding config files and fitting overlays to a stage."""

from pathlib import Path
from typing import Any

from unidense_pl.cli.nulls import check_structure
from unidense_pl.errors import UserError
from unidense_pl.yaml_files import read_mapping

_PACKAGE = Path(__file__).parent.parent
# A wheel holds them inside the package, and a checkout beside it.
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
ABLATIONS = PACKAGED / "ablations"
STAGES = ("pretrain", "meta", "test")


def ablation_names() -> list[str]:
    return sorted(path.stem for path in ABLATIONS.glob("*.yaml"))


def read_config(name: str) -> dict[str, Any]:
    """The file at `name`, or else the packaged config of that bare name."""
    path = Path(name).expanduser()
    if not path.is_file() and path.name == name:
        path = next((packaged for packaged in PACKAGED.rglob("*.yaml") if packaged.stem == path.stem), path)
    if not path.is_file():
        known = ", ".join(sorted(path.name for path in PACKAGED.rglob("*.yaml")))
        raise UserError(f"there is no config {name}. The packaged ones are: {known}.")
    config = read_mapping(path)
    check_structure(config, path)
    for key in ("model", "data", "trainer"):
        if not isinstance(config.get(key, {}), dict):
            raise UserError(f"in {path}, `{key}` must be followed by indented `key: value` lines.")
    sections = config.get("stages") or {}
    if not isinstance(sections, dict) or any(k not in STAGES or not isinstance(v, dict) for k, v in sections.items()):
        raise UserError(f"in {path}, `stages` may hold only the sections {', '.join(STAGES)}, each with settings.")
    return config


def layers_for(stage: str, config: dict[str, Any]) -> list[dict[str, Any]]:
    """One overlay serves all stages: its top level applies to each, and then its section under `stages`."""
    common = {key: value for key, value in config.items() if key != "stages"}
    return [layer for layer in (common, (config.get("stages") or {}).get(stage)) if layer]
