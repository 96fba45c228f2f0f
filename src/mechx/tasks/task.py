"""Pairs of a clean prompt, which shows a behaviour, and a corrupt one, which does not."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Formatter
from typing import Any, overload

from mechx.core.model import Model, check_model
from mechx.errors import MechxError, check_choice, check_count, unknown
from mechx.files import PathLike

REQUIRED, OPTIONAL = ("clean", "corrupt"), ("answer", "wrong")
MOST_PAIRS = 1_000_000  # that are drawn from a template
MOST_MISSES = 2000  # draws in a row that give no new pair


@dataclass(frozen=True)
class Pair:
    """`answer` and `wrong` each hold any number of alternatives."""

    clean: str
    corrupt: str
    answer: tuple[str, ...] = ()
    wrong: tuple[str, ...] = ()
    where: str = field(default="", compare=False, repr=False)  # for error messages


class Task:
    """Pairs, each a dict with `clean`, `corrupt` and, for most metrics, `answer` and `wrong`.

    An answer is the text that follows the prompt, with its leading space, or a list of such texts.
    `joined=True` takes all spacing as written, such as an answer that continues the prompt's last word.
    """

    def __init__(
        self, pairs: Iterable[Mapping[str, Any] | Pair], *, name: str = "pairs", joined: bool = False
    ) -> None:
        self.pairs = [
            p if isinstance(p, Pair) else _pair(p, f"Pair {n}") for n, p in enumerate(pairs, start=1)
        ]
        self.name, self.joined = name, joined
        if not self.pairs:
            raise MechxError(f"The task {name!r} is empty. It needs at least one clean and corrupt pair.")

    @classmethod
    def from_file(cls, path: PathLike, *, joined: bool = False) -> "Task":
        """From .jsonl, .json, .csv, .tsv or .parquet, with those four columns."""
        from mechx.tables import read_table

        pairs = [_pair(row.cells, row.where) for row in read_table(path, REQUIRED, OPTIONAL)]
        for pair in pairs:
            if not joined and (" ",) in (pair.answer, pair.wrong):
                raise MechxError(
                    f"{pair.where}: an answer is just a space. Empty the cell, or pass joined=True."
                )
        return cls(pairs, name=Path(path).stem, joined=joined)

    @classmethod
    def from_template(
        cls,
        model: Model,
        *,
        clean: str | Sequence[str],
        corrupt: str | Sequence[str],
        words: Mapping[str, Sequence[str] | Sequence[Mapping[str, str]]],
        answer: str | None = None,
        wrong: str | None = None,
        n: int = 100,
        seed: int = 0,
        name: str = "template",
    ) -> "Task":
        """`n` different pairs whose two prompts have the same number of tokens.

        {name}, {name1} and {name2} draw different entries of words["name"]. Where an entry is a
        dict, {name[key]} picks from it. `clean` and `corrupt` may be lists of matching templates.
        """
        check_model(model)
        check_count("n", n, most=MOST_PAIRS)
        cleans, corrupts = ([text] if isinstance(text, str) else list(text) for text in (clean, corrupt))
        if not cleans or len(cleans) != len(corrupts):
            raise MechxError(
                f"There are {len(cleans)} clean and {len(corrupts)} corrupt templates; they go in pairs."
            )
        slots = _slots([*cleans, *corrupts, answer or "", wrong or ""], words)
        rng = random.Random(seed)

        def draws() -> Iterator[dict[str, str]]:
            while True:
                filled: dict[str, Any] = {}
                for key, names in slots.items():
                    filled.update(zip(names, rng.sample(list(words[key]), len(names)), strict=True))
                which = rng.randrange(len(cleans))
                texts = {"clean": cleans[which], "corrupt": corrupts[which], "answer": answer, "wrong": wrong}
                yield {column: _fill(text, filled) for column, text in texts.items() if text}

        return cls(even_pairs(model, draws(), n, name), name=name)

    def split(self, held_out: int | float = 0.5, *, seed: int | None = 0) -> tuple["Task", "Task"]:
        """Pairs to search on, and `held_out` (a count or a share) to test on. seed=None takes the last."""
        count = round(held_out * len(self)) if isinstance(held_out, float) else held_out
        if not isinstance(count, int) or not 0 < count < len(self):
            raise MechxError(f"Holding out {held_out!r} of {len(self)} pairs leaves one side empty.")
        pairs = self.pairs if seed is None else random.Random(seed).sample(self.pairs, len(self))
        mixed = Task(pairs, name=self.name, joined=self.joined)
        return mixed[:-count], mixed[-count:]

    def __len__(self) -> int:
        return len(self.pairs)

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.pairs)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> "Task": ...
    def __getitem__(self, index: int | slice) -> "Pair | Task":
        if isinstance(index, slice):
            return Task(self.pairs[index], name=self.name, joined=self.joined)
        return self.pairs[index]

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self)} pairs, such as {self[0].clean!r} / {self[0].corrupt!r})"


def check_is_task(task: object) -> None:
    if not isinstance(task, Task):
        raise MechxError(
            f"Expected a mechx.Task, got {type(task).__name__}. Build one with Task or Task.from_file."
        )


def even_pairs(model: Model, draws: Iterator[Mapping[str, Any]], n: int, name: str) -> list[Pair]:
    """The first `n` draws with distinct prompts of equal length."""
    found: dict[tuple[str, str], Pair] = {}
    misses = 0
    while len(found) < n and misses < MOST_MISSES:
        pair = _pair(next(draws), f"Pair {len(found) + 1}")
        key = pair.clean, pair.corrupt
        misses += 1
        if key not in found and len(model.encode(pair.clean)) == len(model.encode(pair.corrupt)):
            found[key], misses = pair, 0
    if len(found) < n:
        raise MechxError(
            f"Only {len(found)} different {name} pairs have prompts of equal length in the tokens of "
            f"{model.name}, and n is {n}. Ask for fewer, or give more words."
        )
    return list(found.values())


def _pair(cells: Mapping[str, Any], where: str) -> Pair:
    if not isinstance(cells, Mapping):
        raise MechxError(f"{where}: a pair is a dict with clean, corrupt, answer and wrong; got {cells!r}.")
    for column in cells:
        check_choice(f"key in {where}:", column, (*REQUIRED, *OPTIONAL))
    for column in REQUIRED:
        if not isinstance(cells.get(column), str) or not cells[column]:
            raise MechxError(f"{where}: {column} must be a text; got {cells.get(column)!r}.")
    answer, wrong = (_alternatives(cells.get(column), f"{where}: {column}") for column in OPTIONAL)
    if both := set(answer) & set(wrong):
        raise MechxError(f"{where}: {min(both)!r} is both the answer and the wrong answer.")
    return Pair(cells["clean"], cells["corrupt"], answer, wrong, where)


def _alternatives(cell: Any, what: str) -> tuple[str, ...]:
    if cell is None or cell == "":
        return ()
    texts = cell if isinstance(cell, list | tuple) else [cell]
    if not all(type(text) is int or (isinstance(text, str) and text) for text in texts):
        raise MechxError(f"{what} must be a text or a list of texts; got {cell!r}.")
    return tuple(dict.fromkeys(map(str, texts)))


def _slots(templates: Iterable[str], words: Mapping[str, Sequence[Any]]) -> dict[str, list[str]]:
    """The slots that draw from each word list."""
    try:
        fields = [field[1:] for text in templates for field in Formatter().parse(text)]
    except ValueError as error:
        raise MechxError(f"A template is malformed: {error}. Write a plain brace twice.") from error
    slots: dict[str, list[str]] = {}
    for name, spec, conversion in fields:
        if spec or conversion:
            raise MechxError(
                f"A template takes no format. Write {{{name}}}, and format the entries of words."
            )
    for slot in sorted({name.partition("[")[0] for name, _, _ in fields if name is not None}):
        key = slot if slot in words else slot.rstrip("0123456789")
        if key not in words:
            raise unknown("word list", slot, list(words))
        slots.setdefault(key, []).append(slot)
        if isinstance(words[key], str) or len(words[key]) < len(slots[key]):
            raise MechxError(
                f"words[{key!r}] must be a list with an entry for each of {', '.join(slots[key])}."
            )
    return slots


def _fill(template: str, filled: Mapping[str, Any]) -> str:
    """Like `str.format`, but with no formats and no access to attributes."""
    pieces = []
    for literal, name, _, _ in Formatter().parse(template):
        slot, _, key = (name or "").removesuffix("]").partition("[")
        entry: Any = "" if name is None else filled[slot]
        if isinstance(entry, Mapping) != bool(key) or (key and key not in entry):
            raise MechxError(
                f"{{{name}}} does not fit the entry {entry!r}. Use {{{slot}[key]}} for dicts alone."
            )
        pieces += [literal, str(entry[key] if key else entry)]
    return "".join(pieces)
