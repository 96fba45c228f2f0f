"""What a function takes, read from its annotations, so that configs need no list of options of their own."""

import inspect
import os
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import mechx
from mechx.errors import MechxError, unknown

WORDS: dict[Any, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    NoneType: "null",
    os.PathLike: "a path",
    abc.Callable: "a function",
    abc.Mapping: "a mapping",
    object: "anything",
}


@dataclass(frozen=True)
class Promised:
    """Stands for a value that exists only once the config runs."""

    annotation: Any
    name: str

    def __repr__(self) -> str:
        return f"{self.name} ({describe(self.annotation)})"


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its signature, with annotations that are types and not text."""
    signature = inspect.signature(function)
    scope = dict(vars(inspect.getmodule(inspect.unwrap(function)) or mechx))
    scope = {**{name: getattr(mechx, name) for name in mechx.__all__}, **scope}

    def evaluate(annotation: Any) -> Any:
        if annotation is signature.empty:
            return Any
        try:
            return get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), scope, {})["it"]
        except NameError as error:  # imported only for the type checker
            scope[str(error.name)] = Any
            return evaluate(annotation)
        except (AttributeError, TypeError):
            return Any

    return signature.replace(
        parameters=[p.replace(annotation=evaluate(p.annotation)) for p in signature.parameters.values()],
        return_annotation=function if inspect.isclass(function) else evaluate(signature.return_annotation),
    )


def choices(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def takes_paths(annotation: Any) -> bool:
    """Whether text given for it names a file. In a list of texts it does not."""
    return any(issubclass(class_of(choice), os.PathLike) for choice in choices(annotation))


def takes_list_of_paths(annotation: Any) -> bool:
    lists = [c for c in choices(annotation) if class_of(c) in (list, abc.Sequence, abc.Iterable)]
    return any(takes_paths(inner) for choice in lists for inner in get_args(choice))


def class_of(annotation: Any) -> type:
    origin = get_origin(annotation) or annotation
    return origin if isinstance(origin, type) and origin not in (Any, UnionType) else object


def check(what: str, annotation: Any, value: Any) -> None:
    if accepts(annotation, value):
        return
    names = [str(name) for c in choices(annotation) if get_origin(c) is Literal for name in get_args(c)]
    if names and isinstance(value, str):
        raise unknown(what, value, names)
    advice = " Put it in quotes." if isinstance(value, int | float) and accepts(annotation, "") else ""
    raise MechxError(f"{what} must be {describe(annotation)}; got {repr(value)[:80]}.{advice}")


def accepts(annotation: Any, value: Any) -> bool:
    if len(choices(annotation)) > 1:
        return any(accepts(choice, value) for choice in choices(annotation))
    wanted, inner = class_of(annotation), get_args(annotation)
    if get_origin(annotation) is Literal and not isinstance(value, Promised):
        return value in inner
    if wanted is object or getattr(wanted, "_is_protocol", False):
        return True
    if isinstance(value, Promised):
        given = map(class_of, choices(value.annotation))
        return any(g is object or issubclass(g, (int, float) if wanted is float else wanted) for g in given)
    if isinstance(value, bool):
        return wanted is bool
    if isinstance(value, list | tuple) and (issubclass(list, wanted) or wanted is tuple):
        if wanted is tuple and inner and inner[-1] is not ...:
            return len(value) == len(inner) and all(map(accepts, inner, value))
        return not inner or all(accepts(inner[0], item) for item in value)
    if isinstance(value, dict) and issubclass(wanted, abc.Mapping) and len(inner) == 2:
        return all(accepts(inner[0], key) and accepts(inner[1], item) for key, item in value.items())
    if isinstance(value, str):
        return wanted is str or issubclass(wanted, os.PathLike)
    return isinstance(value, (int, float) if wanted is float else wanted)


def describe(annotation: Any) -> str:
    if len(choices(annotation)) > 1:
        return " or ".join(dict.fromkeys(map(describe, choices(annotation))))
    wanted = class_of(annotation)
    if get_origin(annotation) is Literal:
        return " or ".join(map(repr, get_args(annotation)))
    if wanted in (list, tuple, abc.Sequence, abc.Iterable, abc.Collection):
        return "a list" + "".join(f" of ({describe(inner)})" for inner in get_args(annotation)[:1])
    return WORDS.get(wanted, f"a {wanted.__name__}")
