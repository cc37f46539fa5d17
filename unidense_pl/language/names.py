"""Class names: as users type them, as data sets list them, and as the zero-shot benchmarks hold them out."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from unidense_pl.errors import UserError
from unidense_pl.labels.annotations.drawing import parsing
from unidense_pl.labels.annotations.name_lists import entries, names_by_id

BACKGROUND = "background"
MAX_NAMES = 255  # with the background, their ids fill a byte
LABELME_IGNORED = "__ignore__"  # as the first of LabelMe's labels, it has the id -1

PASCAL = """airplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,dining table,dog,horse,motorcycle,person,
potted plant,sheep,couch,train,tv"""
COCO = """person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,
parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,
frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,
wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,
potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,
refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"""
RUN_TOGETHER = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv", "tv/monitor": "tv"}
SPELLINGS = RUN_TOGETHER | {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tv monitor": "tv"}
# What captions and questions call a class. Its kinds, such as breeds of dog, are beyond a list.
OTHER_WORDS = {
    "airplane": "plane,jet,aircraft,airliner",
    "bicycle": "bike",
    "boat": "ship,sailboat",
    "cat": "kitten,kitty",
    "cell phone": "phone,cellphone,smartphone",
    "cow": "cattle,bull,calf",
    "dining table": "table",
    "dog": "puppy,puppies",
    "donut": "doughnut",
    "hot dog": "hotdog",
    "knife": "knives",
    "motorcycle": "bike",
    "mouse": "mice",
    "person": "people,man,men,woman,women,boy,girl,child,children,kid,guy,lady,ladies",
    "potted plant": "plant",
    "refrigerator": "fridge",
    "sheep": "lamb",
    "skis": "ski",
    "sports ball": "ball",
    "tv": "television",
}


def plain(text: str) -> str:
    """Encoders tell `Dining_table` from `dining table`, and users do not mean them to."""
    return " ".join(unicodedata.normalize("NFKC", text).lower().replace("_", " ").split())


def spoken(name: str) -> str:
    """Without an article, or the endings by which COCO says how a class was made, as in `sky-other-merged`."""
    return re.sub(r"^(an?|the) |(-(other|merged|stuff))+$", "", name)


def typed_names(given: str | Sequence[str]) -> list[str]:
    """From a list, or from one text with commas."""
    words = plain(given).removesuffix(",").split(",") if isinstance(given, str) else list(map(plain, given)) or [""]
    names = [word.strip(" '\"") for word in words]
    for place, name in enumerate(names, 1):
        if not name:
            raise UserError(f'name {place} of --classes is empty. Give names between commas, as "chair,floor,wall".')
        if name in names[: place - 1]:
            raise UserError(f"--classes has {name!r} twice. Give each name once.")
        if place > MAX_NAMES:
            raise UserError(f"--classes has {len(names)} names, and takes at most {MAX_NAMES}.")
    return names


def read_names(path: Path) -> dict[str, str]:
    """Each id's or folder's name, from JSON or from lines. Where the file gives no ids, they count from 0."""
    with parsing(path):
        text = path.read_text("utf-8-sig")
        listed = json.loads(text) if path.suffix.lower() == ".json" else names_by_id(entries(text))
        if isinstance(listed, list):
            listed = _counted(listed)
        elif all(isinstance(value, int) for value in listed.values()):  # names before their ids
            listed = {number: name for name, number in listed.items()}
        names = {str(key): RUN_TOGETHER.get(plain(name), plain(name)) for key, name in listed.items()}
        names.pop("-1", None)  # no mask holds that id
    blank = [key for key, name in names.items() if not name]
    if blank:
        raise UserError(f"{path} has an empty name for {blank[0]}. Name it, as `{BACKGROUND}` if it is no class.")
    return names


def _counted(names: list[str]) -> dict[int, str]:
    if names and plain(names[0]) in ("name", "label"):
        raise ValueError(f"{names[0]!r} may be a heading or a class. Remove it, or give each name its id")
    return dict(enumerate(names, -1 if names[:1] == [LABELME_IGNORED] else 0))


def fold_names(fold: str | None) -> list[str]:
    """The classes that a fold holds out: five in a row of PASCAL's 20, or every fourth of COCO's 80."""
    if fold is None:
        return []
    benchmark, number = fold.split("-")
    index = int(number)
    if benchmark == "pascal":
        return typed_names(PASCAL)[5 * index : 5 * index + 5]
    return typed_names(COCO)[index::4]


class Vocabulary:
    """Some names, in any of the spellings that PASCAL and COCO have for them."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = {SPELLINGS.get(name, name) for name in map(plain, names)}
        self.names |= {spelling for spelling, name in SPELLINGS.items() if name in self.names}
        words = set(self.names)
        for name in self.names & OTHER_WORDS.keys():
            words.update(OTHER_WORDS[name].split(","))
        any_word = "|".join(map(re.escape, words))
        self.pattern = re.compile(rf"\b({any_word})(e?s)?\b")  # a whole word, or its plural

    def __contains__(self, name: str) -> bool:
        """ADE20K and ImageNet list a class's synonyms with commas."""
        return any(synonym.strip() in self.names for synonym in re.split("[,;]", name))

    def mentioned(self, *texts: str) -> bool:
        return bool(self.names) and any(map(self.pattern.search, texts))
