"""Progress bars and tables that suit terminals and log files."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, title: str, total: int | None = None, **options: Any) -> "tqdm[Any]":
    """A bar on a terminal; elsewhere a line every half minute, and none for short work."""
    quiet: dict[str, Any] = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 120, "delay": 30}
    return tqdm(items, title, total, leave=False, dynamic_ncols=True, **quiet, **options)


def aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def announce(line: str) -> None:
    """Print without tearing a bar."""
    if sys.stderr.isatty():
        tqdm.write(line)
    else:
        print(line, flush=True)
