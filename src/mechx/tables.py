"""Rows from CSV, TSV, JSON, JSON Lines and Parquet files, as people and spreadsheets save them."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from mechx.errors import MechxError, unknown
from mechx.files import PathLike, expand, reading

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
SEPARATORS = (", ", "; ", ",", "\t", ";", "|")
HEAD_ROWS = 50  # the header must be among these
SYNONYMS = {"corrupt": "corrupted", "answer": "correct", "wrong": "incorrect", "text": "sentence"}

NAME = re.compile(r"\s*([^\W\d][\w.-]*( [^\W\d][\w.-]*){0,2})?\s*")  # what a header's cell looks like

Line = tuple[int, list[str]]


class MissingColumn(MechxError):
    """The table may still hold other columns that its reader can use."""


@dataclass(frozen=True)
class Row:
    where: str  # such as "pairs.csv, line 4"
    cells: dict[str, Any]  # every required column ("" if empty), and the optional ones that are filled


@dataclass(frozen=True)
class _Columns:
    required: Sequence[str]
    optional: Sequence[str]

    def find(self, header: Iterable[object], where: str) -> dict[str, int]:
        """The place in `header` of each wanted column that it has."""
        names, places = [_canonical(name) for name in header], {}
        for column in (*self.required, *self.optional):
            name = _canonical(column)
            if name not in names:
                name = SYNONYMS.get(name, name)
            if names.count(name) > 1:
                raise MechxError(f"{where}: two columns are named {name!r}. Rename or remove one.")
            if name in names:
                places[column] = names.index(name)
        return places

    def need(self, header: Sequence[object], where: str) -> dict[str, int]:
        places = self.find(header, where)
        for column in self.required:
            if column not in places:
                found = ", ".join(repr(str(name)[:40]) for name in header[:12])
                raise MissingColumn(
                    f"{where}: no column {column!r}; found {found}. Needed: {', '.join(self.required)}."
                )
        return places

    def row(self, where: str, values: Sequence[Any], places: dict[str, int]) -> Row:
        cells = {column: "" if values[place] is None else values[place] for column, place in places.items()}
        return Row(where, {key: cell for key, cell in cells.items() if cell != "" or key in self.required})


def read_table(path: PathLike, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """Every row that is not empty. Text is kept exactly; JSON and Parquet keep their numbers and lists."""
    rows = list(stream_table(path, required, optional))
    if not rows:
        raise MechxError(f"{path} has no rows. It needs the columns {', '.join(required)}.")
    return rows


def stream_table(path: PathLike, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The rows of `read_table`, one at a time. Only a .json file is held in memory whole."""
    file, columns = expand(path), _Columns(required, optional)
    suffix = file.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise MechxError(f"{file} is a workbook. Save the sheet as CSV UTF-8.")
    if suffix not in (*SUFFIXES, ".txt"):
        raise unknown(f"kind of table in {file}:", suffix, SUFFIXES)
    with reading(file):
        if suffix == ".parquet":
            yield from _parquet_rows(file, columns)
        elif "json" in suffix:
            yield from _json_rows(file, columns)
        else:
            yield from _delimited_rows(file, columns)


def frame_rows(frame: Any, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The rows of a pandas DataFrame, as if from a file."""
    columns = _Columns(required, optional)
    places = columns.need(list(frame.columns), "The DataFrame")
    for name, *values in frame.astype(object).where(frame.notna(), None).itertuples(name=None):
        if not _is_empty(values):
            yield columns.row(f"Row {name}", values, places)


def names_files(items: object) -> bool:
    """Whether the strings in a list are all paths, which must not be taken for texts."""

    def is_path(text: str) -> bool:
        misspelt = text.lower().endswith(SUFFIXES) and len(text.split()) == 1
        return misspelt or os.path.exists(text)  # noqa: PTH110 (Path.exists raises on a long text)

    texts = [item for item in items if isinstance(item, str)] if isinstance(items, list | tuple | set) else []
    return bool(texts) and all(map(is_path, texts))


def _canonical(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def _is_empty(values: Iterable[Any]) -> bool:
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in values)


def _parquet_rows(file: Path, columns: _Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with file.open("rb") as handle:
        try:
            table = pyarrow.parquet.ParquetFile(handle)
            header = table.schema_arrow.names
            names = {column: header[place] for column, place in columns.need(header, file.name).items()}
            places = {column: place for place, column in enumerate(names)}
            batches = table.iter_batches(1024, columns=list(names.values()))
            for number, record in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                values = [record[name] for name in names.values()]
                if not _is_empty(values):
                    yield columns.row(f"{file.name}, row {number}", values, places)
        except (pyarrow.ArrowException, OSError) as error:
            raise MechxError(f"{file} is damaged or not Parquet: {error}") from error


def _json_rows(file: Path, columns: _Columns) -> Iterator[Row]:
    keys, places = None, {}
    for where, record in _json_records(file, columns):
        if isinstance(record, str) and list(columns.required) == ["text"]:
            record = {"text": record}
        if not isinstance(record, dict):
            kind = MissingColumn if isinstance(record, str) else MechxError
            raise kind(f"{where}: expected an object with the keys {', '.join(columns.required)}.")
        if not _is_empty(record.values()):
            if keys != list(record):
                keys = list(record)
                places = columns.need(keys, where)
            yield columns.row(where, list(record.values()), places)


def _json_records(file: Path, columns: _Columns) -> Iterator[tuple[str, Any]]:
    with file.open(encoding="utf-8-sig") as handle:
        first, second = [*islice(filter(str.strip, handle), 2), "", ""][:2]
        handle.seek(0)
        if not first or (second and first.lstrip()[0] + first.rstrip()[-1] in ("{}", '""')):
            for number, line in enumerate(handle, 1):
                if line.strip():
                    yield f"{file.name}, line {number}", _parse_json(line, file, number)
            return
        document = _parse_json(handle.read(), file)
    for number, record in enumerate(_unwrap(document, file, columns), 1):
        yield f"{file.name}, row {number}", record


def _parse_json(text: str, file: Path, line: int | None = None) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)  # pandas writes an empty cell as NaN
    except json.JSONDecodeError as error:
        raise MechxError(f"{file.name}, line {line or error.lineno}: not valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise MechxError(f"{file.name} cannot be read as JSON: {error}.") from error


def _unwrap(document: Any, file: Path, columns: _Columns) -> list[Any]:
    """The records in a list, in an object that holds one list, in an object of columns, or a lone record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    places = columns.find(document, file.name)
    values = list(document.values())
    if set(columns.required) <= set(places):
        found = [values[place] for place in places.values()]
        if all(isinstance(column, dict) for column in found):  # pandas' default layout
            return [{key: c.get(index) for key, c in zip(places, found, strict=True)} for index in found[0]]
        if not all(isinstance(column, list) for column in found):
            return [document]
        if len(set(map(len, found))) > 1:
            raise MechxError(f"{file.name}: the lists {', '.join(places)} differ in length.")
        return [dict(zip(places, cells, strict=True)) for cells in zip(*found, strict=True)]
    lists = [key for key, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) > 1:
        raise MechxError(f"{file.name} holds several tables ({', '.join(lists)}). Save the one you mean.")
    return document[lists[0]] if lists else [document]


def _delimited_rows(file: Path, columns: _Columns) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document
    separator, header_line, header = _layout(file, columns)
    places = columns.need(header, f"{file.name}, line {header_line}")
    least = max((places[column] + 1 for column in columns.required), default=0)
    width = max(place for place, name in enumerate(header, 1) if name.strip())
    for number, cells in _lines(file, separator, quoted=separator != "\t" or _uses_quotes(file)):
        if number <= header_line or _is_empty(cells) or cells == header:
            continue
        where = f"{file.name}, line {number}"
        if len(cells) < least or not _is_empty(cells[width:]):
            raise MechxError(
                f"{where} has {len(cells)} cells and the header has {width}. "
                f"Fill every column, and put text that holds {separator!r} in double quotes."
            )
        if len(separator) > 1 and any(f'{separator[0]}"' in c[:-1] and c.count('"') % 2 for c in cells):
            raise MechxError(f"{where}: put {separator!r} before a quoted cell, as between the other cells.")
        yield columns.row(where, cells + [""] * (width - len(cells)), places)


def _lines(file: Path, separator: str, quoted: bool = True, strict: bool = True) -> Iterator[Line]:
    """Each row's cells, with the line on which it starts."""
    mark = separator if len(separator) == 1 else "\x1f"  # the csv module takes one character
    with file.open(encoding="utf-8-sig") as handle:
        reader = csv.reader(
            (line.replace(separator, mark) for line in handle),
            delimiter=mark,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=strict,
        )
        number = 1
        try:
            for cells in reader:
                yield number, [cell.replace(mark, separator) for cell in cells]
                number = reader.line_num + 1
        except csv.Error as error:
            raise MechxError(
                f"{file.name}, line {number}: a quoted cell must end with a quote and then {separator!r}. "
                'Inside quotes, write a quote as "".'
            ) from error


def _uses_quotes(file: Path) -> bool:
    """Spreadsheets quote cells in TSV. Scripts mostly do not, and then a quote is part of the text."""
    widths = Counter(len(cells) for _, cells in _lines(file, "\t", quoted=False) if cells)
    try:
        rows = sum(1 for _, cells in _lines(file, "\t") if cells)
    except MechxError:
        return False
    return rows == widths.total() or len(widths) > 1 or 1 in widths


def _layout(file: Path, columns: _Columns) -> tuple[str, int, list[str]]:
    """The separator, the header's line and the header."""
    usual = "\t" if file.suffix.lower() != ".csv" else ","
    heads = {s: list(islice(_lines(file, s, strict=False), HEAD_ROWS)) for s in SEPARATORS}
    heads = {s: [line for line in head if not _is_empty(line[1])] for s, head in heads.items()}
    candidates = []
    for separator, head in heads.items():
        for index, (number, cells) in enumerate(head):
            hits = _hits(cells, columns.required)
            if hits and (hits + _hits(cells, columns.optional) > 1 or not _is_data(head, index, columns)):
                fits = all(len(later) == len(cells) for _, later in head[index + 1 :])
                fitness = (hits, len(cells) > 1, len(cells) > 1 and fits, -number)
                spaced = len(separator) > 1 and len(cells) > 1 and fits
                candidates.append(((*fitness, spaced, separator == usual), separator, number, cells))
    if candidates:
        return max(candidates)[1:]
    if {"text", "label"} <= {*columns.required, *columns.optional}:
        for separator in ("\t", ",", ";"):
            head = list(islice(_lines(file, separator, separator != "\t", strict=False), 1000))
            if header := _label_and_text([cells for _, cells in head if not _is_empty(cells)]):
                return separator, 0, header
    separator = max(heads, key=lambda s: (len(heads[s][0][1]) if heads[s] else 0, s == usual))
    if not heads[separator]:
        raise MechxError(f"{file} is empty. It needs a header with {', '.join(columns.required)}.")
    number, cells = heads[separator][0]
    if _hits(cells, columns.required):
        raise MissingColumn(f"{file.name}, line {number} looks like data. Put a header above it.")
    return separator, number, cells


def _hits(cells: list[str], wanted: Sequence[str]) -> int:
    names = {_canonical(cell) for cell in cells}
    return sum(bool({_canonical(column), SYNONYMS.get(column)} & names) for column in wanted)


def _is_data(head: list[Line], index: int, columns: _Columns) -> bool:
    """Whether a row that names one column is data, as `1,text,…` is under `id,type,body`."""

    def is_names(cells: list[str]) -> bool:
        return all(map(NAME.fullmatch, cells))

    cells = head[index][1]
    width = max(place for place, cell in enumerate(cells, 1) if cell.strip())
    if width == 1:
        return False
    above = [row for _, row in head[:index] if len(row) >= width and all(map(str.strip, row[1:width]))]
    if is_names(cells):
        return any(map(is_names, above))
    place = next(place for place, cell in enumerate(cells) if _hits([cell], columns.required))
    below = (row for _, row in head[index + 1 :] if row != cells)
    return bool(above) or any(row[place : place + 1] == [cells[place]] for row in below)


def _label_and_text(rows: list[list[str]]) -> list[str] | None:
    """The header of a two-column file that has none, if just one column can be the labels."""
    if not rows or any(len(cells) != 2 for cells in rows):
        return None

    def is_label(column: Sequence[str]) -> bool:
        repeated = column.count(column[0]) > 1 and all(len(cell.split()) == 1 for cell in column)
        return repeated or all(re.fullmatch(r"\s*-?\d+\s*", cell) for cell in column)

    first, second = map(is_label, zip(*rows, strict=True))
    return None if first == second else ["label", "text"] if first else ["text", "label"]
