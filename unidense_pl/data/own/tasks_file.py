"""Reading tasks.yaml, which says where each task's images and labels are, and which tasks each fold holds out."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unidense_pl.errors import UserError
from unidense_pl.labels.encodings import KINDS
from unidense_pl.labels.inference import parse_ignore
from unidense_pl.labels.mask_classes import Code
from unidense_pl.yaml_files import TextLoader, read_mapping

SHARED_KEYS = "images", "labels", "kind", "ignore", "empty", "flip"  # at the top, they serve the tasks that lack them
TASK_KEYS = *SHARED_KEYS, "classes"
TOP_KEYS = "name", "tasks", "folds", *SHARED_KEYS
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
QUOTES = " (A value that holds { or # needs quotes around it.)"


@dataclass(frozen=True)
class LabelSource:
    """Tasks that differ only in their classes share one, and its labels are read and stored once."""

    images: Path  # `{split}` may stand in both paths
    labels: Path
    kind: str | None
    ignore: tuple[Code, ...] | None
    empty: bool


@dataclass(frozen=True)
class TaskEntry:
    name: str
    source: LabelSource
    classes: list[tuple[str | None, str]]  # each one's title, if it was given one, and its id, colour or name
    flip: bool


@dataclass(frozen=True)
class TasksFile:
    path: Path
    name: str
    tasks: list[TaskEntry]
    folds: list[list[str]]


@contextmanager
def blaming(path: Path, task: str | None = None) -> Iterator[None]:
    """A mistake inside says which file and task it is about, and gives its advice as that file would have it."""
    try:
        yield
    except UserError as error:
        where = f"in {path}" if task is None else f"in {path}, task `{task}`"
        raise UserError(f"{where}: {as_settings(str(error))}") from error


def as_settings(advice: str) -> str:
    """Labels are read by `adapt`'s code, whose advice names its options."""
    advice = re.sub(r"--ignore=(\S*[^\s.,])", r"`ignore: '\1'`", advice)
    advice = re.sub(rf"--kind ({'|'.join(KINDS)})\b", r"`kind: \1`", advice)
    advice = re.sub(r" Put images/ and labels/ in .*?--images\.", "", advice)
    advice = re.sub(r"--empty\b", "`empty: true`", advice)
    advice = re.sub(r"(?<!\S)--(ignore|kind|images|labels)\b", r"`\1`", advice)
    return re.sub(r"\b[Pp]ass `", lambda match: "Set `" if match[0][0] == "P" else "set `", advice)


def read_tasks_file(path: Path) -> TasksFile:
    if not path.is_file():
        raise UserError(f"there is no file {path}.")
    content = read_mapping(path, TextLoader, advice=QUOTES)
    with blaming(path):
        _check_keys(content, TOP_KEYS)
        listed = content.get("tasks")
        if not isinstance(listed, dict) or not listed:
            raise UserError("`tasks` must be followed by indented lines such as `roads: {images: a, labels: b}`.")
        if not all(isinstance(name, str) and name.strip() for name in listed):
            raise UserError("a task has no name. Put a name such as null in quotes.")
        name = _text(content, "name") or path.name
        folds = _folds(content.get("folds") or [], list(listed))
    shared = {key: content[key] for key in SHARED_KEYS if key in content}
    tasks = []
    for title, settings in listed.items():
        with blaming(path, title):
            if not isinstance(settings, dict):
                raise UserError("it must be followed by settings, as in `{labels: masks}`.")
            _check_keys(settings, TASK_KEYS)
            tasks.append(_task(title, shared | settings, path.parent))
    return TasksFile(path, name, tasks, folds)


def _check_keys(settings: dict[Any, Any], known: Collection[str]) -> None:
    for key in settings:
        if key not in known:
            raise UserError(f"`{key}` is not a setting. Those here are: {', '.join(known)}.")


def _text(settings: dict[str, Any], key: str) -> str | None:
    value = settings.get(key)
    if value is not None and not isinstance(value, str):
        raise UserError(f"`{key}` takes one value, and has {value}.")
    return value


def _words(value: object, key: str) -> list[str]:
    words: list[Any] = value if isinstance(value, list) else [value]
    if not words or not all(isinstance(word, str) for word in words):
        raise UserError(f"`{key}` takes a value or a list of values, and has {value}.")
    return words


def _task(name: str, settings: dict[str, Any], folder: Path) -> TaskEntry:
    paths = []
    for key in ("images", "labels"):
        text = _text(settings, key)
        if not text:
            raise UserError(f"it has no `{key}`. Give their path here, or once for all tasks at the top.")
        paths.append(folder / Path(text).expanduser())

    classes = _classes(settings.get("classes"))
    kind = _text(settings, "kind") or ("classes" if classes else None)
    if kind not in (None, *KINDS):
        raise UserError(f"`kind` is {kind}, and must be one of {', '.join(KINDS)}.")
    if classes and kind != "classes":
        raise UserError(f"it lists `classes`, but its `kind` is {kind}. Leave out one of the two.")
    ignore = None if settings.get("ignore") is None else tuple(parse_ignore(_words(settings["ignore"], "ignore")) or ())
    source = LabelSource(paths[0], paths[1], kind, ignore, _switch(settings, "empty", "false"))
    return TaskEntry(name, source, classes, _switch(settings, "flip", "true"))


def _switch(settings: dict[str, Any], key: str, default: str) -> bool:
    word = (_text(settings, key) or default).lower()
    if word not in SWITCHES:
        raise UserError(f"`{key}` is {word}, and must be true or false.")
    return SWITCHES[word]


def _classes(value: object) -> list[tuple[str | None, str]]:
    if value is None:
        return []
    if isinstance(value, dict):
        return list(zip(value, _words(list(value.values()), "classes"), strict=True))
    words = value.split(",") if isinstance(value, str) else _words(value, "classes")
    return [(None, word.strip()) for word in words]


def _folds(folds: object, tasks: list[str]) -> list[list[str]]:
    if not isinstance(folds, list) or not all(isinstance(fold, list) and fold for fold in folds):
        raise UserError("`folds` must be a list of lists of tasks: [[a, b]] is one fold, and [[a], [b]] is two.")
    held_out: dict[str, int] = {}
    for number, fold in enumerate(folds, 1):
        for name in fold:
            if name not in tasks:
                raise UserError(f"fold {number} names `{name}`, which is not among the tasks: {', '.join(tasks)}.")
            if name in held_out:
                raise UserError(f"`{name}` is in fold {held_out[name]} and again in fold {number}. Keep it in one.")
            held_out[name] = number
        if len(fold) == len(tasks):
            raise UserError(f"fold {number} holds out every task, which leaves none to train on.")
    return folds
