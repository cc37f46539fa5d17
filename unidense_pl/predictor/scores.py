"""The scores that `evaluate` and `adapt --validate` give, and how they are printed."""

from collections.abc import Mapping
from dataclasses import dataclass

from unidense_pl.progress import aligned


@dataclass(frozen=True)
class Scores:
    """`rows` has a class or channel's figures by name; None is "not applicable"."""

    overall: dict[str, float]
    rows: dict[str, dict[str, float | None]]
    images: int
    measure: str  # what the next two are in
    error: float
    constant: float  # the error of the best prediction that is the same for every pixel

    def table(self) -> list[list[str]]:
        return figure_table(self.rows)

    def headline(self) -> str:
        return f"{self.images} images: " + ", ".join(f"{name} {figure(value)}" for name, value in self.overall.items())

    def comparison(self) -> str:
        return f"Error ({self.measure}): {figure(self.error)}. A constant's is {figure(self.constant)}."

    def __str__(self) -> str:
        return f"{aligned(self.table())}\n{self.comparison()}\n{self.headline()}".lstrip("\n")


def figure_table(rows: Mapping[str, Mapping[str, float | None]]) -> list[list[str]]:
    cells = [[title, *map(figure, row.values())] for title, row in rows.items()]
    return [["", *next(iter(rows.values()))], *cells] if cells else []


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
