"""Text files that list classes' names: one on a line, or in columns with their ids."""

import csv
import re

COMMENT = re.compile(r"(^|\s)(#(?!\d+$)|//).*")  # `#1` is a name
HEADING = re.compile(r"(class|label|category)[ _]?names?|class(es)?|names|labels|categor(y|ies)|[^:]*:", re.IGNORECASE)
COLOUR = re.compile(r"[\s,;:|]+(#[0-9a-f]{6}|\d+[\s,;]+\d+[\s,;]+\d+)(:.*)?$", re.IGNORECASE)
ID_FIRST = re.compile(r"""["']?(?P<id>-?\d+|n\d+)["']?(?:[\s:,;|=]+|[.)]\s+)(?P<name>.+)""")
ID_LAST = re.compile(r"""(?P<name>.+?)[\s:,;|=]+["']?(?P<id>-?\d+)["']?""")
NAME_COLUMNS = "name", "class name", "label name", "category name", "class", "label", "category"  # the surest first
ID_COLUMNS = "id", "idx", "index", "class id", "label id", "category id", "number", "value", "label", "class"


def entries(text: str) -> list[str]:
    """The lines, without comments and a plain heading. An empty line between two names keeps its place."""
    kept = [COMMENT.sub("", line).strip() for line in text.splitlines() if not COMMENT.match(line.strip())]
    lines = "\n".join(kept).strip().splitlines()
    if lines and HEADING.fullmatch(lines[0]):
        return "\n".join(lines[1:]).strip().splitlines()
    return lines


def names_by_id(lines: list[str]) -> dict[str, str] | list[str]:
    """A list where the lines give no ids. Raises a ValueError where only some do, or two give the same."""
    filled = list(filter(None, lines))
    if (table := _table(filled)) is not None:
        return table
    filled = [COLOUR.sub("", line) for line in filled]
    for pattern in (ID_FIRST, ID_LAST):
        matches = list(map(pattern.fullmatch, filled))
        pairs = [(match["id"], _name(match["name"])) for match in matches if match]
        numbered_names = pattern is ID_LAST and len({name for _, name in pairs}) < max(2, len(pairs))  # as `zone 1`
        if numbered_names or not pairs:
            continue
        if all(matches[1:]):  # the first line may be a heading
            return _unique(pairs)
        if 2 * len(pairs) > len(filled):
            odd = next(line for line, match in zip(filled[1:], matches[1:], strict=True) if not match)
            raise ValueError(f"most lines have an id, and {odd!r} has none. If it is a comment, start it with #")
    return [COLOUR.sub("", line) for line in lines]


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
