"""The user's own code, as {import: …} names it."""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from mechx.errors import MechxError
from mechx.experiment.fingerprints import digest, fingerprint

_first_seen: dict[str, dict[Path, Any]] = {}  # by import: its files as they were when Python loaded them


def imported(name: str) -> Callable[..., Any]:
    """The function named as "package.module:function" or "file.py:function"."""
    return _load(name)[0]


def sources(name: str) -> list[Path]:
    """The file that the import names, and the one that defines the function if that is another."""
    return _load(name)[1]


def _load(name: str) -> tuple[Callable[..., Any], list[Path]]:
    source, _, attribute = name.rpartition(":")
    if not source:
        raise MechxError(f"Write {name!r} as module:function or file.py:function.")
    try:
        module = _execute(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        function: Any = reduce(getattr, attribute.split("."), module)
    except (ImportError, AttributeError, OSError, SyntaxError, TypeError) as error:
        raise MechxError(f"Cannot import {name!r}: {error}") from error
    if not callable(function):
        raise MechxError(f"{name!r} is not a function.")
    named = getattr(module, "__file__", None)
    found = list(dict.fromkeys(Path(file) for file in (named, _defining_file(function)) if file))
    # Old code must not leave its result under the key of the edited file.
    loaded = {file: fingerprint(file) for file in (found[1:] if source.endswith(".py") else found)}
    seen = _first_seen.setdefault(name, loaded)
    if source != "__main__" and (edited := [file for file in loaded if loaded[file] != seen.get(file)]):
        del _first_seen[name]
        _forget([found[0], *edited])
        return _load(name)
    return function, found


def _execute(file: Path) -> ModuleType:
    """Run the file as it is now, under a name that no other module has."""
    module = ModuleType(f"_mechx_{digest(str(file))}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # dataclasses and pickle look it up there
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _forget(edited: list[Path]) -> None:
    """Make the next import read these files again."""
    for name, module in list(sys.modules.items()):
        if name != "__main__" and inspect.getattr_static(module, "__file__", None) in map(str, edited):
            del sys.modules[name]


def _defining_file(function: Any) -> str | None:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _defining_file(function.func)
    try:
        return inspect.getfile(
            function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
        )
    except (TypeError, OSError):  # built in, or typed at a prompt
        return None
