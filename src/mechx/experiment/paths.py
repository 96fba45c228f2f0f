"""Which text in a config names a file, and where that file is."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from mechx import files, tables
from mechx.errors import MechxError
from mechx.experiment.notation import map_leaves, marker
from mechx.experiment.signatures import accepts, choices, takes_list_of_paths, takes_paths
from mechx.training.corpus import TEXT_SUFFIXES


def located(name: str, annotation: Any, value: Any, folder: Path) -> Any:
    """The argument, with a Path for each file that it names."""
    if not isinstance(value, list | tuple):
        if not takes_paths(annotation) or not isinstance(value, str):
            return value
        return _on_disk(folder, value) if str in choices(annotation) else _file(folder, value)
    if takes_paths(annotation):
        return _texts_or_files(name, annotation, value, folder)
    return map_leaves(value, partial(_on_disk, folder)) if takes_list_of_paths(annotation) else value


def _texts_or_files(name: str, annotation: Any, items: Any, folder: Path) -> Any:
    """A list where one file may stand too, such as a corpus."""
    written = [item for item in items if not marker(item)]
    found = [item for item in written if isinstance(_on_disk(folder, item), Path)]
    texts = [item for item in written if item not in found and not _like_a_file(item)]
    if texts and (named := next(filter(_like_a_file, found), None)):
        raise MechxError(
            f"{name} lists the file {named!r} beside {repr(texts[0])[:80]}, which is no file. "
            "List only files or only texts."
        )
    if texts or not written:
        return items
    if not accepts(annotation, [Path()]):
        raise MechxError(f"{name} takes one file or a list of texts, and {written[0]!r} names a file.")
    return [item if marker(item) else _file(folder, item) for item in items]


def _like_a_file(item: Any) -> bool:
    suffixes = (*tables.SUFFIXES, *TEXT_SUFFIXES)
    return isinstance(item, str) and len(item.split()) == 1 and item.lower().endswith(suffixes)


def _file(folder: Path, text: str) -> Path:
    return absolute(_on_disk(folder, text))


def _on_disk(folder: Path, leaf: Any) -> Any:
    """The file beside the config, or else in the working folder. Other text, such as a hub name, stays."""
    if isinstance(leaf, str) and leaf:
        expanded = files.expand(leaf)
        for base in (folder, Path.cwd()):
            if os.path.exists(path := base / expanded):  # noqa: PTH110 (it never raises)
                return absolute(path)
        if expanded != Path(leaf):
            return str(expanded)
    return leaf


def absolute(path: files.PathLike) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own suffix)
