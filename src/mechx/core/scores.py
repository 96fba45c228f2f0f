"""The result of every method that gives numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mechx import files
from mechx.errors import MechxError, check_choice, check_count
from mechx.version import __version__

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 1
SUFFIXES = (".json", ".csv", ".html", ".png", ".svg", ".pdf")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Misshapen(MechxError, ValueError):
    """Also a ValueError, so that in a saved file it is reported as damage."""


@dataclass(repr=False, eq=False)
class Scores:
    """Labelled numbers and how they were made. Positive supports the behaviour explained."""

    values: np.ndarray
    labels: list[str]  # along the first axis
    method: str
    model: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    axes: list[list[str]] = field(default_factory=list)  # labels along each further axis
    cell: str | None = None  # how labels join into one value's name, as "{}.{}"; None ranks whole rows
    errors: np.ndarray | None = None  # standard errors, shaped like the values
    view: str = "bar"  # how it is drawn; see mechx.views
    info: dict[str, Any] = field(default_factory=dict)  # further findings, also read as attributes
    version: str = __version__

    def __post_init__(self) -> None:
        try:
            self.values = np.asarray(self.values, dtype=np.float64)
            shape = tuple(map(len, [self.labels, *self.axes]))
            if self.errors is not None:
                self.errors = np.asarray(self.errors, dtype=np.float64).reshape(shape)
        except (TypeError, ValueError) as error:
            raise Misshapen(f"Scores need a number for each label: {error}.") from error
        if self.values.size == 0 == min(shape):
            self.values = self.values.reshape(shape)
        if self.values.shape != shape:
            raise Misshapen(f"Scores have values of shape {self.values.shape} and labels of shape {shape}.")
        if not np.isfinite(self.values).all():
            raise MechxError(
                f"NaN or infinity in the result of {self.method}. "
                "In half precision, load the model in float32."
            )

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["info"][name]
        except KeyError:
            raise AttributeError(f"these Scores have no {name!r}") from None

    def __len__(self) -> int:
        return len(self.labels)

    def flat(self) -> tuple[Sequence[str], np.ndarray]:
        """One name for each number: the cells if they have names, or else the mean of each row."""
        if self.cell:
            return [self.cell.format(*key) for key in product(self.labels, *self.axes)], self.values.ravel()
        return self.labels, self.values.mean(axis=tuple(range(1, self.values.ndim)))

    def top(
        self, n: int = 10, by: Literal["value", "magnitude", "lowest"] = "value"
    ) -> list[tuple[str, float]]:
        """The `n` highest (name, value) pairs; or the largest of either sign; or the lowest."""
        check_count("n", n, least=0)
        check_choice("order", by, ("value", "magnitude", "lowest"))
        names, values = self.flat()
        key = {"value": -values, "magnitude": -np.abs(values), "lowest": values}[by]
        return [(names[i], float(values[i])) for i in np.argsort(key, kind="stable")[:n]]

    def to_frame(self) -> "pandas.DataFrame":
        """One row for each value, with its labels and its standard error."""
        import pandas

        names = ["label", *(f"label{axis + 2}" for axis in range(len(self.axes)))]
        frame = pandas.DataFrame(product(self.labels, *self.axes), columns=names)
        frame["value"] = self.values.ravel()
        if self.errors is not None:
            frame["error"] = self.errors.ravel()
        return frame

    def save(self, path: files.PathLike) -> None:
        """Write .json (which `mechx.load` reads back), .csv, .html, .png, .svg or .pdf."""
        suffix = Path(path).suffix.lower()
        check_choice("file type", suffix, SUFFIXES)
        if suffix == ".json":
            files.write_json(
                path, "scores", FORMAT_VERSION, {f.name: getattr(self, f.name) for f in fields(self)}
            )
        elif suffix == ".csv":
            files.write_text(path, to_csv(self.to_frame()))
        else:
            from mechx.views import save_scores

            save_scores(self, path)

    @classmethod
    def from_document(cls, document: Any, path: files.PathLike) -> "Scores":
        body = files.open_document(document, "scores", FORMAT_VERSION, path)
        with files.parsing(path):
            return cls(**body)

    def __repr__(self) -> str:
        shape = " × ".join(map(str, self.values.shape))
        facts = [f"{key} {value:.4g}" for key, value in self.info.items() if isinstance(value, float)]
        lines = [", ".join([f"Scores: {self.method} on {self.model}", shape, *facts])]
        names, values = self.flat()
        in_order = len(names) <= 24
        shown = zip(names, values, strict=True) if in_order else self.top(10, by="magnitude")
        lines += [f"  {value:+10.4g}  {_short(name)!r}" for name, value in shown]
        return "\n".join(lines if in_order else [*lines, f"  … {len(names) - 10:,} smaller"])

    def _repr_html_(self) -> str:
        from mechx.views import scores_html

        return scores_html(self)


def to_csv(frame: "pandas.DataFrame") -> str:
    """CSV in which a spreadsheet reads no text as a formula."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS) else cell

    return frame.map(as_text).rename(columns=as_text).to_csv(index=False)


def _short(text: str) -> str:
    return text if len(text) <= 80 else text[:79] + "…"
