"""What is said of the named rooms, in the files of COCO, VQA v2 and NLVR2."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from unidense_pl.data.seeds import seeded
from unidense_pl.files import write_bytes, write_json
from unidense_pl.labels.annotations.coco import runs_of
from unidense_pl.labels.rasters.raster import Array

COLOURS = {
    "red": (0.85, 0.1, 0.1),
    "green": (0.1, 0.65, 0.15),
    "blue": (0.1, 0.2, 0.85),
    "yellow": (0.9, 0.85, 0.1),
    "purple": (0.55, 0.1, 0.7),
    "white": (0.95, 0.95, 0.95),
}
OBJECTS = "chair", "couch", "bed", "table", "plant", "refrigerator"
ANSWERS = 10  # VQA v2 has this many for each question
STATEMENTS = 4  # about each pair of scenes
PLACES: dict[str, Callable[[bool, bool], bool]] = {
    "the left image": lambda left, right: left,
    "the right image": lambda left, right: right,
    "both images": lambda left, right: left and right,
    "at least one image": lambda left, right: left or right,
}

Pair = tuple[str, str]  # a colour and an object


class Thing(NamedTuple):
    pair: Pair
    outline: dict[str, Any]  # as in one of COCO's annotations


def outline_of(mask: Array) -> dict[str, Any]:
    runs = runs_of(mask)
    return {"segmentation": runs, "bbox": rle.toBbox(runs).tolist(), "area": int(mask.sum()), "iscrowd": 0}


def write_labels(out: Path, scenes: list[list[Thing]], seed: int) -> None:
    """Each scene has its things from left to right."""
    height, width = scenes[0][0].outline["segmentation"]["size"]
    images = [{"id": n, "file_name": f"{n:012d}.png", "height": height, "width": width} for n in range(len(scenes))]
    pairs = [[thing.pair for thing in things] for things in scenes]
    _write_instances(out / "instances.json", images, scenes, lambda pair: pair[1])
    _write_instances(out / "pair-instances.json", images, scenes, " ".join)
    _write_texts(out, images, pairs, seed)
    _write_statements(out, images, pairs, seed)


def _write_instances(
    path: Path, images: list[dict[str, Any]], scenes: list[list[Thing]], name_of: Callable[[Pair], str]
) -> None:
    names = sorted({name_of(thing.pair) for things in scenes for thing in things})
    placed = [(number, thing) for number, things in enumerate(scenes) for thing in things]
    annotations = [
        {"id": number, "image_id": image, "category_id": 1 + names.index(name_of(thing.pair))} | thing.outline
        for number, (image, thing) in enumerate(placed, 1)
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    write_json(path, {"images": images, "categories": categories, "annotations": annotations})


def _write_statements(out: Path, images: list[dict[str, Any]], scenes: list[list[Pair]], seed: int) -> None:
    """Each scene is the left one of a pair, and the next is the right one."""
    lines = []
    for number in range(len(scenes)):
        sides = number, (number + 1) % len(scenes)
        pair = f"{out.name}-{number}-0"
        for side, scene in enumerate(sides):
            image = out / "images" / images[scene]["file_name"]
            write_bytes(out / "two-images" / f"{pair}-img{side}.png", image.read_bytes())
        rng = seeded(seed, "statements", out.name, number)
        for index in range(STATEMENTS):
            truth = index % 2 == 0
            sentence = _statement(rng, [scenes[scene] for scene in sides], truth)
            lines.append(json.dumps({"identifier": f"{pair}-{index}", "sentence": sentence, "label": str(truth)}))
    write_bytes(out / "statements.json", "\n".join([*lines, ""]).encode())


def _statement(rng: np.random.Generator, sides: list[list[Pair]], truth: bool) -> str:
    """The place is drawn first, so that it says as little as it can of the truth."""
    subjects = {colour: f"something {colour}" for colour in COLOURS} | {thing: f"a {thing}" for thing in OBJECTS}
    shown = [{word for pair in side for word in pair} for side in sides]
    while True:
        place = str(rng.choice(list(PLACES)))
        fitting = [word for word in subjects if PLACES[place](word in shown[0], word in shown[1]) == truth]
        if fitting:
            return f"There is {subjects[str(rng.choice(fitting))]} in {place}."


def _write_texts(out: Path, images: list[dict[str, Any]], scenes: list[list[Pair]], seed: int) -> None:
    captions = []
    questions: list[dict[str, Any]] = []
    answers = []
    for number, pairs in enumerate(scenes):
        left, middle, right = (" ".join(pair) for pair in pairs)
        captions.append({"id": number, "image_id": number, "caption": f"A {left}, a {middle} and a {right}."})
        for question, answer in _questions(seeded(seed, "questions", out.name, number), pairs):
            ids = {"image_id": number, "question_id": len(questions)}
            questions.append(ids | {"question": question})
            answers.append(ids | {"multiple_choice_answer": answer, "answers": [{"answer": answer}] * ANSWERS})
    write_json(out / "captions.json", {"images": images, "annotations": captions})
    write_json(out / "questions.json", {"questions": questions})
    write_json(out / "answers.json", {"annotations": answers})


def _questions(rng: np.random.Generator, pairs: list[Pair]) -> list[tuple[str, str]]:
    colours, things = zip(*pairs, strict=True)
    lone_thing = next(pair for pair in pairs if things.count(pair[1]) == 1)
    lone_colour = next(pair for pair in pairs if colours.count(pair[0]) == 1)
    ends = ("left", things[0]), ("right", things[-1])
    side, thing_at_side = ends[rng.integers(2)]
    there = rng.random() < 0.5
    asked = rng.choice([thing for thing in OBJECTS if (thing in things) == there])
    return [
        (f"What colour is the {lone_thing[1]}?", lone_thing[0]),
        (f"What is the {lone_colour[0]} thing?", lone_colour[1]),
        (f"What is on the {side}?", thing_at_side),
        (f"Is there a {asked}?", "yes" if there else "no"),
    ]
