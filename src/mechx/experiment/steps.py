"""One call of a config: which function it names, and whether its arguments suit that function."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import mechx
from mechx import files
from mechx.errors import MechxError, check_choice, unknown
from mechx.experiment.imports import imported
from mechx.experiment.notation import is_plain, map_leaves, marker
from mechx.experiment.paths import located
from mechx.experiment.signatures import (
    Promised,
    check,
    class_of,
    signature_of,
)

SUFFIXES = ("json", "csv", "html", "svg", "png", "pdf", "dot")
UNRECORDED = ("progress", "checkpoint")  # they do not change a result


@dataclass(frozen=True)
class Step:
    call: Any  # as the config wrote it
    function: Callable[..., Any]
    signature: inspect.Signature
    arguments: dict[str, Any]  # plain data with markers, and a Path for each input that is on disk
    save: list[str] | None

    def resolved(self) -> dict[str, Any]:
        """The step with its defaults written out, so that it replays after they change."""
        defaults = {
            name: parameter.default
            for name, parameter in self.signature.parameters.items()
            if name not in (*self.arguments, *UNRECORDED) and is_plain(parameter.default)
        }
        saved = {} if self.save is None else {"save": self.save}
        return {"call": self.call, **self.arguments, **defaults, **saved}

    def annotation(self, argument: str) -> Any:
        parameter = self.signature.parameters.get(argument)
        return parameter.annotation if parameter else Any

    def needs(self) -> set[str]:
        """The earlier steps whose results it takes."""
        leaves: list[Any] = []
        map_leaves(self.arguments, leaves.append)
        return {target.split(".")[0] for kind, target in filter(None, map(marker, leaves)) if kind == "step"}


def make_step(spec: Any, earlier: Mapping[str, Step], folder: Path, typed: Collection[str] = ()) -> Step:
    """Paths start from the config's `folder`, but those of the `typed` arguments from the working folder."""
    if not isinstance(spec, dict) or "call" not in spec:
        raise MechxError("A step needs a `call`, such as `call: acdc`, and that function's arguments.")
    bases = {name: Path.cwd() if name in typed else folder for name in spec}
    spec = {name: map_leaves(value, partial(_anchored, bases[name])) for name, value in spec.items()}
    call, save = spec.pop("call"), spec.pop("save", None)
    check("save", list[str] | None, save)
    for suffix in save or ():
        check_choice("file type", suffix, SUFFIXES)
    function, owner = _function(call, earlier)
    signature = signature_of(function)
    parameters = {
        n: p for n, p in signature.parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    arguments = {"self": {"step": owner}} if owner else {}
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in (*spec, *arguments) and name in earlier:
            arguments[name] = {"step": name}
    for name, value in spec.items():
        if name not in parameters and not (open_ended and isinstance(name, str)):
            raise unknown(f"argument of {call}:", name, [p for p in parameters if p != "self"])
        if not is_plain(value):
            raise MechxError(f"{name} must be plain data: text, numbers, lists and mappings.")
        arguments[name] = value
    for name, parameter in parameters.items():
        if name in arguments:
            value = arguments[name]
            check(name, parameter.annotation, map_leaves(value, lambda leaf: _promise(leaf, earlier)))
            arguments[name] = located(name, parameter.annotation, value, bases.get(name, folder))
        elif parameter.default is parameter.empty:
            raise MechxError(f"{call} needs `{name}`. Give it here, or name an earlier step {name!r}.")
    for name in arguments.keys() - parameters.keys():
        map_leaves(arguments[name], lambda leaf: _promise(leaf, earlier))
    return Step(call, function, signature, arguments, save)


def _function(call: Any, earlier: Mapping[str, Step]) -> tuple[Callable[..., Any], str | None]:
    """The function that `call` names, and the step whose method it is. Only {import: …} leaves mechx."""
    if (named := marker(call)) and named[0] == "import":
        return imported(named[1]), None
    check("call", str, call)
    owner, _, method = call.removeprefix("mechx.").rpartition(".")
    if owner.split(".")[0] in earlier:
        methods = _members(class_of(_promise({"step": owner}, earlier).annotation), inspect.isfunction)
        check_choice(f"method of {owner}:", method, methods)
        return methods[method], owner
    known = public_functions()
    check_choice("call", call.removeprefix("mechx."), known)
    return known[call.removeprefix("mechx.")], None


def public_functions() -> dict[str, Callable[..., Any]]:
    """Every public function, class and class method, and the built-in tasks."""
    functions = {}
    for name in mechx.__all__:
        value = getattr(mechx, name)
        if callable(value) and name not in ("run_experiment", "MechxError"):
            functions[name] = value
        if inspect.isclass(value) or inspect.ismodule(value):
            members = _members(value, inspect.ismethod if inspect.isclass(value) else inspect.isfunction)
            functions |= {f"{name}.{member}": function for member, function in members.items()}
    return functions


def _members(owner: Any, kind: Callable[[Any], bool]) -> dict[str, Callable[..., Any]]:
    members = inspect.getmembers(owner, kind)
    return {name: f for name, f in members if not name.startswith("_") and f.__module__.startswith("mechx.")}


def _anchored(folder: Path, leaf: Any) -> Any:
    if isinstance(leaf, os.PathLike):
        return os.fspath(leaf)
    kind, target = marker(leaf) or ("", "")
    return {"import": str(folder / files.expand(target))} if kind == "import" and ".py:" in target else leaf


def _promise(leaf: Any, earlier: Mapping[str, Step]) -> Any:
    """What a marker will stand for."""
    kind, target = marker(leaf) or ("", "")
    if kind == "import":
        return imported(target)
    if kind == "out":
        if Path(target).is_absolute() or ".." in Path(target).parts:
            raise MechxError(f"{{out: {target}}} must name something inside the output folder.")
        return target
    if kind != "step":
        return leaf
    name, *parts = target.split(".")
    check_choice("earlier step", name, earlier)
    annotation = earlier[name].signature.return_annotation
    for part in parts:
        if not part or part.startswith("_"):
            raise MechxError(f"{target!r} is not a public part of a result.")
        items = (
            get_args(annotation) if class_of(annotation) is tuple and ... not in get_args(annotation) else ()
        )
        if items:
            check_choice(f"part of {name}:", part, [str(index) for index in range(len(items))])
        annotation = items[int(part)] if items else Any
    return Promised(annotation, f"the result of {target}")
