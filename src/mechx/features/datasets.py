"""Explaining many texts at once, and what their explanations have in common."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import regex

from mechx.core.scores import Scores
from mechx.errors import MechxError, check_choice, check_count, unknown
from mechx.features.attention import attention, attention_flow, attention_rollout
from mechx.features.case import Explained
from mechx.features.gradients import gradient_x_input, integrated_gradients, saliency
from mechx.features.lime import lime
from mechx.features.multilevel import multilevel
from mechx.features.occlusion import occlusion
from mechx.features.prompt import Text
from mechx.features.shapley import shap
from mechx.features.steps import Steps, T, about, steps_of, together
from mechx.files import PathLike
from mechx.progress import progress_bar
from mechx.tables import Row, frame_rows, names_files, read_table

Method = Literal[
    "occlusion", "shap", "lime", "multilevel", "saliency", "gradient_x_input", "integrated_gradients",
    "attention", "attention_rollout", "attention_flow",
]  # fmt: skip
METHODS: dict[str, Callable[..., Scores]] = {
    function.__name__: function
    for function in (
        occlusion, shap, lime, multilevel, saliency, gradient_x_input, integrated_gradients,
        attention, attention_rollout, attention_flow,
    )
}  # fmt: skip
TEXTS_AT_ONCE, CHARACTERS_AT_ONCE = 64, 8_000  # enough to fill batches, while little waits in memory
EDGE_PUNCTUATION = regex.compile(r"^\p{P}+|\p{P}+$")


class Example(NamedTuple):
    where: str
    text: Text
    label: Any = None


def read_examples(data: PathLike | Iterable[Text], labelled: bool = False) -> list[Example]:
    if isinstance(data, str | os.PathLike) or hasattr(data, "itertuples"):
        read: Callable[..., Iterable[Row]] = read_table if isinstance(data, str | os.PathLike) else frame_rows
        rows = read(data, ["text", "label"]) if labelled else read(data, ["text"], ["label"])
        examples = [Example(row.where, _text(row.cells["text"]), row.cells.get("label")) for row in rows]
    elif isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise MechxError(f"Give a list of texts, a file or a DataFrame; got {type(data).__name__}.")
    elif names_files(data):
        raise MechxError(
            "These are file names, and a string in a list is a text. Pass one file, not in a list."
        )
    elif labelled:
        raise MechxError(
            "Labels come from a file or DataFrame with the columns text and label; got a list of texts."
        )
    else:
        examples = [Example(f"Text {number}", text) for number, text in enumerate(data)]
    if not examples:
        raise MechxError("There are no texts to explain.")
    return examples


def _text(cell: Any) -> Text:
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return cell if isinstance(cell, list) else str(cell)


def for_each(
    examples: list[Example], job: Callable[[Example], Steps[T]], title: str, progress: bool
) -> list[T]:
    """Each example's result. Neighbours share their batches."""
    for example in examples:  # a method checks its input before it asks for the model
        with about(example.where):
            next(job(example), None)
    results: list[T] = []
    with progress_bar(title, len(examples), progress) as advance:
        while waiting := examples[len(results) : len(results) + TEXTS_AT_ONCE]:
            sizes = np.cumsum([len(str(example.text)) for example in waiting])
            group = waiting[: max(1, int((sizes <= CHARACTERS_AT_ONCE).sum()))]
            results += together([job(example) for example in group], [example.where for example in group])
            advance(len(group))
    return results


def options_of(method: str) -> list[str]:
    check_choice("method", method, METHODS)
    return list(inspect.signature(METHODS[method]).parameters)[2:]


def explain_all(
    model: Explained,
    data: PathLike | Sequence[Text],
    *,
    method: Method = "shap",
    use_labels: bool = False,
    progress: bool = True,
    **options: Any,
) -> list[Scores]:
    """What `method` gives for each text of a list, or of the `text` column of a file or DataFrame.

    With `use_labels`, each row's `label` is its target. Other options go to the method.
    """
    for option in options.keys() - set(options_of(method)):
        raise unknown(f"option of {method}:", option, options_of(method))
    if use_labels and options.get("target") is not None:
        raise MechxError("Give either target or use_labels.")

    def job(example: Example) -> Steps[Scores]:
        own = {"target": example.label} if use_labels else {}
        return steps_of(METHODS[method])(model, example.text, **options | own, progress=False)

    return for_each(read_examples(data, use_labels), job, method, progress)


def plain_word(word: str) -> str:
    """A word in lower case, without the punctuation around it."""
    return (EDGE_PUNCTUATION.sub("", word.strip()) or word.strip()).casefold()


def by_word(scores: Sequence[Scores], *, min_count: int = 1) -> Scores:
    """Each word's mean score over many texts, highest first, whatever its case and the punctuation around it.

    `.counts` says how often each was seen. One seen once gets the spread of all scores as its standard error.
    Explain every text with the same target, or else the sign means "supports that text's own answer".
    """
    check_count("min_count", min_count)
    if not isinstance(scores, Sequence) or not scores or not all(isinstance(s, Scores) for s in scores):
        raise MechxError("by_word needs a list of scores, such as mechx.explain_all returns.")
    if len(methods := sorted({one.method for one in scores})) > 1:
        raise MechxError(f"Scores of different methods cannot be averaged; got {', '.join(methods)}.")
    found = defaultdict(list)
    for one in scores:
        for label, value in zip(*one.flat(), strict=True):
            found[plain_word(label)].append(value)
    spread = np.std([value for values in found.values() for value in values])
    words = sorted(
        (word for word in found if len(found[word]) >= min_count), key=lambda w: -np.mean(found[w])
    )
    seen = [found[word] for word in words]
    targets = {one.info.get("target") for one in scores}
    return Scores(
        np.array([np.mean(values) for values in seen]),
        words,
        f"{methods[0]} by word",
        scores[0].model,
        {**scores[0].options, "min_count": min_count},
        scores[0].seed,
        errors=np.array([np.std(v, ddof=1) / np.sqrt(len(v)) if len(v) > 1 else spread for v in seen]),
        info={
            "counts": list(map(len, seen)),
            "texts": len(scores),
            "target": targets.pop() if len(targets) == 1 else None,
            "y_label": "mean score",
        },
    )
