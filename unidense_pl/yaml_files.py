"""Reading YAML that people have typed, where a slip must not pass in silence."""

from pathlib import Path
from typing import Any, ClassVar

import yaml

from unidense_pl.errors import UserError


class StrictLoader(yaml.SafeLoader):
    """YAML would read a forgotten value as null, and keep only the last of two equal keys."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"the key on line {line} is not a word")
            if value.tag.endswith(":null") and not value.value:
                raise yaml.YAMLError(f"`{key.value}` on line {line} has no value")
            if key.value in lines:
                raise yaml.YAMLError(f"`{key.value}` is on line {lines[key.value]} and again on line {line}")
            lines[key.value] = line
        return node


class TextLoader(StrictLoader):
    """Words and numbers stay as they were typed, so that `on`, `010` and `2024-01-05` can be names."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_mapping(path: Path, loader: type[StrictLoader] = StrictLoader, advice: str = "") -> dict[Any, Any]:
    try:
        content = yaml.load(path.read_bytes(), loader) or {}
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>", ', "on ").split())
        raise UserError(f"{path} is not valid YAML: {problem}{advice}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return content
