"""`fit` and `test`: from stacked configs to the command line of the model that they name."""

import argparse
import logging
import pkgutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.fabric.utilities.warnings import PossibleUserWarning

from unidense_pl.cli.configs import layers_for, read_config
from unidense_pl.cli.imports import find_modules_here, import_named, modules_of_parts
from unidense_pl.cli.run_cli import RunCLI
from unidense_pl.cli.stages import StageCLI
from unidense_pl.errors import UserError
from unidense_pl.training.ddp import RankedModule
from unidense_pl.training.steady_output import steady_streams

LANGUAGE = "unidense_pl.language."


def run_stage(command: str, arguments: list[str]) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec")

    splitter = argparse.ArgumentParser(f"unidense-pl {command}", add_help=False, allow_abbrev=False)
    splitter.add_argument("-c", "--config", action="append", default=[])
    splitter.add_argument("--import", action="append", default=[], dest="modules")
    found, rest = splitter.parse_known_args(arguments)
    names = found.config
    language = bool(names) and (_class_path(read_config(names[0])) or "").startswith(LANGUAGE)
    if command == "test" and not language:
        names = ["test.yaml", *names]
    if not names and {"-h", "--help"} & set(rest):
        names = ["pretrain.yaml"]
    configs = [read_config(name) for name in names]
    find_modules_here()
    import_named([*found.modules, *(module for config in configs for module in modules_of_parts(config))])
    runner: type[RunCLI] = StageCLI
    if language:
        from unidense_pl.cli.language import UniBoostCLI

        runner = UniBoostCLI
        with_sets = [config for config in configs if "sets" in config.get("data", {})]
        for config in with_sets[:-1]:
            del config["data"]["sets"]  # or a later set would inherit the settings of an earlier one of its name
    module_class = _module_class(command, configs, runner.models)
    variants = [config["variant"] for config in configs if "variant" in config]
    if len(variants) > 1:
        raise UserError(
            f"a run can be one variant, not {' and '.join(map(str, variants))}. Join them in a new overlay."
        )
    overlays = [name for name, config in zip(names, configs, strict=True) if not _class_path(config)]

    with tempfile.TemporaryDirectory() as scratch:
        files: list[Path] = []
        for name, config in zip(names, configs, strict=True):
            for layer in layers_for(module_class.stage, config):
                files.append(Path(scratch, f"{len(files)}-{Path(name).name}"))
                files[-1].write_text(yaml.safe_dump(layer, sort_keys=False))
        cli = runner(command, module_class, overlays, [*(f"--config={file}" for file in files), *rest])
    with cli.held, steady_streams():
        if command == "test":
            cli.test()
        else:
            cli.fit()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # or another node could start the next stage before its checkpoint exists
        torch.distributed.destroy_process_group()


def _class_path(config: dict[str, Any]) -> str | None:
    return config.get("model", {}).get("class_path")


def _module_class(command: str, configs: list[dict[str, Any]], base: type[RankedModule]) -> type[RankedModule]:
    paths = set(filter(None, map(_class_path, configs)))
    usage = "`fit --config pretrain.yaml`, `fit --config meta.yaml` or `test`, each followed by any overlays"
    if len(paths) != 1 or not _class_path(configs[0]):
        raise UserError(f"the configs must start with one stage's recipe. Use {usage}.")
    (path,) = paths
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"model.class_path {path} cannot be imported: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, base)) or command not in found.commands:
        raise UserError(f"`{command}` cannot run {path}. Use {usage}.")
    return found
