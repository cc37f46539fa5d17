"""Listing a user's files, in a folder or by a pattern such as `scans/*_mask.png`."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path

from unidense_pl.errors import UserError
from unidense_pl.labels.rasters.formats import SUFFIXES, USUAL_SUFFIXES

LITTER = "thumbs.db", "desktop.ini"
MOST_SHOWN = 6  # folders in a message


def list_files(folder: Path, suffixes: Collection[str] | None = SUFFIXES) -> list[Path]:
    """At any depth and in a fixed order, without what operating systems and editors leave behind."""
    found = []
    seen = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        # The walk enters only the folders that stay in this list. One that was seen is a link, perhaps in a circle.
        children[:] = [name for name in children if not _is_litter(name) and Path(parent, name).resolve() not in seen]
        found += [Path(parent, name) for name in names if not _is_litter(name)]
    return sorted(path for path in found if suffixes is None or path.suffix.lower() in suffixes)


def _is_litter(name: str) -> bool:
    return name.startswith((".", "__MACOSX")) or name.lower() in LITTER


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.is_dir() and not _is_litter(path.name))


def base_of(place: Path) -> Path:
    """The folder that names count from: `place` itself, a file's folder, or where a pattern starts."""
    if place.exists():
        return place if place.is_dir() else place.parent
    return Path(*takewhile(lambda part: "*" not in part, place.parts))


def files_at(place: Path, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """Those in a folder, a single file, or those that a pattern matches."""
    base = base_of(place)
    matches = [place] if place.exists() or place == base else sorted(base.glob(str(place.relative_to(base))))
    found = (file for match in matches for file in (list_files(match, suffixes) if match.is_dir() else [match]))
    return [file for file in found if file.suffix.lower() in suffixes and file.is_file() and not _is_litter(file.name)]


def list_images(images: Path) -> tuple[list[Path], list[Path]]:
    """One image, or those in a folder; and the folder's other files."""
    if not images.exists():
        raise UserError(f"there is no image or folder at {images}.")
    if not images.is_dir():
        return [images], []
    files = list_files(images, None)
    usual = {path.with_suffix("") for path in files if path.suffix.lower() in USUAL_SUFFIXES}

    def is_image(path: Path) -> bool:
        """Arrays among ordinary images are usually labels or results, and a namesake is a copy."""
        suffix = path.suffix.lower()
        beside_usual = bool(usual) if suffix == ".npy" else path.with_suffix("") in usual
        return suffix in USUAL_SUFFIXES or (suffix in SUFFIXES and not beside_usual)

    found = list(filter(is_image, files))
    if not found:
        raise UserError(f"{images} has no images ({', '.join(sorted(SUFFIXES))}).{overview(images)}")
    return found, [path for path in files if not is_image(path)]


def other_files(files: Sequence[Path]) -> str:
    kinds = Counter(file.suffix.lower() or "no ending" for file in files)
    listed = ", ".join(f"{count} {suffix}" for suffix, count in kinds.most_common(MOST_SHOWN))
    return f"Left out {len(files)} files that are not taken for images ({listed}), such as {files[0]}."


def overview(*places: Path) -> str:
    """A few lines on what is there."""
    folders: dict[Path, dict[Path, None]] = {}
    for base in map(base_of, places):
        for file in list_files(base, None):
            first, *inside = file.relative_to(base).parts
            folders.setdefault(base / first if inside else base, {})[file] = None
    fullest = sorted(folders, key=lambda folder: -len(folders[folder]))[:MOST_SHOWN]
    lines = []
    for folder in sorted(fullest):
        examples = ", ".join(str(file.relative_to(folder)) for file in list(folders[folder])[:3])
        lines.append(f"\n  {folder}: {len(folders[folder])} files, such as {examples}")
    return " Found:" + "".join(lines) if lines else ""
