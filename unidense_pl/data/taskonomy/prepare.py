"""`unidense-pl prepare RAW`: a Taskonomy download to shards."""

from collections import Counter
from pathlib import Path
from typing import Any

from unidense_pl.data.manifest import Index, shows_class
from unidense_pl.data.packing import SKIPPED, Packing, pack, write_manifest, write_skipped
from unidense_pl.data.taskonomy.catalogue import Catalogue
from unidense_pl.data.taskonomy.files import BUILDINGS, LAST_CLASS
from unidense_pl.errors import UserError
from unidense_pl.tasks.taskonomy import TASKONOMY


def prepare(raw: Path, packing: Packing) -> str:
    """Returns what to tell the user."""
    catalogue = Catalogue(raw)
    total = catalogue.count()
    if not total:
        raise UserError(
            f"{raw} has no views of Taskonomy-tiny's buildings. Files are named like point_0_view_0_domain_rgb.png, "
            "with the building as a folder above them, as a prefix, or in the name of their tar. "
            "For your own tasks, name a tasks.yaml in place of the folder."
        )
    packed = pack(packing, catalogue.views, total, class_bits=LAST_CLASS + 1)
    skipped = catalogue.problems + packed.skipped
    write_skipped(packing.out, skipped)
    if not any(map(len, packed.indexes.values())):
        raise UserError(
            f"no view in {raw} has all ten kinds of file intact ({skipped[-1]}). See {packing.out / SKIPPED}."
        )

    missing = []
    for name, split in packed.splits.items():
        split |= _counts(packed.indexes[name])
        missing += [building for building in BUILDINGS[name] if building not in split["buildings"]]
    write_manifest(
        packing,
        packed,
        benchmark=TASKONOMY.record(),
        checksums=packed.checksums(),
        skipped=len(skipped),
        files_of_other_buildings=catalogue.unplaced,
        missing_buildings=missing,
    )

    counts = ", ".join(f"{split['views']} {name}" for name, split in packed.splits.items())
    lines = [f"Prepared {counts} views{' of rendered rooms' if packed.rendered else ''} in {packing.out}"]
    if skipped:
        lines.append(f"Skipped {len(skipped)} corrupt or incomplete views or files, listed in {packing.out / SKIPPED}")
    if catalogue.unplaced:
        lines.append(f"Left out {catalogue.unplaced} files that belong to no benchmark building.")
    if missing and not packed.rendered:
        lines.append(f"Missing buildings: {' '.join(missing)}")
    return "\n".join(lines)


def _counts(index: Index) -> dict[str, Any]:
    buildings = Counter(key.partition(b"_")[0].decode() for key in index["key"])
    with_class = {str(value): int(shows_class(index, value).sum()) for value in range(LAST_CLASS + 1)}
    return {"buildings": dict(sorted(buildings.items())), "views_with_class": with_class}
