"""Importing the user's own code, and only what the user has named."""

import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path

from unidense_pl.errors import UserError

HELP = "a module of yours that holds the checkpoint's backbone or head"


def find_modules_here() -> None:
    """In the working folder, as `python -m` does. It comes last, so that no file in it can hide a library."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_named(modules: Iterable[str]) -> None:
    for module in modules:
        find_modules_here()
        try:
            import_module(module.removesuffix(".py"))
        except (ImportError, ValueError, TypeError) as error:
            raise UserError(
                f"cannot import {module}: {error}. Name it as in Python, and have it in this folder or on PYTHONPATH."
            ) from error


def modules_of_parts(config: object) -> Iterator[str]:
    """The modules of the backbones and heads that a config names, for any stage."""
    for key, value in config.items() if isinstance(config, dict) else ():
        if str(key).rpartition(".")[2] in ("backbone", "head"):
            class_path = value.get("class_path") if isinstance(value, dict) else value
            if isinstance(class_path, str) and "." in class_path:
                yield class_path.rpartition(".")[0]
        else:
            yield from modules_of_parts(value)
