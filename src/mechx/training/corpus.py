"""Training data as a stream of records, each of which knows where it came from."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from mechx import files, tables
from mechx.errors import MechxError, check_choice

Record = dict[str, Any]
Corpus = files.PathLike | Iterable[Any]
Columns = Mapping[str, str] | None

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
# The fields that a record needs, then those that it may have. The first form that fits is used.
FORMS: list[tuple[tuple[str, ...], tuple[str, ...]]] = [
    (("messages",), ()),
    (("prompt", "answer"), ("foil", "joined")),
    (("prompt", "completion"), ("foil", "joined")),
    (("text",), ("label", "foil")),
    (("input_ids",), ("attention_mask", "labels", "label")),
]
FIELDS = sorted({field for needed, optional in FORMS for field in needed + optional})


@dataclass(frozen=True)
class Document:
    record: Record
    source: str  # such as "news.jsonl, line 4"
    number: int = 0  # its place in the corpus, from 0
    span: tuple[int, int] | None = None  # for a chunk of a long document: its characters, or its token ids

    @property
    def origin(self) -> dict[str, Any]:
        """What a result says about where an example is from."""
        span = dict(zip(("start", "end"), self.span or (), strict=False))
        return {"source": self.source, "document": self.number, **span}

    @classmethod
    def restore(cls, record: Record, origin: Mapping[str, Any]) -> "Document":
        span = (origin["start"], origin["end"]) if "start" in origin else None
        return cls(record, origin["source"], origin["document"], span)


def read_corpus(corpus: Corpus, columns: Columns = None) -> Iterator[Document]:
    """The documents of a file, a folder, a list, a `Dataset`, a `DataFrame` or an index, one at a time."""
    for field in columns or {}:
        check_choice("field in columns", field, FIELDS)
    document = None
    for number, document in enumerate(_documents(corpus, columns or {})):
        yield document if document.number >= 0 else replace(document, number=number)
    if document is None:
        raise MechxError("The corpus is empty. Give at least one training example.")


def as_record(item: object, where: str, columns: Columns = None) -> Record:
    """The fields of a text or a row that mechx uses, as plain data."""
    if isinstance(item, str):
        item, columns = {"text": item}, None
    if not isinstance(item, Mapping):
        raise MechxError(f"{where} is {type(item).__name__}, not a text or a dict of fields.")
    for needed, optional in _forms(columns or {}):
        names = {field: (columns or {}).get(field, field) for field in needed + optional}
        if all(item.get(names[field]) is not None for field in needed):
            found = {field: item[name] for field, name in names.items() if item.get(name) is not None}
            return _checked(found, where)
    raise MechxError(
        f"{where} has the fields {', '.join(map(repr, item))}, and needs a value for text, prompt and "
        "answer, messages or input_ids. Name yours with, for example, columns={'text': 'body'}."
    )


def text_of(record: Record) -> str | None:
    """The words of a record, unless it holds only token ids."""
    if "input_ids" in record:
        return None
    if "text" in record:
        return record["text"]
    turns = record["messages"] if "messages" in record else record["prompt"]
    prompt = turns if isinstance(turns, str) else "".join(f"{turn['content']}\n" for turn in turns)
    return prompt + record.get("answer", "")


def _forms(columns: Mapping[str, str]) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    forms = [form for form in FORMS if set(columns) <= {*form[0], *form[1]}]
    if not forms:
        raise MechxError(f"No example has all of {', '.join(columns)}. Name text, or prompt and answer.")
    return forms


def _checked(record: Record, where: str) -> Record:
    record = {
        "answer" if field == "completion" else field: value.tolist() if hasattr(value, "tolist") else value
        for field, value in record.items()
    }
    joined = str(record.pop("joined", "")).strip().casefold() in ("true", "yes", "1", "1.0")
    for field, value in record.items():
        if field == "messages" or (field == "prompt" and isinstance(value, list)):
            kind, valid = "a list of turns with role and content", _is_chat(value)
        elif field in ("input_ids", "attention_mask", "labels"):
            numbers = [value] if field == "labels" and isinstance(value, int) else value
            kind, valid = "a list of whole numbers", _is_list_of(numbers, int)
        elif field == "label" or (field == "foil" and "text" in record):
            kind, valid = "a class's name or number", isinstance(value, str | int | float)
        else:
            kind, valid = "text", isinstance(value, str)
        if not valid:
            raise MechxError(f"{where}: {field} must be {kind}; got {str(value)[:60]!r}.")
    try:
        (text_of(record) or "").encode()
    except UnicodeEncodeError as error:
        raise MechxError(f"{where} is not valid Unicode at character {error.start}.") from error
    return record | {"joined": True} if joined else record


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _is_chat(value: Any) -> bool:
    if not value or not _is_list_of(value, dict):
        return False
    return all(isinstance(turn.get(key), str) for turn in value for key in ("role", "content"))


def _documents(corpus: Any, columns: Mapping[str, str]) -> Iterator[Document]:
    """Documents numbered -1, unless they come from an index and have their number."""
    if isinstance(corpus, str | os.PathLike):
        yield from _from_path(corpus, columns)
        return
    if hasattr(corpus, "itertuples"):  # a DataFrame iterates over its column names
        corpus = corpus.to_dict("records")
    if isinstance(corpus, Mapping | bytes) or not isinstance(corpus, Iterable):
        raise MechxError(
            f"A corpus is a file, a folder, a list or a Dataset; got {type(corpus).__name__}. "
            "Of a DatasetDict, pass one split."
        )
    if tables.names_files(corpus):
        raise MechxError(
            "The corpus is a list of file names, and a string in a list is a text. Pass their folder, or "
            "a list of pathlib.Path. To score the names themselves, write each as {'text': name}."
        )
    for number, item in enumerate(corpus):
        if isinstance(item, Document):
            yield item
        elif isinstance(item, os.PathLike):
            yield from _from_path(item, columns)
        else:
            yield Document(as_record(item, f"corpus[{number}]", columns), f"corpus[{number}]", -1)


def _from_path(given: files.PathLike, columns: Mapping[str, str]) -> Iterator[Document]:
    path = files.expand(given)
    if not str(given) or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long text)
        raise MechxError(f"No file or folder {str(given)[:80]!r}. To pass texts, put them in a list.")
    if not path.is_dir():
        is_table = path.suffix.lower() not in TEXT_SUFFIXES
        yield from _from_table(path, "", columns) if is_table else _from_lines(path)
        return
    if (path / "index.json").exists() and (path / "locks").is_dir():
        raise MechxError(
            f"{path} is an index. Open it with TextIndex(folder) or GradientIndex(model, folder)."
        )
    for file in sorted(path.rglob("*")):
        name = file.relative_to(path)
        if file.is_dir() or any(part.startswith(".") for part in name.parts):
            continue
        if file.suffix.lower() in tables.SUFFIXES:
            yield from _from_table(file, name.as_posix().removesuffix(file.name), columns)
        elif file.suffix.lower() in TEXT_SUFFIXES:
            yield Document({"text": files.read_text(file)}, name.as_posix(), -1)
        else:  # leaving it out could hide the very source that is sought
            raise MechxError(
                f"Cannot read {file}: a corpus folder holds {', '.join(TEXT_SUFFIXES + tables.SUFFIXES)} "
                "files. Move it away, or pass the files that you mean as a list of pathlib.Path."
            )


def _from_lines(file: Path) -> Iterator[Document]:
    with files.reading(file), file.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield Document({"text": line.removesuffix("\n")}, f"{file.name}, line {number}", -1)


def _from_table(file: Path, folder: str, columns: Mapping[str, str]) -> Iterator[Document]:
    problems = {}
    forms = _forms(columns)
    if file.suffix.lower() in (".csv", ".tsv"):  # their cells hold no lists
        forms = [form for form in forms if form[0] not in (("messages",), ("input_ids",))] or forms
    for needed, optional in forms:
        names = ([columns.get(field, field) for field in fields] for fields in (needed, optional))
        rows = tables.stream_table(file, *names)
        try:
            first = [next(rows)]
        except StopIteration:
            return
        except tables.MissingColumn as problem:
            problems[needed] = problem
            continue
        for row in chain(first, rows):
            yield Document(as_record(row.cells, folder + row.where, columns), folder + row.where, -1)
        return
    missing = problems.get(("text",)) or next(iter(problems.values()))
    raise MechxError(f"{missing} Name your columns with, for example, columns={{'text': 'body'}}.")
