"""Reading a settings file in YAML 1.2, where 1e-3 is a number and `no` is a word."""

import re
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, YAMLError
from ruamel.yaml.constructor import SafeConstructor

# Without quotes, YAML 1.1 or Python would make these something else than text.
_AMBIGUOUS = re.compile(r"yes|no|on|off|none|\(.*|dict\(.*")


class AmbiguousWord(str):
    """A word such as `no`, without quotes. A setting knows what it means; an environment cannot."""


def parse_yaml(text: str, parse_float: Callable[[str], float]) -> Any:
    """Return a document's value. Raise ValueError if it is not plain data."""

    class Constructor(SafeConstructor):
        def construct_mapping(self, node: MappingNode, deep: bool = False) -> Any:
            # The library lets a repeated key pass in a mapping that also merges another.
            keys = [key.value for key, _ in node.value if isinstance(key, ScalarNode)]
            if repeated := next((key for key in keys if keys.count(key) > 1), None):
                raise ValueError(f"{repeated!r} is given twice")
            return super().construct_mapping(node, deep)

    def number(constructor: Constructor, node: ScalarNode) -> float:
        is_usual = node.value[-1:].isdigit()  # and not .inf
        return parse_float(node.value) if is_usual else constructor.construct_yaml_float(node)

    def word(_: Constructor, node: ScalarNode) -> str:
        is_ambiguous = not node.style and _AMBIGUOUS.fullmatch(node.value.lower())
        return AmbiguousWord(node.value) if is_ambiguous else node.value

    Constructor.add_constructor("tag:yaml.org,2002:float", number)
    Constructor.add_constructor("tag:yaml.org,2002:str", word)
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = Constructor
    try:
        value = reader.load(text)
    except (YAMLError, TypeError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        if getattr(error, "context", "") == "expected a single document in the stream":
            problem = "it has more than one document"
        raise ValueError(f"line {mark.line + 1}: {problem}" if mark else problem) from None
    return {} if value is None else value
