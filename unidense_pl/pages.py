"""HTML pages that stand alone, signed by the command that wrote them so that it replaces no other file."""

import base64
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Template

from unidense_pl.files import write_bytes


class Page(NamedTuple):
    command: str
    template: str  # its path in the package

    @property
    def signature(self) -> bytes:
        return f'<!doctype html>\n<meta name="generator" content="unidense-pl {self.command}">'.encode()

    def wrote(self, path: Path) -> bool:
        with path.open("rb") as stream:
            return stream.read(len(self.signature)) == self.signature

    def write(self, path: Path, **content: Any) -> None:
        template = Template(files(__package__).joinpath(self.template).read_text("utf-8"), autoescape=True)
        write_bytes(path, self.signature + template.render(content).encode(errors="replace"))


def embedded(picture: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
