"""Refusing `null` for a setting that needs a value. jsonargparse lets it through for any."""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, get_args

from unidense_pl.errors import UserError


def null_error(key: str) -> UserError:
    return UserError(f"{key} is null, and needs a value. Leave it out for its default.")


def check_nulls(settings: Mapping[str, Any], owner: Any, prefix: str) -> None:
    """`settings` are arguments for the class `owner`, or name a class of their own."""
    if "class_path" in settings:
        owner = pkgutil.resolve_name(settings["class_path"])
        settings = settings.get("init_args", {})
    if owner is None:
        return
    for name, parameter in inspect.signature(owner).parameters.items():
        value = settings.get(name, ())
        key = f"{prefix}.{name}"
        if value is None and not _may_be_null(parameter):
            raise null_error(key)
        if not isinstance(value, Mapping):
            continue
        members = get_args(parameter.annotation)[1:]  # as of `dict[str, Source]`
        if members and is_dataclass(members[0]):
            for title, member in value.items():
                check_nulls(member or {}, members[0], f"{key}.{title}")
        else:
            check_nulls(value, parameter.annotation if is_dataclass(parameter.annotation) else None, key)


def _may_be_null(parameter: inspect.Parameter) -> bool:
    """By the annotation's text, since a user's class may have postponed its annotations, or have none."""
    text = str(parameter.annotation)
    unknown = parameter.annotation is parameter.empty
    return unknown or parameter.default is None or any(word in text for word in ("None", "Optional", "Any"))


def check_structure(config: Any, source: object) -> None:
    """For a file's own lines, on which the parser would stumble."""
    if isinstance(config, dict):
        for key, value in config.items():
            if value is None and key in ("class_path", "init_args", "recipe", "backbone", "head"):
                raise null_error(f"in {source}, {key}")
            check_structure(value, source)
