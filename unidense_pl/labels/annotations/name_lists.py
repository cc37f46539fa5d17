"""Text files that list classes' names: one on a line, or in columns with their ids."""

import csv
import re

COMMENT = re.compile(r"(^|\s)(#(?!\d+$)|//).*")  # `#1` is a name
HEADING = re.compile(r"(class|label|category)[ _]?names?|class(es)?|names|labels|categor(y|ies)|[^:]*:", re.IGNORECASE)
COLOUR = re.compile(r"[\s,;:|]+(#[0-9a-f]{6}|\d+[\s,;]+\d+[\s,;]+\d+)(:.*)?$", re.IGNORECASE)
ID_FIRST = re.compile(r"""["']?(?P<id>-?\d+|n\d+)["']?(?:[\s:,;|=]+|[.)]\s+)(?P<name>.+)""")
ID_LAST = re.compile(r"""(?P<name>.+?)(?P<sign>[\s:,;|=]+)["']?(?P<id>-?\d+)["']?""")
NAME_COLUMNS = "name", "class name", "label name", "category name", "class", "label", "category"  # the surest first
ID_COLUMNS = "id", "idx", "index", "class id", "label id", "category id", "number", "value", "label", "class"


def entries(text: str, least: int = 0) -> list[str]:
    """The lines without comments, and without a plain heading if that leaves the `least` that are known to exist.

    An empty line between two names keeps its place.
    """
    kept = [COMMENT.sub("", line).strip() for line in text.splitlines() if not COMMENT.match(line.strip())]
    lines = "\n".join(kept).strip().splitlines()
    if len(lines) > least and HEADING.fullmatch(lines[0]):
        return "\n".join(lines[1:]).strip().splitlines()
    return lines


def names_by_id(lines: list[str]) -> dict[str, str] | list[str]:
    """A list where the lines give no ids. Raises a ValueError where only some do, or two give the same."""
    filled = list(filter(None, lines))
    if (table := _table(filled)) is not None:
        return table
    filled = [COLOUR.sub("", line) for line in filled]
    return _ids_first(filled) or _ids_last(filled) or [COLOUR.sub("", line) for line in lines]


def _ids_first(lines: list[str]) -> dict[str, str] | None:
    matches = list(map(ID_FIRST.fullmatch, lines))
    pairs = [(match["id"], _name(match["name"])) for match in matches if match]
    if all(matches[1:]):  # the first line may be a heading
        return _unique(pairs)
    if 2 * len(pairs) > len(lines):
        odd = next(line for line, match in zip(lines[1:], matches[1:], strict=True) if not match)
        raise ValueError(f"most lines have an id, and {odd!r} has none. If it is a comment, start it with #")
    return None


def _ids_last(lines: list[str]) -> dict[str, str] | None:
    """After a mere space, a number may be part of the name, as in `zone 1` or `boeing 737`."""
    matches = [match for match in map(ID_LAST.fullmatch, lines) if match]
    if len(matches) < max(2, len(lines)):
        return None
    pairs = [(match["id"], _name(match["name"])) for match in matches]
    if all(match["sign"].strip(" ") for match in matches):
        return _unique(pairs)
    ids = sorted(int(key) for key, _ in pairs)
    distinct = len({name for _, name in pairs}) == len(pairs)
    if distinct and ids == list(range(1, len(ids) + 1)):
        raise ValueError(f"the number in {lines[0]!r} may be an id or part of the name. Start each line with its id")
    return _unique(pairs) if distinct and ids == list(range(len(ids))) else None


def _table(lines: list[str]) -> dict[str, str] | list[str] | None:
    """For columns under a heading that says which holds the names."""
    delimiter = next((sign for sign in "\t;,|" if lines and sign in lines[0]), None)
    if delimiter is None:
        return None
    heading, *rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    titles = [title.strip().lower().replace("_", " ") for title in heading]
    name_title = next((title for title in NAME_COLUMNS if title in titles), None)
    if name_title is None or any(title.isdigit() for title in titles) or any(len(r) != len(titles) for r in rows):
        return None
    columns = {title: [row[place].strip() for row in rows] for place, title in enumerate(titles)}
    names = columns.pop(name_title)
    numbers = [title for title, cells in columns.items() if all(re.fullmatch(r"-?\d+|n\d+", cell) for cell in cells)]
    id_title = next((title for title in ID_COLUMNS if title in numbers), numbers[0] if len(numbers) == 1 else None)
    return names if id_title is None else _unique(list(zip(columns[id_title], names, strict=True)))


def _name(rest: str) -> str:
    """Other columns may stand between an id and its name."""
    return rest.split("\t")[-1].strip(" \"',")


def _unique(pairs: list[tuple[str, str]]) -> dict[str, str]:
    names: dict[str, str] = {}
    for key, name in pairs:
        if names.setdefault(key, name) != name:
            raise ValueError(f"{names[key]!r} and {name!r} both have the id {key}")
    return names
