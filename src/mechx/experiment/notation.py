"""YAML as configs use it: plain data, in which `no` is a word, `1e-3` a number, and no key stands twice."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from mechx.errors import MechxError

MOST_VALUES = 1_000_000  # aliases can make a short file stand for billions
CHARACTERS_PER_VALUE = 100  # a long text counts as several
MARKERS = ("step", "import", "out")
SCALARS = {
    "null": r"~|null|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        return super().represent_mapping(tag, mapping, flow_style=bool(marker(mapping)))


for _tag, _pattern in SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse(text: str, source: str) -> Any:
    try:
        loader = _Loader(text)
        _check_size(root := loader.get_single_node(), source)
        return loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MechxError(f"{source}{line}: not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise MechxError(f"{source} is not valid YAML: {error}") from error


def _check_size(root: yaml.Node | None, source: str) -> None:
    """Count before anything is built, since merging mappings and comparing keys already expand aliases."""
    waiting: list[Any] = [root] if root else []
    count = 0
    while waiting:
        value = waiting.pop()
        inner = value.value if isinstance(value, yaml.Node) else value  # or a (key, value) pair
        if isinstance(inner, str):
            count += len(inner) // CHARACTERS_PER_VALUE
        else:
            waiting += inner
            count += 0 if isinstance(value, tuple) else len(inner)
        if count > MOST_VALUES:
            raise MechxError(f"{source} stands for more than {MOST_VALUES:,} values. Put data in a file.")


def parse_setting(setting: str) -> tuple[str, Any]:
    """KEY=VALUE from the command line. A value that is no number, list or mapping stays exactly as typed."""
    key, equals, value = setting.partition("=")
    if not equals:
        raise MechxError(f"Write {setting!r} as KEY=VALUE.")
    typed = value.startswith(("[", "{", '"')) or any(re.fullmatch(each, value) for each in SCALARS.values())
    return key, parse(value, f"The value of {key}") if value and typed else value


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def is_plain(value: Any) -> bool:
    """Whether YAML and JSON can both hold it."""
    if isinstance(value, dict):
        return all(map(is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def marker(value: Any) -> tuple[str, str] | None:
    """("step", "circuit") for {step: circuit}, and likewise for {import: …} and {out: …}."""
    if isinstance(value, dict) and len(value) == 1:
        [(kind, target)] = value.items()
        if kind in MARKERS and isinstance(target, str):
            return kind, target
    return None


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with `change` applied to each marker and each value that is no container."""
    if isinstance(value, dict) and not marker(value):
        return {key: map_leaves(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(inner, change) for inner in value)
    return change(value)
